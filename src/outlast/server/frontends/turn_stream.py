"""The events of a turn, as calls of a protocol's `Encoder`."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import ClassVar

from outlast.core import events as e
from outlast.core.conversation_state import ConversationState
from outlast.core.messages import FINAL_ANSWER, Json, Reply, ToolCall
from outlast.core.result import Result
from outlast.core.run_state import RunState
from outlast.core.workflow_state import WorkflowState
from outlast.models.json_codec import decode
from outlast.runtime.run import AsyncRun
from outlast.server.errors import EXPECTED_ERRORS, build_error_detail
from outlast.server.event_filter import FAILURE_REASON
from outlast.server.event_streams import encode_sse_event
from outlast.server.frontends.thread_index import ThreadIndex, Wait
from outlast.server.frontends.threads import Turn
from outlast.server.openai_sessions import WAITING_NOTICE
from outlast.server.schemas import encode_json
from outlast.server.service import Service


class Encoder(ABC):
    """Appends one protocol's chunks to `chunks`. A *step* is one model reply."""

    headers: ClassVar[Mapping[str, str]] = {}
    trailer: ClassVar[bytes] = b""
    """What follows the last chunk of a response."""

    def __init__(self) -> None:
        self.chunks: list[Json] = []

    @abstractmethod
    def start_response(self, turn: Turn) -> None: ...

    @abstractmethod
    def start_step(self, after_seq: int) -> None:
        """Start the reply that follows the message or reply at `after_seq`."""

    @abstractmethod
    def add_reasoning(self, text: str) -> None: ...

    @abstractmethod
    def add_text(self, text: str) -> None: ...

    @abstractmethod
    def start_call(self, call_id: str, name: str) -> None: ...

    @abstractmethod
    def add_arguments(self, call_id: str, text: str) -> None: ...

    @abstractmethod
    def end_step(self, calls: Sequence[ToolCall]) -> None:
        """End the reply, whose `calls` have all been started."""

    @abstractmethod
    def discard_step(self) -> None:
        """Remove what the client has of the current reply. `start_step` precedes any more."""

    @abstractmethod
    def add_result(self, call: ToolCall, event: e.ToolFinished) -> None: ...

    @abstractmethod
    def end_response(self, result: Result, waits: Sequence[Wait]) -> None:
        """End a turn that has completed, was stopped or cancelled, or waits."""

    @abstractmethod
    def fail_response(self, message: str) -> None: ...


@dataclass(slots=True)
class _PartialReply:
    """The deltas that the client has received of the current reply."""

    reasoning: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    arguments: dict[str, list[str]] = field(default_factory=dict)

    def is_prefix_of(self, reply: Reply) -> bool:
        """Return False if a delta was missed, since deltas are not stored, or was not final."""
        calls = {call.call_id: call for call in reply.tool_calls}
        return reply.text.lstrip().startswith("".join(self.text).strip()) and all(
            call_id in calls and _are_arguments_equal("".join(chunks), calls[call_id])
            for call_id, chunks in self.arguments.items()
        )


