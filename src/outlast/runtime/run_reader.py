"""`RunReader`: the status, events and result of a run, as one handle sees them."""

from bisect import bisect_right
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator
from contextlib import aclosing, asynccontextmanager, nullcontext
from functools import wraps
from operator import attrgetter
from pathlib import Path
from typing import Any, Concatenate

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.errors import OwnershipLostError, RunError, UsageError
from outlast.core.messages import Json
from outlast.core.result import Result
from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState
from outlast.runtime import event_stream
from outlast.runtime.engine import Engine
from outlast.runtime.input_cursor import InputCursor
from outlast.runtime.repeated_inputs import RunAttachment
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
lazy from outlast.core.transcript import build_transcript
lazy from outlast.models.chat_completions import format_messages
lazy from outlast.runtime import messaging, output_stream, timers


def _reopen_if_closed[**P, T](
    method: Callable[Concatenate[RunReader, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[RunReader, P], Coroutine[Any, Any, T]]:
    """Decorate a read method so that it reopens the journal if the runtime has closed.

    Leaving `with` waits for the runs, so callers commonly read them afterwards.
    """

    @wraps(method)
    async def wrapper(self: RunReader, /, *args: P.args, **kwargs: P.kwargs) -> T:
        await self._reattach()
        if not self._engine.reopen:
            return await method(self, *args, **kwargs)
        async with self._open_temporary_handle() as run:
            return await method(run, *args, **kwargs)

    return wrapper


def _truncate_events(events: list[e.Event], state: RunState | None) -> list[e.Event]:
    """Return the events up to the past `state`, or all of them if it is None."""
    return events[: bisect_right(events, state.seq, key=attrgetter("seq"))] if state else events


class AwaitableStatus(str):
    """The last status that this process read. Await it for the current status."""

    run: RunReader

    def __await__(self) -> Generator[Any, None, e.Status]:
        return (yield from self.run.info().__await__()).status


class RunReader[OutputT = Any]:
    """The methods of `AsyncRun` that send the run no input."""

    def __init__(
        self,
        engine: Engine,
        log: RunLog,
        config: RunConfig | None,
        known_info: RunInfo | None = None,
        cursor: InputCursor | None = None,
    ) -> None:
        self.id = log.id
        self._engine = engine
        self._log = log
        self._config = config
        self._known_info = known_info or log.info
        self.attachment = RunAttachment(engine, log, config, cursor) if config and cursor else None
        """Set only for a run started by id, whose journal may be ahead of this handle."""
        self.message_seq = 0
        """The `seq` of the message whose turn `result` and `events` show, or 0 for the run."""
        self._repeat_seq = 0
        """The run's `seq` when this handle repeated that message, or 0 if the message was new."""
        if config is not None:
            log.caller_count += 1

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    @property
    def status(self) -> AwaitableStatus:
        is_log_newer = self._log.info.updated > self._known_info.updated
        source = self._find_checkpoint() or (self._log.info if is_log_newer else self._known_info)
        status = AwaitableStatus(source.status)
        status.run = self
        return status

    @property
    def folder(self) -> Path:
        """The directory for the run's files, such as screenshots and snapshots."""
        return self._engine.journal.get_run_directory(self.id)

    @_reopen_if_closed
    async def info(self) -> RunInfo:
        await self._prepare_read()
        info = self._known_info = await self._engine.get_run_info(self.id)
        if checkpoint := self._find_checkpoint():
            info = replace(info, status=checkpoint.status)
        await self._flush_if_idle(info.status)
        return info

    @_reopen_if_closed
    async def state(self) -> RunState:
        """Return the state folded from the events so far. The caller must not modify it."""
        await self._log.catch_up()
        state = self._find_checkpoint() or self._log.state
        await self._flush_if_idle(state.status)
        return state

    async def _flush_if_idle(self, status: e.Status) -> None:
        """A caller acts on the status of an idle run, so a power loss must not revert it."""
        if status not in ("queued", "running"):
            await self._engine.journal.flush()

    @_reopen_if_closed
    async def history(self, after: int = 0) -> list[e.Event]:
        """Return the stored events whose `seq` exceeds `after`, without waiting for more."""
        events = await self._engine.journal.read(self.id, max(after, 0))
        await self._engine.journal.flush()
        return _truncate_events(events, self._find_checkpoint())

    async def get_messages(self) -> list[Json]:
        """Return the conversation so far, in full, as Chat Completions messages."""
        return format_messages(build_transcript(await self.history()))

    async def batches(
        self, after: int | None = None, *, through_timers: bool = False
    ) -> AsyncGenerator[list[e.Event]]:
        """Yield the same events as `events`, in batches of those that are available."""
        await self._reattach()
        async with (
            self._open_temporary_handle() if self._engine.reopen else nullcontext(self) as run
        ):
            await run._prepare_read()
            first_seq = run.message_seq if after is None else 0
            after = max(first_seq - 1, after or 0, 0)
            if (turn_end := run._find_turn_end()) and after >= turn_end.seq:
                return
            batches = (
                timers.stream_through_timers(run._engine, run._log, after, run._config)
                if through_timers
                else event_stream.stream_batches(run._engine, run._log, after)
            )
            async with aclosing(batches) as source:
                async for batch in source:
                    batch = await run._prepare_batch(batch, first_seq)
                    # The caller may repeat an input between two yields, which reveals more events.
                    while batch:
                        if not (visible := _truncate_events(batch, run._find_turn_end())):
                            return
                        yield visible
                        batch = batch[len(visible) :]
                        await run._prepare_read()

    async def _prepare_batch(self, batch: list[e.Event], first_seq: int) -> list[e.Event]:
        if self.message_seq and batch[-1].seq > self._log.state.seq:
            await self._log.catch_up()  # another process may have begun the next turn
        if batch[0].seq < first_seq:  # live events from before the message
            batch = [event for event in batch if event.seq >= first_seq]
        cursor = self._cursor
        repeat_seq = max(self._repeat_seq, cursor.attach_seq if cursor and cursor.is_script else 0)
        if not repeat_seq:
            return batch
        is_typed = bool(self._config and self._config.agent.output)
        return list(messaging.restore_deltas(batch, repeat_seq, is_typed))

    @property
    def _cursor(self) -> InputCursor | None:
        return self.attachment.cursor if self.attachment else None

    def _find_checkpoint(self) -> RunState | None:
        return self.attachment.find_checkpoint() if self.attachment else None

    def _find_turn_end(self) -> RunState | None:
        """Return the past state at which `result` and `events` stop, if the run has moved on."""
        checkpoint = self._find_checkpoint()
        turn_end = self.message_seq and self._log.state.inputs.find_turn_end(self.message_seq)
        if turn_end and not (checkpoint and checkpoint.seq < turn_end.state.seq):
            return turn_end.state
        return checkpoint

    async def _prepare_read(self) -> None:
        if self.attachment:
            await self.attachment.prepare_read()

    @asynccontextmanager
    async def _open_temporary_handle(self) -> AsyncIterator[RunReader]:
        assert self._engine.reopen
        engine = await self._engine.reopen()
        try:
            log = await engine.load_log(self.id)
            run = RunReader(engine, log, self._config, cursor=self._cursor)
            run.message_seq, run._repeat_seq = self.message_seq, self._repeat_seq
            yield run
        finally:
            await engine.close(wait=False)

    async def _reattach(self) -> None:
        """In a forked child or on another event loop, switch to the runtime's engine there."""
        if self._engine.reopen or not self._engine.get_current:
            return
        if (engine := await self._engine.get_current()) is not self._engine:
            self._engine, self._log = engine, await engine.load_log(self.id)
            if self._config is not None:
                self._log.caller_count += 1
            if self.attachment:
                self.attachment.rebind(engine, self._log)

    async def events(
        self, after: int | None = None, *, through_timers: bool = False
    ) -> AsyncGenerator[e.Event]:
        """Yield stored and live events after `seq` number `after`, until the run is idle.

        They begin with the event at `message_seq` by default, and end with that message's turn.
        With `through_timers`, a run that waits only for a timer is not idle, as for `result`.
        """
        async with aclosing(self.batches(after, through_timers=through_timers)) as batches:
            async for batch in batches:
                for event in batch:
                    yield event

    async def stream_output(self) -> AsyncGenerator[OutputT]:
        """Yield the output so far as the model writes it, and finally `result().output`."""
        await self._reattach()
        agent = self._config.agent if self._config else None
        async with aclosing(output_stream.stream_output(self, agent)) as outputs:
            async for output in outputs:
                yield output

    async def result(self) -> Result[OutputT]:
        """Wait until the run ends, needs an input or has no driver. Raise RunError on failure."""
        result = await self.outcome()
        if result.status == "failed":
            raise RunError(self.id, result.reason) from (
                self._config.error if self._config else None
            )
        return result

    async def outcome(self, *, through_timers: bool = True) -> Result[OutputT]:
        """Wait like `result`, but return a failed run's `Result` instead of raising."""
        return await self._wait_for_outcome(through_timers)

    @_reopen_if_closed
    async def _wait_for_outcome(self, through_timers: bool) -> Result:
        engine = self._engine
        config = self._config
        await self._prepare_read()
        if not self._find_turn_end():
            await engine.wait_until_idle(self.id)
        while True:
            await self._log.catch_up()
            state = self._find_turn_end() or self._log.state
            if not state.is_active:
                is_live = through_timers and state is self._log.state and state.current_wait
                if is_live and await timers.wait_for_timer(engine, self._log, config):
                    await engine.wait_until_idle(self.id)
                    continue
                status = state.status
                break
            if config and config.error and not isinstance(config.error, OwnershipLostError):
                raise config.error
            seq = state.seq
            async for _ in self.batches(seq):
                pass
            await self._log.catch_up()
            if state.seq == seq:
                status = "interrupted" if state.status == "running" else "queued"
                break
        result = Result.of(state, status, config.agent if config else None)
        await engine.journal.flush()
        return result

    async def select_message(self, message_id: str) -> None:
        """Make `result` and `events` cover the turn of a message, without sending it again."""
        state = await self.state()
        if not (seq := messaging.find_message_seq(state, message_id)):
            raise UsageError(f"Run {self.id} has no message with message_id {message_id!r}.")
        self.message_seq = seq
