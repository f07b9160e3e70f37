"""Three tests of one agent. They need no key, and `pytest` runs them.

On a real model: outlast eval examples/cases.jsonl --agent examples/testing_an_agent.py --model ...
"""

from pathlib import Path

from outlast import Agent, Runtime, ToolCall
from outlast.testing import ScriptedModel, crash_test, evaluate, replay


def refund(order: int) -> str:
    """Pay an order back."""
    return f"Order {order} is refunded."


def first_reply(request):
    return ToolCall("refund", {"order": 7}) if "Refund" in request.turns[0].text else "Hello!"


agent = Agent("support", ScriptedModel(first_reply, "It is refunded."), tools=[refund])


def test_it_does_what_it_did(tmp_path):
    file = tmp_path / "refund.jsonl"
    with Runtime(tmp_path / "journal.db") as runtime:  # or once, with `outlast export`
        file.write_bytes(runtime.export(runtime.run(agent, "Refund order 7.").id))
    assert replay(agent, file, run_tools=["refund"]).output == "It is refunded."


def test_no_crash_pays_twice():
    report = crash_test(agent, "Refund order 7.")
    assert report.ok, report
    assert report.in_doubt == ["refund"]


def test_its_answers(tmp_path):
    cases = Path(__file__).with_name("cases.jsonl")
    report = evaluate(agent, cases, journal=tmp_path / "journal.db")
    assert report.ok, report
