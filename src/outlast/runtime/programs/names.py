"""The Python names of tools and parameters, whose own names need not be identifiers."""

import keyword
import re
from collections.abc import Iterable

from outlast.core.messages import Json
from outlast.core.tool import Tool


def assign_identifiers(names: Iterable[str]) -> dict[str, str]:
    """Return a distinct identifier for each of `names`, in order. A valid name is unchanged."""
    identifiers = {name: _convert_to_identifier(name) for name in names}
    used = {name for name, identifier in identifiers.items() if name == identifier}
    for name in sorted(identifiers.keys() - used):
        while identifiers[name] in used:
            identifiers[name] += "_"
        used.add(identifiers[name])
    return identifiers


def _convert_to_identifier(name: str) -> str:
    identifier = name if name.isidentifier() else re.sub(r"\W", "_", name, flags=re.ASCII)
    if keyword.iskeyword(identifier):
        return f"{identifier}_"
    return identifier if identifier.isidentifier() else f"_{identifier}"


def name_parameters(tool: Tool) -> dict[str, str]:
    """Return the identifier of each parameter, in positional order: the required ones first."""
    schema: Json = tool.spec.parameters
    required = schema.get("required", ())
    return assign_identifiers(sorted(schema["properties"], key=lambda name: name not in required))
