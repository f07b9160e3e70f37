"""The Anthropic Messages format."""

from collections.abc import Sequence

from outlast.core.file_parts import encode_base64
from outlast.core.files import File
from outlast.core.messages import CallResult, Json, Reply, Request, Usage
from outlast.models.formats.finish_reasons import is_tool_call_reason, parse_finish_reason
from outlast.models.formats.request_encoder import RequestEncoder
from outlast.models.formats.response_parser import Part, ResponseParser, sanitize_tool_name
from outlast.models.json_codec import encode

# Anthropic's advice for agents. The format requires a limit, and thinking counts against it.
_DEFAULT_MAX_TOKENS = 64_000
_MIN_ANSWER_TOKENS = 16_384  # The minimum beyond an explicit thinking budget.
# This is about ten minutes of output, after which the provider may close the connection.
_MAX_NON_STREAMING_TOKENS = 21_333
_CACHE_CONTROL = {"type": "ephemeral"}


class AnthropicParser(ResponseParser):
    def initialize_state(self) -> None:
        self._blocks: dict[int, Part] = {}

    def read_event(self, event: Json) -> bool:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._apply_delta(self._blocks[event.get("index", 0)], event["delta"])
        elif kind == "content_block_start":
            self._blocks[event.get("index", 0)] = self._start_block(
                event["content_block"], is_complete=False
            )
            self.is_reasoning = event["content_block"]["type"] == "thinking"
        elif kind == "content_block_stop":
            self.is_reasoning = False
        elif kind == "message_start":
            self.update_counts(event["message"].get("usage"))
        elif kind == "message_delta":
            self.update_counts(event.get("usage"))
            if (event.get("delta") or {}).get("stop_reason"):
                self._read_stop_reason(event["delta"])
        elif kind == "message_stop":
            self.mark_ended()
        elif kind == "message" or "content" in event:
            self.update_counts(event.get("usage"))
            for block in event.get("content") or ():
                self._start_block(block, is_complete=True)
            self._read_stop_reason(event)
        return kind != "ping"

    def _read_stop_reason(self, message: Json) -> None:
        if message.get("stop_reason") != "pause_turn":
            self.finish = parse_finish_reason(message.get("stop_reason"))
            self.expects_calls = is_tool_call_reason(message.get("stop_reason"))
            return
        self.finish = "stop"
        # Otherwise the tool results continue the reply.
        if all(part.kind != "call" for part in self.parts):
            container = message.get("container")
            self.continuation = {"container": container["id"]} if container else {}

    def truncate_paused_reply(self) -> None:
        super().truncate_paused_reply()
        # A server tool call without a result is valid only at the end of a request.
        while self.parts and self.parts[-1].attachments.get("type", "").endswith("tool_use"):
            self.parts.pop()

    def _start_block(self, block: Json, is_complete: bool) -> Part:
        if block["type"] == "text":
            part = self.add_part(Part("text"))
            self._append_block_text(block.get("text") or "", part)
            return part
        if block["type"] == "tool_use":
            argument_chunks = [block.get("input")] if is_complete or block.get("input") else []
            return self.add_part(
                Part("call", argument_chunks, name=block["name"], id=block.get("id") or "")
            )
        if block["type"] == "thinking":
            self.append_reasoning(block.get("thinking") or "")
        return self.add_part(Part("own", attachments=dict(block)))

    def _append_block_text(self, text: str, part: Part) -> None:
        if text and self.preceding_text:
            # The paragraph break is a separate part. Blank parts are not replayed, so the
            # provider's blocks return unchanged.
            separator = Part("text")
            self.parts.insert(0, separator)
            self.append_text("\n\n", separator)
            self.preceding_text = ""
        self.append_text(text, part)

    def _apply_delta(self, part: Part, delta: Json) -> None:
        if text := delta.get("text"):
            self._append_block_text(text, part)
        elif partial_json := delta.get("partial_json"):
            self.append_arguments(partial_json, part)
        elif thought := delta.get("thinking"):
            part.chunks.append(thought)
            self.append_reasoning(thought)
        elif signature := delta.get("signature"):
            part.attachments["signature"] = (part.attachments.get("signature") or "") + signature

    def build_reply(self, request: Request) -> Reply:
        for part in self.parts:
            if part.kind == "own" and part.chunks:
                block = part.attachments
                streamed_text = "".join(part.chunks)
                if block["type"] == "thinking":
                    block["thinking"] = (block.get("thinking") or "") + streamed_text
                else:  # The block is a server-side tool call.
                    block["input"] = self.build_call(part).arguments
                part.chunks = []  # A continuation parses this part again.
        return super().build_reply(request)

    def get_usage(self) -> Usage:
        cache_read_tokens = self.get_token_count("cache_read_input_tokens")
        cache_write_tokens = self.get_token_count("cache_creation_input_tokens")
        return Usage(
            self.get_token_count("input_tokens") + cache_read_tokens + cache_write_tokens,
            self.get_token_count("output_tokens"),
            cache_read_tokens,
            cache_write_tokens,
            self.get_token_count("output_tokens_details", "thinking_tokens"),
        )


