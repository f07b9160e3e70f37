"""The OpenAI Chat Completions format, including the deviations of compatible providers."""

from collections.abc import Sequence
from typing import Any

from outlast.core.file_parts import build_data_url, encode_file_part
from outlast.core.files import File
from outlast.core.messages import (
    FINAL_ANSWER,
    CallResult,
    Json,
    ModelTurn,
    Reply,
    Request,
    Usage,
    UserTurn,
)
from outlast.models.formats.finish_reasons import (
    Finish,
    is_known_reason,
    is_tool_call_reason,
    parse_finish_reason,
)
from outlast.models.formats.inline_markup import ReasoningSplitter
from outlast.models.formats.request_encoder import (
    FOREIGN_SIGNATURE,
    RequestEncoder,
    format_files_caption,
    is_responses_attachment,
)
from outlast.models.formats.response_parser import Part, ResponseParser, sanitize_tool_name
from outlast.models.json_codec import decode, encode
from outlast.models.remote import errors

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ALL_REASONING_FIELDS = frozenset((*_REASONING_FIELDS, "reasoning_details"))
_DETAIL_TEXT_FIELDS = ("text", "summary")
_FILLER_MESSAGE = {"role": "assistant", "content": "Understood."}
_USER_FILLER_MESSAGE = {"role": "user", "content": "(empty)"}


