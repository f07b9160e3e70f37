"""A saved memory, and the rules for its namespace."""

from msgspec import Struct

from outlast.core.errors import UsageError
from outlast.core.text import sanitize_for_storage, truncate_to_line

MAX_NAMESPACE_LENGTH = 500

EVAL_OWNER = "eval"
"""The `Origin.host` of an eval's runs. Each has its own memories, which no other run sees."""


class Memory(Struct, frozen=True):
    """A text that an agent saved for later runs."""

    id: str
    namespace: str
    text: str
    created: float
    """Unix time."""
    run_id: str
    """The root run that saved it, which may have been deleted since."""


def validate_namespace(namespace: object) -> str:
    """Return `namespace` unchanged. It is never normalized, which could merge two of them."""
    if not isinstance(namespace, str):
        raise UsageError(f"namespace must be a str, got {type(namespace).__name__}.")
    if not namespace.strip():
        raise UsageError("namespace must not be empty. Use a name such as 'user:7'.")
    if len(namespace) > MAX_NAMESPACE_LENGTH:
        raise UsageError(
            f"namespace has {len(namespace):,} characters, and the limit is {MAX_NAMESPACE_LENGTH}."
        )
    if namespace != sanitize_for_storage(namespace):
        raise UsageError(
            f"namespace must not contain NUL or a lone surrogate: {truncate_to_line(namespace)}"
        )
    return str.__str__(namespace)
