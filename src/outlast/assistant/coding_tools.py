"""The assistant's tools for long tasks: a browser, a task list and questions to the user."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from outlast.core.builtin_tools import ask_user
from outlast.core.errors import ToolError
from outlast.core.notes import INTERACTIVE_NOTE
from outlast.core.task_list import TASKS_NOTE, Task, format_tasks
from outlast.core.tool import Context, tool
from outlast.core.toolset import Kit, Scope, Toolset
from outlast.journal.codec import sanitize_value
from outlast.tools.web.browser_tool import open_browser_tool
from outlast.tools.workspaces.model_profile import has_embedded_model
from outlast.tools.workspaces.record import get_workspace_record
lazy from outlast.assistant.guidance.guide import guide_reply

MAX_TASKS = 50
MAX_TASK_LENGTH = 300

_INSTRUCTIONS = "Test a web app in the browser: fix its errors, and look at the screenshot."


@tool(in_order=True, on_crash="retry")
async def update_tasks(context: Context, tasks: list[Task]) -> str:
    """Replace your task list, which the user sees. Use it for work of many steps."""
    if len(tasks) > MAX_TASKS:
        raise ToolError(f"`tasks` has {len(tasks):,} items, over the limit of {MAX_TASKS}.")
    for number, task in enumerate(tasks, 1):
        if not 0 < len(task["text"].strip()) <= MAX_TASK_LENGTH:
            raise ToolError(f"The text of task {number} must be 1 to {MAX_TASK_LENGTH} characters.")
    assert context.scope
    await context.scope.internal.note(TASKS_NOTE, sanitize_value(tasks))
    return format_tasks(tasks) or "The task list is empty."


class CodingTools(Toolset):
    """An embedded model gets none of these tools, and a guide instead."""

    def __init__(self, interactive: bool | None) -> None:
        """`interactive` is as in `assistant`."""
        self._interactive = interactive

    def open_preview(self, scope: Scope) -> AbstractAsyncContextManager[Kit]:
        return self.open(scope)

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        is_enabled = not has_embedded_model(scope)
        can_ask = await self._can_ask_user(scope.internal)
        workspace = get_workspace_record(scope.internal.notes)
        root = workspace.root if workspace else None
        async with open_browser_tool(scope) as browser:
            tools = [browser, update_tasks, *([ask_user] if can_ask else [])]
            yield Kit(
                [],
                _INSTRUCTIONS if is_enabled else "",
                generic_tools=[tool(item, enabled=is_enabled) for item in tools],
                guide=None if is_enabled else partial(guide_reply, workspace_root=root),
            )

    async def _can_ask_user(self, scope: Scope) -> bool:
        """An interactive run stays so, since any process may deliver an open question's answer."""
        is_recorded = INTERACTIVE_NOTE in scope.notes
        if self._interactive and not is_recorded:
            await scope.note(INTERACTIVE_NOTE, True)
        if self._interactive is None:
            return is_recorded or scope.is_started_by_client
        return self._interactive