class ChatParser(ResponseParser):
    def initialize_state(self) -> None:
        self._splitter = ReasoningSplitter()
        self._calls: list[Part] = []
        self._calls_by_index: dict[int, Part] = {}
        self._replay_fields: Json = {}
        """Fields to replay on the message. True is a placeholder for the reasoning text."""
        self._details: list[Json] = []
        self._thinking_blocks: list[Part] = []
        """Mistral's typed reasoning. A signature covers one block."""
        self._streamed_fields: set[str] = set()
        """The fields received as deltas, which a final complete message only repeats."""
        self._has_started = self._is_refused = False

    def read_event(self, event: Json) -> bool:
        if "usage" in event or "x_groq" in event:
            self.update_counts(event.get("usage") or (event.get("x_groq") or {}).get("usage"))
        if not (choices := event.get("choices")):
            return False
        self._has_started = True
        choice = choices[0]
        if choice.get("index"):  # Only the first choice is used.
            return True
        reason = choice.get("finish_reason")
        if choice.get("error") or reason in ("error", "insufficient_system_resource"):
            raise errors.parse_error_payload(
                choice.get("error") or f"the reply ended with '{reason}'"
            )
        if "usage" in choice:
            self.update_counts(choice["usage"])
        message = choice.get("delta") or {}
        self._streamed_fields.update(filter(message.get, message))
        is_complete = not message and choice.get("message") is not None
        if is_complete:
            message = {k: v for k, v in choice["message"].items() if k not in self._streamed_fields}
        has_progress = self.read_message(message, is_complete)
        if reason or is_complete:
            self.finish = "refused" if self._is_refused else self._parse_finish(choice)
        return has_progress or self.finish is not None

    def _parse_finish(self, choice: Json) -> Finish:
        reason = choice.get("finish_reason")
        upstream_reason = choice.get("native_finish_reason")
        if reason == "stop" and upstream_reason and is_known_reason(upstream_reason):
            reason = upstream_reason  # A router reports an unmapped reason as "stop".
        self.expects_calls = is_tool_call_reason(reason)
        # Calls with valid JSON are complete, and executing them does not complete the run.
        completeness = (
            call.name != FINAL_ANSWER and _get_complete_arguments(call) for call in self._calls
        )
        if not is_known_reason(reason) and self._calls and all(completeness):
            return "stop"
        return parse_finish_reason(reason)

    def has_output(self) -> bool:
        return bool(self._calls) or super().has_output()

    def mark_ended(self) -> None:
        if self._has_started:
            super().mark_ended()

    def read_done_marker(self) -> None:
        self.mark_ended()

    def read_message(self, message: Json, is_complete: bool) -> bool:
        has_reasoning_field = not _ALL_REASONING_FIELDS.isdisjoint(message)
        has_reasoning = has_reasoning_field and self._read_reasoning(message)
        content = message.get("content")
        if isinstance(content, list):
            for part in content:
                self._read_typed_content(part)
        elif content:
            self._add_text(*self._splitter.feed(content))
        if refusal := message.get("refusal"):
            self._is_refused = True
            self.append_text(refusal)
        if extra := message.get("extra_content"):
            self._replay_fields["extra_content"] = extra
        fragments = message.get("tool_calls") or ()
        for fragment in fragments:
            self._read_call(fragment, is_complete)
        return bool(has_reasoning or content or refusal or fragments)

    def _read_typed_content(self, part: Json) -> None:
        if part.get("type") == "thinking":
            self._read_thinking(part)
        elif text := part.get("text"):
            self._add_text(*self._splitter.feed(text))

    def _read_thinking(self, chunk: Json) -> None:
        inner = chunk.get("thinking") or ""
        signature = chunk.get("signature")
        text = inner if isinstance(inner, str) else "".join(p.get("text", "") for p in inner)
        self._replay_fields["content"] = True
        self.append_reasoning(text)
        blocks = self._thinking_blocks
        previous_signature = blocks[-1].attachments.get("signature") if blocks else None
        follows_signed_block = previous_signature not in (None, signature)
        if not blocks or (follows_signed_block and (signature or (text and blocks[-1].chunks))):
            blocks.append(Part("own"))
        block = blocks[-1]
        if text:
            block.chunks.append(text)
        if signature:
            block.attachments["signature"] = signature

    def _add_text(self, thought: str, answer: str) -> None:
        if thought:
            self.append_reasoning(thought)
        if answer:
            self.append_text(answer)

    def _read_reasoning(self, message: Json) -> bool:
        details = message.get("reasoning_details") or ()
        for detail in details:
            self._read_detail(detail)
        for field in _REASONING_FIELDS:  # A provider may send the same text in several fields.
            if (text := message.get(field)) and isinstance(text, str):
                self._replay_fields[field] = True
                self.append_reasoning(text)
                return True
        if details:
            self.append_reasoning(
                "".join(d.get(key) or "" for d in details for key in _DETAIL_TEXT_FIELDS)
            )
        return bool(details)

    def _read_detail(self, detail: Json) -> None:
        """Merge the streamed chunks of a block, because its signature covers all of them."""
        last = self._details[-1] if self._details else {}
        is_same_block = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if not (last and is_same_block) or "data" in detail or last.get("signature"):
            last = {}
            self._details.append(last)
        for key, value in detail.items():
            if key in _DETAIL_TEXT_FIELDS and isinstance(value, str):
                last[key] = last.get(key) or []
                last[key].append(value)
            elif value or key not in last:
                last[key] = value

    def _read_call(self, fragment: Json, is_complete: bool) -> None:
        function = fragment.get("function") or {}
        id = str(fragment.get("id") or "")
        index = fragment.get("index")
        name = function.get("name") or ""
        arguments = function.get("arguments")
        call = None if is_complete else self._find_continued_call(id, index)
        if call and name and call.name not in ("", name):
            call = None
        elif (
            call
            and str(arguments).startswith("{")
            and (raw_arguments := _get_complete_arguments(call))
        ):
            is_repeated = id and raw_arguments == arguments
            replaces_placeholder = raw_arguments == "{}" and arguments != "{}" and (id or not name)
            if is_repeated:
                arguments = None
            elif replaces_placeholder:
                call.chunks.clear()
            elif name:
                call = None
        if call is None:
            call = Part("call")
            self._calls.append(call)
        if index is not None:
            self._calls_by_index[index] = call
        call.id, call.name = call.id or id, call.name or name
        if arguments not in (None, ""):
            self.append_arguments(arguments, call)
        if extra := fragment.get("extra_content"):
            call.attachments["extra_content"] = extra

    def _find_continued_call(self, id: str, index: int | None) -> Part | None:
        """Return the call that a fragment continues, or None if it starts a new call.

        A new `id` starts a new call. Otherwise `index` selects the call; the default is the last.
        """
        last = self._calls[-1] if self._calls else None
        call = last if index is None else self._calls_by_index.get(index)
        if call and id and call.id not in ("", id):
            return next((known for known in self._calls if known.id == id), None)
        return call

    def get_usage(self) -> Usage:
        input_tokens = self.get_token_count("prompt_tokens")
        output_tokens = self.get_token_count("completion_tokens")
        # Google and xAI count reasoning only in the total.
        unlisted_tokens = max(
            0, self.get_token_count("total_tokens") - input_tokens - output_tokens
        )
        return Usage(
            input_tokens,
            output_tokens + unlisted_tokens,
            self.get_token_count("prompt_tokens_details", "cached_tokens")
            or self.get_token_count("prompt_cache_hit_tokens")
            or self.get_token_count("num_cached_tokens")
            or self.get_token_count("cached_tokens"),
            self.get_token_count("prompt_tokens_details", "cache_write_tokens"),
            self.get_token_count("completion_tokens_details", "reasoning_tokens")
            or unlisted_tokens,
            self.get_reported_cost(),
        )

    def build_reply(self, request: Request) -> Reply:
        self._add_text(*self._splitter.close())
        if any(block.attachments for block in self._thinking_blocks):
            self._replay_fields["content"] = [
                _build_thinking_block("".join(block.chunks)) | block.attachments
                for block in self._thinking_blocks
            ]
        if self._details:  # The details include the reasoning text.
            for detail in self._details:
                detail |= {
                    key: "".join(detail[key]) for key in _DETAIL_TEXT_FIELDS if detail.get(key)
                }
            self._replay_fields = {"reasoning_details": self._details}
        if self._replay_fields:
            self.parts.insert(0, Part("own", attachments=self._replay_fields))
        self.parts += self._calls
        return super().build_reply(request)


