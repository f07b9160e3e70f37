"""Telling projects apart on the default journal, which all of a user's projects share.

Any other journal was chosen for the processes that use it, so a name alone identifies a target.
"""

from contextlib import suppress
from pathlib import Path
lazy import filecmp
lazy import tomllib

from outlast.core.agent import AgentSpec
from outlast.core.events import Origin
from outlast.journal import get_default_path
from outlast.journal.base import Journal
from outlast.runtime.loader import ASSISTANT_FACTORY

type Project = Path | str
"""A project's name, or its root directory if it has none."""


def is_foreign_run(journal: Journal, origin: Origin, agent: AgentSpec) -> bool:
    """Return True if another project's agent, with the name of `agent`, started the run."""
    if origin.file and agent.file:
        return is_other_project(journal, origin.file, agent.file)
    if origin.factory == ASSISTANT_FACTORY or not _is_default(journal):
        return False
    # Code with no file has only its working directory, which may be outside any project.
    projects = {_find_project(Path(path)) for path in (origin.file or origin.folder, agent.file)}
    return None not in projects and len(projects) > 1


def is_other_project(journal: Journal, recorded_file: str, file: str) -> bool:
    """Return True unless `file` may be in the project of `recorded_file`, moved or redeployed."""
    if recorded_file == file or not (recorded_file and file and _is_default(journal)):
        return False
    recorded, current = Path(recorded_file).resolve(), Path(file).resolve()
    if (_find_project(recorded) or recorded.parent) == (_find_project(current) or current.parent):
        return False
    try:
        return not filecmp.cmp(recorded, current, shallow=False)
    except OSError:  # the recorded project was moved or deleted
        return recorded.name != current.name


def _is_default(journal: Journal) -> bool:
    return journal.name == str(get_default_path().resolve())


def _find_project(path: Path) -> Project | None:
    """Return the installed package, `pyproject.toml` project or repository that has `path`."""
    path = path.resolve()
    for directory in (path, *path.parents):
        if directory.parent.name == "site-packages":
            return directory.name
        if directory == Path.home():  # a repository there holds the user's settings
            break
        with suppress(OSError, ValueError):
            manifest = tomllib.loads((directory / "pyproject.toml").read_text("utf-8-sig"))
            name = manifest.get("project", {}).get("name")
            return str(name) if name else directory
        if (directory / ".git").exists():
            return directory
    return None
