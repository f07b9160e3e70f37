"""`tool_search`: deferred tools in real runs, and the ranking of search results."""

import json
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

import pytest

from outlast import (
    Agent,
    Kit,
    Middleware,
    Runtime,
    Tool,
    ToolCall,
    Toolset,
    UsageError,
    Verdict,
    check_call,
    check_prompt,
    tool,
)
from outlast.core.deferred_tools import complete_with_dispatcher
from outlast.core.events import ToolCallDelta
from outlast.core.messages import ModelTurn, Reply, Request, ToolSpec, UserTurn
from outlast.testing import ScriptedModel, crash_test, replay
from outlast.tools import tool_search
from outlast.tools.deferred_search import find_tools
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)


def refund_order(order_id: int) -> str:
    """Pay the price of an order back."""
    return f"Refunded {order_id}"


def get_forecast(city: str, unit: Literal["celsius", "kelvin"] = "celsius") -> str:
    """Look up tomorrow's weather."""
    return f"Sunny in {city}"


def search_for(query):
    return create_tool_call("search_tools", query=query)


def dispatch(name, /, **arguments):
    return create_tool_call("call_tool", name=name, arguments=arguments)


def list_result_texts(agent):
    return [result.text for result in list_call_results(get_last_request(agent))]


@pytest.fixture
def runtime():
    with Runtime() as runtime:
        yield runtime


def test_the_model_finds_and_calls_a_tool_that_no_request_lists(runtime):
    script = search_for("weather"), dispatch("get_forecast", city="Lima"), "Sunny."
    agent = create_scripted_agent(*script, tools=[add, tool_search([refund_order, get_forecast])])
    run = runtime.start(agent, "Go")
    assert run.result().output == "Sunny."
    for request in agent.model.requests:
        assert [spec.name for spec in request.tools] == ["add", "search_tools", "call_tool"]
    definition, forecast = list_result_texts(agent)
    assert json.loads(definition)["parameters"]["required"] == ["city"]
    assert forecast == "Sunny in Lima"
    finished_names = [event.name for event in filter_events(run, "tool_finished")]
    assert finished_names == ["search_tools", "get_forecast"]
    sent_call = get_last_request(agent).turns[3].reply.tool_calls[0]
    assert (sent_call.name, sent_call.arguments) == (script[1].name, script[1].arguments)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (create_tool_call("refund_order", order_id=7), "Refunded 7"),
        (create_tool_call("call_tool", name="refund_order", order_id=7), "Refunded 7"),
        (ToolCall("call_tool", {"name": "refund_order", "arguments": '{"order_id": 7}'}), "ded 7"),
        (dispatch("add", a=1, b=2), "3"),
        (dispatch("refund_order", order_id="seven"), 'The schema: {"type":"object"'),
        (dispatch("refund"), "no tool named 'refund'. Similar names: refund_order."),
        (dispatch("call_tool"), "no tool named 'call_tool'"),
        (create_tool_call("refund"), "The tools are: add, search_tools, call_tool."),
        (create_tool_call("call_tool", name="refund_order", arguments=[7]), "invalid arguments"),
        (create_tool_call("call_tool", name=["refund_order"]), "invalid arguments"),
        (
            ToolCall("call_tool", {"name": "refund_order", "arguments": {"order_id": 7}, "dry": 1}),
            "invalid arguments",
        ),
        (ToolCall("call_tool", unreadable='{"name": "refund_order", "arguments": {"o'), "cut off"),
        (search_for("¿Qué tiempo hará mañana?"), "its definition: refund_order, get_forecast"),
        (search_for(""), "its definition: refund_order, get_forecast"),
    ],
)
def test_an_irregular_call_runs_or_gets_a_usable_error(runtime, call, expected):
    agent = create_scripted_agent(
        call, "Done.", tools=[add, tool_search([refund_order, get_forecast])]
    )
    runtime.run(agent, "Go")
    assert expected in list_result_texts(agent)[0]


def test_approvals_guardrails_and_middleware_see_the_real_call_after_a_restart():
    seen_calls = []

    class Recorder(Middleware):
        async def wrap_model_request(self, request, context, call_next):
            reply = await call_next(request)
            seen_calls.extend(("reply", call.name) for call in reply.tool_calls)
            return reply

        async def wrap_tool_call(self, call, context, call_next):
            seen_calls.append(("middleware", call.name))
            return await call_next(call)

    agent = create_scripted_agent(
        dispatch("refund_order", order_id=7),
        "Done.",
        tools=tool_search(tool(refund_order, approval=lambda order_id: order_id > 5)),
        guardrails=[check_call(lambda call: seen_calls.append(("guardrail", call.name)))],
        middleware=[Recorder()],
    )
    with Runtime() as runtime:
        (pending,) = runtime.run(agent, "Go", id="r").pending
    assert (pending.name, pending.arguments) == ("refund_order", {"order_id": 7})
    with Runtime() as runtime:
        run = runtime.get("r", agent)
        with pytest.raises(UsageError, match="'order_id' is a required"):
            run.approve(pending.call_id, {"order": 8})
        run.approve(pending.call_id, {"order_id": 8})
        assert run.result().output == "Done."
    assert list_result_texts(agent)[0].endswith("Refunded 8")
    assert set(seen_calls) == {(by, "refund_order") for by in ("reply", "guardrail", "middleware")}