class AnthropicEncoder(RequestEncoder):
    turns_field = "messages"
    call_id_pattern = r"[\w-]{1,64}"
    parser_class = AnthropicParser

    def get_path(self, stream: bool) -> str:
        return "messages"

    def get_max_output_tokens(self) -> int:
        if self.options.max_output_tokens:
            return self.options.max_output_tokens
        thinking = self.options.extra_body.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        minimum = budget + _MIN_ANSWER_TOKENS if isinstance(budget, int) else 1
        context_window = self.options.context_window or self.context_window
        return max(minimum, min(_DEFAULT_MAX_TOKENS, context_window // 2))

    def build_continuation(self, body: bytes, paused: Reply, fields: Json) -> bytes:
        entries = encode(self.encode_model_turn(paused))[1:-1]
        body = b"%b,%b]}" % (body.removesuffix(b"]}"), entries)
        return super().build_continuation(body, paused, fields)

    def needs_stream(self) -> bool:
        return self.get_max_output_tokens() > _MAX_NON_STREAMING_TOKENS

    def build_fields(self, request: Request, stream: bool, max_output_tokens: int | None) -> Json:
        # The top-level cache marker follows the end of the conversation automatically, so no turn
        # changes. The marker on the instructions lets other runs share them and the tools.
        cache_fields = {} if "no_cache_marks" in self.quirks else {"cache_control": _CACHE_CONTROL}
        system = [{"type": "text", "text": request.instructions, **cache_fields}]
        return {
            "model": self.name,
            "max_tokens": max_output_tokens,
            "temperature": self.options.temperature,
            "stream": stream or None,
            "system": system if request.instructions.strip() else None,
            **cache_fields,
        }

    def build_no_call_fields(self) -> Json:
        return {"tool_choice": {"type": "none"}}

    def build_forced_call_fields(self, names: Sequence[str]) -> Json:
        return {"tool_choice": {"type": "tool", "name": names[0]} if names else {"type": "any"}}

    def can_force(self, names: Sequence[str]) -> bool:
        return len(names) == 1

    def encode_tool(self, name: str, description: str, schema: Json) -> Json:
        return {"name": name, "description": description, "input_schema": schema}

    def encode_user_turn(self, text: str, files: Sequence[File]) -> list[Json]:
        return [{"role": "user", "content": _encode_blocks(text, files)}]

    def encode_model_turn(self, reply: Reply) -> list[Json]:
        blocks: list[Json] = []
        for part, attachments in self.iter_parts(reply):
            if part is None:
                if attachments.get("signature") != "":  # Truncated thinking has no signature.
                    blocks.append(attachments)
            elif not isinstance(part, str):
                call = {"id": self.get_call_id(part), "name": sanitize_tool_name(part.name)}
                blocks.append({"type": "tool_use", **call, "input": part.arguments})
            elif part.strip():
                blocks.append({"type": "text", "text": part})
        return [{"role": "assistant", "content": blocks}]

    def encode_results_turn(self, results: Sequence[CallResult]) -> list[Json]:
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": self.get_call_id(result.call),
                "content": _encode_blocks(result.text, result.images)
                if result.images
                else result.text,
                "is_error": result.failed,
            }
            for result in results
        ]
        return [{"role": "user", "content": blocks}]


def _encode_blocks(text: str, files: Sequence[File]) -> list[Json]:
    return [*map(_encode_file, files), {"type": "text", "text": text}]


def _encode_file(file: File) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": encode_base64(file)}
    if not file.is_pdf:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": file.name} if file.name else {})


ENCODER_CLASS = AnthropicEncoder
