"""The Gemini generateContent format."""

import re
from collections.abc import Sequence

from outlast.core.file_parts import encode_base64
from outlast.core.files import File
from outlast.core.messages import CallResult, Json, Reply, Request, ToolCall, Usage
from outlast.models.formats.finish_reasons import parse_finish_reason
from outlast.models.formats.request_encoder import (
    FOREIGN_SIGNATURE,
    RequestEncoder,
    format_files_caption,
)
from outlast.models.formats.response_parser import Part, ResponseParser, sanitize_tool_name

_MODELS_WITHOUT_NESTED_IMAGES = re.compile(r"gemini-[12]\.|gemma")
_SIGNATURE = "thoughtSignature"


class GeminiParser(ResponseParser):
    may_contain_markup = False
    _continuation_token: str | None = None

    def read_event(self, event: Json) -> bool:
        self.update_counts(event.get("usageMetadata"))
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self.finish = "refused"
        candidate = (event.get("candidates") or [{}])[0]
        parts = (candidate.get("content") or {}).get("parts") or ()
        for part in parts:
            self._read_part(part)
        reason = candidate.get("finishReason")
        self._continuation_token = candidate.get("continuationToken") or self._continuation_token
        if reason == "CONTINUATION" and self._continuation_token:
            self.finish = "stop"
            self.continuation = {"continuationToken": self._continuation_token}
        elif reason:
            self.finish = parse_finish_reason(reason, candidate.get("finishMessage"))
        return bool(parts or self.finish)

    def _read_part(self, part: Json) -> None:
        signature_fields = {_SIGNATURE: part[_SIGNATURE]} if part.get(_SIGNATURE) else {}
        if call := part.get("functionCall"):
            self.add_part(
                Part(
                    "call", [call.get("args")], signature_fields, call["name"], call.get("id") or ""
                )
            )
        elif "text" in part and not part.get("thought"):
            # A signature is valid only for the part that carried it, so that part is not merged.
            signed_part = (
                self.add_part(Part("text", attachments=signature_fields))
                if signature_fields
                else None
            )
            self.append_text(part["text"] or "", signed_part)
        else:
            self.append_reasoning(part.get("text") or "")
            if signature_fields:
                self.add_part(Part("own", attachments=part))

    def get_context_tokens(self, usage: Usage) -> int:
        return self.get_token_count("promptTokenCount")

    def get_usage(self) -> Usage:
        thoughts = self.get_token_count("thoughtsTokenCount")
        return Usage(
            self.get_token_count("promptTokenCount")
            + self.get_token_count("toolUsePromptTokenCount"),
            self.get_token_count("candidatesTokenCount") + thoughts,
            self.get_token_count("cachedContentTokenCount"),
            reasoning_tokens=thoughts,
        )


class GeminiEncoder(RequestEncoder):
    turns_field = "contents"
    parser_class = GeminiParser

    def get_path(self, stream: bool) -> str:
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"{'' if '/' in self.name else 'models/'}{self.name}:{method}"

    def build_fields(self, request: Request, stream: bool, max_output_tokens: int | None) -> Json:
        has_system_instruction = request.instructions and "no_system" not in self.quirks
        return {
            "systemInstruction": {"parts": [{"text": request.instructions}]}
            if has_system_instruction
            else None,
            "generationConfig": {
                "temperature": self.options.temperature,
                "maxOutputTokens": max_output_tokens,
            },
        }

    def build_no_call_fields(self) -> Json:
        return {"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}}

    def build_forced_call_fields(self, names: Sequence[str]) -> Json:
        config: Json = {"mode": "ANY", "allowedFunctionNames": names} if names else {"mode": "ANY"}
        return {"toolConfig": {"functionCallingConfig": config}}

    def encode_tool(self, name: str, description: str, schema: Json) -> Json:
        # Unlike `parameters`, this field accepts all of JSON Schema.
        return {"name": name, "description": description, "parametersJsonSchema": schema}

    def encode_tools(self, request: Request) -> list[Json]:
        return [{"functionDeclarations": super().encode_tools(request)}] if request.tools else []

    def encode_instructions(self, instructions: str) -> list[Json]:
        return self.encode_user_turn(instructions, ()) if "no_system" in self.quirks else []

    def encode_user_turn(self, text: str, files: Sequence[File]) -> list[Json]:
        parts: list[Json] = []
        for file in files:
            if file.is_pdf and file.name:  # Inline data has no field for a name.
                parts.append({"text": f"{file.name}:"})
            parts.append(_encode_file(file))
        return [{"role": "user", "parts": [*parts, {"text": text}]}]

    def encode_model_turn(self, reply: Reply) -> list[Json]:
        parts: list[Json] = []
        for part, attachments in self.iter_parts(reply):
            if part is None:
                parts.append(attachments)
            elif not isinstance(part, str):
                if part is reply.tool_calls[0] and not self.is_same_origin(reply):
                    attachments = {_SIGNATURE: FOREIGN_SIGNATURE}
                parts.append(
                    {
                        "functionCall": _encode_call_identity(part) | {"args": part.arguments},
                        **attachments,
                    }
                )
            elif part or attachments:
                parts.append({"text": part, **attachments})
        return [{"role": "model", "parts": parts}]

    def encode_results_turn(self, results: Sequence[CallResult]) -> list[Json]:
        """Nest files or put them in a separate turn: Gemini rejects one beside a function
        response.
        """
        nests_files = not (
            "no_nested_images" in self.quirks or _MODELS_WITHOUT_NESTED_IMAGES.search(self.name)
        )
        parts: list[Json] = []
        for result in results:
            response = _encode_call_identity(result.call) | {"response": _encode_result(result)}
            if nests_files and result.images:
                response["parts"] = list(map(_encode_file, result.images))
            parts.append({"functionResponse": response})
        turns: list[Json] = [{"role": "user", "parts": parts}]
        files = [file for result in results for file in result.images]
        if files and not nests_files:
            turns += self.encode_user_turn(format_files_caption(files), files)
        return turns


def _encode_call_identity(call: ToolCall) -> Json:
    """Return the name of `call`, and its id if the provider set one.

    Without an id, results are matched to calls by order.
    """
    id_field = {"id": call.id} if call.id not in ("", call.call_id) else {}
    return {"name": sanitize_tool_name(call.name), **id_field}


def _encode_result(result: CallResult) -> Json:
    return {"error" if result.failed else "output": result.text}


def _encode_file(file: File) -> Json:
    return {"inlineData": {"mimeType": file.media_type, "data": encode_base64(file)}}


ENCODER_CLASS = GeminiEncoder