def test_a_disabled_tool_is_neither_found_nor_called_and_the_tool_list_is_stable(runtime):
    deps = {"is_staff": False}
    calls = [search_for("refund_order"), dispatch("refund_order", order_id=7)]
    staff_tool = tool(refund_order, enabled=lambda context: context.deps["is_staff"])
    agent = create_scripted_agent(calls, "No.", calls, "Yes.", tools=tool_search([staff_tool]))
    runtime.send(agent, "Go", id="r", deps=deps).result()
    deps["is_staff"] = True
    runtime.send(agent, "Again", id="r", deps=deps).result()
    no_match, error, definition, result = list_result_texts(agent)
    assert no_match == "There are no more tools." and "no tool named" in error
    assert "order_id" in definition and result == "Refunded 7"
    assert agent.model.requests[0].tools == get_last_request(agent).tools


class GrowingToolset(Toolset):
    """It offers `get_forecast` from the second step."""

    @asynccontextmanager
    async def open(self, scope):
        async def refresh():
            return Kit([refund_order, get_forecast], "Be brief.") if scope.step == 1 else None

        yield Kit([refund_order], "Be brief.", refresh)


def test_toolsets_agents_and_nested_searches_share_one_search(runtime):
    helper = create_scripted_agent("Bonjour", name="translator", description="Translate text.")
    agent = create_scripted_agent(
        search_for(""),
        [dispatch("get_forecast", city="Lima"), dispatch("translator", prompt="Hello")],
        "Done.",
        tools=[tool_search([GrowingToolset(), tool_search([add])]), tool_search(helper.as_tool())],
    )
    result = runtime.run(agent, "Go")
    names, forecast, translation = list_result_texts(agent)
    assert names.endswith("refund_order, add, translator")
    assert (forecast, translation) == ("Sunny in Lima", "Bonjour")
    for request in agent.model.requests:
        assert [spec.name for spec in request.tools] == ["search_tools", "call_tool"]
        assert request.instructions == "Be brief."
    Path("run.jsonl").write_bytes(runtime.export(result.id))
    assert replay(agent, "run.jsonl", run_tools=["search_tools"]).output == "Done."


def test_the_search_tools_are_renamed_if_their_names_are_in_use(runtime):
    call = create_tool_call("call_tool_2", name="call_tool", arguments={"a": 1, "b": 2})
    agent = create_scripted_agent(call, "Done.", tools=tool_search([tool(add, name="call_tool")]))
    runtime.run(agent, "Go")
    assert list_result_texts(agent) == ["3"]


def test_replay_reports_a_changed_definition_and_a_fork_keeps_the_calls(runtime):
    script = search_for("weather"), dispatch("get_forecast", city="Lima"), "Sunny."
    agent = create_scripted_agent(*script, tools=tool_search([get_forecast, add]))
    run = runtime.start(agent, "Go")
    run.result()
    original_turns = get_last_request(agent).turns
    assert run.fork(2).result().output == "Sunny."
    assert get_last_request(agent).turns[3].reply == original_turns[3].reply
    Path("run.jsonl").write_bytes(runtime.export(run.id))
    assert replay(agent, "run.jsonl", run_tools=True).output == "Sunny."
    changed_tools = tool_search([get_forecast, tool(add, description="Sum.")])
    with pytest.raises(AssertionError, match="Sum"):
        replay(create_scripted_agent(tools=changed_tools), "run.jsonl")


