"""`AsyncRun`, the handle through which a caller sends inputs to one run."""

from collections.abc import Sequence
from typing import Any

from outlast.core import events as e
from outlast.core.agent import ModelChoice
from outlast.core.decisions import Decision
from outlast.core.errors import UsageError
from outlast.core.files import File
from outlast.core.messages import Json
from outlast.runtime import control
from outlast.runtime.engine import Engine
from outlast.runtime.run_reader import RunReader
from outlast.runtime.validation import MAX_ID_LENGTH, prepare_message, validate_message
from outlast.system import redaction
lazy from outlast.runtime import messaging
lazy from outlast.runtime.forking import ForkRequest, fork_run
lazy from outlast.runtime.workflows import signals


class AsyncRun[OutputT = Any](RunReader[OutputT]):
    """A handle on a run. It drives the run when needed, unless it is from `get` with no agent."""

    async def send(
        self,
        text: str,
        *,
        message_id: str | None = None,
        files: Sequence[File] = (),
        images: Sequence[File] = (),
        model: ModelChoice | None = None,
        attachments: e.Attachments | None = None,
    ) -> None:
        """Add a message. An active run reads it at its next step.

        If the run has `message_id`, nothing is added, and `result` gives that message's answer.
        `attachments` is the server's record of the files that it has appended to `text`.
        """
        content = await prepare_message(text, images, files, attachments)
        message = messaging.build_message(*content, message_id)
        await self._send_message(message, model, follows_turn=message_id is not None)

    async def _send_message(
        self, message: e.MessageSent, model: ModelChoice | None, follows_turn: bool
    ) -> None:
        """Add or repeat `message`. With `follows_turn`, the handle then shows only its turn."""
        engine = await self._require_open_engine()
        override = engine.create_override(self._config, model)
        await self._log.catch_up()
        state = self._log.state
        stored_seq = await messaging.find_stored_message(self._log, message)
        self._repeat_seq = state.seq if stored_seq else 0
        if new_message := await self._prepare_input(message, override):
            message = new_message
            if not stored_seq:
                await self._append_message(message, override)
            elif not state.inputs.find_turn_end(stored_seq):
                await self._retry_turn(override)
            self._record_input(message)
        if follows_turn or self.message_seq:
            self.message_seq = state.inputs.seqs.get(message.input_id, 0)

    async def _append_message(self, message: e.MessageSent, override: e.Overridden | None) -> None:
        overrides = [override] if override else []
        if self.attachment and not override:
            overrides = self.attachment.list_unapplied_overrides()
        await self.validate_config(has_new_models=bool(overrides))
        await control.send_message(self._engine, self._log, message, *overrides)
        await self._wake_driver()
        # A concurrent sender may have used the same `message_id` for another text.
        await messaging.find_stored_message(self._log, message)

    async def _retry_turn(self, override: e.Overridden | None) -> None:
        """Continue the latest turn if it was interrupted or has failed."""
        await control.recover_child_decisions(self._engine, self._log)
        if self._log.state.status == "waiting":
            return
        if self._config:
            await self._engine.requeue_attached(self._log, self._config, override)
        else:
            await control.requeue_run(self._log, ["failed"])
        await self._wake_driver()

    async def _require_open_engine(self) -> Engine:
        await self._reattach()
        if self._engine.reopen:
            raise UsageError.from_template(
                t"The runtime of run {self.id:run} has closed. Call this method inside its `with` "
                t"block, or continue the run with resume()."
            )
        redaction.register_configured_secrets()
        return self._engine

    async def validate_config(self, has_new_models: bool = False) -> None:
        """Raise UsageError if this handle would drive the run without its `deps` or its model."""
        if self._config:
            await self._log.catch_up()
            self._engine.validate_config(self._config, self._log.state, has_new_models)

    async def _prepare_input[E: e.InputEvent](
        self, event: E, override: e.Overridden | None = None
    ) -> E | None:
        return await self.attachment.prepare_input(event, override) if self.attachment else event

    def _record_input(self, event: e.InputEvent) -> None:
        if self.attachment:
            self.attachment.record_input(event)
        # A decision or a cancellation applies to the latest turn, so the handle moves on to it.
        if self.message_seq and not isinstance(event, e.MessageSent):
            turn_ends = self._log.state.inputs.turn_ends
            self.message_seq = max(self.message_seq, turn_ends[-1].input_seq if turn_ends else 0)

    async def approve(
        self, call_id: str, arguments: Json | None = None, *, always: bool = False, by: str = ""
    ) -> None:
        """Approve a call, optionally with new `arguments`. `always` covers later calls too.

        It applies to the calls of the same tool in this run.
        """
        await self._submit_decision(e.CallApproved(call_id, by, arguments, always))

    async def deny(self, call_id: str, reason: str = "", *, by: str = "") -> None:
        await self._submit_decision(e.CallDenied(call_id, by, reason or ""))

    async def answer(self, call_id: str, text: str, *, by: str = "") -> None:
        """Answer one `ask_user` call among several. `send` answers the first."""
        await self._submit_decision(e.CallApproved(call_id, by, answer=validate_message(text, ())))

    async def _submit_decision(self, decision: Decision) -> None:
        if not isinstance(decision.call_id, str):
            raise UsageError(
                f"call_id must be a str, as in result.pending[0].call_id; got {decision.call_id!r}."
            )
        engine = await self._require_open_engine()
        if new_decision := await self._prepare_input(decision):
            await self.validate_config()
            await control.apply_decision(engine, self._log, new_decision)
            self._record_input(new_decision)
            await self._wake_driver()

    async def signal(
        self, name: str, value: object = None, *, idempotency_key: str | None = None
    ) -> None:
        """Send a JSON value to a workflow. It is buffered until `wait_for_signal(name)` takes it.

        A repeat with the same `name` and `idempotency_key` adds nothing.
        """
        engine = await self._require_open_engine()
        signal = signals.build_signal(name, value, idempotency_key)
        if new_signal := await self._prepare_input(signal):
            await self.validate_config()
            await signals.send_signal(engine, self._log, new_signal)
            self._record_input(new_signal)
            await self._wake_driver()

    async def cancel(self) -> None:
        """Cancel the run, even during a step. A message or a resume can continue it later."""
        engine = await self._require_open_engine()
        if request := await self._prepare_input(e.CancelRequested()):
            await control.cancel_run(engine, self._log, request)
            self._record_input(request)
        elif self._log.state.pending_termination and not self._find_checkpoint():
            # The process that requested the cancellation was killed before it took effect.
            await control.cancel_run(engine, self._log)
        await engine.journal.flush()

    async def _wake_driver(self) -> None:
        await self._engine.wake_run(self._log, self._config)
        await self._engine.journal.flush()

    async def fork(
        self,
        step: int,
        message: str | None = None,
        model: ModelChoice | None = None,
        instructions: str | None = None,
        *,
        id: str | None = None,
        files: Sequence[File] = (),
        images: Sequence[File] = (),
        message_id: str | None = None,
        attachments: e.Attachments | None = None,
    ) -> AsyncRun[OutputT]:
        """Return a new run with a copy of the first `step` steps. This run is unchanged.

        After step 0, `message` takes `message_id` and `attachments`, as in `send`.
        """
        engine = await self._require_open_engine()
        if message is not None:
            content = await prepare_message(message, images, files, attachments)
            message, images, attachments = content
        request = ForkRequest(
            step, message, model, instructions, id, images, message_id, attachments
        )
        return await fork_run(engine, self._log, self._config, self._cursor, request)

    async def set_model(self, model: ModelChoice) -> None:
        """Use `model` from the next request on, without waking the run.

        A streaming request that is waiting for a retry or a rate limit is sent to `model` instead.
        """
        engine = await self._require_open_engine()
        await self._log.catch_up()
        if self._log.state.started.is_workflow:
            raise UsageError.from_template(
                t"Run {self.id:run} is a workflow's, which has no model of its own."
            )
        override = engine.create_override(self._config, model)
        if not override:
            raise UsageError(f"model must be 'provider/name', a Model or a list, got {model!r}.")
        await self._append_event(override)

    async def rename(self, title: str) -> None:
        await self._append_event(e.Renamed(title.strip()[:MAX_ID_LENGTH]))

    async def note(self, key: str, value: object) -> None:
        """Journal a JSON value for the run's toolsets."""
        await self._append_event(e.Noted(key, value))

    async def add_system_message(self, text: str) -> None:
        """Add a system message to the model's next request, without waking the run."""
        await self._append_event(e.Nudged(text, "aside"))

    async def _append_event(self, event: e.Event) -> None:
        await self._require_open_engine()
        await self._log.catch_up()
        await self._log.append(event)
        await self._engine.journal.flush()

    async def detach(self) -> None:
        """Detach this caller. If it was the last one, an active run is left `interrupted`."""
        self._log.caller_count -= 1
        if not self._log.caller_count:
            await self._engine.interrupt_run(self.id)

    async def close(self) -> None:
        """Close the resources that the run's tools retain, such as background servers."""
        await self._reattach()
        await self._engine.close_run(self.id)
