"""`RunScope`, the view of a run that its tools receive, and the resources that they retain."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UsageError
from outlast.core.events import Event, LiveEvent, Noted, Nudged
from outlast.core.metadata import Metadata
from outlast.core.notes import UserNotes, escape_user_key, is_internal_key
from outlast.journal import codec
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
lazy from outlast.runtime.schedules.schedule import SCHEDULE_KEY

logger = logging.getLogger(__name__)


class _ManagedResource:
    """A resource with a dedicated task, since many must be closed by the task that opened them."""

    def __init__(self, key: str, open: Callable[[], AbstractAsyncContextManager[Any]]) -> None:
        self.value: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self.close_requested = asyncio.Event()
        self.task = asyncio.create_task(self._open_until_closed(key, open))

    async def _open_until_closed(
        self, key: str, open: Callable[[], AbstractAsyncContextManager[Any]]
    ) -> None:
        try:
            async with open() as value:
                self.value.set_result(value)
                await self.close_requested.wait()
        except Exception as error:
            if self.value.done():
                logger.exception("Closing %s failed", key)
            else:
                self.value.set_exception(error)


class ResourceRegistry:
    """The resources that one run retains across its turns, by key."""

    def __init__(self) -> None:
        self.resources: dict[str, _ManagedResource] = {}

    async def get[T](self, key: str, open: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        resource = self.resources.get(key)
        # A resource that failed to open is opened again.
        if not resource or resource.task.done():
            resource = self.resources[key] = _ManagedResource(key, open)
        value: T = await asyncio.shield(resource.value)
        return value

    async def release(self, *keys: str) -> None:
        resources = [self.resources.pop(key) for key in keys if key in self.resources]
        for resource in resources:
            resource.close_requested.set()
        await asyncio.gather(*(resource.task for resource in resources), return_exceptions=True)

    async def close(self) -> None:
        await self.release(*self.resources)


class RunScope(Struct, frozen=True):
    """The runtime's implementation of `core.toolset.Scope`."""

    log: RunLog
    config: RunConfig
    append: Callable[[Event], Awaitable[None]]
    resource_registries: dict[str, ResourceRegistry]
    is_internal: bool = False
    selected_specs: Sequence[str] = ()
    """The models that toolsets are being opened for, which the journal may not have yet."""

    @property
    def internal(self) -> RunScope:
        return replace(self, is_internal=True)

    @property
    def run_id(self) -> str:
        return self.log.id

    @property
    def root_id(self) -> str:
        return self.config.root_id or self.log.id

    @property
    def deps(self) -> Any:
        return self.config.active_deps

    @property
    def metadata(self) -> Metadata:
        return self.log.info.metadata

    @property
    def agent_file(self) -> Path | None:
        return Path(self.config.agent.file) if self.config.agent.file else None

    @property
    def model(self) -> str:
        return next(iter(self._list_recorded_specs()), "")

    @property
    def model_specs(self) -> Sequence[str]:
        return self.selected_specs or self._list_recorded_specs()

    def _list_recorded_specs(self) -> list[str]:
        state = self.log.state
        setup = state.setup if isinstance(state, ConversationState) else None
        return [model["spec"] for model in setup.models] if setup else []

    @property
    def is_started_by_client(self) -> bool:
        return bool(self.log.state.started.origin.host) and SCHEDULE_KEY not in self.metadata

    @property
    def step(self) -> int:
        return self.log.state.step

    @property
    def folder(self) -> Path:
        self.log.journal.files_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = self.log.journal.get_run_directory(self.run_id)
        directory.mkdir(exist_ok=True)
        return directory

    @property
    def private_paths(self) -> Sequence[Path]:
        return self.log.journal.private_paths

    @property
    def notes(self) -> Mapping[str, Any]:
        notes = self.log.state.notes
        return notes if self.is_internal else UserNotes(notes)

    async def note(self, key: str, value: object) -> None:
        assert not self.is_internal or is_internal_key(key), f"user code may also note {key!r}"
        event = Noted(key if self.is_internal else escape_user_key(key), value)
        if codec.round_trip_event(event).redacted:
            raise UsageError(
                f"Note {key!r} contains a secret, which the journal can't store. "
                "Note the name of the variable that holds it instead."
            )
        await self.append(event)
        await self.log.journal.flush()

    async def add_system_message(self, text: str) -> None:
        await self.append(Nudged(text, "aside"))

    def emit(self, event: LiveEvent) -> None:
        self.log.emit(event)

    async def keep[T](self, key: str, open: Callable[[], AbstractAsyncContextManager[T]]) -> T:
        return await self.resource_registries.setdefault(self.run_id, ResourceRegistry()).get(
            key, open
        )

    async def release(self, key: str) -> None:
        if registry := self.resource_registries.get(self.run_id):
            await registry.release(key)
            if not registry.resources:
                self.resource_registries.pop(self.run_id, None)
