import asyncio
import dataclasses
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from outlast import (
    Agent,
    Kit,
    ModelError,
    Runtime,
    Toolset,
    UsageError,
    Verdict,
    ask_user,
    check_answer,
    check_call,
    check_prompt,
    tool,
)
from outlast.assistant import assistant
from outlast.testing import ScriptedModel, replay
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
)


@pytest.fixture
def runtime():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture
def export_run(runtime):
    def export(run):
        if hasattr(run, "outcome"):
            run.outcome()
        (file := Path(f"{run.id}.jsonl")).write_bytes(runtime.export(run.id))
        return file

    return export


def get_difference(agent, file, **options):
    with pytest.raises(AssertionError) as raised:
        replay(agent, file, **options)
    return str(raised.value).removeprefix(f"{file}: ")


def create_adder_agent(**options):
    options = {"tools": [add], "instructions": "Be brief.\nUse tools."} | options
    return create_scripted_agent(
        create_tool_call("add", a=1, b=2), create_tool_call("add", a=3, b=4), "7", **options
    )


def test_replay_needs_no_model_and_does_not_modify_the_journal(runtime, export_run, fake_provider):
    fake_provider.script = create_tool_call("add", a=1, b=2), "3"
    original = runtime.run(agent := Agent("agent", tools=[add]), "Add")
    file, request_count = export_run(original), len(fake_provider.requests)
    assert replay(agent, file) == replay(str(file), agent) == original
    assert replay(dataclasses.replace(agent, model="anthropic/needs-a-key"), file) == original
    assert (len(fake_provider.requests), len(runtime.list())) == (request_count, 1)


def test_tools_run_only_if_listed_in_run_tools(export_run):
    sent = []

    def send(text: str):
        sent.append(text)

    agent = create_scripted_agent(
        [create_tool_call("add", a=1, b=2), create_tool_call("send", text="x")],
        "ok",
        tools=[add, send],
    )
    file = export_run(agent.run("Go"))
    replay(agent, file)
    replay(agent, file, run_tools=["add"])
    assert sent == ["x"]
    replay(agent, file, run_tools=True)
    assert sent == ["x", "x"]
    with pytest.raises(UsageError, match="has no tool 'ad'"):
        replay(agent, file, run_tools="ad")


def test_a_changed_result_is_reported_with_its_step(export_run):
    def faulty(a: int, b: int) -> int:
        """Add two numbers."""
        return min(a + b, 5)

    file = export_run(create_adder_agent().run("Add"))
    assert get_difference(
        create_adder_agent(tools=[tool(faulty, name="add")]), file, run_tools=True
    ) == ("agent 'agent' differs at step 2: the result of add (- recorded, + today)\n- 7\n+ 5")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"instructions": "Be brief.\nGuess."}, "step 1: the instructions"),
        ({"instructions": "Be brief."}, "- Use tools."),
        ({"tools": []}, "step 1: the tools (- recorded, + today)\n- add"),
        ({"tools": [add, ask_user]}, "+ ask_user"),
        ({"tools": [tool(add, description="Sum.")]}, '+  "description": "Sum."'),
        ({"tools": [tool(add, approval=lambda a: a > 2)]}, "step 2: the need for approval"),
        ({"max_steps": 2}, "step 3: the request"),
        ({"guardrails": [check_answer(lambda text: "No")]}, "step 3: the verdict of <lambda>"),
        ({"guardrails": [check_prompt(lambda text: 1 / 0)]}, "step 1: today's agent fails"),
        ({"name": "other"}, "the record is of 'agent'"),
    ],
)
def test_a_changed_agent_is_detected(export_run, options, expected):
    assert expected in get_difference(
        create_adder_agent(**options), export_run(create_adder_agent().run("Add"))
    )


def test_a_difference_deep_in_a_long_text_is_short(export_run):
    text = "word " * 20_000
    file = export_run(create_adder_agent(instructions=f"{text}old {text}").run("Add"))
    message = get_difference(create_adder_agent(instructions=f"{text}new {text}"), file)
    assert len(message) < 500
    assert "word old word" in message
    assert "word new word" in message


def test_guardrails_are_executed_again(export_run):
    def create_guarded_agent(limit):
        def small(call):
            return call.arguments["a"] < limit or Verdict("stop", "Too large.")

        return create_adder_agent(guardrails=[check_call(small)])

    file = export_run(create_guarded_agent(2).run("Add"))
    assert replay(create_guarded_agent(2), file).status == "stopped"
    assert "step 2: the verdict of small" in get_difference(create_guarded_agent(9), file)
    assert "step 1: the verdict of small" in get_difference(create_adder_agent(), file)


