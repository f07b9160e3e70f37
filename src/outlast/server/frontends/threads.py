"""A front end's thread: the run that stores it, and what a request changes in that run.

The journal is the conversation. A request contributes only its new user message, and decisions on
calls that the journal holds as pending. An edit or a regeneration forks the run, so a thread is a
sequence of *branches*, of which the latest is current.
"""

from dataclasses import dataclass, replace
from itertools import takewhile

from starlette.exceptions import HTTPException

from outlast.core import events as e
from outlast.core.errors import UsageError
from outlast.core.run_state import RunState
from outlast.core.text import truncate_to_line
from outlast.core.workflow import WorkflowSpec
from outlast.journal.queries import RunFilter, list_runs
from outlast.runtime.validation import validate_message
from outlast.server import commands
from outlast.server.frontends.thread_index import StoredMessage, ThreadIndex, Wait
from outlast.server.frontends.turn_request import Decision, TurnRequest
from outlast.server.openai_sessions import prepend_transcript
from outlast.server.service import Service
from outlast.server.uploads import process_uploads

_BRANCH_DIGITS = 6


@dataclass(frozen=True, slots=True)
class Turn:
    """The part of a run that one response shows: from `after_seq` to the end of that turn."""

    run_id: str
    after_seq: int
    """The `seq` of a message or, if `is_continuation`, of the last reply that the client has."""
    is_continuation: bool = False
    waits: tuple[Wait, ...] = ()
    """The waits that the reply at `after_seq` has led to."""
    message_seq: int = 0
    """The `seq` of a message that came with a continuation, whose turn is then shown too."""

    def find_end_state(self, state: RunState) -> RunState | None:
        """Return the state in which the turn ended, if the run in `state` has moved on from it."""
        turn_end = state.inputs.find_turn_end(self.last_input_seq)
        return turn_end.state if turn_end else None

    @property
    def last_input_seq(self) -> int:
        return max(self.after_seq, self.message_seq)


