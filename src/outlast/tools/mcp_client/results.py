"""Conversion of an MCP server's content to what the model reads."""

import json
from base64 import b64decode
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from email.message import Message
from typing import Any
from urllib.parse import unquote

from msgspec import UNSET
lazy import mcp_types as types

from outlast.core.errors import ToolError
from outlast.core.files import File, detect_media_type
from outlast.core.messages import Json
from outlast.core.tool import ToolResult, encode_compact_json

_RESULT_KEY = "result"
_WRAPPER_KEYS = (_RESULT_KEY, "content")
"""The keys under which SDKs and the reference servers put a value that is not an object."""
_MIN_ELIDED_LENGTH = 200

type _Part = str | File
type _Resource = types.TextResourceContents | types.BlobResourceContents


def convert_tool_result(result: types.CallToolResult) -> ToolResult:
    """Raise ToolError if the server marks `result` as an error."""
    parts = [_convert_block(block) for block in result.content]
    if result.structured_content is not None:
        parts += _convert_structured_content(result.structured_content, result.content)
    if result.is_error:
        raise ToolError(_join_text(parts) or "The tool failed and gave no reason.")
    converted = _build_result(parts, "")  # not "Done.": it may be an empty file, or a lookup's miss
    return replace(converted, data=_get_data(result, converted.text))


def unwrap_result_schema(schema: Json | None) -> Json:
    """Return the schema of the `ToolResult.data` of a tool whose output schema is `schema`."""
    properties = (schema or {}).get("properties")
    if schema and isinstance(properties, dict) and list(properties) == [_RESULT_KEY]:
        inner_schema = properties[_RESULT_KEY]
        definitions = {"$defs": schema.get("$defs", {})}
        return inner_schema | definitions if isinstance(inner_schema, dict) else {}
    return schema or {}


def _get_data(result: types.CallToolResult, text: str) -> Any:
    """Return the structured content, or else `text` decoded, if it is a JSON object or array."""
    content = result.structured_content
    if isinstance(content, dict) and list(content) == [_RESULT_KEY]:
        return content[_RESULT_KEY]
    if content is None and text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return UNSET if content is None else content


def convert_resources(resources: Sequence[_Resource]) -> ToolResult:
    parts: list[_Part] = []
    for resource in resources:
        if len(resources) > 1:
            parts.append(f"[{resource.uri}]")
        parts.append(_convert_resource(resource))
    return _build_result(parts, "The resource is empty.")


def _join_text(parts: Sequence[_Part]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _build_result(parts: Sequence[_Part], empty_text: str) -> ToolResult:
    files = [part for part in parts if isinstance(part, File)]
    noun = "image" if all(file.is_image for file in files) else "file"
    default_text = f"The {noun} is attached." if files else empty_text
    return ToolResult(_join_text(parts) or default_text, files)


def _convert_block(block: types.ContentBlock) -> _Part:
    if block.type == "text":
        return block.text
    if block.type == "resource":
        return _convert_resource(block.resource)
    if block.type == "resource_link":
        suffix = f" ({block.description})" if block.description else ""
        return f"{block.name}: {block.uri}{suffix}"
    content = _decode_blob(block.data, block.mime_type)
    return f"[{block.mime_type} content, which can't be shown]" if content is None else content


def _convert_resource(resource: _Resource) -> _Part:
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    content = _decode_blob(resource.blob, resource.mime_type or "")
    if isinstance(content, File) and content.is_pdf:
        return File(content.data, name=unquote(str(resource.uri).rpartition("/")[2]))
    return f"[binary data: {resource.uri}]" if content is None else content


def _decode_blob(blob: str, mime_type: str) -> _Part | None:
    """Return None for binary data. Servers label many files application/octet-stream."""
    header = Message()
    header["Content-Type"] = mime_type or "application/octet-stream"
    errors = "replace" if header.get_content_maintype() == "text" else "strict"
    with suppress(ValueError, LookupError):
        data = b64decode(blob)
        if detect_media_type(data):
            return File(data)
        is_utf16 = data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))
        charset = header.get_content_charset("utf-8-sig")
        if is_utf16 and not charset.startswith("utf-32"):  # whose byte order mark starts the same
            charset = "utf-16"
        text = data.decode(charset, errors)
        return None if "\0" in text else text
    return None


def _convert_structured_content(value: Any, blocks: Sequence[types.ContentBlock]) -> list[str]:
    """Return `value` as JSON, or nothing if it only repeats `blocks`, as most servers' does."""
    payloads = {_get_payload(block) for block in blocks}
    block_values = {_serialize(payload) for payload in payloads}
    for block in blocks:
        if block.type == "text":
            with suppress(ValueError, RecursionError):
                block_values.add(_serialize(json.loads(block.text)))
        block_values.add(_serialize(block.model_dump(by_alias=True, exclude_none=True)))

    def is_duplicate(item: Any) -> bool:
        if _serialize(item) in block_values:
            return True
        if isinstance(item, list):  # a list may have been sent as one block for each element
            return len(item) == len(blocks) > 0 and block_values.issuperset(map(_serialize, item))
        is_wrapper = isinstance(item, dict) and len(item) == 1 and next(iter(item)) in _WRAPPER_KEYS
        return is_wrapper and is_duplicate(*item.values())

    def elide_payloads(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: elide_payloads(child) for key, child in item.items()}
        if isinstance(item, list):
            return [elide_payloads(child) for child in item]
        is_payload = isinstance(item, str) and len(item) >= _MIN_ELIDED_LENGTH and item in payloads
        return "[the content above]" if is_payload else item

    return [] if is_duplicate(value) else [encode_compact_json(elide_payloads(value))]


def _get_payload(block: types.ContentBlock) -> str:
    """Return the block's text, base64 data or URI."""
    source = block.resource if block.type == "resource" else block
    values = (getattr(source, name, None) for name in ("text", "data", "blob", "uri"))
    return str(next(value for value in values if value is not None))


def _serialize(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
