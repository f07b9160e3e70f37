"""Typed answers. The model sends one as a tool call or as JSON text; the journal stores text."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
lazy from pydantic_core import to_jsonable_python

from outlast.core.errors import UsageError
from outlast.core.json_schema import embed_schema, get_types, normalize_schema
from outlast.core.messages import FINAL_ANSWER, Json, Reply, ToolSpec
from outlast.core.type_schema import TypeSchema
lazy from outlast.core.partial_output import generate_completions, parse_partial_json
lazy from outlast.core.unions import TAG_KEYS

_CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_OBJECT_START = re.compile(r'\s*(```(json)?\s*)?\{\s*"')


class OutputSchema:
    def __init__(self, output_type: Any) -> None:
        try:
            self._type_schema = TypeSchema(output_type)
        except (NameError, TypeError, RuntimeError) as error:
            raise UsageError(
                f"output_type={output_type!r} has no JSON form: {str(error).splitlines()[0]}\n"
                "Use a dataclass, a pydantic model, or a type made of JSON values."
            ) from error
        schema = self._type_schema.document.root
        options = self._type_schema.document.get_options(schema)
        self._object_options = [option for option in options if "object" in get_types(option)]
        self._field_names = {name for option in options for name in option.get("properties", ())}
        # A tool's arguments are always an object.
        self._is_wrapped = len(options) > 1 or "properties" not in options[0]
        if self._is_wrapped:
            definitions: Json = {}
            properties = {"answer": embed_schema(schema, definitions, "answer")}
            schema = {"type": "object", "properties": properties, "required": ["answer"]}
            schema["$defs"] = definitions
        description = "Give your answer. Always finish by calling this, alone."
        self.spec = ToolSpec(FINAL_ANSWER, description, normalize_schema(schema))

    def convert_answer_call(self, reply: Reply) -> Reply:
        """If `reply` only calls the answer tool, return a text reply with the same JSON."""
        match reply.tool_calls:
            case [call] if call.name == FINAL_ANSWER and call.unreadable is None:
                text = msgspec.json.encode(self._unwrap_arguments(call.arguments)).decode()
                return replace(reply, text=text, tool_calls=[], opaque=None)
        return reply

    def _unwrap_arguments(self, arguments: Json) -> Any:
        has_own_fields = self._field_names & (arguments.keys() - {"answer"})
        if not self._is_wrapped or "answer" not in arguments or has_own_fields:
            return arguments
        value = arguments["answer"]
        if self._is_wrapper(value):
            with suppress(Exception):  # A user's validator may raise any exception.
                self._type_schema.convert_value(value)
                self._type_schema.convert_value(value["answer"])
                # Without the wrapper, `parse_answer` would unwrap the answer itself.
                return {"answer": value}
        return value

    def _is_wrapper(self, value: Any) -> bool:
        return self._is_wrapped and isinstance(value, dict) and list(value) == ["answer"]

    def parse_answer(self, text: str, *, is_stored: bool = False) -> Any:
        """Convert an answer to the type, or raise ValueError with what the model must correct.

        `is_stored` is for an answer that a run has already accepted, possibly under laxer checks.
        """
        value = decode_answer(text)
        is_malformed_object = value == text.strip() and _OBJECT_START.match(text)
        if is_malformed_object and self._object_options and not is_stored:
            # Malformed JSON must not be accepted as the `str` member of a union.
            raise ValueError("it is not valid JSON")
        if self._is_wrapper(value):
            try:
                return self._type_schema.convert_value(value["answer"], allow_lossy=is_stored)
            except ValueError:
                accepts_any_key = any("properties" not in option for option in self._object_options)
                if not accepts_any_key and "answer" not in self._field_names:
                    raise
        return self._type_schema.convert_value(value, allow_lossy=is_stored)

    def encode_answer(self, value: object) -> str | None:
        """Return JSON that `parse_answer` converts to `value`, or None if there is none."""
        with suppress(Exception):  # A user's serializer may raise any exception.
            for text in _generate_encodings(value):
                with suppress(Exception):
                    if self.parse_answer(text) == value:
                        return text
        return None

    def parse_partial_answer(self, text: str) -> Any:
        """Return a valid value from the start of an answer's JSON, or None if there is none yet."""
        try:
            partial = parse_partial_json(text)
        except ValueError:
            return None
        if self._is_wrapper(partial.value):
            partial = partial._replace(
                value=partial.value["answer"], open_depth=partial.open_depth - 1
            )
        if not partial.value:
            return None
        for value in generate_completions(self._type_schema.document, partial):
            with suppress(Exception):  # A user's validator may raise any exception.
                return self._type_schema.convert_value(value) if value else None
        return None


def _generate_encodings(value: object) -> Iterator[str]:
    """Yield `value` as JSON: with field names or aliases, and with or without a union's tag."""
    for by_alias in False, True:
        data = msgspec.to_builtins(
            value, enc_hook=functools.partial(_encode_object, by_alias=by_alias), str_keys=True
        )
        yield json.dumps(data, ensure_ascii=False)
        for key in TAG_KEYS if isinstance(data, dict) else ():
            yield json.dumps({key: type(value).__name__} | data, ensure_ascii=False)


def _encode_object(value: object, by_alias: bool) -> Any:
    return to_jsonable_python(value, by_alias=by_alias)


def decode_answer(text: str) -> Any:
    fence_match = _CODE_FENCE.search(text)
    for candidate in (text, fence_match[1] if fence_match else ""):
        with suppress(ValueError):
            return msgspec.json.decode(candidate)
    return text.strip()
