"""`deps_factory`, and the instructions, tools and approval rules that depend on the `Context`."""

import asyncio
import threading
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from outlast import (
    Agent,
    AsyncRuntime,
    Context,
    Kit,
    OutlastError,
    Runtime,
    Tool,
    Toolset,
    UsageError,
    tool,
)
from outlast.testing import crash_test, evaluate, replay
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)

ANA = {"user": "ana"}


@pytest.fixture
def journal(tmp_path):
    """Nothing here depends on the database."""
    return str(tmp_path / "journal.db")


class Directory:
    """A user database whose roles a test changes."""

    def __init__(self, **roles):
        self.roles = roles
        self.lookup_count = 0

    def load_deps(self, metadata):
        self.lookup_count += 1
        return self.roles[metadata["user"]]


def is_staff(context):
    return context.deps == "staff"


def get_deps(context: Context) -> str:
    return str(context.deps)


def list_tool_names(agent):
    return [spec.name for spec in get_last_request(agent).tools]


def list_outputs(run):
    return [event.output for event in filter_events(run, "tool_finished")]


def assert_replays(runtime, agent, run_id="run"):
    Path("export.jsonl").write_bytes(runtime.export(run_id))
    replay(agent, "export.jsonl")


def test_a_runtime_without_deps_calls_the_factory(runtime, second_runtime):
    directory = Directory(ana="staff")
    call = create_tool_call("get_deps")
    agent = create_scripted_agent(
        *[call, "Done."] * 3, tools=[get_deps], deps_factory=directory.load_deps
    )
    runtime.run(agent, "Go", "run", deps="explicit", metadata=ANA)
    assert directory.lookup_count == 0
    run = second_runtime.get("run", agent)
    for role in "staff", "guest":
        directory.roles["ana"] = role
        run.send("Again")
        run.result()
    assert list_outputs(run) == ["explicit", "staff", "guest"]
    assert directory.lookup_count == 2
    fork = run.fork(0)
    fork.result()
    assert list_outputs(fork) == ["guest"]


def test_toolsets_get_deps_and_metadata_when_they_open(runtime):
    class Greeting(Toolset):
        @asynccontextmanager
        async def open(self, scope):
            tools = [tool(add, enabled=is_staff)]
            yield Kit(tools, f"{scope.metadata['user']} is {scope.deps}")

    async def load_deps(metadata):
        return "guest"

    agent = create_scripted_agent("Done.", tools=[Greeting()], deps_factory=load_deps)
    runtime.run(agent, "Go", metadata=ANA)
    assert (get_last_request(agent).instructions, list_tool_names(agent)) == ("ana is guest", [])


@pytest.mark.parametrize("explicit_deps", [None, "explicit"])
def test_other_agents_share_the_deps_unless_they_have_another_factory(runtime, explicit_deps):
    directory = Directory(ana="staff")
    received = {}

    def create_agent(name, *calls, **options):
        def record_deps(context):
            received[name] = context.deps
            return ""

        script = [*map(create_tool_call, calls), "Done."]
        return create_scripted_agent(*script, name=name, instructions=record_deps, **options)

    children = [
        create_agent("none"),
        create_agent("same", deps_factory=directory.load_deps),
        create_agent("other", deps_factory=lambda metadata: f"other {metadata['user']}"),
    ]
    script = [create_tool_call(child.name, prompt="Go") for child in children]
    script += [create_tool_call("transfer_to_next"), create_tool_call("transfer_to_last"), "Done."]

    def record_deps(name):
        return lambda context: received.setdefault(name, context.deps)

    last = Agent("last", instructions=record_deps("last"), deps_factory=lambda metadata: "own")
    agent = create_scripted_agent(
        *script,
        tools=[child.as_tool() for child in children],
        handoffs=[Agent("next", instructions=record_deps("next"), handoffs=[last])],
        deps_factory=directory.load_deps,
    )
    assert runtime.run(agent, "Go", "run", explicit_deps, metadata=ANA).output == "Done."
    shared = explicit_deps or "staff"
    expected = {"none": shared, "same": shared, "next": shared, "other": "other ana", "last": "own"}
    assert received == expected
    assert directory.lookup_count == (0 if explicit_deps else 1)


