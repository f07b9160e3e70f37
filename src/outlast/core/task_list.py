"""A model's task list. It is stored in a note, which the chat shows and compaction retains."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

TASKS_NOTE = "outlast:tasks"


class Task(TypedDict):
    text: str
    status: Literal["pending", "in_progress", "done"]


def format_tasks(tasks: Sequence[Task]) -> str:
    return "\n".join(f"[{task['status']}] {task['text']}" for task in tasks)


def append_task_list(summary: str, notes: Mapping[str, Any]) -> str:
    """Return a compaction's `summary`, followed by the task list in `notes`, if there is one."""
    tasks = notes.get(TASKS_NOTE)
    return f"{summary}\n\nYour task list:\n{format_tasks(tasks)}" if tasks else summary
