"""Parsing of `SKILL.md`: YAML frontmatter, then Markdown instructions. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

lazy import yaml

from outlast.core.errors import ToolError
from outlast.core.text import sanitize_for_storage, truncate_to_line

MAX_NAME_LENGTH = 64
MAX_DESCRIPTION_LENGTH = 1024
MAX_FRONTMATTER_LENGTH = 20_000

_DELIMITER = re.compile(r"^---+[^\S\n]*$", re.M)
_TOP_LEVEL_ENTRY = re.compile(r"^([\w-]+):(?: *\n)? +([^\s|>#].*(?:\n .*)*)", re.M)
_QUOTED_VALUE = re.compile(r"""(["'])(.*\1\s*(#.*)?|((?!\1).)*)""", re.S)
_YAML_SYNTAX = re.compile(r"""^[`@*%&!"'\[{]|:(\s|$)| #\S""")
_TRUNCATED_DESCRIPTION = re.compile(r"^description:(.|\n(?= ))* #\S", re.M | re.I)


@dataclass(frozen=True, slots=True)
class SkillFile:
    name: str
    description: str
    instructions: str
    compatibility: str
    is_model_invocable: bool


def parse_skill_file(text: str, default_name: str) -> SkillFile:
    """Parse `text`, which has LF line endings. Raise ToolError with the cause and the fix."""
    if text != sanitize_for_storage(text):
        raise ToolError("it is not UTF-8. Save it as UTF-8.")
    preamble, *parts = _DELIMITER.split(text, maxsplit=2)
    if preamble.strip() or len(parts) < 2:
        raise ToolError("it must start with `name` and `description` between two `---` lines.")
    frontmatter, instructions = parts
    fields = _parse_frontmatter(preamble + frontmatter)
    name = _get_text(fields, "name") or default_name
    if len(name) > MAX_NAME_LENGTH:
        raise ToolError(f"`name` has {len(name):,} characters. The limit is {MAX_NAME_LENGTH}.")
    if not (description := _get_text(fields, "description")):
        raise ToolError("it has no `description`. Add one that says when to use the skill.")
    compatibility = fields.get("compatibility")
    return SkillFile(
        name,
        truncate_to_line(description, MAX_DESCRIPTION_LENGTH),
        instructions.strip(),
        compatibility.strip() if isinstance(compatibility, str) else "",
        fields.get("disable-model-invocation") not in ("true", "True"),
    )


def _get_text(fields: Mapping[str, Any], key: str) -> str:
    value = fields.get(key, "")
    if not isinstance(value, str):
        raise ToolError(f"`{key}` must be text. Put its value in quotes.")
    return " ".join(sanitize_for_storage(value).split())


@lru_cache(maxsize=1000)  # every message reads every skill, and YAML is the slowest part
def _parse_frontmatter(source: str) -> Mapping[str, Any]:
    """Parse `source`, and accept unquoted prose with YAML's punctuation, as other agents do."""
    if len(source) > MAX_FRONTMATTER_LENGTH:
        raise ToolError(f"its frontmatter is over {MAX_FRONTMATTER_LENGTH:,} characters.")
    source = source.replace("\xa0", " ").expandtabs(2)
    original_error = None
    try:
        fields = _load_mapping(source)
        if isinstance(fields.get("description"), str) and not _TRUNCATED_DESCRIPTION.search(source):
            return fields
    except ToolError as error:
        original_error = error
    try:
        return _load_mapping(_TOP_LEVEL_ENTRY.sub(_convert_to_block_scalar, source))
    except ToolError as error:
        raise original_error or error from None  # only the original's line numbers are the file's


def _convert_to_block_scalar(entry: re.Match[str]) -> str:
    key, value = entry.groups()
    is_prose = _YAML_SYNTAX.search(value) and not _QUOTED_VALUE.fullmatch(value)
    return f"{key}: >-\n {value}" if is_prose else entry[0]


def _load_mapping(source: str) -> dict[str, Any]:
    try:
        # BaseLoader constructs only strings, lists and dicts, so `name: 2048` stays text.
        fields = yaml.load(source, yaml.BaseLoader) or {}
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}" if mark else ""
        problem = truncate_to_line(str(getattr(error, "problem", error)))
        raise ToolError(
            f"its frontmatter is not valid YAML{location} ({problem}). "
            "Write each field as `key: value`, with the value in quotes."
        ) from None
    if not isinstance(fields, dict):
        raise ToolError("its frontmatter must be lines of `key: value`, with a space after `:`.")
    return {key.lower(): value for key, value in fields.items()}