def test_only_a_change_is_journaled(runtime):
    directory = Directory(ana="staff")

    async def build_instructions(context):
        return f"You serve a {context.deps}."

    helper = Agent("helper").as_tool(enabled=is_staff)
    agent = create_scripted_agent(
        *["Done."] * 3,
        instructions=build_instructions,
        tools=[tool(add, enabled=is_staff), helper, get_deps, tool(add, name="off", enabled=False)],
        deps_factory=directory.load_deps,
    )
    for role in "staff", "staff", "guest":
        directory.roles["ana"] = role
        run = runtime.send(agent, "Go", "run", metadata=ANA)
        run.result()
    setups = [event.setup for event in filter_events(run, "agent_set")]
    assert [(setup.instructions, [spec.name for spec in setup.tools]) for setup in setups] == [
        ("You serve a staff.", ["add", "helper", "get_deps"]),
        ("You serve a guest.", ["get_deps"]),
    ]
    assert list_tool_names(agent) == ["get_deps"]
    assert_replays(runtime, agent)
    directory.roles["ana"] = "stranger"
    with pytest.raises(AssertionError, match="stranger"):
        replay(agent, "export.jsonl")


def test_a_message_during_a_call_is_evaluated_too(runtime):
    directory = Directory(ana="staff")
    blocker = BlockingTool()
    messages = []

    def build_instructions(context):
        messages.append(context.history[-1].text if context.history[-1].from_person else None)
        return context.deps

    agent = create_scripted_agent(
        create_tool_call("hold"),
        create_tool_call("add", a=1, b=2),
        "Done.",
        instructions=build_instructions,
        tools=[blocker.tool, tool(add, enabled=is_staff)],
        deps_factory=directory.load_deps,
    )
    run = runtime.start(agent, "First", "run", metadata=ANA)
    blocker.wait()
    directory.roles["ana"] = "guest"
    run.send("Second")
    blocker.opened.set()
    run.result()
    assert messages == ["First", "Second"]
    assert (get_last_request(agent).instructions, list_tool_names(agent)) == ("guest", ["hold"])
    assert "no tool named 'add'" in list_outputs(run)[-1]
    assert_replays(runtime, agent)


@pytest.mark.parametrize("order", ["pending", "message first", "during another call"])
def test_an_approved_call_of_a_disabled_tool_does_not_run(runtime, order):
    directory = Directory(ana="staff")
    blocker = BlockingTool()
    refunds = []

    @tool(approval=True, enabled=is_staff)
    def refund(dollars: int) -> None:
        refunds.append(dollars)

    agent = create_scripted_agent(
        [create_tool_call("refund", dollars=5), create_tool_call("hold")],
        "Done.",
        tools=[refund, blocker.tool],
        deps_factory=directory.load_deps,
    )
    run = runtime.start(agent, "Go", "run", metadata=ANA)
    blocker.wait()
    if order != "during another call":
        blocker.opened.set()
        run.result()
    directory.roles["ana"] = "guest"
    if order == "message first":
        run.send("Well?")
        run.result()
    run.approve(run.state().pending[0].call_id, {"dollars": 6})
    blocker.opened.set()
    assert run.result().output == "Done."
    assert refunds == []
    assert "no tool named 'refund'" in list_call_results(get_last_request(agent))[0].text
    assert_replays(runtime, agent)


def test_disabling_a_waiting_sub_agent_cancels_its_run(runtime):
    directory = Directory(ana="staff")
    child = create_scripted_agent(
        create_tool_call("add", a=1, b=2), "3", name="child", tools=[tool(add, approval=True)]
    )
    agent = create_scripted_agent(
        create_tool_call("child", prompt="Add"),
        "Done.",
        tools=[child.as_tool(enabled=is_staff)],
        deps_factory=directory.load_deps,
    )
    run = runtime.start(agent, "Go", "run", metadata=ANA)
    (pending,) = run.result().pending
    directory.roles["ana"] = "guest"
    run.approve(pending.call_id)
    assert run.result().output == "Done."
    assert runtime.get(pending.run_id).status == "cancelled"
    assert filter_events(runtime.get(pending.run_id), "tool_started") == []
    assert_replays(runtime, agent)


def test_a_tool_class_can_define_enabled_as_a_method(runtime):
    class Door(Tool):
        def __init__(self, name):
            self.name = name

        def enabled(self, context):
            return self.name == context.metadata["user"]

        def run(self) -> None: ...

    agent = create_scripted_agent("Done.", tools=[Door("ben"), Door("ana"), Door("cai")])
    runtime.run(agent, "Go", metadata=ANA)
    assert list_tool_names(agent) == ["ana"]


async def check_annotated(who: Context, /):
    return who.deps == "guest"


def check_annotated_with_argument(dollars, who: Context):
    return (dollars, who.deps) == (5, "guest")


def check_dict_named_context(context: dict):
    return context["dollars"] == 5


