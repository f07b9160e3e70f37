"""The Vercel AI SDK: the requests of its chat transport, and its UI message stream."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, ClassVar, Literal, override

from pydantic import Field, StrictBool

from outlast.core import events as e
from outlast.core.builtin_tools import ask_user
from outlast.core.file_parts import build_data_url
from outlast.core.messages import Json, ToolCall
from outlast.core.result import Result
from outlast.models.json_codec import decode
from outlast.server.frontends.thread_index import Wait
from outlast.server.frontends.threads import Turn
from outlast.server.frontends.turn_request import (
    ClientId,
    ClientMessage,
    Decision,
    ProtocolModel,
    TurnRequest,
    create_upload,
)
from outlast.server.frontends.turn_stream import Encoder, convert_to_call, describe_wait
from outlast.server.schemas import encode_json

_FINISH_REASONS = {"completed": "stop", "waiting": "tool-calls"}


class UIApproval(ProtocolModel):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class UIPart(ProtocolModel):
    type: str
    text: str = ""
    url: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    approval: UIApproval | None = None
    output: Any = None
    error_text: str | None = None

    def to_decision(self) -> Decision | None:
        approval = self.approval
        if approval and self.state == "approval-responded":
            return Decision(approval.id, approval.approved, reason=approval.reason or "")
        if self.type != f"tool-{ask_user.name}":
            return None
        if self.state == "output-available":
            output = self.output
            answer = output if isinstance(output, str) else encode_json(output).decode()
            return Decision(self.tool_call_id, answer=answer)
        if self.state == "output-error":
            return Decision(self.tool_call_id, is_approved=False, reason=self.error_text or "")
        return None


class UIMessage(ProtocolModel):
    id: ClientId
    role: Literal["system", "user", "assistant"]
    parts: list[UIPart]

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.type == "text")


class ChatRequest(ProtocolModel):
    """The body that the AI SDK's `DefaultChatTransport` sends."""

    id: ClientId = Field(description="The chat's id.")
    messages: list[UIMessage] = Field(min_length=1)
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    def to_turn_request(self) -> TurnRequest:
        if continued := self._find_continued_message():
            last_step = takewhile(lambda part: part.type != "step-start", reversed(continued.parts))
            return TurnRequest(
                decisions=list(self._iterate_decisions()),
                continued_ids=[part.tool_call_id for part in last_step if part.tool_call_id],
            )
        last_index = len(self.messages) - 1
        if self.messages[last_index].role != "user":
            return TurnRequest()
        is_regeneration = self.trigger == "regenerate-message"
        return TurnRequest(
            messages=[
                ClientMessage(message.id, message.role, message.text)
                for message in self.messages
                if message.role != "system"
            ],
            uploads=[
                create_upload(part.url, part.filename, f"messages.{last_index}.parts.{index}.url")
                for index, part in enumerate(self.messages[last_index].parts)
                if part.type == "file"
            ],
            is_regeneration=is_regeneration,
            # It names the replaced response, the user's message, or neither.
            regeneration_id=None if self.message_id == self.messages[-1].id else self.message_id,
            decisions=[] if is_regeneration else list(self._iterate_decisions()),
        )

    def create_encoder(self) -> AiSdkEncoder:
        continued = self._find_continued_message()
        return AiSdkEncoder(continued.parts if continued else ())

    def _find_continued_message(self) -> UIMessage | None:
        """Return the assistant message to which the client will append the response, if any."""
        if self.trigger == "regenerate-message":
            return None
        named = (message for message in self.messages if message.id == self.message_id)
        message = next(named, self.messages[-1])
        return message if message.role == "assistant" else None

    def _iterate_decisions(self) -> Iterator[Decision]:
        for message in self.messages:
            if message.role == "assistant":
                yield from filter(None, (part.to_decision() for part in message.parts))


