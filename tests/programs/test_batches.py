"""A gather of tool calls, which the interpreter passes to the host as one batch."""

import asyncio

import pytest

from outlast import tool
from outlast.runtime.programs.interpreter import Interpreter
from tests.programs.support import create_agent, run_program
from tests.support.agents import add


def divide(a: int, b: int) -> float:
    return a / b


def test_a_gather_resumes_the_interpreter_once(monkeypatch):
    call_ids, resume = [], Interpreter.resume

    def record_resume(self, call_id, result):
        call_ids.append(call_id)
        return resume(self, call_id, result)

    monkeypatch.setattr(Interpreter, "resume", record_resume)
    code = "sum(await asyncio.gather(*[add(index, 1) for index in range(300)]))"
    assert run_program(code, [add]) == "45150"
    assert len(call_ids) == 1


def test_results_are_in_the_order_of_the_calls():
    second_call_finished = asyncio.Event()

    async def echo(index: int) -> int:
        if index == 0:
            await second_call_finished.wait()
        second_call_finished.set()
        return index

    assert run_program("await asyncio.gather(echo(0), echo(1))", [echo]) == "[0,1]"


@pytest.mark.parametrize("extra_awaitable", ["", ", asyncio.sleep(0)"], ids=["batch", "separate"])
def test_a_batch_behaves_as_separate_calls(extra_awaitable):
    code = f"""
        first = divide(1, 0)
        results = await asyncio.gather(first, divide(4, 2){extra_awaitable}, return_exceptions=True)
        print(isinstance(results[0], RuntimeError), "division by zero" in str(results[0]))
        print(results[1])
        try:
            await first
        except RuntimeError as error:
            print(error)
        try:
            await asyncio.gather(divide(1, 1), divide(1){extra_awaitable})
        except ValueError:
            print("invalid", await divide(9, 3))
    """
    lines = run_program(code, [divide]).splitlines()
    expected = ["True True", "2.0", "cannot reuse already awaited coroutine", "invalid 3.0"]
    assert lines[:4] == expected


def test_a_program_that_catches_an_error_is_told_of_the_open_calls():
    code = """
        try:
            await asyncio.gather(divide(1, 0), add(1, 2))
        except RuntimeError:
            print("caught")
    """
    output = run_program(code, [divide, tool(add, approval=True)])
    assert output.startswith("caught") and "before it had the results of all" in output


def test_a_batch_counts_each_call_once():
    code = """
        await asyncio.gather(add(1, 1), add(2, 2), add(3, 3))
        await asyncio.gather(add(4, 4), add(len, 1), return_exceptions=True)
        print("within the limit")
        await asyncio.gather(add(5, 5))
    """
    output = create_agent(code, tools=[add], limits={"max_calls": 4}).run("Go").output
    assert "within the limit" in output and "at most 4 calls" in output


def test_a_program_may_assign_the_names_of_built_ins():
    code = """
        id, len, list, bool, ids, call, key, item, calls, results = range(10)
        print(await add(id, len), await asyncio.gather(add(list, bool), add(ids, call)))
        add(1, 1)
        print(key, item, calls, results)
    """
    output = run_program(code, [add])
    assert output.startswith("1 [5, 9]\n6 7 8 9") and "Calls of add were never awaited" in output
