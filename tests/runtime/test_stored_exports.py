"""An export of each format replays in every later version. Never rewrite these files."""

from pathlib import Path

import pytest

from outlast import events
from outlast.assistant import assistant
from outlast.journal.codec import FORMAT_VERSION
from outlast.testing import replay


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def export_path(request):
    return Path(__file__).with_name("journals") / f"assistant-format-{request.param}.jsonl"


def test_a_stored_run_of_the_assistant_replays(export_path):
    Path("project").mkdir()
    for name in "notes.txt", "data.csv":  # two guardrails check that these exist
        Path("project", name).touch()
    result = replay(assistant("project", memory=False), export_path)
    assert (result.status, result.output, result.verified) == ("completed", "It printed 3.", True)


def test_every_format_gives_the_same_fields(runtime, export_path):
    history = runtime.get(runtime.restore(export_path)).history()
    assert history[0].origin.factory == "outlast.assistant:assistant"
    assert history[0].attachments == events.Attachments(["data.csv"], "Follow notes.txt")
    verdicts = [event for event in history if event.type == "checked"]
    assert verdicts[0].paths == ("notes.txt", "data.csv")
    assert [verdict.required_tools for verdict in verdicts if verdict.code == "unverified"] == [
        ("run_command",),
        ("write_file",),
    ]
    assert (verdicts[-1].reason, verdicts[-1].code) == ("sh add.sh", "ran_without_error")
    details = [event.details for event in history if event.type == "tool_finished"]
    assert details[0] == {"next_line": 3}
    assert details[3] == {"exit_code": 0, "has_output": False, "exit_line": "\n[exit code 0]"}
    assert {event.key for event in history if event.type == "noted"} == {
        "workspace",
        "snapshot",
        "work",
    }
