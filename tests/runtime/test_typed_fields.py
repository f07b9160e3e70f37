"""Packages exchange fields, so no text or name that a user chooses is mistaken for Outlast's."""

import json
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from outlast import Agent, Kit, Runtime, Toolset, UsageError, Verdict, check_answer, events
from outlast.assistant import assistant
from outlast.core.attachments import append_attachment_names, find_retained_attachments
from outlast.core.notes import INTERNAL_KEYS
from outlast.journal import codec
from outlast.runtime.loader import find_origin_agent
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from outlast.tools.workspaces.record import get_workspace_record
from tests.support.agents import add, create_scripted_agent, create_tool_call, get_last_request

NOTE_KEYS = [*INTERNAL_KEYS, "user:workspace", "outlast:future", "plain"]


class Counters(Toolset):
    @asynccontextmanager
    async def open(self, scope):
        for key in NOTE_KEYS:
            await scope.note(key, scope.notes.get(key, 0) + 1)
        self.notes = dict(scope.notes)
        yield Kit([])


def test_user_note_keys_do_not_collide_with_internal_keys(runtime):
    counters = Counters()
    script = create_tool_call("write_file", path="a", content="b"), "One", "Two"
    run = runtime.start(
        create_scripted_agent(*script, tools=[workspace("project"), counters]), "Go"
    )
    assert run.result().output == "One"
    run.send("More")
    assert run.result().output == "Two"
    assert counters.notes == dict.fromkeys(NOTE_KEYS, 2)
    assert get_workspace_record(run.state().notes).root == Path("project").resolve()


@pytest.mark.parametrize(
    ("verdict", "expected"),
    [
        (Verdict("revise", "Add it up.", required_tools=["add"]), ("add",)),
        ("Add it up.\nTools for this: add, search", ()),
        ("Don't mention names such as add", ()),
    ],
)
def test_required_tools_constrain_only_the_next_request(runtime, verdict, expected):
    guardrail = check_answer(lambda answer: answer == "3" or verdict)
    agent = create_scripted_agent(
        "4", create_tool_call("add", a=1, b=2), "3", tools=[add], guardrails=[guardrail]
    )
    runtime.run(agent, "Go\nTools for this: add")
    assert [request.required_tools for request in agent.model.requests] == [(), expected, ()]


def test_required_tools_must_be_a_list():
    with pytest.raises(UsageError, match="`required_tools` must be a list of strings, got 'add'"):
        Verdict("revise", "Add.", required_tools="add")


def test_a_typed_attachment_line_is_only_text(runtime):
    text, _ = append_attachment_names("Go", ["a.csv"])
    runtime.run(agent := create_scripted_agent("Done"), text)
    assert get_last_request(agent).turns[0].paths == ()


@pytest.mark.parametrize("original", ["Sum it", ""])
def test_an_edited_message_keeps_the_attachments_that_it_repeats(original):
    text, attachments = append_attachment_names(original, ["a.csv"])
    source = [events.MessageSent(text, attachments=attachments)]
    retained = find_retained_attachments("Plot it" + text.removeprefix(original), source)
    assert retained == events.Attachments(["a.csv"], "Plot it")
    assert find_retained_attachments("Plot it", source) is None


def test_the_assistant_continues_only_its_own_runs(runtime):
    bundled = assistant("project", model=ScriptedModel("One", "Two"))
    custom_agent = create_scripted_agent("One", name="assistant", tools=[workspace("project")])
    custom_id, bundled_id = (runtime.run(agent, "Go").id for agent in (custom_agent, bundled))
    with pytest.raises(UsageError, match="not the bundled assistant"):
        runtime.get(custom_id, bundled).send("More")
    (run := runtime.get(bundled_id, bundled)).send("More")
    assert run.result().output == "Two"


def create_agent():
    return create_scripted_agent("One", name="made", factory=create_agent)


def test_a_factory_identifies_an_agent_that_is_created_in_a_function():
    with Runtime() as runtime:
        origin = runtime.start(create_agent(), "Go").state().started.origin
    assert (origin.file, origin.factory) == (__file__, f"{__name__}:create_agent")
    assert find_origin_agent(origin, "made").agent.name == "made"


@pytest.mark.parametrize("factory", [lambda: None, "agents:create", print])
def test_a_factory_must_be_a_top_level_function(factory):
    with pytest.raises(UsageError, match="`factory` must be a function"):
        Agent("a", factory=factory)


@pytest.mark.parametrize(
    ("stored", "field", "expected"),
    [
        ({"type": "noted", "key": "workspace", "value": "mine"}, "key", "user:workspace"),
        ({"type": "noted", "key": "host", "value": "example.com"}, "key", "user:host"),
        ({"type": "noted", "key": "host", "value": "server"}, "key", "host"),
        (
            {"type": "message_sent", "text": 'Go\n\n<file name="a.txt">\nx\n</file>'},
            "attachments",
            events.Attachments(["a.txt"], "Go", is_inline=True),
        ),
        (
            {"type": "message_sent", "text": "[Attached, in the workspace: a, b]"},
            "attachments",
            events.Attachments(["a", "b"]),
        ),
    ],
)
def test_a_format_1_event_is_upgraded_once(stored, field, expected):
    event = codec.decode(json.dumps(stored).encode())
    assert getattr(event, field) == expected
    assert codec.round_trip_event(event) == event
