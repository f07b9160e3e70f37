"""JSON encoding and decoding that tolerates providers' deviations from the standard."""

import json
from typing import Any

import msgspec

from outlast.core.text import sanitize_for_storage

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode


def encode(value: object) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:
        return sanitize_for_storage(json.dumps(value, ensure_ascii=False)).encode()


def decode(data: bytes | str) -> Any:
    """Decode `data`, or raise `ValueError`.

    Lone surrogates, invalid UTF-8 and raw line breaks in strings are accepted.
    """
    try:
        try:
            return _decode(data)
        except ValueError:
            text = data if isinstance(data, str) else data.decode(errors="replace")
            return _decode(
                sanitize_for_storage(json.dumps(json.loads(text, strict=False), ensure_ascii=False))
            )
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
