"""Workflows behind `/v1/chat/completions`."""

from outlast import Agent, ToolCall, workflow
from outlast.server.openai_sessions import WAITING_NOTICE
from outlast.testing import ScriptedModel


@workflow
async def deliver(context, text: str) -> str:
    await context.sleep(0.1)
    return await context.wait_for_signal("parcel") if text == "parcel" else "Delivered."


def complete_chat(client, model, *texts):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    response = client.post("/v1/chat/completions", json={"model": model, "messages": messages})
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def test_a_response_waits_for_a_timer_and_reports_a_wait_for_a_signal(serve):
    model = ScriptedModel(
        lambda request: ToolCall("deliver", {"text": request.turns[-1].text}), "Done."
    )
    client = serve(Agent("shop", model, [deliver.as_tool()]), deliver)
    assert complete_chat(client, "shop", "letter") == "Done."
    assert complete_chat(client, "shop", "parcel") == WAITING_NOTICE
    assert complete_chat(client, "deliver", "letter") == "Delivered."
    assert complete_chat(client, "deliver", "letter", "Delivered.", "letter") == "Delivered."
