"""The OpenAI Responses format. The provider stores nothing, so requests include the reasoning."""

from collections.abc import Sequence

from outlast.core.file_parts import build_data_url, get_pdf_name
from outlast.core.files import File
from outlast.core.messages import CallResult, Json, Reply, Request, Usage
from outlast.models.formats.finish_reasons import parse_finish_reason
from outlast.models.formats.request_encoder import (
    RequestEncoder,
    is_responses_attachment,
)
from outlast.models.formats.response_parser import Part, ResponseParser, sanitize_tool_name
from outlast.models.json_codec import encode
from outlast.models.remote import errors

_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_STATUS_BY_EVENT = {"response.incomplete": "incomplete", "response.failed": "failed"}
_RENAMED_CHAT_FIELDS = {
    "reasoning_effort": ("reasoning", "effort"),
    "verbosity": ("text", "verbosity"),
    "max_tokens": ("", "max_output_tokens"),
    "max_completion_tokens": ("", "max_output_tokens"),
}
"""Chat Completions fields, as the enclosing object and the name that they have here."""


class ResponsesParser(ResponseParser):
    """Emits deltas to listeners, but builds the reply from complete items."""

    def initialize_state(self) -> None:
        self._items: list[Json] = []
        self._streamed_calls: dict[object, Part] = {}
        """By output index or item id, in their order. They hold the state of the deltas."""

    def read_event(self, event: Json) -> bool:
        kind = event.get("type") or ""
        if kind in ("response.output_text.delta", "response.refusal.delta"):
            self.append_text(event.get("delta") or "")
        elif kind in _REASONING_EVENTS:
            self.append_reasoning(event.get("delta") or "")
        elif kind == "response.reasoning_summary_part.added" and self.reasoning_chunks:
            self.append_reasoning("\n\n")
        elif kind == "response.output_item.added":
            self._start_item(event.get("item") or {}, event.get("output_index"))
        elif kind == "response.function_call_arguments.delta":
            if call := self._streamed_calls.get(event.get("output_index", event.get("item_id"))):
                self.append_arguments(event.get("delta") or "", call)
        elif kind == "response.output_item.done":
            self.is_reasoning = False
            self._items.append(event["item"])
        elif kind in _TERMINAL_EVENTS:
            self._read_response({"status": _STATUS_BY_EVENT.get(kind)} | event["response"])
            self.mark_ended()
        elif "output" in event:
            self._read_response(event)
        return kind.startswith("response.") and kind != "response.in_progress"

    def _start_item(self, item: Json, index: int | None) -> None:
        self.is_reasoning = item.get("type") == "reasoning"
        if item.get("type") == "function_call":
            call = Part("call", name=item.get("name") or "", id=item.get("call_id") or "")
            self._streamed_calls[item.get("id") if index is None else index] = call

    def _take_streamed_call(self, id: str) -> Part:
        """Remove and return the first streamed call with the provider's `id`, or a new part."""
        for key, call in self._streamed_calls.items():
            if call.id in (id, ""):
                return self._streamed_calls.pop(key)
        return Part("call")

    def mark_ended(self) -> None:
        if self._items and not self.finish:
            self._read_response({})
        self.has_ended = True

    def read_done_marker(self) -> None:
        self.mark_ended()

    def _read_response(self, response: Json) -> None:
        status = response.get("status")
        if status in ("failed", "cancelled"):
            raise errors.parse_error_payload(response.get("error") or f"the response was {status}")
        self.update_counts(response.get("usage"))
        reason = status
        if status == "incomplete":
            reason = (response.get("incomplete_details") or {}).get("reason") or "length"
        self.finish = parse_finish_reason(reason)
        if not (items := response.get("output") or self._items):
            return
        self.has_emitted_text = self.has_output()
        self.parts = []
        self.reasoning_chunks = []
        # An item's id refers to the preceding reasoning, so both are replayed or neither is.
        reasoning = [item for item in items if item.get("type") == "reasoning"]
        replays_reasoning = bool(reasoning) and all(map(_is_portable, reasoning))
        for item in items:
            self._read_item(item, replays_reasoning)

    def _read_item(self, item: Json, replays_reasoning: bool) -> None:
        kind = item.get("type")
        replay_fields = ("id", "phase") if replays_reasoning else ("phase",)
        attachments = {name: item[name] for name in replay_fields if item.get(name)}
        if kind == "function_call":
            id = item.get("call_id") or ""
            call = self.add_part(self._take_streamed_call(id))
            call.chunks, call.attachments = [item.get("arguments") or ""], attachments
            call.name, call.id = item["name"], id
        elif kind == "message":
            part = self.add_part(Part("text", attachments=attachments))
            for content in item.get("content") or ():
                self.append_text(content.get("text") or content.get("refusal") or "", part)
                if content.get("refusal"):
                    self.finish = "refused"
        elif replays_reasoning:
            self.add_part(Part("own", attachments={k: v for k, v in item.items() if v is not None}))
        if kind == "reasoning":
            texts = item.get("content") or item.get("summary") or ()
            self.append_reasoning("\n\n".join(entry.get("text") or "" for entry in texts))

    def get_usage(self) -> Usage:
        return Usage(
            self.get_token_count("input_tokens"),
            self.get_token_count("output_tokens"),
            self.get_token_count("input_tokens_details", "cached_tokens"),
            self.get_token_count("input_tokens_details", "cache_write_tokens"),
            self.get_token_count("output_tokens_details", "reasoning_tokens"),
            self.get_reported_cost(),
        )


