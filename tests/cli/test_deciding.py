"""Invalid approval decisions on the command line."""

from pathlib import Path

import pytest

from outlast import Runtime
from tests.support.agents import create_tool_call
from tests.support.processes import run_cli


@pytest.mark.exhaustive
def test_approve_rejects_invalid_edits_and_leaves_questions_unanswered(
    fake_provider, shop_arguments
):
    fake_provider.script = [
        [create_tool_call("ask_user", question="Which?"), create_tool_call("pay", amount=5)],
        "Paid.",
    ]
    run_cli("run", "go", "--id", "r", *shop_arguments, code=3)
    with Runtime() as runtime:
        run = runtime.get("r")
        history, (question, _) = run.history(), run.result().pending
        for arguments, message in [
            (["--arguments", "null"], "must be a JSON object"),
            (["--arguments", '{"amount": 1, "to": "x"}'], "unknown argument 'to'"),
            ([question.call_id], "cannot be approved"),
        ]:
            assert message in run_cli("approve", "r", *arguments, code=2).stderr
        assert run.history() == history
        run_cli("approve", "r", "--all", code=3)
        assert run.result().pending == [question]
    assert Path("paid").read_text() == "5\n"
