"""Ollama's native chat format. Its /v1 cannot set the context window and drops excess input."""

from collections.abc import Sequence
from typing import Any

from outlast.core.errors import ModelError
from outlast.core.file_parts import encode_base64
from outlast.core.files import File
from outlast.core.messages import CallResult, Json, Request, Usage
from outlast.models.formats.finish_reasons import parse_finish_reason
from outlast.models.formats.openai_chat import ChatEncoder, ChatParser
from outlast.models.formats.request_encoder import compute_text_size
from outlast.models.formats.response_parser import sanitize_tool_name

_INITIAL_CONTEXT_WINDOW = 16_384
_RESERVED_OUTPUT_TOKENS = 4_096
_MIN_BYTES_PER_TOKEN = 2


class OllamaParser(ChatParser):
    def read_event(self, event: Json) -> bool:
        if "choices" in event:
            return super().read_event(event)
        has_progress = self.read_message(event.get("message") or {}, is_complete=True)
        if event.get("done"):
            self.finish = parse_finish_reason(event.get("done_reason"))
            self.update_counts(event)
        return has_progress or self.finish is not None

    def get_usage(self) -> Usage:
        if "done" not in self.counts:
            return super().get_usage()
        return Usage(
            self.get_token_count("prompt_eval_count"),
            self.get_token_count("eval_count"),
            self.get_token_count("prompt_eval_cached_count"),
        )


class OllamaEncoder(ChatEncoder):
    parser_class = OllamaParser
    fixed_quirks = ("no_pdf", "no_forced_calls")  # It ignores `tool_choice`.
    _requested_context_window = _INITIAL_CONTEXT_WINDOW
    """Each change reloads the model, so the requested context window only grows, by doubling."""

    def get_path(self, stream: bool) -> str:
        return "../api/chat"

    def encode_body(self, request: Request, stream: bool, max_output_tokens: int | None) -> bytes:
        body = super().encode_body(request, stream, max_output_tokens)
        if self.options.context_window or self._requested_context_window >= self.context_window:
            return body
        max_input_bytes = (
            self._requested_context_window - (max_output_tokens or _RESERVED_OUTPUT_TOKENS)
        ) * _MIN_BYTES_PER_TOKEN
        # The second test scans every turn, so it runs last.
        if (
            len(body) <= max_input_bytes
            or compute_text_size(request, len(body), has_pdf_data=False) <= max_input_bytes
        ):
            return body
        self._requested_context_window *= 2
        self.prefix_cache.clear()
        return self.encode_body(request, stream, max_output_tokens)

    def get_requested_context_window(self) -> int:
        grown_window = min(self._requested_context_window, self.context_window)
        return self.options.context_window or grown_window

    def build_fields(self, request: Request, stream: bool, max_output_tokens: int | None) -> Json:
        return {
            "model": self.name,
            "stream": stream,
            "truncate": False,  # An error is safer than silently dropped input.
            "options": {
                "num_ctx": self.get_requested_context_window(),
                "num_predict": max_output_tokens,
                "temperature": self.options.temperature,
            },
        }

    def update_quirks_from_error(self, error: ModelError) -> None:
        super().update_quirks_from_error(error)
        if error.kind == "overflow" and self._requested_context_window < self.context_window:
            self._requested_context_window *= 2

    def encode_user_turn(self, text: str, files: Sequence[File]) -> list[Json]:
        image_fields = {"images": list(map(encode_base64, files))} if files else {}
        return [{"role": "user", "content": text, **image_fields}]

    def encode_arguments(self, arguments: Json) -> Any:
        return arguments

    def encode_result(self, result: CallResult) -> Json:
        return super().encode_result(result) | {"tool_name": sanitize_tool_name(result.call.name)}


ENCODER_CLASS = OllamaEncoder
