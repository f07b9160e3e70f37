import asyncio
import sys
from pathlib import Path

import pytest

from tests.support.agents import create_tool_call
from tests.support.environment import ROOT, wait_until
from tests.support.fake_provider import list_tool_results
from tests.support.processes import kill_process, run_cli, run_python, start_process
from tests.tools.test_reference import open_meteo, serve  # noqa: F401

EXAMPLES = ROOT / "examples"


def repeat_result(request):
    return f"I found: {list_tool_results(request)[-1]}"


async def test_the_weather_bot(fake_provider, open_meteo):  # noqa: F811
    fake_provider.script = [create_tool_call("get_weather", city="Paris"), repeat_result]
    result = await asyncio.to_thread(run_python, EXAMPLES / "weather_bot.py", "Paris?")
    assert "I found: Paris, Île-de-France" in result.stdout and "light rain" in result.stdout


def test_the_class_tool(fake_provider):
    calls = [create_tool_call("check_stock", item=item) for item in ("washer", "washers")]
    fake_provider.script = [*calls, repeat_result]
    output = run_python(EXAMPLES / "class_tool.py").stdout
    assert "The items are: bolts" in output and 'I found: {"washers":48}' in output


def test_the_support_team(fake_provider):
    def reply(request):
        tools = [tool["function"]["name"] for tool in request["tools"]]
        script = {
            "look_up": [create_tool_call("look_up", order=7), "A teapot, $80."],
            "clerk": [
                create_tool_call("clerk", prompt="Order 7?"),
                create_tool_call("transfer_to_billing"),
            ],
            "refund": [
                None,
                None,
                *(create_tool_call("refund", order=7, dollars=d) for d in (800, 80)),
            ],
        }[tools[0]]
        step = len(list_tool_results(request))
        return script[step] if step < len(script) else repeat_result(request)

    fake_provider.script = [reply]
    output = run_python(EXAMPLES / "support_team.py", input="y\n").stdout
    assert output.count("[y/n]") == 1 and "Refunded $80 for order 7" in output


@pytest.mark.exhaustive
def test_the_test_writer_is_killed_half_way_and_each_test_appears_once(fake_provider):
    checks = {
        "subtotal": "subtotal([1, 2]) == 3",
        "apply_discount": "apply_discount(100, 10) == 90",
        "add_tax": "add_tax(100, 10) == 110",
        "shipping": "shipping(5000) == 0",
    }
    saves = [
        create_tool_call("save_test", function=name, code=f"def test_{name}():\n    assert {check}")
        for name, check in checks.items()
    ]
    fake_provider.script = [create_tool_call("read_module"), saves, "Saved four tests."]
    script, output_directory = EXAMPLES / "write_tests.py", Path("generated_tests")

    first = start_process(sys.executable, "-u", script)
    wait_until(lambda: "← save_test" in first.stdout.readline())
    kill_process(first)
    modified_ns = (output_directory / "test_subtotal.py").stat().st_mtime_ns
    assert "interrupted" in run_cli("runs").stdout

    assert "Saved four tests." in run_python(script).stdout
    assert len(fake_provider.requests) == 3
    assert (output_directory / "test_subtotal.py").stat().st_mtime_ns == modified_ns
    assert (
        "4 passed"
        in run_python("-m", "pytest", output_directory, env={"PYTHONPATH": str(EXAMPLES)}).stdout
    )
