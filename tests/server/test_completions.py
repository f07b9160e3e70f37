import openai
import pytest

from outlast import Agent, check_answer, tool
from outlast.core.errors import ModelError
from outlast.core.events import TextDelta
from outlast.core.messages import Reply, ToolCall
from outlast.testing import ScriptedModel
from tests.server.support import PNG, TOKEN, PausingModel, build_upload
from tests.support.environment import wait_until

GREETING_MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def create_clients(serve, exit_stack):
    def connect_clients(agent):
        client = serve(agent)
        openai_client = exit_stack.enter_context(
            openai.OpenAI(base_url=f"{client.url}/v1", api_key=TOKEN)
        )
        assert [model.id for model in openai_client.models.list()] == [agent.name]
        assert openai_client.models.retrieve(agent.name).id == agent.name
        return client, openai_client.chat.completions.create

    return connect_clients


def join_chunk_text(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def test_conversation_continues_in_one_run(create_clients):
    client, create = create_clients(Agent("a", model := PausingModel("One", "Two |halves")))
    first = create(model="a", messages=GREETING_MESSAGES, temperature=0)
    assert first.choices[0].message.content == "One" and first.usage.total_tokens > 0
    chat = [
        *GREETING_MESSAGES,
        first.choices[0].message.to_dict(),
        {"role": "user", "content": "More"},
    ]
    stream = create(model="a", messages=chat, stream=True, stream_options={"include_usage": True})
    assert join_chunk_text([next(stream), next(stream)]) == "Two "
    model.resume_event.set()
    remaining_chunks = list(stream)
    assert (
        join_chunk_text(remaining_chunks) == "|halves"
        and remaining_chunks[-2].choices[0].finish_reason == "stop"
    )
    [run] = client.request_json("runs")["runs"]
    assert (
        first.usage.prompt_tokens + remaining_chunks[-1].usage.prompt_tokens == run["input_tokens"]
    )


def test_a_run_that_had_other_messages_is_not_continued(create_clients):
    client, create = create_clients(Agent("a", model := ScriptedModel(lambda request: "Yes")))
    create(model="a", messages=GREETING_MESSAGES)
    [run] = client.request_json("runs")["runs"]
    client.request_json(f"runs/{run['id']}/send", {"text": "Private"})
    client.wait_until_idle(run["id"])
    create(
        model="a",
        messages=[*GREETING_MESSAGES, {"role": "assistant", "content": "Yes"}, *GREETING_MESSAGES],
    )
    assert "Private" not in str(model.requests[-1].turns)


def test_retry_attaches_to_its_turn_after_a_restart(create_clients, exit_stack):
    agent = Agent("a", model := PausingModel("One", "|Two"))
    retry_headers = {"x-stainless-retry-count": "1"}
    client, create = create_clients(agent)
    for headers in ({}, retry_headers):
        assert (
            create(model="a", messages=GREETING_MESSAGES, extra_headers=headers)
            .choices[0]
            .message.content
            == "One"
        )
    chat = [*GREETING_MESSAGES, {"role": "assistant", "content": "One"}, *GREETING_MESSAGES]
    with pytest.raises(openai.APITimeoutError):
        create(model="a", messages=chat, timeout=0.3)  # the client makes three attempts
    wait_until(lambda: len(model.requests) == 2)
    exit_stack.close()
    model.resume_event.set()
    client, create = create_clients(agent)
    assert (
        create(model="a", messages=chat, extra_headers=retry_headers).choices[0].message.content
        == "|Two"
    )
    assert [run["steps"] for run in client.request_json("runs")["runs"]] == [2]
    for key in "xyx":
        create(model="a", messages=GREETING_MESSAGES, extra_headers={"Idempotency-Key": key})
    assert client.request_json("runs")["total"] == 3


def test_an_unknown_history_and_images_reach_the_model(create_clients):
    _, create = create_clients(Agent("a", model := ScriptedModel("Seen")))
    image = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{build_upload('', PNG)['data']}"},
    }
    create(
        model="a",
        messages=[{"role": "system", "content": "Be kind"}, {"role": "user", "content": [image]}],
    )
    [turn] = model.requests[0].turns
    assert "system: Be kind" in turn.text and turn.images[0].data == PNG
    image["image_url"]["url"] = "https://a.example/p.png"
    with pytest.raises(openai.BadRequestError, match="fetches no image"):
        create(model="a", messages=[{"role": "user", "content": [image]}])
    with pytest.raises(openai.NotFoundError, match="Name an agent"):
        create(model="other", messages=GREETING_MESSAGES)


def test_an_approval_is_answered_with_a_link(create_clients):
    risky = tool(lambda: "done", name="risky", approval=True)
    client, create = create_clients(
        Agent("a", ScriptedModel(Reply("First,", [ToolCall("risky")])), [risky])
    )
    text = join_chunk_text(create(model="a", messages=GREETING_MESSAGES, stream=True))
    link = f"{client.url}/#/chat/{client.request_json('runs')['runs'][0]['id']}"
    assert text == f"First,\n\nThe call of risky needs your approval: {link}"


def test_blocked_answer_is_not_streamed(create_clients):
    guardrail = check_answer(lambda answer: "secret" not in answer)
    _, create = create_clients(
        Agent("a", ScriptedModel("A secret", "Nothing"), guardrails=[guardrail])
    )
    assert join_chunk_text(create(model="a", messages=GREETING_MESSAGES, stream=True)) == "Nothing"


def test_failed_run_returns_an_error_and_is_not_retried(create_clients):
    client, create = create_clients(Agent("a", ScriptedModel(ModelError("No credit"))))
    with pytest.raises(openai.InternalServerError, match="No credit"):
        create(model="a", messages=GREETING_MESSAGES)
    assert client.request_json("runs")["total"] == 1
    with pytest.raises(openai.APIError, match="No credit"):
        list(create(model="a", messages=GREETING_MESSAGES, stream=True))


@pytest.mark.parametrize(
    ("streamed_text", "expected"),
    [("", "One two"), ("One ", "One two"), ("two", "two\n\nOne two")],
)
def test_stream_includes_a_reply_whose_deltas_were_missed(create_clients, streamed_text, expected):
    class LossyModel(ScriptedModel):
        async def complete(self, request, emit=None):
            reply = await super().complete(request)
            emit(TextDelta(streamed_text if reply.tool_calls else ""))
            return reply

    text, model = "", LossyModel(Reply("One two", [ToolCall("look")]), "Done")
    look = tool(lambda: wait_until(lambda: "One two" in text), name="look")
    _, create = create_clients(Agent("a", model, [look]))
    for chunk in create(model="a", messages=GREETING_MESSAGES, stream=True):
        text += chunk.choices[0].delta.content or ""
    assert text == f"{expected}\n\nDone"
