"""Conversations go in and come out as Chat Completions messages."""

import base64
import json
import re
from pathlib import Path

import pytest

from outlast import Agent, Image, Model, ToolResult, UsageError, Verdict, check_prompt, tool
from outlast.core.chat_messages import convert_to_turns
from outlast.models.chat_completions import build_chat_request, parse_messages
from outlast.testing import replay
from tests.models.sdk_types import validate_request
from tests.server.support import PNG
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
    summarize_turns,
)


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_calls(*ids, arguments='{"a": 1, "b": 2}'):
    function = {"name": "add", "arguments": arguments}
    calls = [{"id": id, "type": "function", "function": function} for id in ids]
    return create_message("assistant", None, tool_calls=calls)


def create_result(id, content="3"):
    return create_message("tool", content, tool_call_id=id)


def build_data_url(media_type, data):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def create_file_part(name, media_type, data):
    file_data = build_data_url(media_type, data)
    return {"type": "file", "file": {"filename": name, "file_data": file_data}}


GREETING = create_message("user", "Hi")
IMAGE_PART = {"type": "image_url", "image_url": {"url": build_data_url("image/png", PNG)}}
HISTORY = [
    create_message("system", "Answer in French."),
    create_message("user", [{"type": "text", "text": "Add these."}, IMAGE_PART]),
    create_calls("first", "second"),
    create_result("first"),
    create_result("second"),
    create_message("assistant", "Trois."),
]


def test_the_provider_receives_the_history_and_no_call_is_executed(runtime, fake_provider):
    fake_provider.script = [lambda request: "Oui."]
    executed = []
    add_tool = tool(lambda a=0, b=0: executed.append(a), name="add", description="Add.")
    agent = Agent("agent", instructions="Be brief.", tools=[add_tool])
    result = runtime.run(agent, "Sure?", history=HISTORY)
    (request,) = fake_provider.requests
    system, question, calls, *rest = request["messages"]
    assert system["content"] == "Be brief.\n\nAnswer in French."
    assert IMAGE_PART in question["content"]
    assert [call["id"] for call in calls["tool_calls"]] == ["first", "second"]
    assert [message["content"] for message in rest] == ["3", "3", "Trois.", "Sure?"]
    assert (executed, result.usage.total_tokens, runtime.list()[0].steps) == ([], 110, 1)


def test_messages_make_a_round_trip(runtime, second_runtime):
    def draw():
        """Draw."""
        return ToolResult("drawn", [Image(PNG)])

    pdf_part = create_file_part("a.pdf", "application/pdf", b"%PDF-1.4")
    history = [
        *HISTORY,
        create_message("developer", "Be kind."),
        create_message("user", [pdf_part]),
    ]
    agent = create_scripted_agent(create_tool_call("draw"), "done", tools=[draw])
    runtime.run(agent, "Draw.", id="first", history=history)
    messages = second_runtime.get("first").get_messages()
    assert messages[: len(history)] == history
    prompt, calls, result, images, answer = messages[len(history) :]
    assert (prompt, answer) == (
        create_message("user", "Draw."),
        create_message("assistant", "done"),
    )
    assert result == create_result(calls["tool_calls"][0]["id"], "drawn")
    assert images["content"][1] == IMAGE_PART
    validate_request("chat", {"model": "any", "messages": messages})
    copy = runtime.send(create_scripted_agent("ok"), "Hi", history=json.loads(json.dumps(messages)))
    copy.result()
    assert copy.get_messages() == [*messages, GREETING, create_message("assistant", "ok")]


def test_messages_are_neither_truncated_nor_compacted(runtime):
    def read():
        """Read."""
        return "x" * 50_000

    agent = create_scripted_agent(
        *[create_tool_call("read")] * 5, "done", tools=[read], window=4000
    )
    run = runtime.start(agent, "Read.")
    run.result()
    assert "compacted" in [event.type for event in run.history()]
    results = [item["content"] for item in run.get_messages() if item["role"] == "tool"]
    assert results == [read()] * 5


def test_the_messages_of_a_waiting_run_can_be_imported(runtime):
    call = create_tool_call("add", a=1, b=2)
    agent = create_scripted_agent(call, tools=[tool(add, approval=True)])
    runtime.send(agent, "Add.", id="chat").result()
    messages = runtime.send(agent, "Hello?", id="chat").get_messages()
    assert [item["role"] for item in messages] == ["user", "assistant", "tool", "user"]
    assert runtime.run(create_scripted_agent("ok"), "Hi", history=messages).output == "ok"


def test_a_blocked_message_is_not_exported(runtime):
    guardrail = check_prompt(lambda text: Verdict("stop", "No.") if text == "bad" else None)
    agent = create_scripted_agent("ok", guardrails=[guardrail])
    runtime.send(agent, "bad", id="chat").result()
    run = runtime.send(agent, "Hi", id="chat")
    run.result()
    assert run.get_messages() == [GREETING, create_message("assistant", "ok")]


