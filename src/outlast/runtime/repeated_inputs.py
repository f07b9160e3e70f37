"""Handling of the inputs that a rerun script repeats on a run that was started by id."""

from outlast.core import events as e
from outlast.core.run_state import RunState
from outlast.runtime import control
from outlast.runtime.engine import Engine
from outlast.runtime.input_cursor import InputCursor
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog


class RunAttachment:
    """Continues unfinished work once the handle has caught up with it, and not before.

    Until then the script may not have passed the model, or prepared the data, that the work needs.
    """

    def __init__(self, engine: Engine, log: RunLog, config: RunConfig, cursor: InputCursor) -> None:
        self._engine = engine
        self._log = log
        self._config = config
        self.cursor = cursor
        self._is_resume_due = False
        self._override: e.Overridden | None = None
        """The `model` of the latest repeated input, until a new message uses it."""

    def rebind(self, engine: Engine, log: RunLog) -> None:
        """Follow the handle to the engine of a forked child or of another event loop."""
        self._engine = engine
        self._log = log

    def find_checkpoint(self) -> RunState | None:
        return self.cursor.find_checkpoint(self._log.state)

    async def attach(self, override: e.Overridden | None) -> None:
        """Repeat the start or the fork that created the run. The log must have caught up."""
        self.cursor.attach_seq = self._log.state.seq
        await control.recover_child_decisions(self._engine, self._log)
        await self._repeat_input(override, self.cursor.position + 1)

    async def prepare_input[E: e.InputEvent](
        self, event: E, override: e.Overridden | None = None
    ) -> E | None:
        """Return `event` with its ids, or None if it is a repeat and must not be written."""
        await self._log.catch_up()
        event = self.cursor.assign_input_ids(event)
        if (seq := await self.cursor.find_repeat(self._log, event)) is None:
            return event
        self.cursor.advance(event, seq)
        await self._repeat_input(override, seq - 1)
        return None

    def record_input(self, event: e.InputEvent) -> None:
        """Move the cursor to `event`, which the handle has just written."""
        state = self._log.state
        self._is_resume_due = False
        self.cursor.advance(event, state.inputs.seqs.get(event.input_id, state.seq))
        if isinstance(event, e.MessageSent):
            self._override = None

    def list_unapplied_overrides(self) -> list[e.Overridden]:
        """Return the `model` that a repeated input named, if the run is on another."""
        return self._engine.filter_override(self._config, self._log.state, self._override)

    async def prepare_read(self) -> None:
        self.cursor.has_read = True
        await self._resume_if_due()

    async def _repeat_input(self, override: e.Overridden | None, override_seq: int) -> None:
        """`override_seq` is where the first execution wrote its `override`, if it had one."""
        if override:
            self._override = override
            if override.instance_id:
                await self._register_instances(override, override_seq)
        self._is_resume_due = True
        if not self.cursor.has_successor(self._log.state):
            await self._resume_if_due()

    async def _register_instances(self, override: e.Overridden, seq: int) -> None:
        """Supply the configured models for the event at `seq`, if that is an equal override."""
        for event in await self._engine.journal.read(self._log.id, seq - 1, limit=1):
            if (
                isinstance(event, e.Overridden)
                and event.instance_id
                and event.models == override.models
            ):
                self._engine.model_registry.register_chain(event.instance_id, self._config.models)

    async def _resume_if_due(self) -> None:
        if self._is_resume_due and not self.find_checkpoint():
            await self._log.catch_up()
            await self._engine.requeue_attached(self._log, self._config, self._override)
            self._is_resume_due = False
            await self._engine.wake_run(self._log, self._config)
