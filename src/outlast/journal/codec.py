"""Event serialization: JSON that every database accepts, with secrets redacted."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, cast

import msgspec

from outlast.core.events import Event, JournalEvent, RunStarted
from outlast.core.messages import Json
from outlast.core.text import sanitize_for_storage
from outlast.journal import format_1
from outlast.system import redaction
from outlast.system.secret_detection import Secret

FORMAT_VERSION = 2
"""The current format. Each event stores its own, since a resumed run can mix formats."""


class _Version(msgspec.Struct):
    format: int = 1


_FORMAT_SUFFIX = b',"format":%d}' % FORMAT_VERSION
_encode = msgspec.json.Encoder().encode
_decode_event: Callable[[bytes], Event] = msgspec.json.Decoder(JournalEvent).decode
decode_array: Callable[[bytes], Sequence[Event]] = msgspec.json.Decoder(list[JournalEvent]).decode
"""Deserialize a JSON array of stored events. Those of format 1 are not upgraded."""
_decode_version = msgspec.json.Decoder(_Version).decode


def decode(body: bytes) -> Event:
    """Deserialize a stored event of any format as an event of the current one."""
    event = _decode_event(body)
    if body.endswith(_FORMAT_SUFFIX):
        return event
    if isinstance(event, format_1.AffectedEvent) and _decode_version(body).format == 1:
        return format_1.upgrade_event(event)
    return event


def encode(event: Event) -> bytes:
    """Serialize `event` for storage. If a secret is replaced, `redacted` is set on it."""
    return _encode_redacted(event)[:-1] + _FORMAT_SUFFIX  # in place of the closing brace


def _encode_redacted(event: Event) -> bytes:
    try:
        body = _encode(event)
        if not _needs_sanitizing(body):
            return body
    except UnicodeEncodeError:  # a lone surrogate
        pass
    fields = _map_strings(
        sanitize_for_storage, msgspec.to_builtins(event, str_keys=True, builtin_types=[bytes])
    )
    redacted_fields = _map_strings(redaction.redact_secrets, fields)
    if isinstance(event, RunStarted) and event.metadata:
        # Redaction could give two callers one identity, so `validate_metadata` rejects secrets.
        redacted_fields["metadata"] = fields["metadata"]
    if redacted_fields != fields:
        redacted_fields["redacted"] = True
    return _encode(redacted_fields)


def round_trip_event[E: Event](event: E) -> E:
    """Return `event` as the journal would return it."""
    return cast(E, decode(encode(event)))


def sanitize_value(value: Any) -> Any:
    """Return JSON values as the journal would return them."""
    return _map_strings(lambda text: redaction.redact_secrets(sanitize_for_storage(text)), value)


def encode_value(value: Any, encode_json: Callable[[Any], bytes]) -> bytes:
    """Return `encode_json(sanitize_value(value))`, without the copy if nothing needs replacing."""
    try:
        body = encode_json(value)
        if not _needs_sanitizing(body):
            return body
    except UnicodeEncodeError:  # a lone surrogate
        pass
    return encode_json(sanitize_value(value))


def redact_metadata(metadata: Json) -> Json:
    """Return `metadata` without secrets. A hash keeps the strings that had one distinct."""

    def redact_text(text: str) -> str:
        redacted = redaction.redact_secrets(text)
        if redacted == text:
            return text
        return f"{redacted}#{blake2b(text.encode(), digest_size=16).hexdigest()}"

    return cast(Json, _map_strings(redact_text, metadata))


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, dict):
        return {function(str(key)): _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(function, item) for item in value]
    return value


def _needs_sanitizing(body: bytes) -> bool:
    for search_string in _get_search_strings(redaction.get_registered_secrets()):
        # `in` is several times slower: for bytes, it first tries its operand as an integer.
        if body.find(search_string) >= 0:
            return True
    return False


@lru_cache(maxsize=1)
def _get_search_strings(secrets: frozenset[Secret]) -> list[bytes]:
    """Return the byte strings whose absence proves that an encoded event needs no change."""
    values = {"\0", *(sanitize_for_storage(secret.value) for secret in secrets)}
    return [_encode(value)[1:-1] for value in values]