def test_the_model_can_read_the_rest_of_a_long_imported_result(runtime):
    def read_middle(request):
        call_id = re.search(r'read_result\("(\w+)"', list_call_results(request)[0].text)[1]
        return create_tool_call("read_result", call_id=call_id, start=50_000)

    history = [GREETING, create_calls("a"), create_result("a", "x" * 50_000 + "KEY" + "y" * 50_000)]
    agent = create_scripted_agent(read_middle, "done")
    runtime.run(agent, "Go on.", history=history)
    truncated, continued = list_call_results(get_last_request(agent))
    assert "KEY" not in truncated.text and continued.text.startswith("KEY")


def test_reruns_forks_and_replays_keep_the_history(runtime):
    agent = create_scripted_agent("ok")
    for _ in range(2):
        run = runtime.start(agent, "Sure?", id="chat", history=HISTORY)
        assert run.result().output == "ok"
    with pytest.raises(UsageError, match="began with another history"):
        runtime.start(agent, "Sure?", id="chat", history=HISTORY[1:])
    run.fork(0, "Really?").result()
    assert summarize_turns(get_last_request(agent))[-2:] == ["Trois.", "Really?"]
    Path("run.jsonl").write_bytes(runtime.export("chat"))
    assert replay(agent, "run.jsonl").output == "ok"


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (["Hi"], r"\[1\].*must be a dict, got str"),
        ([{"content": "Hi"}], r"\[1\].*missing required field `role`"),
        ([create_message("robot", "Hi")], r"\[1\].*'robot'"),
        ([{"role": "user"}], r"\[1\].*requires content"),
        ([{"role": "assistant"}], r"\[1\].*requires content"),
        ([create_message("user", 7)], r"\[1\].*got `int`"),
        ([create_message("user", [{"type": "input_audio"}])], r"\[1\].*content\[0\].*input_audio"),
        ([create_message("system", [IMAGE_PART])], r"\[1\].*have files"),
        (
            [create_message("user", [{"type": "image_url", "image_url": {"url": "http://a/b"}}])],
            r"\[1\].*must be a base64 data: URL",
        ),
        ([create_message("tool", "3")], r"\[1\].*requires tool_call_id"),
        ([create_result("a")], r"\[1\].*'a' is not an unanswered call"),
        ([create_calls("a"), create_result("a"), create_result("a")], r"\[3\].*not an unanswered"),
        ([create_calls("a")], r"\[1\].*'a' has no result"),
        ([create_calls("a", "b"), create_result("a"), GREETING], r"\[1\].*'b' has no result"),
        ([create_calls("a", "a")], r"\[1\].*same id"),
        ([create_calls("a", arguments="{"), create_result("a")], r"\[1\].*a JSON object"),
        ([create_calls("a", arguments="[]"), create_result("a")], r"\[1\].*a JSON object"),
        ([create_message("user", "x" * 20_000_000)], r" exceeds 20,000,000 .* history\[1\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_history_is_named_by_its_index(messages, expected):
    with pytest.raises(UsageError, match=f"^history{expected}"):
        create_scripted_agent().run("Hi", history=[GREETING, *messages])


async def test_messages_as_sdks_and_local_servers_write_them():
    sdk_fields = {"refusal": None, "function_call": None, "annotations": [], "audio": None}
    text_file = create_file_part("a.txt", "text/plain", b"one")
    items = [
        create_message("user", [text_file], name="ana"),
        create_calls("0", "1", arguments="") | sdk_fields,
        create_result("1", [{"type": "text", "text": "second"}]),
        create_result("0", "first"),
        create_calls("0", arguments={"a": 1}),
        create_result("0"),
        create_message("assistant", None, tool_calls=None),
    ]
    _, turns = convert_to_turns(await parse_messages(items, "history"))
    prompt, first_calls, results, second_calls, _ = turns
    assert prompt.text == '<file name="a.txt">\none\n</file>'
    assert [result.text for result in results.results] == ["first", "second"]
    calls = first_calls.reply.tool_calls + second_calls.reply.tool_calls
    assert [(call.id, call.arguments) for call in calls] == [("0", {}), ("1", {}), ("", {"a": 1})]


@pytest.mark.parametrize(
    ("wire_format", "spec"),
    [("responses", "openai/gpt-5"), ("anthropic", "anthropic/claude"), ("gemini", "gemini/gemini")],
)
async def test_every_wire_format_accepts_a_history(wire_format, spec):
    request = await build_chat_request([*HISTORY, GREETING], "", [tool(add).spec])
    body = Model(spec).render(request)
    validate_request(wire_format, json.loads(body))
    assert b"Answer in French." in body


async def test_a_model_is_asked_with_messages(fake_provider):
    fake_provider.script = [lambda request: " ".join(item["role"] for item in request["messages"])]
    model = fake_provider.model()
    assert (await model.ask(HISTORY[:-1], [add])).text == "system user assistant tool tool"
    with pytest.raises(UsageError, match=r"messages\[1\] is invalid"):
        await model.ask([GREETING, create_result("a")])
    with pytest.raises(UsageError, match="no message with the role 'user'"):
        await model.ask(HISTORY[:1])
