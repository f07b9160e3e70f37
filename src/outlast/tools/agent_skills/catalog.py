"""Discovery of skills, and reading of their files. The functions block."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from outlast.core.errors import ToolError
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.tools.agent_skills.skill_file import SkillFile, parse_skill_file
from outlast.tools.workspaces.credential_files import is_credential_file
from outlast.tools.workspaces.files.safe_io import (
    UNLISTED_DIRECTORIES,
    open_regular_file,
    walk_directory,
)
from outlast.tools.workspaces.files.text_format import TextFormat

MAX_FILE_BYTES = 1 << 20
MAX_SKILL_COUNT = 500
MAX_DEPTH = 3
MAX_SCANNED_DIRECTORIES = 5000

_SKILL_FILE_NAMES = ("SKILL.md", "skill.md", "Skill.md", "SKILL.MD")


@dataclass(frozen=True, slots=True)
class SkillSource:
    """A skill's directory, or one with skills below it."""

    directory: Path
    workspace: Path | None = None
    """Set if a model can write `directory`. A symlink that leaves `workspace` is then refused."""


@dataclass(frozen=True, slots=True)
class Skill:
    file: SkillFile
    directory: Path
    """Its real path."""
    location: str
    """`directory` as a command would name it."""


@dataclass(slots=True)
class Catalog:
    skills: dict[str, Skill] = field(default_factory=dict)
    """By `normalize_name`."""
    problems: list[tuple[str, str]] = field(default_factory=list)
    """The name of each directory that was skipped, with the reason."""


def normalize_name(name: str) -> str:
    return normalize("NFC", name.strip()).casefold()


def build_catalog(sources: Iterable[SkillSource]) -> Catalog:
    """Load the skills of `sources`. Of two with the same name, the first is used."""
    catalog = Catalog()
    for source in sources:
        try:
            for path in find_skill_files(source.directory):
                if len(catalog.skills) >= MAX_SKILL_COUNT:
                    raise ToolError(f"The limit is {MAX_SKILL_COUNT} skills. Remove some.")
                _add_skill(catalog, path, source.workspace)
        except ToolError as error:
            message = f"Some skills in {source.directory} were not loaded. {error}"
            catalog.problems.append((source.directory.name, message))
    return catalog


def find_skill_files(top: Path) -> Iterator[Path]:
    """Yield each `SKILL.md` in or below `top`. Installers link skills, so symlinks are followed."""
    directories = deque([(top, 0)])
    for _ in range(MAX_SCANNED_DIRECTORIES):
        if not directories:
            return
        directory, depth = directories.popleft()
        try:
            children = sorted(directory.iterdir())
        except OSError:
            continue
        names = {child.name for child in children}
        if name := next(filter(names.__contains__, _SKILL_FILE_NAMES), None):
            yield directory / name
        elif depth < MAX_DEPTH:
            directories += [
                (child, depth + 1)
                for child in children
                if child.name not in UNLISTED_DIRECTORIES and child.is_dir()
            ]
    raise ToolError(f"It has over {MAX_SCANNED_DIRECTORIES:,} directories. Name the skills' own.")


def _add_skill(catalog: Catalog, path: Path, workspace: Path | None) -> None:
    directory = Path(os.path.realpath(path.parent))
    try:
        if workspace and not directory.is_relative_to(workspace):
            raise ToolError("it is a link that leaves the workspace. Copy the skill into it.")
        text = read_skill_file(directory, path.name)
        file = parse_skill_file(text, sanitize_for_storage(path.parent.name))
    except ToolError as error:
        catalog.problems.append((path.parent.name, f"Skill {path} was not loaded: {error}"))
        return
    if file.is_model_invocable:
        location = str(directory.relative_to(workspace) if workspace else directory)
        catalog.skills.setdefault(normalize_name(file.name), Skill(file, directory, location))


def read_skill_file(directory: Path, name: str) -> str:
    """Return the text of the file `name`, with LF line endings, if it is inside `directory`."""
    label = truncate_to_line(name)
    try:
        path = Path(os.path.realpath(directory / name))
        if not path.is_relative_to(directory):
            raise ToolError(f"{label} is outside the skill's directory.")
        if is_credential_file(path):
            raise ToolError(f"{label} holds the user's secrets.")
        if not path.is_file():
            raise ToolError(f"{label} is not a file of this skill.")
        with open_regular_file(path) as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"{label} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        text_format = TextFormat.from_sample(data)
        if text_format.is_binary:
            raise ToolError(f"{label} is binary, or text in another encoding than UTF-8.")
        return text_format.decode(data).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ToolError(f"{label} can't be read: {reason}.") from None


def list_skill_files(directory: Path, max_count: int) -> list[str]:
    """Return the relative paths of the files beside and below a skill's `SKILL.md`."""
    # Since the catalog was built, a command may have replaced the directory with a symlink.
    if Path(os.path.realpath(directory)) != directory:
        return []
    paths = (Path(entry.path) for entry in walk_directory(directory) if entry.is_file())
    names = (path.relative_to(directory).as_posix() for path in paths if path.name[0] != ".")
    return list(islice((name for name in names if name not in _SKILL_FILE_NAMES), max_count))