def test_deferred_definitions_cause_no_compaction_and_a_tool_is_callable_after_one(runtime):
    def read_log() -> str:
        return "line " * 600

    schema = {"type": "object", "properties": {}}
    unused_tools = [Tool.from_schema(f"t{n}", "word " * 200, schema, dict) for n in range(50)]
    script = search_for("get_forecast"), *[dispatch("read_log")] * 8
    agent = create_scripted_agent(
        *script,
        dispatch("get_forecast", city="Lima"),
        "Sunny.",
        tools=tool_search([read_log, get_forecast, *unused_tools]),
        window=5000,
    )
    run = runtime.start(agent, "Go")
    run.result()
    assert filter_events(run, "compacted")[0].seq > filter_events(run, "model_replied")[3].seq
    assert list_result_texts(agent)[-1] == "Sunny in Lima"


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "refund_order"},
        {"guardrails": check_prompt(lambda text: Verdict("pass", required_tools=["refund_order"]))},
        {"tool_choice": "refund_order", "middleware": Middleware()},
    ],
)
def test_a_required_tool_is_defined_in_a_message_that_later_requests_repeat(runtime, options):
    call = dispatch("refund_order", order_id=7)
    agent = create_scripted_agent(call, "Done.", tools=tool_search([refund_order, add]), **options)
    runtime.run(agent, "Go")
    first, second = agent.model.requests
    assert first.required_tools == ("call_tool",) and not second.required_tools
    assert "order_id" in first.turns[0].text and second.turns[0].text == first.turns[0].text
    assert list_result_texts(agent) == ["Refunded 7"]


def test_a_crash_follows_the_policy_of_the_real_tool():
    script = [dispatch("refund_order", order_id=7), dispatch("add", a=1, b=2)], "Done."
    tools = tool_search([refund_order, tool(add, on_crash="retry")])
    report = crash_test(Agent("shop", ScriptedModel(*script), tools), "Go")
    assert (report.repeated, report.in_doubt) == (["add"], ["refund_order"])
    assert not report.unfinished


def test_a_wrapped_tool_is_visible_to_the_code_that_inspects_an_agent():
    final_tool = tool(add, final=True)
    assert final_tool in Agent("a", tools=[tool_search([tool_search([final_tool])])]).all_tools


@pytest.mark.parametrize(
    ("tools", "message"), [([], "at least one"), ([3], "got 3"), ([Agent("a")], "as_tool")]
)
def test_invalid_members_are_refused(tools, message):
    with pytest.raises(UsageError, match=message):
        tool_search(tools)


class ChunkedModel(ScriptedModel):
    def __init__(self, text, chunk_length):
        self.text, self.chunk_length = text, chunk_length

    async def complete(self, request, emit=None):
        call = ToolCall("call_tool", json.loads(self.text))
        for start in range(0, len(self.text), self.chunk_length):
            chunk = self.text[start : start + self.chunk_length]
            emit(ToolCallDelta(call.call_id, call.name, chunk))
        return Reply(tool_calls=[call])


@pytest.mark.parametrize("chunk_length", [1, 2, 3, 1000])
@pytest.mark.parametrize("sort_keys", [False, True])
async def test_the_deltas_of_a_call_are_those_of_the_real_tool(chunk_length, sort_keys):
    arguments = {"text": 'a "}" \\', "nested": {"é": ["{"]}}
    text = json.dumps({"name": "save", "arguments": arguments}, sort_keys=sort_keys)
    request = Request(
        [UserTurn("Go"), ModelTurn(Reply("Yes?")), UserTurn("Go")],
        tools=[ToolSpec("call_tool", "", {}, "dispatcher")],
        deferred_tools=[ToolSpec("save", "", {}, "deferred")],
    )
    deltas = []
    reply = await complete_with_dispatcher(ChunkedModel(text, chunk_length), request, deltas.append)
    assert {(delta.call_id, delta.name) for delta in deltas} == {
        (reply.tool_calls[0].call_id, "save")
    }
    assert json.loads("".join(delta.text for delta in deltas)) == arguments
    assert (len(deltas) > 1) == (chunk_length < 1000 and not sort_keys)


SPECS = [
    tool(refund_order).spec,
    tool(get_forecast).spec,
    ToolSpec("listPullRequests", "", {}),
    ToolSpec("search", "Query the index.", {}),
    ToolSpec("mail.search_inbox", "Busca correos electrónicos.", {}),
    ToolSpec("fapiao", "为订单开具发票", {}),
    *(ToolSpec(f"table_{n}", "Export a table.", {}) for n in range(8)),
]


@pytest.mark.parametrize(
    ("query", "expected_names"),
    [
        ("refunding", ["refund_order"]),
        ("KELVIN", ["get_forecast"]),
        ("pull request", ["listPullRequests"]),
        ("correo electronico", ["mail.search_inbox"]),
        ("开发票", ["fapiao"]),
        ("`table_7`, mail.search_inbox.", ["table_7", "mail.search_inbox"]),
        ("search", ["search", "mail.search_inbox"]),
        ("export with table_6", ["table_6", "table_0", "table_1", "table_2", "table_3"]),
        ("(*?", []),
    ],
)
def test_find_tools(query, expected_names):
    assert [spec.name for spec in find_tools(query, SPECS)] == expected_names
