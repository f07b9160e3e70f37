"""The task list, questions, the project's guide, and the size of each model's prompt."""

from pathlib import Path

import msgspec
import pytest

from outlast import AsyncRuntime, Runtime, ask_user
from outlast.assistant import assistant
from outlast.core.history import estimate_text_tokens
from outlast.testing import ScriptedModel, replay
from tests.support.agents import create_tool_call, filter_events
from tests.support.repositories import write_files

MAX_PROMPT_TOKENS = 2500
MEMORY_AND_SKILL_TOKENS = 300
MEMORY_AND_SKILL_TOOLS = "save_memory", "search_memory", "delete_memory", "load_skill"


def get_first_request(spec="scripted", **options):
    model = ScriptedModel("Hello.")
    model.spec = spec
    assistant("project", model=model, **options).run("Hello")
    return model.requests[0]


def list_tool_names(request):
    return [tool.name for tool in request.tools]


def test_hosted_prompt_leaves_room_for_memory_and_skills():
    request = get_first_request(interactive=True)
    assert {"browser", "git_commit", "update_tasks", "ask_user"} <= set(list_tool_names(request))
    tools = [*request.tools, *request.builtin_tools]

    def estimate_tokens(tools):
        return estimate_text_tokens(request.instructions, msgspec.json.encode(tools).decode())

    assert estimate_tokens(tools) < MAX_PROMPT_TOKENS
    other_tools = [tool for tool in tools if tool.name not in MEMORY_AND_SKILL_TOOLS]
    assert estimate_tokens(other_tools) < MAX_PROMPT_TOKENS - MEMORY_AND_SKILL_TOKENS


def test_embedded_model_gets_only_the_basic_tools():
    write_files(Path("project"), {"CLAUDE.md": "Use tabs."})
    request = get_first_request("local/small", interactive=True)
    parameters = {tool.name: list(tool.parameters["properties"]) for tool in request.tools}
    assert list(parameters) == [
        *("write_file", "run_command", "edit_file", "read_file", "list_files", "search_files"),
        *("calculate", "search", "read_page", "wikipedia", "weather", "stock_price"),
        "response_time",
    ]
    assert parameters["edit_file"] == ["path", "old", "new"]
    assert parameters["search_files"] == ["text", "path", "glob"]
    assert not any(text in request.instructions for text in ("git", "browser", "Use tabs."))


def test_claude_md_is_read_unless_there_is_an_agents_md():
    write_files(Path("project"), {"CLAUDE.md": "Use tabs."})
    assert "The project's CLAUDE.md:\nUse tabs." in get_first_request().instructions
    write_files(Path("project"), {"AGENTS.md": "Use spaces."})
    instructions = get_first_request().instructions
    assert "Use spaces." in instructions and "Use tabs." not in instructions


def test_task_list_is_retained_by_compaction():
    def think(thought: str):
        return "Noted."

    tasks = [{"text": "Port the parser", "status": "in_progress"}]
    thoughts = (create_tool_call("think", thought=f"{n} " * 4000) for n in range(20))
    replies = iter([create_tool_call("update_tasks", tasks=tasks), *thoughts])
    model = ScriptedModel(
        lambda request: next(replies, "Done.") if request.tools else "A summary.", window=20_000
    )
    assistant(model=model, tools=[think]).run("Port it")
    turns = model.requests[-1].turns
    assert "update_tasks" not in repr(turns)
    assert turns[1].text.endswith("A summary.\n\nYour task list:\n[in_progress] Port the parser")


@pytest.mark.parametrize(
    ("owner", "metadata", "is_offered"),
    [("", None, False), ("server", None, True), ("server", {"schedule": "nightly"}, False)],
)
async def test_ask_user_is_offered_in_the_runs_of_a_servers_clients(owner, metadata, is_offered):
    model = ScriptedModel("Hello.")
    async with AsyncRuntime(host=owner) as runtime:
        await runtime.run(assistant(model=model), "Hello", metadata=metadata)
    assert ("ask_user" in list_tool_names(model.requests[0])) == is_offered


def test_open_question_can_be_answered_from_a_process_without_a_terminal():
    model = ScriptedModel(create_tool_call("ask_user", question="Which port?"), "Done.")
    assert assistant(model=model, interactive=True).run("Go", id="ask").status == "waiting"
    with Runtime() as runtime:
        run = runtime.send(assistant(model=model), "8000", id="ask")
        assert run.result().status == "completed"
        assert filter_events(run, "tool_finished")[0].output == "8000"
        Path("ask.jsonl").write_bytes(runtime.export("ask"))
    assert replay(assistant(), "ask.jsonl").output == "Done."


def test_users_tools_keep_their_names():
    def browser():
        """The user's own."""

    request = get_first_request(tools=[ask_user, browser], interactive=True)
    expected = ["browser_2", "update_tasks", "ask_user", "browser"]
    assert [
        name for name in list_tool_names(request) if name.startswith(("browser", "update", "ask"))
    ] == expected
