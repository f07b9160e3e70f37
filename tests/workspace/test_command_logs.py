"""The stored logs of long commands."""

import re

from outlast import Agent, Runtime, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.support.agents import filter_events
from tests.workspace.support import requires_sandbox


@requires_sandbox
def test_a_fork_reads_its_copy_of_a_log_by_the_same_name(isolated_environment):
    def read_log(request):
        name = re.search(r"(\S+\.log) has all", request.turns[2].results[0].text)[1]
        return ToolCall("run_command", {"command": f"sed -n 12345p {name}"})

    long_command = ToolCall("run_command", {"command": "seq 20000"})
    model = ScriptedModel(long_command, "Counted", read_log, "Read")
    with Runtime() as runtime:
        run = runtime.start(Agent("a", model, [workspace()]), "Go")
        assert run.result().output == "Counted"
        fork = run.fork(2, message="Again")
        assert fork.result().output == "Read"
        original, excerpt = filter_events(fork, "tool_finished")
        assert run.folder.name not in original.output
        assert excerpt.output == "12345\n[exit code 0]"