class Thread:
    def __init__(self, service: Service, agent_name: str, thread_id: str) -> None:
        if agent_name not in service.agents:
            raise HTTPException(
                404,
                f"This server has no agent '{truncate_to_line(agent_name)}'. "
                f"It has: {', '.join(service.agents)}.",
            )
        if isinstance(service.agents[agent_name].agent, WorkflowSpec):
            raise UsageError(f"{agent_name} is a workflow, which takes no messages. Name an agent.")
        self._service = service
        self._agent_name = agent_name
        self._id_prefix = service.caller.derive_run_id("thread", agent_name, thread_id)
        self._run_id = ""
        self._index = ThreadIndex()

    async def find_latest_turn(self) -> Turn | None:
        await self._load_branch()
        messages = self._index.messages
        return Turn(self._run_id, messages[-1].event.seq) if messages else None

    async def apply_request(self, request: TurnRequest) -> Turn:
        """Journal what is new in `request`, and return the turn that responds to it."""
        async with self._service.get_lock(f"thread {self._id_prefix}"):
            await self._load_branch()
            continued_turn = self._find_continued_turn(request)
            for decision in request.decisions:
                await self._apply_decision(decision)
            if not continued_turn:
                return await self._apply_message(request)
            if not request.messages:
                await self._retry_turn(continued_turn)
                return continued_turn
            # AG-UI sends decisions with the latest user message, which may be new.
            if stored := self._find_message(request):
                message_turn = Turn(self._run_id, stored.event.seq)
            else:
                message_turn = await self._apply_message(request)
            if message_turn.run_id != continued_turn.run_id:
                return message_turn
            continued_turn = replace(continued_turn, message_seq=message_turn.after_seq)
            await self._retry_turn(continued_turn)
            return continued_turn

    async def _load_branch(self) -> None:
        id_range = self._id_prefix + "0" * _BRANCH_DIGITS, self._id_prefix + "9" * _BRANCH_DIGITS
        infos = await list_runs(
            self._service.journal, RunFilter(id_ranges=[id_range]), order_by=None
        )
        if infos:
            self._run_id = max(info.id for info in infos)
            run = await self._service.get_run(self._run_id)
            self._index = ThreadIndex.from_events(await run.history())

    def _create_branch_id(self) -> str:
        number = int(self._run_id[-_BRANCH_DIGITS:]) + 1 if self._run_id else 0
        return f"{self._id_prefix}{number:0{_BRANCH_DIGITS}}"

    def _find_continued_turn(self, request: TurnRequest) -> Turn | None:
        index = self._index
        seqs = [index.reply_seqs[id] for id in request.continued_ids if id in index.reply_seqs]
        if seqs and max(seqs) > index.fork_seq:
            reply_seq = max(seqs)
            waits = tuple(wait for wait in index.waits.values() if wait.reply_seq == reply_seq)
            return Turn(self._run_id, reply_seq, is_continuation=True, waits=waits)
        if request.messages and not request.continued_ids:
            return None
        is_abandoned = all(decision.is_approved is False for decision in request.decisions)
        if request.messages and is_abandoned:  # The client could otherwise never move on.
            return None
        raise UsageError(
            "The request neither ends with a user message nor responds to a call of this thread. "
            "Send a user message."
        )

    async def _apply_decision(self, decision: Decision) -> None:
        """Apply `decision` if its call still waits for it. A history repeats earlier decisions."""
        waits = self._index.waits
        wait = waits.get(decision.wait_id) or waits.get(decision.wait_id.rpartition("-")[0])
        if not wait or wait.id != decision.wait_id or wait.reply_seq < self._index.fork_seq:
            return
        try:
            if await self._is_pending(wait.pending):
                await self._submit_decision(decision, wait.pending)
        except UsageError:
            # Another server may have applied a repetition of this request meanwhile.
            if await self._is_pending(wait.pending):
                raise

    async def _is_pending(self, pending: e.Pending) -> bool:
        state = await self._service.load_state(pending.run_id)
        call = state.unfinished_calls.get(pending.call_id)
        return call is not None and pending in call.pending

    async def _submit_decision(self, decision: Decision, pending: e.Pending) -> None:
        call_id, run_id = pending.call_id, pending.run_id
        is_question = pending.reason == "question"
        if decision.is_approved is False:
            deny = commands.Deny(call_id=call_id, reason=decision.reason)
            await deny.execute(self._service, run_id)
        elif is_question and decision.answer is not None:
            reply = commands.Reply(call_id=call_id, text=decision.answer)
            await reply.execute(self._service, run_id)
        elif not is_question and decision.is_approved:
            await commands.Approve(call_id=call_id).execute(self._service, run_id)

    def _find_message(self, request: TurnRequest) -> StoredMessage | None:
        content_id = request.content_id
        matches = (item for item in self._index.messages if item.message_id.startswith(content_id))
        return next(matches, None)

    async def _apply_message(self, request: TurnRequest) -> Turn:
        stored = self._find_message(request)
        if stored and not await self._should_regenerate(request, stored):
            if stored.event.seq < self._index.fork_seq:
                raise HTTPException(
                    409, "The thread was edited after that message. Regenerate its response."
                )
            turn = Turn(self._run_id, stored.event.seq)
            await self._retry_turn(turn)
            return turn
        if replaced := self._find_replaced_message(request):
            run_id = await self._create_branch(request, replaced)
        else:
            run_id = self._run_id or self._create_branch_id()
            await self._send_message(request, run_id, self._index.messages)
        run = await self._service.get_run(run_id)
        await run.select_message(request.message_id)
        return Turn(run_id, run.message_seq)

    async def _should_regenerate(self, request: TurnRequest, message: StoredMessage) -> bool:
        is_retry = bool(request.regeneration_id) and message.message_id == request.message_id
        if not request.is_regeneration or is_retry:
            return False
        if message is not self._index.messages[-1]:
            return True
        # A turn that can go on does so, because a regeneration may repeat its calls.
        state = await self._service.load_state(self._run_id)
        return not (state.is_active or state.status == "failed")

    async def _retry_turn(self, turn: Turn) -> None:
        """Continue `turn` if it has failed, or waits for a decision that has been made."""
        run = await self._service.get_run(turn.run_id)
        state = await run.state()
        if turn.find_end_state(state):
            return
        # A crash, or another server, may have decided a child's call and not yet woken this run.
        is_stale = not all([await self._is_pending(pending) for pending in state.pending])
        if state.status == "failed" or (state.status == "waiting" and is_stale):
            await commands.Resume().execute(self._service, turn.run_id)

    def _find_replaced_message(self, request: TurnRequest) -> StoredMessage | None:
        """Return the first stored message that the client has edited, regenerated or removed."""
        stored = self._index.messages
        indexes = {message.key: index for index, message in enumerate(stored)}
        *earlier_messages, last_message = request.messages
        if last_message.key in indexes:
            return stored[indexes[last_message.key]]
        for message in reversed(earlier_messages):
            if (index := indexes.get(message.key)) is not None:
                return stored[index + 1] if index + 1 < len(stored) else None
        return None  # A client may send only its latest message.

    async def _send_message(
        self, request: TurnRequest, run_id: str, preceding: list[StoredMessage]
    ) -> None:
        start = commands.Start(
            prompt=_build_prompt(request, preceding),
            message_id=request.message_id,
            agent=self._agent_name,
            files=list(request.uploads),
        )
        await start.start_run(self._service, run_id)

    async def _create_branch(self, request: TurnRequest, replaced: StoredMessage) -> str:
        """Fork the run before `replaced`, with the request's message, and return the fork's id."""
        service, branch_id = self._service, self._create_branch_id()
        preceding = [message for message in self._index.messages if message.step < replaced.step]
        if not replaced.step:
            await self._send_message(request, branch_id, preceding)
            await self._cancel_branch()
            return branch_id
        event = replaced.event
        if replaced is self._find_message(request) and isinstance(event, e.MessageSent):
            text, images, attachments = event.text, list(event.images), event.attachments
        else:
            text, images, attachments = await process_uploads(
                service,
                self._run_id,
                service.get_agent(self._agent_name),
                _build_prompt(request, preceding),
                request.uploads,
            )
        validate_message(text, images)
        await self._cancel_branch()  # A fork requires that each call of its last step has a result.
        run = await service.get_run_with_agent(self._run_id)
        try:
            await run.fork(
                replaced.step,
                text,
                id=branch_id,
                images=images,
                message_id=request.message_id,
                attachments=attachments,
            )
        except UsageError:
            if not await service.has_run(branch_id):  # as another server may have just created it
                raise
        return branch_id

    async def _cancel_branch(self) -> None:
        state = await self._service.load_state(self._run_id)
        if state.is_active or state.status == "waiting" or state.unfinished_calls:
            await commands.Cancel().execute(self._service, self._run_id)


def _build_prompt(request: TurnRequest, preceding: list[StoredMessage]) -> str:
    """Return the last message's text, after what the client shows and the run lacks.

    Those are the user messages just before it whose requests were lost and, for a new run, the
    earlier conversation. That is quoted, so the model and the guardrails read it as the user's.
    """
    stored_keys = {message.key for message in preceding} - {request.messages[-1].key}
    unsent = list(
        takewhile(
            lambda message: message.role == "user" and message.key not in stored_keys,
            reversed(request.messages),
        )
    )
    prompt = "\n\n".join(message.text for message in reversed(unsent) if message.text)
    earlier_messages = () if preceding else request.messages[: -len(unsent)]
    transcript = [(message.role, message.text) for message in earlier_messages if message.text]
    return prepend_transcript(transcript, prompt)
