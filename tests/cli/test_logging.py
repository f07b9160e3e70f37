from pathlib import Path

import pytest

from tests.support.processes import run_cli

AGENT_FILE = """
import logging
from outlast import Agent
from outlast.testing import ScriptedModel
{configuration}
logging.getLogger("outlast.runtime").warning("a warning")
logging.getLogger("outlast.runtime").info("a detail")
agent = Agent("agent", ScriptedModel("Done."))
"""


@pytest.mark.parametrize(
    ("configuration", "expected_line"),
    [("", "a warning"), ("logging.basicConfig(format='app: %(message)s')", "app: a warning")],
    ids=["default", "configured"],
)
def test_a_warning_is_printed_once_after_the_agent_file_imports_outlast(
    configuration, expected_line
):
    Path("agent.py").write_text(AGENT_FILE.format(configuration=configuration))
    stderr = run_cli("run", "--agent", "agent.py", "Hi").stderr
    assert [line for line in stderr.splitlines() if "a warning" in line] == [expected_line]
    assert "a detail" not in stderr
