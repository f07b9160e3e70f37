"""The AG-UI protocol: its run input, and its event stream."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal, override

from pydantic import Field

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.file_parts import encode_base64
from outlast.core.messages import Json, ToolCall
from outlast.core.result import Result
from outlast.journal.codec import sanitize_value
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
from outlast.server.frontends.turn_stream import (
    Encoder,
    convert_to_call,
    describe_wait,
    format_arguments,
)
from outlast.server.uploads import Upload

_PROTOCOL_VERSION = "1.0"
_INTERRUPT_REASONS = {
    "approval": "tool_call",
    "in_doubt": "tool_call",
    "question": "input_required",
}
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
    "additionalProperties": False,
}
_ANSWER_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string"}},
    "required": ["answer"],
    "additionalProperties": False,
}


class ContentSource(ProtocolModel):
    type: str
    value: str
    mime_type: str | None = None


class ContentPart(ProtocolModel):
    type: str
    text: str = ""
    source: ContentSource | None = None
    metadata: Any = None

    def to_upload(self, field_path: str) -> Upload:
        source = self.source
        url = source.value if source else ""
        if source and source.type == "data":
            url = f"data:{source.mime_type or ''};base64,{url}"
        name = self.metadata.get("filename") if isinstance(self.metadata, dict) else None
        return create_upload(url, name, field_path)


class AgUiMessage(ProtocolModel):
    id: ClientId
    role: str
    content: str | list[ContentPart] | dict[str, Any] | None = None

    @property
    def parts(self) -> list[ContentPart]:
        if isinstance(self.content, str):
            return [ContentPart(type="text", text=self.content)]
        return self.content if isinstance(self.content, list) else []

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.type == "text")


class ResumeEntry(ProtocolModel):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None

    def to_decision(self, field_path: str) -> Decision:
        if self.status == "cancelled":
            return Decision(self.interrupt_id, is_approved=False)
        match self.payload:
            case {"approved": bool(is_approved), **rest} if rest.keys() <= {"reason"}:
                return Decision(
                    self.interrupt_id, is_approved, reason=str(rest.get("reason") or "")
                )
            case bool(is_approved):
                return Decision(self.interrupt_id, is_approved)
            case {"answer": str(answer)} | str(answer):
                return Decision(self.interrupt_id, answer=answer)
        raise UsageError(
            f"{field_path} must match the interrupt's responseSchema: `approved` and an optional "
            "`reason`, or `answer`. A call's arguments cannot be changed."
        )


class RunAgentInput(ProtocolModel):
    """The body that AG-UI's `HttpAgent` sends. Its tools, context and state are not used."""

    thread_id: ClientId
    run_id: ClientId
    messages: list[AgUiMessage]
    resume: list[ResumeEntry] | None = None
    forwarded_props: Any = Field(None, description="`regenerate: true` replaces the last response.")

    def to_turn_request(self) -> TurnRequest:
        # A client that reconnects may have a part of the response after the user's message.
        user_indexes = [index for index, item in enumerate(self.messages) if item.role == "user"]
        messages = self.messages[: user_indexes[-1] + 1] if user_indexes else []
        entries = self.resume or []
        props = self.forwarded_props
        return TurnRequest(
            messages=[
                ClientMessage(item.id, "user" if item.role == "user" else "assistant", item.text)
                for item in messages
                if item.role in ("user", "assistant")
            ],
            uploads=[
                part.to_upload(f"messages.{len(messages) - 1}.content.{index}.source")
                for index, part in enumerate(messages[-1].parts if messages else ())
                if part.type != "text"
            ],
            is_regeneration=isinstance(props, dict) and props.get("regenerate") is True,
            regeneration_id=self.run_id,
            decisions=[
                entry.to_decision(f"resume.{index}.payload") for index, entry in enumerate(entries)
            ],
            continued_ids=[entry.interrupt_id for entry in entries],
        )

    def create_encoder(self) -> AgUiEncoder:
        return AgUiEncoder(self)


