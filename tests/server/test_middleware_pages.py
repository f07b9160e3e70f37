"""What the server shows of middleware, replaced answers and child runs."""

import asyncio
import copy
import re

import pytest
from playwright.sync_api import expect

from outlast import Agent, Context, Middleware, ToolCall, Verdict, check_answer, tool
from tests.server.test_guarded_streaming import stream_answer
from tests.server.test_pages import locate_answers, open_page, send_message
from tests.support.agents import add, create_scripted_agent, create_tool_call

mask_digits = check_answer(lambda answer: Verdict("replace", answer.replace("4111", "####")))


class Rewriter(Middleware):
    async def wrap_model_request(self, request, context, call_next):
        turns = [copy.replace(request.turns[0], text="Rewritten"), *request.turns[1:]]
        return await call_next(copy.replace(request, turns=turns))

    async def wrap_tool_call(self, call, context, call_next):
        return await call_next(copy.replace(call, arguments={"prompts": ["left", "right"]}))


@pytest.mark.parametrize(
    "agent",
    [
        create_scripted_agent("Card 4111", guardrails=[mask_digits]),
        create_scripted_agent(
            create_tool_call("show"), tools=[tool(lambda: "Card ####", name="show", final=True)]
        ),
    ],
)
def test_completion_streams_only_the_accepted_answer(serve, agent):
    assert stream_answer(serve(agent), agent) == "Card ####"


def test_request_route_shows_the_body_that_the_provider_received(serve, fake_provider):
    fake_provider.script = [ToolCall("missing"), "Done"]
    agent = Agent("a", fake_provider.model(), [add], middleware=[Rewriter()])
    client = serve(agent)
    stream_answer(client, agent)
    (run,) = client.get("/api/runs").json()["runs"]
    for step, sent in enumerate(fake_provider.requests, 1):
        body = client.get(f"/api/runs/{run['id']}/request", params={"step": step}).json()["body"]
        assert body["messages"] == sent["messages"]
        assert body["messages"][0]["content"] == "Rewritten"
    assert len(fake_provider.requests) == 2


@pytest.mark.exhaustive
def test_pages_show_child_runs_a_rewritten_call_and_a_replaced_answer(serve, page):
    script = create_tool_call("add", a=1, b=2), "Added"
    clerk = create_scripted_agent(*script, name="clerk", tools=[tool(add, approval=True)])
    echo = create_scripted_agent("Echoed", name="echo")

    async def delegate(prompts: list[str], context: Context) -> None:
        await asyncio.gather(*map(context.run_agent, [clerk, echo], prompts, strict=True))

    agent = create_scripted_agent(
        create_tool_call("delegate", prompts=[]),
        "Card 4111",
        tools=[delegate],
        middleware=[Rewriter()],
        guardrails=[mask_digits],
    )
    client = serve(agent)
    page.goto(client.link)
    send_message(page, "Go")
    page.get_by_role("button", name="Approve", exact=True).last.click()
    expect(locate_answers(page).last).to_have_text("Card ####")
    page.reload()
    expect(locate_answers(page)).to_have_text(["Card ####"])
    expect(page.locator(".card .gist").first).to_contain_text("left")
    open_page(page, client, f"runs/{page.url.rpartition('/')[2]}")
    for text in "Added", "Echoed", "Card 4111", "replaced the answer", "AnswerCard ####":
        expect(
            page.locator(".node", has_text=re.compile(text.replace("Card", ".*Card")))
        ).to_have_count(1)


def test_background_task_passes_through_middleware(serve):
    agent = create_scripted_agent(lambda request: request.turns[0].text, middleware=[Rewriter()])
    message = {"role": "user", "content": "### Task:\nGenerate a title <chat_history>"}
    response = serve(agent).post(
        "/v1/chat/completions", json={"model": "agent", "messages": [message]}
    )
    assert "Outlast-Run" not in response.headers
    assert response.json()["choices"][0]["message"]["content"] == "Rewritten"