def _is_portable(reasoning: Json) -> bool:
    """Return True if the item has content. An id alone is invalid, since nothing is stored."""
    return bool(reasoning.get("encrypted_content") or reasoning.get("content"))


class ResponsesEncoder(RequestEncoder):
    turns_field = "input"
    call_id_pattern = ".{1,64}"
    parser_class = ResponsesParser

    def get_path(self, stream: bool) -> str:
        return "responses"

    def build_fields(self, request: Request, stream: bool, max_output_tokens: int | None) -> Json:
        return {
            "model": self.name,
            "instructions": request.instructions or None if "no_developer" in self.quirks else None,
            "store": False,
            "include": None if "no_include" in self.quirks else ["reasoning.encrypted_content"],
            "temperature": self.options.temperature,
            "max_output_tokens": max_output_tokens,
            "stream": stream or None,
        }

    def get_extra_fields(self) -> Json:
        """Translate Chat Completions names, since `extra_body` may be written for that format."""
        fields = dict(self.options.extra_body)
        for chat_name, (parent, name) in _RENAMED_CHAT_FIELDS.items():
            if (value := fields.pop(chat_name, None)) is None:
                continue
            if parent:
                fields[parent] = {name: value} | (fields.get(parent) or {})
            else:
                fields.setdefault(name, value)
        return fields

    def encode_instructions(self, instructions: str) -> list[Json]:
        # The end of a leading developer message is a cache boundary. `instructions` has none.
        message = {"role": "developer", "content": instructions}
        return [] if "no_developer" in self.quirks else [message]

    def can_replay(self, attachments: Json) -> bool:
        return is_responses_attachment(attachments)

    def build_no_call_fields(self) -> Json:
        return {"tool_choice": "none"}

    def build_forced_call_fields(self, names: Sequence[str]) -> Json:
        tools = [{"type": "function", "name": name} for name in names]
        if len(tools) > 1:
            return {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": tools}}
        return {"tool_choice": tools[0] if tools else "required"}

    def encode_tool(self, name: str, description: str, schema: Json) -> Json:
        definition = {"name": name, "description": description, "parameters": schema}
        # Strict mode, the default here, would make every optional parameter required.
        return {"type": "function", **definition, "strict": False}

    def encode_user_turn(self, text: str, files: Sequence[File]) -> list[Json]:
        return [{"role": "user", "content": _encode_content(text, files)}]

    def encode_model_turn(self, reply: Reply) -> list[Json]:
        items: list[Json] = []
        pending_reasoning: list[
            Json
        ] = []  # Reasoning is rejected without the item that followed it.
        for part, attachments in self.iter_parts(reply):
            if part is None:
                pending_reasoning.append(attachments)
                continue
            if not isinstance(part, str):
                call = {"call_id": self.get_call_id(part), "name": sanitize_tool_name(part.name)}
                item = {
                    "type": "function_call",
                    **call,
                    "arguments": encode(part.arguments).decode(),
                }
            elif not part.strip():
                continue
            elif "id" in attachments:
                content = [{"type": "output_text", "text": part, "annotations": []}]
                message_fields: Json = {
                    "type": "message",
                    "status": "completed",
                    "content": content,
                }
                item = {"role": "assistant", **message_fields}
            else:
                item = {"role": "assistant", "content": part}
            items += [*pending_reasoning, item | attachments]
            pending_reasoning = []
        return items

    def encode_results_turn(self, results: Sequence[CallResult]) -> list[Json]:
        return [
            {
                "type": "function_call_output",
                "call_id": self.get_call_id(result.call),
                "output": _encode_content(result.text, result.images),
            }
            for result in results
        ]


def _encode_content(text: str, files: Sequence[File]) -> str | list[Json]:
    return [{"type": "input_text", "text": text}, *map(_encode_file, files)] if files else text


def _encode_file(file: File) -> Json:
    url = build_data_url(file)
    if file.is_pdf:
        return {"type": "input_file", "filename": get_pdf_name(file), "file_data": url}
    return {"type": "input_image", "image_url": url, "detail": "auto"}


ENCODER_CLASS = ResponsesEncoder