def test_typed_output(export_run):
    @dataclasses.dataclass
    class Sum:
        value: int
        limit = 9

        def __post_init__(self):
            if self.value > self.limit:
                raise ValueError("too large")

    script = (
        create_tool_call("final_answer", value="many"),
        create_tool_call("final_answer", value=3),
    )
    file = export_run((agent := create_scripted_agent(*script, output_type=Sum)).run("Add"))
    assert replay(agent, file).output == Sum(3)
    assert "the answer's type" in get_difference(
        dataclasses.replace(agent, output_type=list[int]), file
    )
    Sum.limit = 2
    assert "step 2: the answer (" in get_difference(agent, file)


def test_a_conversation_with_decisions(runtime, export_run):
    calls = [
        create_tool_call("add", a=1, b=2),
        create_tool_call("add", a=3, b=4),
        create_tool_call("ask_user", question="Well?"),
    ]
    tools = [tool(add, approval=True), ask_user]
    run = runtime.start(agent := create_scripted_agent(calls, "first", "second", tools=tools), "Go")
    one, two, question = (pending.call_id for pending in run.result().pending)
    assert replay(agent, export_run(run)).status == "waiting"
    run.deny(one, "No")
    run.approve(two, {"a": 5, "b": 5})
    run.answer(question, "Fine")
    run.result()
    run.add_system_message("By the way")
    run.send("Again", model=ScriptedModel("", "", "from another model"))
    assert replay(agent, file := export_run(run), run_tools=True).output == "from another model"
    assert "the need for approval" in get_difference(
        dataclasses.replace(agent, tools=[add, ask_user]), file
    )


@pytest.mark.parametrize("during", ["reply", "call", "check"])
def test_a_message_sent_during_a_step(runtime, export_run, during):
    blocker = BlockingTool()
    slow = lambda request: asyncio.to_thread(blocker.hold)  # noqa: E731
    first = {"reply": slow, "call": create_tool_call("hold"), "check": "early"}[during]
    checks = [check_answer(lambda text: bool(blocker.hold()))] if during == "check" else []
    agent = create_scripted_agent(first, "late", tools=[blocker.tool], guardrails=checks)
    run = runtime.start(agent, "Go")
    blocker.wait()
    run.send("One more thing")
    blocker.opened.set()
    assert replay(agent, export_run(run)).output == "late"


def test_a_message_sent_during_the_first_request_of_a_turn(runtime, export_run):
    blocker, passing = BlockingTool(), check_prompt(lambda text: None)
    script = "first", lambda request: asyncio.to_thread(blocker.hold), "late"
    run = runtime.start(agent := create_scripted_agent(*script, guardrails=[passing]), "Go")
    run.result()
    run.send("Again")
    blocker.wait()
    run.send("One more thing")
    blocker.opened.set()
    assert replay(agent, export_run(run)).output == "late"


def test_a_crash_a_cancellation_and_a_failure(runtime, export_run):
    blocker, errors = BlockingTool(), [ModelError("down")]
    script = (
        create_tool_call("hold"),
        create_tool_call("hold"),
        lambda request: errors.pop() if errors else "done",
    )
    agent = create_scripted_agent(*script, tools=[blocker.tool])
    crashing_runtime = Runtime()
    run = crashing_runtime.start(agent, "Go")
    blocker.wait()
    crashing_runtime.close(wait=False)
    assert replay(agent, export_run(runtime.get(run.id))).status == "interrupted"
    blocker.entered = threading.Event()
    run = runtime.resume(agent, run.id)
    blocker.wait()
    run.cancel()
    assert replay(agent, export_run(run)).status == "cancelled"
    assert replay(agent, export_run(runtime.resume(agent, run.id))).status == "failed"
    assert replay(agent, export_run(runtime.resume(agent, run.id)), run_tools=True).output == "done"
    assert blocker.calls == 2
    blocker.opened.set()


def test_parallel_calls_with_retries(export_run):
    tried = set()

    @tool(retries=1)
    def flaky(n: int):
        if n not in tried:
            tried.add(n)
            raise OSError("once")
        return n

    agent = create_scripted_agent(
        [create_tool_call("flaky", n=n) for n in range(20)], "done", tools=[flaky]
    )
    assert replay(agent, export_run(agent.run("Go")), run_tools=True).output == "done"


