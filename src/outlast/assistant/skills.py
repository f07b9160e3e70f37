"""The assistant's skills: the workspace's `.agents/skills`, then `OUTLAST_HOME/skills`."""

from contextlib import suppress
from pathlib import Path

from outlast.core.errors import ToolError
from outlast.core.toolset import Scope
from outlast.system.settings import get_data_directory
from outlast.tools.agent_skills.catalog import SkillSource, find_skill_files
from outlast.tools.agent_skills.toolset import SkillToolset
from outlast.tools.workspaces.record import get_workspace_record


class AssistantSkills(SkillToolset):
    """It must follow the workspace in the agent's tools, which records the directory."""

    def __init__(self, workspace: Path | None) -> None:
        """`workspace` is None if each conversation gets its own."""
        super().__init__(_list_sources(workspace))

    def list_sources(self, scope: Scope) -> list[SkillSource]:
        workspace = get_workspace_record(scope.internal.notes)
        assert workspace
        return _list_sources(workspace.root)


def _list_sources(workspace: Path | None) -> list[SkillSource]:
    sources = [SkillSource(workspace / ".agents" / "skills", workspace)] if workspace else []
    return [*sources, SkillSource(_get_user_directory())]


def list_user_skill_directories() -> list[Path]:
    """Return the directories that the sandbox must be able to read to run the user's skills."""
    directories = []
    with suppress(ToolError):  # the toolset reports it
        for path in find_skill_files(_get_user_directory()):
            directories.append(path.parent.resolve())
    return directories


def _get_user_directory() -> Path:
    return get_data_directory() / "skills"