class AgUiEncoder(Encoder):
    """Mirrors the client's messages, since only a snapshot of them all can remove one.

    A message's id is the run's id, the `seq` that its step follows, and a suffix. So a repeated
    response has the same ids, and can tell which messages it replaces.
    """

    def __init__(self, run_input: RunAgentInput) -> None:
        super().__init__()
        self._run_fields = {"threadId": run_input.thread_id, "runId": run_input.run_id}
        self._messages: list[Json] = sanitize_value(
            [item.model_dump(by_alias=True, exclude_unset=True) for item in run_input.messages]
        )
        """The client's messages, without those of the current step."""
        self._id_prefix = self._message_id = ""
        self._step_text: list[str] = []
        self._step_reasoning: list[str] = []
        self._end_chunks: dict[str, list[Json]] = {}
        """By the id of each open message and call, the events that end it."""
        self._shown_call_ids: set[str] = set()

    def _add_chunk(self, type: str, **fields: object) -> None:
        self.chunks.append({"type": type, **fields})

    @override
    def start_response(self, turn: Turn) -> None:
        self._add_chunk("RUN_STARTED", protocolVersion=_PROTOCOL_VERSION, **self._run_fields)
        self._id_prefix = f"{turn.run_id}-"
        self._message_id = f"{self._id_prefix}{turn.after_seq}"
        if turn.is_continuation:
            self._shown_call_ids.update(wait.pending.call_id for wait in turn.waits)
        retained = [item for item in self._messages if self._get_seq(item) < turn.after_seq]
        if len(retained) < len(self._messages):
            replaced = [item for item in self._messages if self._get_seq(item) >= turn.after_seq]
            self._messages = retained
            self._add_snapshot([item["id"] for item in replaced if item["role"] == "reasoning"])

    def _get_seq(self, message: Json) -> int:
        """Return the `seq` in the id of a message from this run, or -1 for any other message."""
        prefix, _, suffix = str(message["id"]).partition(self._id_prefix)
        digits = suffix.partition("-")[0]
        is_own = not prefix and message["role"] != "user" and digits.isdecimal()
        return int(digits[:12]) if is_own else -1

    def _add_snapshot(self, removed_reasoning_ids: list[str]) -> None:
        # A client keeps its reasoning messages if a snapshot has none. So one stays, emptied.
        emptied = [{"id": id, "role": "reasoning", "content": ""} for id in removed_reasoning_ids]
        self._add_chunk("MESSAGES_SNAPSHOT", messages=[*self._messages, *emptied[:1]])

    @override
    def start_step(self, after_seq: int) -> None:
        self._message_id = f"{self._id_prefix}{after_seq}"
        self._step_text, self._step_reasoning = [], []

    @property
    def _reasoning_id(self) -> str:
        return f"{self._message_id}-reasoning"

    @override
    def add_reasoning(self, text: str) -> None:
        message_id = self._reasoning_id
        if message_id not in self._end_chunks:
            self._add_chunk("REASONING_START", messageId=message_id)
            self._add_chunk("REASONING_MESSAGE_START", messageId=message_id, role="reasoning")
            self._end_chunks[message_id] = [
                {"type": type, "messageId": message_id}
                for type in ("REASONING_MESSAGE_END", "REASONING_END")
            ]
        self._step_reasoning.append(text)
        self._add_chunk("REASONING_MESSAGE_CONTENT", messageId=message_id, delta=text)

    @override
    def add_text(self, text: str) -> None:
        message_id = self._message_id
        self.chunks += self._end_chunks.pop(self._reasoning_id, ())
        if message_id not in self._end_chunks:
            self._add_chunk("TEXT_MESSAGE_START", messageId=message_id, role="assistant")
            self._end_chunks[message_id] = [{"type": "TEXT_MESSAGE_END", "messageId": message_id}]
        self._step_text.append(text)
        self._add_chunk("TEXT_MESSAGE_CONTENT", messageId=message_id, delta=text)

    @override
    def start_call(self, call_id: str, name: str) -> None:
        for message_id in (self._reasoning_id, self._message_id):
            self.chunks += self._end_chunks.pop(message_id, ())
        self._add_chunk(
            "TOOL_CALL_START",
            toolCallId=call_id,
            toolCallName=name,
            parentMessageId=self._message_id,
        )
        self._end_chunks[call_id] = [{"type": "TOOL_CALL_END", "toolCallId": call_id}]
        self._shown_call_ids.add(call_id)

    @override
    def add_arguments(self, call_id: str, text: str) -> None:
        self._add_chunk("TOOL_CALL_ARGS", toolCallId=call_id, delta=text)

    def _end_open_items(self) -> None:
        for chunks in self._end_chunks.values():
            self.chunks += chunks
        self._end_chunks.clear()

    @override
    def end_step(self, calls: Sequence[ToolCall]) -> None:
        self._end_open_items()
        if reasoning := "".join(self._step_reasoning):
            self._messages.append(
                {"id": self._reasoning_id, "role": "reasoning", "content": reasoning}
            )
        message: Json = {"id": self._message_id, "role": "assistant"}
        if self._step_text:
            message["content"] = "".join(self._step_text)
        if calls:
            message["toolCalls"] = list(map(_format_call, calls))
        if self._step_text or calls:
            self._messages.append(message)

    @override
    def discard_step(self) -> None:
        self._end_open_items()
        self._add_snapshot([self._reasoning_id] if self._step_reasoning else [])

    @override
    def add_result(self, call: ToolCall, event: e.ToolFinished) -> None:
        message_id = f"{self._message_id}-{call.call_id}"
        content = _format_content(event)
        self._messages.append(
            {"id": message_id, "role": "tool", "toolCallId": call.call_id, "content": content}
        )
        self._add_chunk(
            "TOOL_CALL_RESULT",
            messageId=message_id,
            toolCallId=call.call_id,
            content=content,
            role="tool",
            metadata={"outcome": event.outcome},
        )

    @override
    def end_response(self, result: Result, waits: Sequence[Wait]) -> None:
        for wait in waits:
            call = convert_to_call(wait.pending)
            # The call of a sub-agent. A client that has it already replaces its arguments.
            if call.call_id not in self._shown_call_ids:
                self._message_id = f"{self._id_prefix}{wait.reply_seq - 1}-{call.call_id}"
                self.start_call(call.call_id, call.name)
                self.add_arguments(call.call_id, format_arguments(call))
                self._end_open_items()
        outcome: Json = {"type": "cancelled" if result.status == "cancelled" else "success"}
        if waits:
            outcome = {"type": "interrupt", "interrupts": list(map(_format_interrupt, waits))}
        output = {} if result.output is None else {"result": result.output}
        self._add_chunk("RUN_FINISHED", outcome=outcome, **output, **self._run_fields)

    @override
    def fail_response(self, message: str) -> None:
        self._add_chunk("RUN_ERROR", message=message)


def _format_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": format_arguments(call)}
    return {"id": call.call_id, "type": "function", "function": function}


def _format_content(event: e.ToolFinished) -> str | list[Json]:
    files = [
        {
            "type": "image" if file.is_image else "document",
            "source": {
                "type": "data",
                "value": encode_base64(file),
                "mimeType": file.media_type,
            },
        }
        for file in event.images
    ]
    return [{"type": "text", "text": event.output}, *files] if files else event.output


def _format_interrupt(wait: Wait) -> Json:
    pending = wait.pending
    interrupt = {
        "id": wait.id,
        "reason": _INTERRUPT_REASONS[pending.reason],
        "message": describe_wait(wait),
        "toolCallId": pending.call_id,
        "responseSchema": _ANSWER_SCHEMA if pending.reason == "question" else _APPROVAL_SCHEMA,
    }
    if pending.expires_at:
        interrupt["expiresAt"] = datetime.fromtimestamp(pending.expires_at, UTC).isoformat()
    return interrupt