def test_sub_agents_and_a_handoff(runtime, export_run):
    def create_root_agent(rules="Add.", closing="Close."):
        options = {"name": "worker", "tools": [tool(add, approval=True)], "instructions": rules}
        worker = create_scripted_agent(create_tool_call("add", a=1, b=2), "3", **options)
        closer = create_scripted_agent("", "", "closed", name="closer", instructions=closing)
        tasks = [create_tool_call("worker", prompt="a"), create_tool_call("worker", prompt="b")]
        return create_scripted_agent(
            tasks,
            create_tool_call("transfer_to_closer"),
            tools=[worker.as_tool()],
            handoffs=[closer],
        )

    run = runtime.start(create_root_agent(), "Go")
    while pending := run.result().pending:
        run.approve(pending[0].call_id)
    assert replay(create_root_agent(), file := export_run(run), run_tools=True) == run.result()
    assert get_difference(create_root_agent(rules="No."), file).startswith(
        "sub-agent 'worker' differs at step 1"
    )
    assert get_difference(create_root_agent(closing="No."), file).startswith(
        "agent 'closer' differs at step 3"
    )


def test_sub_agents_stop_at_their_share_of_the_budget(runtime, export_run):
    busy = create_scripted_agent(
        lambda request: create_tool_call("add", a=1, b=2), name="busy", tools=[add]
    )
    tasks = [create_tool_call("busy", prompt="Add"), create_tool_call("busy", prompt="Add more")]
    root_agent = create_scripted_agent(tasks, tools=[busy.as_tool()], max_tokens=600)
    (run := runtime.start(root_agent, "Go")).result()
    assert [child.status for child in runtime.list(parent=run.id)] == ["stopped"] * 2
    assert replay(root_agent, export_run(run)).status == "stopped"


def test_compaction_and_an_overflow(runtime, export_run):
    steps, errors = iter(range(25)), [ModelError("too long", "overflow")]

    def reply(request):
        if not request.tools:
            return "A summary."
        if len(request.turns) > 6 and errors:
            return errors.pop()
        n = next(steps, None)
        return "done" if n is None else create_tool_call("echo", text=f"{n} " * 200)

    def echo(text: str):
        return text * 4

    run = runtime.start(agent := create_scripted_agent(reply, tools=[echo], window=4000), "Go")
    assert replay(agent, export_run(run), run_tools=True).output == "done"
    assert {bool(event.summary) for event in filter_events(run, "compacted")} == {True, False}


def test_a_fork_is_replayed_from_where_it_began(runtime, export_run):
    source = create_adder_agent(instructions="Old.").run("Add")
    run = runtime.get(source.id, agent := create_adder_agent())
    assert replay(agent, export_run(run.fork(1, "Go on")), run_tools=True).output == "7"
    assert replay(agent, export_run(run.fork(0, "Other", instructions="Own."))).output == "7"
    assert "step 2: the instructions" in get_difference(
        create_adder_agent(instructions="x"), export_run(run.fork(1))
    )


class DateToolset(Toolset):
    def __init__(self, text):
        self.text = text

    @asynccontextmanager
    async def open(self, scope):
        await scope.note("opened", self.text)
        yield Kit([add], self.text)


@pytest.mark.parametrize("agent_instructions", ["", "First.\n\nSecond."])
def test_a_toolsets_instructions_may_change_and_the_agents_own_may_not(
    export_run, agent_instructions
):
    file = export_run(
        create_adder_agent(
            tools=[DateToolset("Today is Monday.\n\nIn /a")], instructions=agent_instructions
        ).run("Add")
    )
    for text in ("Today is Tuesday.\n\nIn /b/c\n\nMore", "12:30"):
        replay(create_adder_agent(tools=[DateToolset(text)], instructions=agent_instructions), file)
    current_agent = create_adder_agent(
        tools=[DateToolset("Today is Tuesday.")], instructions="First."
    )
    assert "the instructions" in get_difference(current_agent, file)


def test_replaying_the_assistant_does_not_modify_its_files(export_run, tmp_path):
    model = ScriptedModel(create_tool_call("write_file", path="a.txt", content="old"), "Written.")
    file = export_run(assistant(tmp_path, model=model).run("Write"))
    (tmp_path / "a.txt").write_text("mine")
    (tmp_path / "AGENTS.md").write_text("New rules.\n\nMany.")
    assert replay(assistant(tmp_path), file).output == "Written."
    assert replay(assistant(), file, run_tools=True).output == "Written."
    assert (tmp_path / "a.txt").read_text() == "mine"


def test_an_export_with_a_bom_crlf_and_blank_lines_is_accepted(export_run):
    file = export_run(create_adder_agent().run("Add"))
    lines = file.read_bytes().splitlines()
    file.write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines))
    assert replay(create_adder_agent(), file).output == "7"
    file.write_bytes(b"\n".join([*lines[:3], b"{", *lines[3:]]))
    with pytest.raises(UsageError, match="line 4"):
        replay(create_adder_agent(), file)
    with pytest.raises(UsageError, match="requires an Agent"):
        replay(file, file)
