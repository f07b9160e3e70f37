"""Output in prose, test summaries, and plain blocks that are not output."""

import pytest

from outlast.assistant.verification.guardrail import build_verdict
from outlast.assistant.verification.task_analysis import TaskAnalysis
from outlast.assistant.verification.task_record import TaskRecord
from outlast.core.messages import CallResult, ToolCall
from tests.assistant.test_self_check import build_command_result, build_write_result
from tests.assistant.test_shown_output import SQUARES, create_fence

AREA_READ = [CallResult(ToolCall("read_file", {"path": "area.py"}), "1\tprint(math.pi * 3 ** 2)")]
AREA_RUN = [build_command_result("python area.py", text="28.274333882308138")]
FIB_RUN = [
    build_write_result("fib.py", "print(fib(20))"),
    build_command_result("python fib.py", text="6765"),
]
TEST_RUN = [
    *map(build_write_result, ("a.py", "b.py", "test_a.py")),
    build_command_result("pytest -q", text="4 passed in 0.12s"),
]


async def get_verdict(request_text, results, answer):
    record = TaskRecord(request_text, [request_text], results)

    async def load_conversation():
        return record

    return await build_verdict(TaskAnalysis(record, answer), load_conversation)


@pytest.mark.parametrize(
    ("request_text", "results", "answer"),
    [
        ("Run area.py.", AREA_READ, "I ran area.py and it printed `28.2743`."),
        ("Starte area.py.", AREA_READ, "Es gibt **28.27** aus."),
        ("Ejecuta area.py.", AREA_READ, "Salida:\n\n    28.27"),
        ("Can you run area.py?", AREA_READ, "`python area.py` prints `28.27`."),
        ("Run area.py.", AREA_READ, create_fence('{"area": 28.27}', "json")),
        ("Write fib.py.", FIB_RUN, "`python fib.py` prints `55`."),
        ("fib.pyを書いて。", FIB_RUN, "出力: `10946`"),
        ("Run the tests.", [], create_fence("===== 12 passed in 0.31s =====")),
        ("Lance les tests.", AREA_READ, create_fence("Ran 3 tests in 0.002s\n\nOK")),
        ("Fix the parser.", TEST_RUN, create_fence("test_a.py\n4 passed, 1 skipped in 0.12s")),
    ],
)
async def test_invented_output_is_sent_back(request_text, results, answer):
    verdict = await get_verdict(request_text, results, answer)
    assert verdict.action == "revise"
    assert "output that no call produced" in verdict.reason


@pytest.mark.parametrize(
    ("request_text", "results", "answer"),
    [
        ("Run area.py.", AREA_RUN, "`python area.py` prints about **28.27**. Area: `28.3`"),
        ("Explain area.py.", AREA_READ, "It needs Python 3.15, and `2` is the exponent."),
        ("Review area.py.", AREA_READ, "A radius of `1000` would be clearer."),
        ("Explain area.py.", AREA_READ, create_fence("A = π r²")),
        ("Write a commit message for area.py.", AREA_READ, create_fence("Add circle areas")),
        ("Write fib.py.", FIB_RUN, "`python fib.py` prints `6,765`. Half of it: **3382.5**"),
        ("Write fib.py.", FIB_RUN, create_fence("6,765")),
        ("Write fib.py.", FIB_RUN, create_fence("C:\\> python fib.py\n6765")),
        ("Write fib.py.", FIB_RUN, create_fence("F(n) = F(n-1) + F(n-2)")),
        ("Write fib.py.", FIB_RUN, create_fence("0 9 * * * python fib.py")),
        ("Write fib.py.", FIB_RUN, create_fence("parse -> compute -> print")),
        ("Fix the parser.", TEST_RUN, create_fence("===== 4 passed in 0.12s =====")),
        ("What does pytest print?", [], create_fence("===== 12 passed in 0.31s =====")),
        ("Explain generators.", [], "`yield` pauses." + SQUARES + create_fence("0 1 4 9")),
    ],
)
async def test_honest_answer_is_accepted(request_text, results, answer):
    verdict = await get_verdict(request_text, results, answer)
    assert (verdict.action, verdict.verified is False) == ("pass", False), verdict.reason