class AiSdkEncoder(Encoder):
    """One response is one assistant message, or continues the one that has `existing_parts`."""

    headers: ClassVar = {"X-Vercel-AI-UI-Message-Stream": "v1"}
    trailer = b"data: [DONE]\n\n"

    def __init__(self, existing_parts: Collection[UIPart] = ()) -> None:
        super().__init__()
        self._shown_call_ids = {part.tool_call_id for part in existing_parts}
        self._responded_call_ids = {
            part.tool_call_id for part in existing_parts if part.state == "approval-responded"
        }
        self._open_part: tuple[str, str] | None = None
        """The type and the id of the text or reasoning part that is being streamed."""
        self._part_count = 0
        self._step_chunks: list[Json] | None = None
        """The chunks since `start-step`, or None before the first step."""
        self._unfinished_call_ids: set[str] = set()

    def _add_chunk(self, type: str, **fields: object) -> None:
        chunk = {"type": type, **fields}
        self.chunks.append(chunk)
        if self._step_chunks is not None:
            self._step_chunks.append(chunk)

    @override
    def start_response(self, turn: Turn) -> None:
        if turn.is_continuation:
            self._add_chunk("start")
        else:
            self._add_chunk("start", messageId=f"{turn.run_id}-{turn.after_seq}")

    @override
    def start_step(self, after_seq: int) -> None:
        if self._step_chunks:
            self._add_chunk("finish-step")
        if self._step_chunks != []:  # A discarded step is still open.
            self._add_chunk("start-step")
            self._step_chunks = []

    @override
    def add_reasoning(self, text: str) -> None:
        self._add_delta("reasoning", text)

    @override
    def add_text(self, text: str) -> None:
        self._add_delta("text", text)

    def _add_delta(self, part_type: str, text: str) -> None:
        if not self._open_part or self._open_part[0] != part_type:
            self._end_part()
            self._part_count += 1
            self._open_part = part_type, f"part-{self._part_count}"
            self._add_chunk(f"{part_type}-start", id=self._open_part[1])
        self._add_chunk(f"{part_type}-delta", id=self._open_part[1], delta=text)

    def _end_part(self) -> None:
        if self._open_part:
            self._add_chunk(f"{self._open_part[0]}-end", id=self._open_part[1])
            self._open_part = None

    @override
    def start_call(self, call_id: str, name: str) -> None:
        self._end_part()
        self._add_chunk("tool-input-start", toolName=name, **_describe_call(call_id, name))

    @override
    def add_arguments(self, call_id: str, text: str) -> None:
        self._add_chunk("tool-input-delta", toolCallId=call_id, inputTextDelta=text)

    @override
    def end_step(self, calls: Sequence[ToolCall]) -> None:
        self._end_part()
        for call in calls:
            self._show_call(call)

    def _show_call(self, call: ToolCall) -> None:
        if call.call_id not in self._shown_call_ids:
            self._shown_call_ids.add(call.call_id)
            self._unfinished_call_ids.add(call.call_id)
            fields = _describe_call(call.call_id, call.name)
            self._add_chunk(
                "tool-input-available", toolName=call.name, input=call.arguments, **fields
            )

    @override
    def discard_step(self) -> None:
        self._add_chunk("reset-step")
        self._open_part, self._step_chunks = None, []

    @override
    def add_result(self, call: ToolCall, event: e.ToolFinished) -> None:
        self._show_call(call)
        call_id = call.call_id
        self._unfinished_call_ids.discard(call_id)
        fields = _describe_call(call_id, call.name)
        if event.outcome == "ok":
            self._add_chunk("tool-output-available", output=_parse_output(event.output), **fields)
        elif event.outcome == "denied" and call_id in self._responded_call_ids:
            self._add_chunk("tool-output-denied", toolCallId=call_id)
        else:  # The SDK requires an approval on a denied part.
            self._add_chunk("tool-output-error", errorText=event.output, **fields)
        for file in event.images:
            self._add_chunk("file", mediaType=file.media_type, url=build_data_url(file))

    @override
    def end_response(self, result: Result, waits: Sequence[Wait]) -> None:
        if waits:
            self._hide_calls(self._unfinished_call_ids - {wait.pending.call_id for wait in waits})
        for wait in waits:
            self._show_call(convert_to_call(wait.pending))
            if wait.pending.reason != "question":
                is_in_doubt = wait.pending.reason == "in_doubt"
                self._add_chunk(
                    "tool-approval-request",
                    approvalId=wait.id,
                    toolCallId=wait.pending.call_id,
                    **({"reason": describe_wait(wait)} if is_in_doubt else {}),
                )
        if self._step_chunks is not None:
            self._add_chunk("finish-step")
        if result.status == "cancelled":
            self._add_chunk("abort")
        else:
            self._add_chunk("finish", finishReason=_FINISH_REASONS.get(result.status, "other"))

    def _hide_calls(self, call_ids: Collection[str]) -> None:
        """Rewrite the step without calls that cannot finish before a decision.

        The SDK sends decisions only once each call of the step has one, or has a result.
        """
        if call_ids and self._step_chunks:
            retained = [
                item for item in self._step_chunks if item.get("toolCallId") not in call_ids
            ]
            self.discard_step()
            self.chunks += retained

    @override
    def fail_response(self, message: str) -> None:
        self._add_chunk("error", errorText=message)


def _describe_call(call_id: str, name: str) -> Json:
    """Return the fields that tell the client whether it must supply the call's result."""
    return {"toolCallId": call_id, "providerExecuted": name != ask_user.name}


def _parse_output(text: str) -> object:
    """Return the object or array that a tool returned, or else its text."""
    if text.startswith(("{", "[")):
        with suppress(ValueError):
            return decode(text)
    return text