def test_an_approval_rule_gets_the_context_and_the_arguments(runtime):
    def refund(dollars: int, note: str = "") -> None: ...

    def annotate(context: str) -> None: ...

    rules = [
        lambda context: context.deps == "guest" and context.call_id.startswith("call_"),
        lambda ctx: ctx.metadata == ANA,
        lambda context, dollars: (dollars, context.deps) == (5, "guest"),
        lambda arguments, context: (arguments["dollars"], context.deps) == (5, "guest"),
        lambda context, **arguments: arguments == {"dollars": 5, "note": ""},
        check_annotated,
        check_annotated_with_argument,
        lambda arguments: arguments == {"dollars": 5, "note": ""},
        check_dict_named_context,
        lambda dollars, ctx="bound": ctx == "bound",
        lambda **arguments: arguments == {"dollars": 5, "note": ""},
        lambda *values: values == ({"dollars": 5, "note": ""},),
    ]
    tools = [tool(refund, name=f"t{index}", approval=rule) for index, rule in enumerate(rules)]
    calls = [create_tool_call(item.name, dollars=5) for item in tools]
    tools.append(tool(annotate, approval=lambda context: context == "text"))
    calls.append(create_tool_call("annotate", context="text"))
    tools.append(tool(refund, approval=is_staff))
    agent = create_scripted_agent([*calls, create_tool_call("refund", dollars=5)], tools=tools)
    result = runtime.run(agent, "Go", deps="guest", metadata=ANA)
    assert [(item.name, item.rule_error) for item in result.pending] == [
        (call.name, "") for call in calls
    ]


@pytest.mark.parametrize(
    ("parameter", "role"),
    [
        ("deps_factory", "the deps_factory of agent 'agent'"),
        ("instructions", "the instructions function of agent 'agent'"),
        ("enabled", "the enabled function of tool 'add'"),
    ],
)
def test_a_function_that_raises_leaves_the_run_resumable(runtime, parameter, role):
    errors = []

    def query_database(argument):
        if errors:
            raise errors.pop()
        return "text"

    options = {parameter: query_database}
    tools = [tool(add, approval=True, enabled=options.pop("enabled", True))]
    agent = create_scripted_agent(create_tool_call("add", a=1, b=2), "3", tools=tools, **options)
    message = f"Function query_database, {role}, raised ConnectionError: down"
    errors.append(ConnectionError("down"))
    with pytest.raises(OutlastError, match=message):
        runtime.run(agent, "Go", "run")
    run = runtime.resume(agent, "run")
    (pending,) = run.result().pending
    errors.append(ConnectionError("down"))
    run.approve(pending.call_id)
    with pytest.raises(OutlastError, match=message):
        run.result()
    assert runtime.resume(agent, "run").result().output == "3"
    assert list_outputs(run) == ["3"]
    assert_replays(runtime, agent)


def test_invalid_definitions_are_rejected(runtime):
    with pytest.raises(UsageError, match="deps_factory must be a function"):
        Agent("agent", deps_factory={"user": "ana"})
    with pytest.raises(UsageError, match="enabled must be a bool or a function"):
        Agent("agent", tools=[tool(add, enabled="no")])
    with pytest.raises(OutlastError, match="must return a str, got NoneType"):
        runtime.run(create_scripted_agent("Done.", instructions=lambda context: None), "Go")


async def test_blocking_functions_leave_the_event_loop_free():
    loop = asyncio.get_running_loop()

    def wait_for_loop(argument):
        has_run = threading.Event()
        loop.call_soon_threadsafe(has_run.set)
        assert has_run.wait(60)
        return "text"

    agent = create_scripted_agent(
        "Done.",
        instructions=wait_for_loop,
        tools=[tool(add, enabled=wait_for_loop)],
        deps_factory=wait_for_loop,
    )
    async with AsyncRuntime() as runtime:
        assert (await runtime.run(agent, "Go")).output == "Done."


@pytest.mark.exhaustive
def test_crash_test_and_evaluate_take_metadata():
    agent = create_scripted_agent(
        create_tool_call("get_deps"),
        lambda request: list_call_results(request)[0].text,
        tools=[tool(get_deps, enabled=is_staff)],
        deps_factory=Directory(ana="staff", ben="guest").load_deps,
    )
    assert crash_test(agent, "Go", metadata=ANA).ok
    cases = [{"prompt": "Go", "contains": "staff"}]
    assert evaluate(agent, cases, metadata=ANA).ok
    assert not evaluate(agent, cases, metadata={"user": "ben"}).ok
    with Runtime() as runtime:
        assert [info.metadata["user"] for info in runtime.list()] == ["ben", "ana"]
