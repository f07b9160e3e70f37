"""The `skills(*directories)` toolset."""

import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from outlast.core.errors import ToolError, UsageError
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.core.tool import tool
from outlast.core.toolset import Kit, Scope, Toolset
from outlast.system.threads import run_in_thread
from outlast.tools.agent_skills.catalog import (
    Catalog,
    Skill,
    SkillSource,
    build_catalog,
    list_skill_files,
    normalize_name,
    read_skill_file,
)

logger = logging.getLogger(__name__)

MAX_LISTED_FILES = 100

_INSTRUCTIONS = "When a task matches one of these skills, call load_skill first and follow it:"


def skills(*directories: str | os.PathLike[str]) -> SkillToolset:
    """Return `load_skill`, and list the Agent Skills in `directories` in the instructions.

    Args:
        directories: Each is a skill, or has skills below it. Of two skills with the same name,
            the one in the earlier directory is used.
    """
    if not directories:
        raise UsageError("Pass the directories that contain the skills, as in skills('skills').")
    for directory in directories:
        if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
            raise UsageError(f"Each of directories must be a path, got {directory!r}.")
    paths = [Path(directory).expanduser().absolute() for directory in directories]
    for path in paths:
        if not path.is_dir():
            raise UsageError(f"{path} is not a directory. Pass one that contains skills.")
    return SkillToolset([SkillSource(path) for path in paths])


class SkillToolset(Toolset):
    """The skills are read each time a run opens it, so an edit applies from the next message."""

    def __init__(self, sources: list[SkillSource]) -> None:
        self._sources = sources

    def list_sources(self, scope: Scope) -> list[SkillSource]:
        return self._sources

    def read_skills(self) -> list[Skill]:
        """Return the skills that do not depend on a run. It blocks."""
        return list(build_catalog(self._sources).skills.values())

    def open_preview(self, scope: Scope) -> AbstractAsyncContextManager[Kit]:
        return self.open(scope)

    @asynccontextmanager
    async def open(self, scope: Scope) -> AsyncIterator[Kit]:
        catalog = await run_in_thread(build_catalog, self.list_sources(scope))
        for _, message in catalog.problems:
            logger.warning("%s", message)

        def load_skill(name: str, path: str = "") -> str:
            """Load a skill's instructions or, with `path`, one of its files."""
            skill = _find_skill(catalog, name)
            return read_skill_file(skill.directory, path) if path else _format_skill(skill)

        # It is disabled and not omitted, so that a run can resume a call after a skill's removal.
        loader = tool(load_skill, on_crash="retry", enabled=bool(catalog.skills))
        yield Kit((), _format_catalog(catalog.skills.values()), generic_tools=[loader])


def _format_catalog(entries: Iterable[Skill]) -> str:
    lines = [f"- {skill.file.name}: {skill.file.description}" for skill in entries]
    return "\n".join([_INSTRUCTIONS, *lines]) if lines else ""


def _find_skill(catalog: Catalog, name: str) -> Skill:
    key = normalize_name(name)
    if skill := catalog.skills.get(key):
        return skill
    for directory_name, message in catalog.problems:
        if normalize_name(directory_name) == key:
            raise ToolError(message)
    names = ", ".join(skill.file.name for skill in catalog.skills.values())
    raise ToolError(f"There is no skill '{truncate_to_line(name)}'. The skills are: {names}.")


def _format_skill(skill: Skill) -> str:
    sections = [skill.file.instructions or skill.file.description]
    if skill.file.compatibility:
        sections.append(f"Requirements: {skill.file.compatibility}")
    if names := list_skill_files(skill.directory, MAX_LISTED_FILES + 1):
        names[MAX_LISTED_FILES:] = ["…"] if names[MAX_LISTED_FILES:] else []
        heading = f"This skill's paths are relative to {skill.location}. load_skill can read:"
        sections.append("\n".join([heading, *names]))
    return sanitize_for_storage("\n\n".join(sections))