class TurnStream:
    def __init__(self, service: Service, turn: Turn, encoder: Encoder) -> None:
        self._service = service
        self._turn = turn
        self._encoder = encoder
        self._partial: _PartialReply | None = None
        self._step_after_seq = turn.after_seq
        self._open_calls: dict[str, ToolCall] = {}
        self._child_calls = [
            wait.pending for wait in turn.waits if wait.pending.run_id != turn.run_id
        ]
        """The calls of sub-agents that the client was asked about, and has no result for."""
        self.end_seq = 0
        """The `seq` at which the turn became idle, once all of it has been yielded."""

    async def stream_chunks(self) -> AsyncGenerator[bytes]:
        """Yield the response as server-sent events. Closing it does not affect the run."""
        self._encoder.start_response(self._turn)
        yield self._drain_chunks()
        try:
            async with aclosing(self._encode_turn()) as progress:
                async for _ in progress:
                    if self._encoder.chunks:
                        yield self._drain_chunks()
        except EXPECTED_ERRORS as error:
            self._discard_reply()
            self._encoder.fail_response(build_error_detail(error, self._service.caller).message)
        yield self._drain_chunks()

    def _drain_chunks(self) -> bytes:
        chunks, self._encoder.chunks = self._encoder.chunks, []
        return b"".join(map(encode_sse_event, chunks))

    async def _encode_turn(self) -> AsyncGenerator[None]:
        """Encode the whole turn, and yield after each batch of events."""
        turn = self._turn
        run = await self._service.get_run(turn.run_id)
        run.message_seq, seq = turn.last_input_seq, turn.after_seq
        event_filter = await self._service.create_event_filter(run.id, is_chat=True)
        if turn.is_continuation:
            events = await self._service.journal.read(run.id, seq - 1, limit=1)
            match event_filter.apply(events):
                case [e.ModelReplied(reply=reply)]:
                    self._open_calls = {call.call_id: call for call in reply.tool_calls}
        may_recover = True
        while True:
            async with aclosing(run.batches(seq, through_timers=True)) as batches:
                async for batch in batches:
                    seq = batch[-1].seq
                    for event in event_filter.apply(batch):
                        if isinstance(event, e.ToolFinished):
                            await self._encode_child_results()
                        self._encode_event(event)
                    yield
            state = await run.state()
            state = turn.find_end_state(state) or state
            if state.seq > seq:  # An input has just continued the run.
                continue
            if not (state.is_active and may_recover):
                break
            # Its driver has died, or another server has queued it and not yet begun to drive it.
            may_recover = False
            await self._service.recovery.recover_run(run.id)
        end_seq = state.status_seq
        await self._end_response(run, Result.of(state, state.status))
        self.end_seq = end_seq

    def _encode_event(self, event: e.Event) -> None:
        match event:
            case e.ReasoningDelta() | e.TextDelta() | e.ToolCallDelta():
                self._encode_delta(event)
            case e.Retrying() | e.RunResumed():
                self._discard_reply()
            case e.ModelReplied():
                self._encode_reply(event.reply)
                self._step_after_seq = event.seq
            case e.RunFinished(answer=answer) if answer:
                self._encode_reply(Reply(answer))
                self._step_after_seq = event.seq
            case e.RunFinished():
                self._discard_reply()
            case e.MessageSent():
                self._step_after_seq = event.seq
            case e.ToolFinished() if event.call_id in self._open_calls:
                self._encoder.add_result(self._open_calls.pop(event.call_id), event)

    def _encode_delta(self, delta: e.ReasoningDelta | e.TextDelta | e.ToolCallDelta) -> None:
        # The arguments of `FINAL_ANSWER` become the reply's text.
        if not delta.text or (isinstance(delta, e.ToolCallDelta) and delta.name == FINAL_ANSWER):
            return
        if not self._partial:
            self._partial = _PartialReply()
            self._encoder.start_step(self._step_after_seq)
        match delta:
            case e.ReasoningDelta():
                self._partial.reasoning.append(delta.text)
                self._encoder.add_reasoning(delta.text)
            case e.TextDelta():
                self._partial.text.append(delta.text)
                self._encoder.add_text(delta.text)
            case e.ToolCallDelta():
                if delta.call_id not in self._partial.arguments:
                    self._encoder.start_call(delta.call_id, delta.name)
                self._partial.arguments.setdefault(delta.call_id, []).append(delta.text)
                self._encoder.add_arguments(delta.call_id, delta.text)

    def _discard_reply(self) -> None:
        if self._partial:
            self._partial = None
            self._encoder.discard_step()

    def _encode_reply(self, reply: Reply) -> None:
        """Send what the client lacks of `reply`, replacing its deltas if they differ from it."""
        if self._partial and not self._partial.is_prefix_of(reply):
            self._discard_reply()
        partial = self._partial or _PartialReply()
        reasoning = _get_remainder(reply.reasoning, "".join(partial.reasoning))
        self._encode_delta(e.ReasoningDelta(reasoning))
        self._encode_delta(e.TextDelta(_get_remainder(reply.text, "".join(partial.text))))
        calls = [call for call in reply.tool_calls if call.name != FINAL_ANSWER]
        for call in calls:
            self._open_calls[call.call_id] = call
            if call.call_id not in partial.arguments:
                self._encode_delta(e.ToolCallDelta(call.call_id, call.name, format_arguments(call)))
        if self._partial:
            self._partial = None
            self._encoder.end_step(calls)

    async def _encode_child_results(self) -> None:
        for pending in list(self._child_calls):
            state = await self._service.load_state(pending.run_id)
            if event := await self._find_result(state, pending.call_id):
                self._child_calls.remove(pending)
                event_filter = await self._service.create_event_filter(state.id, is_chat=True)
                # A hidden result is sent without its output, or the call would never end.
                result = e.ToolFinished(event.call_id, event.name, "", event.outcome)
                match event_filter.apply([event]):
                    case [e.ToolFinished() as visible_result]:
                        result = visible_result
                self._encoder.add_result(convert_to_call(pending), result)

    async def _find_result(self, state: RunState, call_id: str) -> e.ToolFinished | None:
        if isinstance(state, WorkflowState):
            return state.steps[call_id].finished
        assert isinstance(state, ConversationState)
        if not (seq := state.result_seqs.get(call_id)):
            return None
        (event,) = await self._service.journal.read(state.id, seq - 1, limit=1)
        assert isinstance(event, e.ToolFinished)
        return event

    async def _end_response(self, run: AsyncRun, result: Result) -> None:
        self._discard_reply()
        await self._encode_child_results()
        if result.status == "failed":
            can_inspect = self._service.caller.can_inspect
            self._encoder.fail_response(result.reason if can_inspect else FAILURE_REASON)
            return
        if result.status in ("queued", "running"):
            self._encoder.fail_response("The run was interrupted. Send the request again.")
            return
        if result.status == "stopped" and result.output is None:
            self._encode_reply(Reply(result.reason))
        if result.status == "waiting" and not result.pending:
            # As a new step, it also keeps the AI SDK from sending its last decisions again.
            self._encode_reply(Reply(WAITING_NOTICE))
        waits = ThreadIndex.from_events(await run.history()).waits if result.pending else {}
        self._encoder.end_response(result, [waits[item.call_id] for item in result.pending])


def convert_to_call(pending: e.Pending) -> ToolCall:
    return ToolCall(pending.name, pending.arguments, call_id=pending.call_id)


def format_arguments(call: ToolCall) -> str:
    return call.unreadable or encode_json(call.arguments).decode()


def describe_wait(wait: Wait) -> str:
    """Return the text that asks a user for the decision."""
    pending = wait.pending
    if pending.reason == "question":
        return str(pending.arguments["question"])
    if pending.reason == "in_doubt":
        return f"{pending.name} was interrupted, and may have taken effect. Run it again?"
    return f"Allow this call of {pending.name}?"


def _are_arguments_equal(text: str, call: ToolCall) -> bool:
    try:
        return text == call.unreadable or bool(decode(text) == call.arguments)
    except ValueError:
        return False


def _get_remainder(text: str, sent_text: str) -> str:
    """Return what follows `sent_text` in `text`. A stored reply may lack its outer whitespace."""
    for whole, prefix in ((text, sent_text), (text.strip(), sent_text.lstrip())):
        if whole.startswith(prefix):
            return whole[len(prefix) :]
    return ""
