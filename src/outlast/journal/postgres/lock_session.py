"""The only stateful connection: it holds this process's advisory locks and LISTEN subscriptions.

Callers declare the desired state, and one task reconciles the connection with it. Concurrent lock
requests therefore share a round trip, and reconnecting after an outage needs no special case.
"""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from hashlib import blake2b

from outlast.core.errors import UsageError
from outlast.journal.postgres import connection
from outlast.journal.postgres.connection import Connection, Database
from outlast.system import forks

logger = logging.getLogger(__name__)

_HEARTBEAT_INTERVAL_SECONDS = 1.0
_STATEMENT_TIMEOUT_SECONDS = 20
_RECONNECT_GRACE_SECONDS = 1.5
_PROBE_TIMEOUT_SECONDS = 3

LOCK_KEY = "(classid::bigint << 32 | objid::bigint)"
IS_RUN_LOCK = """locktype = 'advisory' AND mode = 'ExclusiveLock'
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""

# The server drops a dead machine's connection, and so its locks, after 22 seconds.
_SETTINGS = """SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 3;
    SET tcp_keepalives_count = 4; SET tcp_user_timeout = 22000;
    SET application_name = 'outlast session'"""
# Reading pg_locks takes time proportional to all locks, so a lock is probed by briefly acquiring it
# in shared mode.
_IS_FREE = "CASE WHEN pg_try_advisory_lock_shared(key) THEN pg_advisory_unlock_shared(key) END"
_PROBE = f"SELECT ARRAY(SELECT ({_IS_FREE}) IS NULL FROM unnest($1::bigint[]) AS key)"
_PROBE_WITHOUT_LOCKING = f"""SELECT ARRAY(SELECT key IN (SELECT {LOCK_KEY} FROM pg_locks
    WHERE {IS_RUN_LOCK}) FROM unnest($1::bigint[]) AS key)"""
# The result is NULL where the only conflict was another process's probe.
_UPDATE_LOCKS = f"""SELECT ARRAY(SELECT CASE WHEN pg_try_advisory_lock(key) THEN true
        WHEN ({_IS_FREE}) IS NULL THEN false END FROM unnest($1::bigint[]) AS key),
    ARRAY(SELECT pg_advisory_unlock(unnest($2::bigint[])))"""
_MAX_LOCK_ATTEMPTS = 5


class LockSession:
    def __init__(
        self,
        database: Database,
        channel: str,
        watched_ids: Collection[str],
        on_notification: Callable[[str | None, str], None],
        on_reconnect: Callable[[Connection], Awaitable[None]],
    ) -> None:
        """`on_notification` receives a run id (None on the journal's channel) and the payload."""
        self.channel = channel
        self.desired_ids: set[str] = set()
        self.acquired_ids: set[str] = set()
        self.is_connected = False
        self.lock_error: Exception | None = None
        """Set while the server's lock table is too full for the requested locks."""
        self._database = database
        self._watched_ids = watched_ids
        self._on_notification = on_notification
        self._on_reconnect = on_reconnect
        self._db: Connection = None
        self._channel_listeners: dict[str, Callable[..., None]] = {}
        self._sync_requested = asyncio.Event()
        self._current_round = asyncio.Event()
        self._next_round = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._probes: dict[str, bool] = {}
        forks.register(self)

    def reset_after_fork(self) -> None:
        self._database.is_closed = True
        self.is_connected = False

    def get_lock_key(self, id: str) -> int:
        digest = blake2b(f"{self.channel} {id}".encode(errors="replace"), digest_size=8).digest()
        return int.from_bytes(digest) >> 1

    def get_run_channel(self, id: str) -> str:
        return f"outlast_{self.get_lock_key(id):x}"

    async def open(self, other_connection: Connection) -> None:
        self._db = await self._database.connect(_STATEMENT_TIMEOUT_SECONDS)
        if self._database.is_pooled:
            await self._check_pooler(other_connection)
        await self._configure_connection()
        self._task = asyncio.create_task(self._run_sync_loop())
        self._task.add_done_callback(self._handle_task_done)

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        """Wake all waiters, which would otherwise hang when `asyncio.run` cancels every task."""
        self.is_connected = False
        self._db.terminate()
        self._current_round.set()
        self._next_round.set()

    async def _check_pooler(self, other_connection: Connection) -> None:
        channel = f"outlast_{secrets.token_hex(8)}"
        received = asyncio.Event()
        await self._db.add_listener(channel, lambda *_: received.set())
        await other_connection.execute(f"NOTIFY {channel}")
        try:
            await asyncio.wait_for(received.wait(), _PROBE_TIMEOUT_SECONDS)
        except TimeoutError:
            raise UsageError(
                f"{self._database.name} is behind a pooler in transaction mode, where locks and "
                "LISTEN don't work. Set OUTLAST_JOURNAL_DIRECT to a URL of the same database "
                "that is direct, or pooled by session. Each process makes one connection there."
            ) from None

    async def _configure_connection(self) -> None:
        await self._db.execute(_SETTINGS)
        await self._db.add_listener(
            self.channel, lambda *message: self._on_notification(None, message[-1])
        )
        self._db.add_termination_listener(lambda _: self.request_sync())
        self.is_connected = True

    def request_sync(self) -> None:
        self._sync_requested.set()

    async def synchronize(self) -> None:
        """Wait until the desired state is applied and all earlier notifications are received."""
        if self._task and self._task.done():
            return
        self.request_sync()
        try:
            async with asyncio.timeout(connection.OUTAGE_TIMEOUT_SECONDS):
                await self._next_round.wait()
        except TimeoutError as error:
            raise self._database.translate_error(error) from None

    async def is_locked(self, id: str) -> bool:
        """Return True if any session holds the run's lock. Concurrent calls share one statement."""
        if id in self.desired_ids and id in self.acquired_ids:
            return True
        probes = self._probes
        probes[id] = False
        await self.synchronize()  # after an outage, this lets holders reacquire their locks
        # The event loop is closing, so `synchronize` did nothing.
        if self._task and self._task.done():
            raise self._database.build_closed_error()
        return probes[id]

    async def release_locks(self, ids: set[str]) -> None:
        """Release the locks of `ids`. Do not wait for an outage: a lost connection has none."""
        self.desired_ids -= ids
        if self.is_connected and ids & self.acquired_ids:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                    await self.synchronize()

    async def _run_sync_loop(self) -> None:
        while True:
            # The periodic round also shows other workers that this process is responsive.
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT_INTERVAL_SECONDS):
                    await self._sync_requested.wait()
            self._sync_requested.clear()
            self._current_round, self._next_round = self._next_round, asyncio.Event()
            probes = self._probes
            self._probes = {}
            while not await self._try_round(probes):
                await asyncio.sleep(connection.RETRY_DELAY_SECONDS)
            self._current_round.set()

    async def _try_round(self, probes: dict[str, bool]) -> bool:
        try:
            if not self.is_connected:
                await self._reconnect()
            await self._update_locks(
                self.desired_ids - self.acquired_ids, self.acquired_ids - self.desired_ids
            )
            if probes:
                await self._probe_locks(probes)
            await self._update_subscriptions(
                {id for id in self._watched_ids if id not in self.acquired_ids}
            )
        except connection.DATABASE_ERRORS as error:
            if self.is_connected:
                logger.warning("Waiting for %s: %r", self._database.name, error)
            self.is_connected = False
            self._db.terminate()
        return self.is_connected

    async def _reconnect(self) -> None:
        self._db = await self._database.connect(_STATEMENT_TIMEOUT_SECONDS)
        self._channel_listeners.clear()
        await self._configure_connection()
        self.acquired_ids &= self.desired_ids
        await self._update_locks(self.acquired_ids, ())
        await self._on_reconnect(self._db)
        # Let other processes reacquire their locks before this one requests new ones.
        await asyncio.sleep(_RECONNECT_GRACE_SECONDS)

    async def _update_locks(
        self, acquire_ids: Collection[str], release_ids: Collection[str], attempt: int = 1
    ) -> None:
        ids = list(acquire_ids)
        acquire_keys = [*map(self.get_lock_key, ids)]
        release_keys = [*map(self.get_lock_key, release_ids)]
        self.acquired_ids.difference_update(release_ids)
        try:
            results, _ = await self._db.fetchrow(_UPDATE_LOCKS, acquire_keys, release_keys)
            self.lock_error = None
        except connection.LOCK_TABLE_FULL_ERROR as error:
            # Do not reconnect: that would release the locks of live runs, and then fail again.
            results = [False] * len(ids)
            self.lock_error = error
            # The failed statement released no locks.
            await self._db.execute(_UPDATE_LOCKS, [], acquire_keys + release_keys)
        self.acquired_ids.difference_update(ids)
        self.acquired_ids.update(
            id for id, is_acquired in zip(ids, results, strict=True) if is_acquired
        )
        undecided_ids = [
            id for id, is_acquired in zip(ids, results, strict=True) if is_acquired is None
        ]
        if undecided_ids and attempt < _MAX_LOCK_ATTEMPTS:
            await self._update_locks(undecided_ids, (), attempt + 1)

    async def _probe_locks(self, probes: dict[str, bool]) -> None:
        ids = list(probes)
        keys = [*map(self.get_lock_key, ids)]
        try:
            results = await self._db.fetchval(_PROBE, keys)
        except connection.LOCK_TABLE_FULL_ERROR:
            results = await self._db.fetchval(_PROBE_WITHOUT_LOCKING, keys)
        for id, is_locked in zip(ids, results, strict=True):
            # A probe never conflicts with this session's own locks.
            probes[id] = is_locked or id in self.acquired_ids

    async def _update_subscriptions(self, ids: set[str]) -> None:
        """Listen on exactly the channels of `ids`.

        Live events are frequent, so each run has a channel that only remote watchers subscribe to.
        """
        for id in self._channel_listeners.keys() - ids:
            await self._db.remove_listener(
                self.get_run_channel(id), self._channel_listeners.pop(id)
            )
        for id in ids - self._channel_listeners.keys():
            self._channel_listeners[id] = lambda *message, id=id: self._on_notification(
                id, message[-1]
            )
            await self._db.add_listener(self.get_run_channel(id), self._channel_listeners[id])

    async def close(self) -> None:
        await self.release_locks(set(self.desired_ids))
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        elif self._db:
            self._db.terminate()
