"""`Caller`: who sent a request, which runs they reach, and what they may do with them."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from hashlib import blake2b
from typing import Any, ClassVar

import msgspec
from starlette.exceptions import HTTPException

from outlast.core.errors import UsageError
from outlast.core.events import Pending
from outlast.core.messages import Json
from outlast.core.metadata import includes_metadata
from outlast.core.text import truncate_to_line

# The ids of sub-agents' runs, of scheduled runs, and those from `derive_run_id`.
_DERIVED_ID = re.compile(r"sub_|chat[0-9a-f]{16}|.+@\d{4}-\d\d-\d\dT")


@dataclass(frozen=True)
class Caller:
    """A user of the application. A mapping from `authenticate` stands for `Caller(mapping)`."""

    is_operator: ClassVar[bool] = False

    metadata: Mapping[str, Any]
    """The metadata of the runs that this caller starts."""
    _: KW_ONLY
    scope: Collection[str] | None = None
    """The keys of `metadata` that a run must share to be reachable. The default is all of them."""
    name: str = ""
    """The `by` of this caller's decisions. The default is `metadata`, as JSON."""
    writable_keys: Collection[str] = ()
    """The metadata keys that a request may add to a new run."""
    can_approve: bool | Callable[[Pending], Any] = True
    """Whether this caller may approve a call, or a sync or async function that decides it."""
    can_delete: bool = True
    can_signal: bool = False
    can_choose_model: bool = False
    can_override: bool = False
    """Covers `instructions`, `arguments`, `always`, and repeating a call or a workflow's steps."""
    can_inspect: bool = False
    """Covers instructions, model requests, notes, server paths and the causes of errors."""

    def __post_init__(self) -> None:
        if not isinstance(self.metadata, Mapping):
            raise UsageError(f"metadata must be a mapping, got {type(self.metadata).__name__}.")
        if isinstance(self.scope, str) or isinstance(self.writable_keys, str):
            raise UsageError("scope and writable_keys must be lists of keys, not a str.")
        if missing_keys := [key for key in self.scope or () if key not in self.metadata]:
            raise UsageError(f"scope has keys that are not in metadata: {missing_keys}.")

    @property
    def required_metadata(self) -> Json:
        """The values that a run must have for this caller to reach it."""
        keys = self.metadata if self.scope is None else self.scope
        return {key: self.metadata[key] for key in keys}

    @property
    def author(self) -> str:
        """The `by` of this caller's decisions. For the operator it is empty: requests name one."""
        return self.name or (_encode_canonically(self.metadata) if self.metadata else "")

    def can_reach(self, run_metadata: Mapping[str, Any]) -> bool:
        return includes_metadata(run_metadata, self.required_metadata)

    def build_run_metadata(self, requested: Mapping[str, Any] | None = None) -> Json:
        """Return the metadata of a new run, with the `requested` values from a request's body.

        Any other key is refused: `deps_factory` may trust it, or it may be in another's scope.
        """
        for key, value in (requested or {}).items():
            if key in self.metadata:
                is_allowed = includes_metadata(self.metadata, {key: value})
            else:
                is_allowed = self.is_operator or key in self.writable_keys
            require_permission(
                is_allowed, f"set the metadata key '{truncate_to_line(key)}'", "writable_keys"
            )
        return {**(requested or {}), **self.metadata}

    def derive_run_id(self, *parts: object) -> str:
        """Return an id that depends on `parts` and on this caller, and that no user can choose."""
        owner = [_encode_canonically(self.metadata)] if self.metadata else []
        return f"chat{blake2b(ascii((*owner, *parts)).encode(), digest_size=8).hexdigest()}"

    def can_choose_id(self, run_id: str) -> bool:
        return self.is_operator or not _DERIVED_ID.match(run_id)


class _Operator(Caller):
    is_operator = True


OPERATOR: Caller = _Operator(
    {}, can_signal=True, can_choose_model=True, can_override=True, can_inspect=True
)
"""Whoever has the server's token."""


def require_permission(is_allowed: object, action: str, field_name: str) -> None:
    """Raise a 403 error unless `is_allowed`. `field_name` is the field of `Caller` that decides."""
    if not is_allowed:
        raise HTTPException(
            403, f"You may not {action}. The application sets this with Caller({field_name}=)."
        )


def require_operator(caller: Caller, subject: str) -> None:
    if not caller.is_operator:
        raise HTTPException(403, f"{subject} requires the operator's token.")


def _encode_canonically(value: object) -> str:
    return msgspec.json.encode(value, order="sorted").decode()
