"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from outlast.core.errors import UsageError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line

RunId = Annotated[str, Parameter(help="The run's id, or a unique prefix.")]
AgentOption = Annotated[
    str | None, Parameter(help="Your own agent, as file.py:name. The default is the assistant.")
]
AgentOverrideOption = Annotated[
    str | None, Parameter(help="The run's agent as file.py:name, if it has moved.")
]
ModelOption = Annotated[
    list[str] | None, Parameter(help="provider/name, or `local`. Repeat it for fallbacks.")
]
ImageOption = Annotated[
    list[Path] | None, Parameter(help="An image to attach to the text. Repeat it for several.")
]
MetadataOption = Annotated[
    list[str] | None,
    Parameter(
        help="A run's metadata: KEY=TEXT, or a JSON object for other types. Repeatable.",
        json_list=False,
    ),
]
FileOption = Annotated[
    list[Path] | None, Parameter(help="A PDF, image or text file to attach. Repeat it for several.")
]
JsonOption = Annotated[bool, Parameter(help="Print only JSON on standard output.")]


@Parameter(name="*", group="For the assistant")
@dataclass(frozen=True, kw_only=True)
class AssistantOptions:
    workspace: Annotated[
        Path | None, Parameter(help="Its directory. The default is a new one.")
    ] = None
    share: Annotated[
        list[Path] | None,
        Parameter(help="A path outside the workspace that it may read. Repeatable."),
    ] = None
    unconfined: Annotated[bool, Parameter(help="No sandbox and no approvals.")] = False


DEFAULT_ASSISTANT_OPTIONS = AssistantOptions()
ASSISTANT_FLAGS = "--workspace, --share and --unconfined"


def parse_metadata(values: list[str] | None) -> Json | None:
    """Return the metadata that the values of a `MetadataOption` describe together."""
    if not values:
        return None
    metadata: Json = {}
    for value in values:
        items = _parse_metadata_value(value)
        if repeated_keys := items.keys() & metadata.keys():
            raise UsageError(f"--metadata has the key {min(repeated_keys)!r} twice. Remove one.")
        metadata |= items
    return metadata


def _parse_metadata_value(value: str) -> Json:
    key, separator, text = value.partition("=")
    if separator and not value.lstrip().startswith("{"):
        return {key: text}
    try:
        return msgspec.json.decode(value, type=Json)
    except ValueError, RecursionError:
        raise UsageError(
            "--metadata must be KEY=TEXT or a JSON object, as in user=ana or '{\"user\": 7}'; "
            f"got {truncate_to_line(value)!r}."
        ) from None