def _build_thinking_block(text: str) -> Json:
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}] if text else []}


def _get_complete_arguments(call: Part) -> str | None:
    """Return the arguments of `call` if they are a complete JSON object, or else None."""
    if not (call.chunks and str(call.chunks[-1]).rstrip().endswith("}")):
        return None
    raw_arguments = "".join(map(str, call.chunks))
    try:
        decode(raw_arguments)
    except ValueError:
        return None
    return raw_arguments


class ChatEncoder(RequestEncoder):
    turns_field = "messages"
    parser_class = ChatParser

    def get_path(self, stream: bool) -> str:
        return "chat/completions"

    def build_fields(self, request: Request, stream: bool, max_output_tokens: int | None) -> Json:
        quirks = self.quirks
        limit_field = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
        fields: Json = {
            "model": self.name,
            "temperature": self.options.temperature,
            limit_field: max_output_tokens,
        }
        if stream:
            fields["stream"] = True
            if "no_stream_options" not in quirks:
                fields["stream_options"] = {"include_usage": True}
        if "cache_marks" in quirks and "no_cache_marks" not in quirks and "claude" in self.name:
            fields["cache_control"] = {"type": "ephemeral"}
        return fields

    def build_no_call_fields(self) -> Json:
        # The tools are omitted instead, which every provider supports.
        return {"tool_choice": None}

    def build_forced_call_fields(self, names: Sequence[str]) -> Json:
        tools = [{"type": "function", "function": {"name": name}} for name in names]
        if len(tools) > 1:
            allowed_tools = {"mode": "required", "tools": tools}
            return {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed_tools}}
        return {"tool_choice": tools[0] if tools else "required"}

    def can_force(self, names: Sequence[str]) -> bool:
        if len(names) > 1:
            return "allowed_tools" in self.quirks
        return "no_named_calls" not in self.quirks

    def encode_added_instruction(self, instruction: str) -> list[Json]:
        fillers = [_FILLER_MESSAGE] if "alternate" in self.quirks else []
        return fillers + self.encode_user_turn(instruction, ())

    def encode_tool(self, name: str, description: str, schema: Json) -> Json:
        function = {"name": name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    def encode_tools(self, request: Request) -> list[Json]:
        return super().encode_tools(request) if request.may_call else []

    def encode_instructions(self, instructions: str) -> list[Json]:
        if "no_system" not in self.quirks:
            return [{"role": "system", "content": instructions}]
        return self.encode_user_turn(instructions, ()) + (
            [_FILLER_MESSAGE] if "alternate" in self.quirks else []
        )

    def encode_turns(self, request: Request) -> list[bytes]:
        if "alternate" not in self.quirks:
            return super().encode_turns(request)
        # The roles must alternate, from a user's. Merging turns would change the prefix.
        entries = []
        expects_assistant = False
        for turn in request.turns:
            if entry := turn.rendered.get(self._cache_key) or self.encode_turn(turn):
                if expects_assistant and isinstance(turn, UserTurn):
                    entries.append(encode(_FILLER_MESSAGE))
                elif not expects_assistant and isinstance(turn, ModelTurn):  # an imported greeting
                    entries.append(encode(_USER_FILLER_MESSAGE))
                entries.append(entry)
                expects_assistant = not isinstance(turn, ModelTurn)
        return entries

    def encode_user_turn(self, text: str, files: Sequence[File]) -> list[Json]:
        if not files:
            return [{"role": "user", "content": text}]
        parts = [{"type": "text", "text": text}, *map(self._encode_file, files)]
        return [{"role": "user", "content": parts}]

    def _encode_file(self, file: File) -> Json:
        if file.is_pdf and "document_url" in self.quirks:
            name_field = {"document_name": file.name} if file.name else {}
            return {"type": "document_url", "document_url": build_data_url(file), **name_field}
        return encode_file_part(file)

    def can_replay(self, attachments: Json) -> bool:
        return not is_responses_attachment(attachments)

    def encode_model_turn(self, reply: Reply) -> list[Json]:
        message: Json = {"role": "assistant", "content": reply.text if reply.text.strip() else None}
        calls = []
        for part, attachments in self.iter_parts(reply):
            if part is None:
                message |= self._encode_reasoning(reply, attachments)
            elif not isinstance(part, str):
                function = {
                    "name": sanitize_tool_name(part.name),
                    "arguments": self.encode_arguments(part.arguments),
                }
                entry = {"id": self.get_call_id(part), "type": "function", "function": function}
                calls.append(entry | attachments)
        if calls:
            message["tool_calls"] = calls
            if "reasoning_required" in self.quirks:
                message.setdefault("reasoning_content", "")
            if self.name.startswith("gemini") and not self.is_same_origin(reply):
                calls[0]["extra_content"] = {"google": {"thought_signature": FOREIGN_SIGNATURE}}
        return [message]

    def encode_arguments(self, arguments: Json) -> Any:
        return encode(arguments).decode()

    def _encode_reasoning(self, reply: Reply, replay_fields: Json) -> Json:
        if "no_reasoning" in self.quirks:
            return {}
        fields = {
            name: reply.reasoning if value is True else value
            for name, value in replay_fields.items()
        }
        if "content" in fields:
            blocks = replay_fields["content"]
            if blocks is True:
                blocks = [_build_thinking_block(reply.reasoning)]
            text_blocks = [{"type": "text", "text": reply.text}] if reply.text else []
            fields["content"] = [*blocks, *text_blocks]
        return fields

    def encode_results_turn(self, results: Sequence[CallResult]) -> list[Json]:
        messages = [self.encode_result(result) for result in results]
        # A tool message holds only text, so its files follow in a user message.
        if files := [file for result in results for file in result.images]:
            if "alternate" in self.quirks:
                messages.append(_FILLER_MESSAGE)
            messages += self.encode_user_turn(format_files_caption(files), files)
        return messages

    def encode_result(self, result: CallResult) -> Json:
        return {
            "role": "tool",
            "tool_call_id": self.get_call_id(result.call),
            "content": result.text,
        }


ENCODER_CLASS = ChatEncoder
