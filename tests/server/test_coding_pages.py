"""The chat's task list, the assistant's questions, and the preview of a commit."""

import pytest
from playwright.sync_api import expect

from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from tests.support.agents import create_tool_call
from tests.support.repositories import create_repository, run_git, write_files


@pytest.mark.exhaustive
def test_chat_shows_the_tasks_a_question_and_the_commit(serve, page, tmp_path):
    project = create_repository(tmp_path / "project", {"a.txt": "one\n"})
    write_files(project, {"a.txt": "<b>two</b>\n"})
    tasks = [
        {"text": "Edit <b>a.txt</b>", "status": "done"},
        {"text": "Commit it", "status": "in_progress"},
        {"text": "Report", "status": "pending"},
    ]
    model = ScriptedModel(
        create_tool_call("update_tasks", tasks=tasks),
        create_tool_call("ask_user", question="Which message?"),
        create_tool_call("git_commit", message="Two", paths=["."]),
        create_tool_call("update_tasks", tasks=[]),
        "Committed.",
    )
    page.goto(serve(assistant(project, model=model)).link)
    page.get_by_role("textbox", name="Message", exact=True).fill("Commit it")
    page.keyboard.press("Enter")
    page.get_by_role("textbox", name="Your answer").fill("Two")
    page.keyboard.press("Enter")
    page.locator(".approval .added").wait_for()
    expect(page.locator(".approval .added")).to_contain_text("<b>two</b>")
    expect(page.locator(".task-list summary")).to_have_text("Tasks: 1 of 3 done")
    expect(page.locator(".task-list li")).to_have_text([task["text"] for task in tasks])
    page.get_by_role("button", name="Approve").click()
    page.locator(".task-list").wait_for(state="hidden")
    assert run_git(project, "log", "--format=%s") == "Two\nStart"
