"""`RunLog`: one run's journal, and the state folded from it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import reduce

from msgspec.structs import replace

from outlast.core.conversation_state import ConversationState
from outlast.core.events import Event, LiveEvent, ModelReplied
from outlast.core.run_info import RunInfo, update_run_info
from outlast.core.run_state import RunState, get_state_class
from outlast.journal import codec
from outlast.journal.base import NO_LIMIT, Journal
from outlast.runtime.loader import abort_if_loading
from outlast.runtime.state_cache import FoldedRun, StateCache

MAX_LIVE_EVENTS = 20_000


class RunLog:
    def __init__(self, journal: Journal, id: str, folded: FoldedRun | None = None) -> None:
        self.journal = journal
        self.id = id
        self.folded = folded or FoldedRun(RunState(id), RunInfo(id))
        self.state = self.folded.state
        """An empty `RunState` until the first event tells the kind of run, and replaces it."""
        self.cache: StateCache | None = None
        """If set, it retains `folded` for the run's next log."""
        self.observers: list[Callable[[Event], None]] = []
        """Called with each event in this process, including live events. They must not block."""
        self.recent_live_events: deque[LiveEvent] = deque(maxlen=MAX_LIVE_EVENTS)
        """The live events of the latest steps, for a watcher that subscribes during a step."""
        self.caller_count = 0
        """The number of handles in this process that need the run to be driven."""
        self._last_reply_seq = 0
        self._last_append: tuple[range, Sequence[bytes]] = range(0), ()
        self._lock = asyncio.Lock()

    @property
    def info(self) -> RunInfo:
        return self.folded.info

    @property
    def conversation(self) -> ConversationState:
        """`state`, for code that only an agent's run reaches."""
        assert isinstance(self.state, ConversationState)
        return self.state

    async def catch_up(self) -> None:
        """Apply the events that other processes have written."""
        async with self._lock:
            await self._catch_up()

    async def _catch_up(self) -> None:
        # The summary is written atomically with its events, so reading it first guarantees that it
        # is not ahead of them.
        summary = None if self.state.seq else await self.journal.get_run_info(self.id)
        bodies = await self.journal.read_encoded_events(self.id, self.state.seq, NO_LIMIT)
        events = self.journal.decode_events(self.id, self.state.seq, bodies)
        info = reduce(update_run_info, events, self.info)
        if summary and summary.steps > info.steps:
            raise self.journal.build_corruption_error(f"run {self.id} lacks its last events")
        if events:
            self._apply(events, info, sum(map(len, bodies)))

    async def append(self, *events: Event) -> None:
        await self.commit(lambda state: events)

    async def create(self, *events: Event) -> bool:
        """Append the first `events` and return True, or return False if the run exists."""
        return await self.commit(lambda state: () if state.seq else events)

    async def commit(self, select_events: Callable[[RunState], Sequence[Event]]) -> bool:
        """Append the events that `select_events(state)` returns. Return False if there are none.

        If another writer appends first, `select_events` is called again with the newer state. Of
        two concurrent decisions, one therefore succeeds and the other sees the conflict.
        """
        abort_if_loading()
        async with self._lock:
            while events := select_events(self.state):
                first_seq = self.state.seq + 1
                now = time.time()
                encoded_events = [
                    codec.encode(replace(event, seq=seq, at=event.at or now))
                    for seq, event in enumerate(events, first_seq)
                ]
                # The state is folded from what is stored, so it is the same after a crash.
                stored_events = list(map(codec.decode, encoded_events))
                info = reduce(update_run_info, stored_events, self.info)
                if await self.journal.append(
                    self.info if first_seq > 1 else None, info, first_seq, encoded_events
                ):
                    self._apply(stored_events, info, sum(map(len, encoded_events)))
                    self._last_append = (
                        range(first_seq, first_seq + len(encoded_events)),
                        encoded_events,
                    )
                    self.journal.notify(self.id, self.state.seq)
                    return True
                await self._catch_up()
                if self.state.seq < first_seq:
                    raise self.journal.build_corruption_error(
                        f"run {self.id} lacks event {first_seq}"
                    )
            return False

    def get_last_append(self, after: int, last: int) -> list[Event]:
        """Return the events in (`after`, `last`] if they are this log's latest append, or [].

        This saves a watcher one query.
        """
        seqs, encoded_events = self._last_append
        return list(map(codec.decode, encoded_events)) if seqs == range(after + 1, last + 1) else []

    def initialize_state(self, first_event: Event) -> None:
        """Replace the empty `state` with one for the run's kind, unless that has been done."""
        if type(self.state) is RunState:
            self.state = self.folded.state = get_state_class(first_event)(self.id)

    def _apply(self, events: Sequence[Event], info: RunInfo, byte_count: int) -> None:
        folded = self.folded
        self.initialize_state(events[0])
        folded.info, folded.last_event_at = info, events[-1].at
        folded.byte_count += byte_count
        if self.cache:
            self.cache.put(folded)
        for event in events:
            self.state.apply(event)
            if isinstance(event, ModelReplied):
                while (
                    self.recent_live_events
                    and self.recent_live_events[0].seq < self._last_reply_seq
                ):
                    self.recent_live_events.popleft()
                self._last_reply_seq = event.seq
            for observer in self.observers:
                observer(event)

    def emit(self, event: LiveEvent) -> None:
        event = replace(event, seq=self.state.seq, at=time.time())
        self.recent_live_events.append(event)
        self.journal.broadcast(self.id, event)
        for observer in self.observers:
            observer(event)
