"""A program's values, errors and limits."""

import asyncio
import enum
import json
import os
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pydantic
import pytest

from outlast import Context, Tool, ToolResult, UsageError, tool, workflow
from outlast.runtime.programs import monty
from outlast.testing import skip_time
from outlast.tools import code_mode, mcp, workspace
from tests.programs.support import create_agent, create_program_call, list_child_ids, run_program
from tests.support.agents import (
    BlockingTool,
    add,
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.support.environment import ROOT, wait_until


@dataclass
class Line:
    sku: str
    price: Decimal


class Order(pydantic.BaseModel):
    id: int = pydantic.Field(alias="orderId")
    placed: date
    lines: list[Line]


@dataclass
class Node:
    children: list[Node]


def find_order(id: int, mode: Literal["brief", "full"] = "brief") -> Order:
    """Find an order.

    Args:
        id: Its number.
    """
    return Order(orderId=id, placed=date(2027, 1, 9), lines=[Line("a", Decimal("1.50"))])


def list_interpreter_pids():
    """Return the ids of this process's interpreters that have not exited."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            pid, name, state, parent_pid = path.read_text().split()[:4]
            if name == "(monty)" and state != "Z" and int(parent_pid) == os.getpid():
                pids.append(int(pid))
    return pids


linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_only_the_output_enters_the_conversation(runtime):
    def get_record(index: int) -> dict:
        return {"index": index, "notes": "filler " * 50_000}

    code = """
        records = await asyncio.gather(*[get_record(index) for index in range(3)])
        print("length", len(records[2]["notes"]))
        {"sum": sum(record["index"] for record in records)}
    """
    agent = create_agent(code, tools=[get_record])
    assert runtime.run(agent, "Go").output == 'length 350000\n{"sum":3}'
    request = get_last_request(agent)
    assert [spec.name for spec in request.tools] == ["run_code"]
    assert "filler" not in repr(request.turns)


def test_results_are_data_and_strings_stay_strings():
    values = [
        "123", '{"a": 1}', "", None, 1.5, True, [1, None], Decimal("2.5"), date(2027, 1, 9),
        ToolResult("[1]"), enum.Enum("Size", ["small"]).small, (item for item in "ab"),
        float("inf"), find_order(7),
    ]  # fmt: skip
    code = f"print([await get(index) for index in range({len(values)})])"
    assert run_program(code, [tool(lambda index: values[index], name="get")]) == (
        """['123', '{"a": 1}', '', None, 1.5, True, [1, None], '2.5', '2027-01-09', '[1]', 1, """
        "['a', 'b'], inf, {'id': 7, 'placed': '2027-01-09', "
        "'lines': [{'sku': 'a', 'price': '1.50'}]}]"
    )


def test_the_model_sees_typed_signatures(runtime):
    def count_nodes(root: Node, limit: int | None = None) -> None: ...

    schema = {"properties": {"to": {"type": "string"}, "from": {"type": "string"}}}
    send = Tool.from_schema("mail.send", "Send.", schema | {"required": ["from"]}, dict)
    code = "[await mail_send('a', 'b'), await mail_send(from_='c')]"
    agent = create_agent(code, tools=[find_order, count_nodes, send])
    assert json.loads(runtime.run(agent, "Go").output) == [{"from": "a", "to": "b"}, {"from": "c"}]
    (spec,) = get_last_request(agent).tools
    for text in [
        "async def find_order(id: int, mode: Literal['brief', 'full'] = 'brief') -> Order:",
        '    """Find an order.\n    id: Its number."""',
        "class Order(TypedDict):\n    id: int\n    placed: str  # (format date)\n",
        "    lines: list[Line]\n",
        "limit: int | None = None) -> None:",
        "class Node(TypedDict):\n    children: list[Node]",
        "async def mail_send(from_: str, to: str = ...) -> Any:",
    ]:
        assert text in spec.description


def test_a_comprehension_may_shadow_a_built_in():
    code = "print([(id, type) for id, type in [(1, 2)]], type(1).__name__, sum([1, 2]))"
    assert run_program(code) == "[(1, 2)] int 3"


def test_gather_returns_exceptions_under_any_imported_name():
    code = """
        import asyncio as aio
        from asyncio import gather
        x = await gather(add(1), return_exceptions=True), await aio.gather(return_exceptions=True)
        print(isinstance(x[0][0], ValueError), x[1])
    """
    assert run_program(code, [add]) == "True []"


def test_a_program_continues_after_several_invalid_calls_in_one_gather():
    code = """
        try:
            await asyncio.gather(add(len, 1), add(1, 2, 3), add(5, 5))
        except TypeError as error:
            print("JSON" in str(error))
        print(await add(1, 2))
    """
    assert run_program(code, [add]).startswith("True\n3")


def test_errors_of_calls_can_be_caught():
    def fail() -> None:
        raise KeyError("missing")

    @tool(timeout=0.01)
    async def hang() -> None:
        await asyncio.Event().wait()

    code = """
        calls = fail(), hang(), add("x", 1), add(1, 2, 3), add(1, a=2), add(len, 1), add(1, 2)
        for result in await asyncio.gather(*calls, return_exceptions=True):
            print(repr(result)[:45])
    """
    assert run_program(code, [fail, hang, add]).splitlines() == [
        "RuntimeError(\"fail: KeyError: 'missing'\")",
        "TimeoutError('hang: the call timed out after ",
        "ValueError('add: invalid arguments. a: Expect",
        "TypeError('invalid arguments: add() takes 2 p",
        'TypeError("invalid arguments: add() got multi',
        'TypeError("invalid arguments: MontyStdTypePro',
        "3",
    ]


def test_an_error_names_its_line_and_the_calls_made():
    code = """
        def divide(number):
            return 1 / number
        print("started")
        divide(await add(2, -2))
    """
    assert run_program(code, [add]) == (
        "Error: ZeroDivisionError: division by zero\n"
        "  line 4: divide(await add(2, -2))\n"
        "  line 2: return 1 / number\n\n"
        "It printed:\nstarted\n\n"
        "Calls already made (1), which a new program would repeat:\n"
        "add(a=2, b=-2) -> 0"
    )


@pytest.mark.parametrize(
    ("code", "limits", "expected"),
    [
        ("x = 1\ndef f(:", {}, "line 2: def f(:"),
        ("x = 1\nawait asyncio.gather(add(1, 2), add(1))", {}, "line 2: await asyncio.gather("),
        ("await add(1, 2)\nawait asyncio.gather(add(len, 1))", {}, "JSON form\n  line 2: "),
        ("asyncio.create_task(add(1, 2))\nawait asyncio.sleep(0)", {}, "No tool was called."),
        ("x = [1]\nfor _ in range(22): x = [x, x]\nawait add(x, 1)", {}, "Pass less data."),
        ("x = [1]\nfor _ in range(22): x = [x, x]\nx", {}, "Pass less data."),
        ("await subtract(1, 2)", {}, "NameError: name 'subtract' is not defined\n  line 1"),
        ("open('/notes.txt')", {}, "PermissionError"),
        ("import socket", {}, "ModuleNotFoundError"),
        ("while True: pass", {"max_cpu_seconds": 0.05}, "time limit exceeded"),
        ("'a' * 10**9", {}, "MemoryError"),
        ("while True: await add(1, 1)", {"max_calls": 3}, "at most 3 calls"),
        ("await asyncio.sleep(601)", {}, "at most 600 seconds"),
        ("add(1, 2)\nprint('done')", {}, "Calls of add were never awaited, so they did not run."),
        ("async def main(): pass\nmain()", {}, "never awaited"),
        ("10**5000", {}, "value cannot be shown"),
        ("x = 1", {}, "The program printed and returned nothing."),
        ("print('a' * 99 + 'z')", {"max_output_length": 4}, "aa\n[… 97 characters left out …]\nz"),
    ],
)
def test_the_model_is_told_what_went_wrong(code, limits, expected):
    assert expected in run_program(code, [add], limits=limits)


def test_concurrency_is_bounded_and_started_calls_finish_after_an_error():
    active, finished, counts = set(), [], []
    barrier = asyncio.Barrier(3)

    async def work(index: int) -> None:
        active.add(index)
        counts.append(len(active))
        await barrier.wait()
        active.remove(index)

    code = "await asyncio.gather(*[work(index) for index in range(9)])\n'done'"
    assert run_program(code, [work], limits={"max_concurrency": 3}) == "done"
    assert (len(counts), max(counts)) == (9, 3)

    async def write(context: Context) -> str:
        await asyncio.sleep(0.05)
        finished.append(context.call_id)
        return "written"

    output = run_program("await asyncio.gather(write(), add(1))", [write, add])
    assert "write() -> written" in output and len(finished) == 1


def test_sleeps_are_durable_timers():
    code = """
        import time
        time.sleep(100)
        await asyncio.gather(asyncio.sleep(200), add(1, 2), asyncio.sleep(0))
    """
    with skip_time() as clock:
        start = clock.now
        assert run_program(code, [add]) == "[null,3,null]"
        assert (clock.now - start).total_seconds() >= 299


def test_a_short_sleep_does_not_replay_a_long_program(runtime):
    code = "await asyncio.gather(*[add(index, 1) for index in range(30)])\nawait asyncio.sleep(0.5)"
    run = runtime.start(create_agent(code, tools=[add]), "Go")
    assert run.result().status == "completed"
    event_types = [event.type for event in runtime.get(list_child_ids(run)[0]).history()]
    assert (event_types.count("step_scheduled"), event_types.count("run_resumed")) == (31, 0)


@linux
def test_a_crashed_interpreter_fails_only_its_call(runtime):
    blocking = BlockingTool()
    agent = create_agent("await hold()", "await add(1, 2)", tools=[blocking.tool, add])
    run = runtime.start(agent, "Go")
    blocking.wait()
    (pid,) = list_interpreter_pids()
    os.kill(pid, signal.SIGKILL)
    blocking.opened.set()
    assert run.result().output == "3"
    text = list_call_results(get_last_request(agent))[0].text
    assert "The interpreter crashed" in text and "hold() -> through" in text


@linux
def test_cancellation_stops_a_busy_interpreter(runtime):
    code = "await add(1, 2)\nwhile True: pass"
    run = runtime.start(create_agent(code, tools=[add], limits={"max_cpu_seconds": 900}), "Go")
    child_id = wait_until(lambda: list_child_ids(run))[0]
    wait_until(lambda: list_interpreter_pids() and runtime.get(child_id).state().step)
    run.cancel()
    assert run.result().status == runtime.get(child_id).status == "cancelled"
    wait_until(lambda: not list_interpreter_pids())


def test_agents_and_workflows_are_functions_and_final_tools_stay_direct(runtime):
    @workflow
    async def double(context, number: int) -> list[int]:
        return [await context.run_step(add, number, number)]

    writer = create_scripted_agent("42", name="writer")
    answer = create_tool_call("final_answer", sku="a", price="1")
    clerk = create_scripted_agent(answer, name="clerk", output_type=Line)

    @tool(final=True)
    def submit(text: str) -> str:
        return text

    agent = create_scripted_agent(
        create_program_call("print(repr(await writer('x')), await clerk('x'), await double(2))"),
        lambda request: create_tool_call("submit", text=list_call_results(request)[0].text),
        tools=code_mode([writer.as_tool(), clerk.as_tool(), double.as_tool(), submit]),
    )
    run = runtime.start(agent, "Go")
    assert run.result().output == "'42' {'sku': 'a', 'price': '1'} [4]"
    replies = [event.reply for event in run.history() if event.type == "model_replied"]
    assert run.result().usage.total_tokens > sum(reply.usage.total_tokens for reply in replies)
    description = get_last_request(agent).tools[0].description
    assert "clerk(prompt: str) -> Line" in description and "-> list[int]" in description


def test_an_mcp_server_gives_data_and_may_add_tools(runtime):
    first = """
        print(await add(1, 2) + 1, (await about_process(context="c"))["context"])
        try:
            await refuse()
        except RuntimeError as error:
            print(error)
        await announce_tool()
    """
    server = mcp(sys.executable, str(ROOT / "tests/support/mcp_server.py"))
    agent = create_agent(first, "await repeat_text(3)", tools=[server])
    assert runtime.run(agent, "Go").output == "aaa"
    request = get_last_request(agent)
    text = list_call_results(request)[0].text
    assert text.startswith("4 c\n") and "Not today." in text
    assert "Add with care." in request.instructions
    assert "async def add(a: int, b: int) -> int:" in request.tools[0].description


def test_a_workspace_is_that_of_the_agent(tmp_path):
    code = """
        await asyncio.gather(*[write_file(f"{name}.json", "[1]") for name in "ab"])
        await read_file("a.json")
    """
    (directory := tmp_path / "files").mkdir()
    assert "[1]" in run_program(code, [workspace(directory)])
    assert sorted(path.name for path in directory.glob("*.json")) == ["a.json", "b.json"]


@pytest.mark.parametrize(
    ("tools", "options", "message"),
    [
        ([add, add], {}, "two tools named 'add'"),
        ([3], {}, "must contain functions"),
        ([add], {"max_calls": 0}, "max_calls must be an int > 0"),
        ([add], {"max_call": 1}, "no option 'max_call'"),
        ([add], {"name": "run code"}, "Invalid tool name"),
    ],
)
def test_invalid_definitions_are_refused(tools, options, message):
    with pytest.raises(UsageError, match=message):
        code_mode(tools, **options)


def test_a_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    monkeypatch.setattr(monty, "_modules", {})
    with pytest.raises(UsageError, match=r"outlast\[code\]"):
        code_mode([add])
