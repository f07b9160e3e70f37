"""One scenario of a crash test: a run that is killed at a chosen point, and then resumed."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from outlast.core import events as e
from outlast.core.conversation_state import ConversationState
from outlast.core.decisions import Decision
from outlast.core.errors import UsageError
from outlast.core.messages import Json, Reply
from outlast.core.run_state import RunState
from outlast.core.workflow import WorkflowSpec
from outlast.runtime import control
from outlast.runtime.engine import Engine
from outlast.runtime.loader import get_factory_reference
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.system import clock
from outlast.testing.crash.fault_injection import FaultInjector, ObservedJournal, create_driver
from outlast.testing.crash.scenario_log import ScenarioLogFile
from outlast.testing.scripted_model import ScriptedModel
lazy from outlast.core.workflow_state import WorkflowState
lazy from outlast.runtime.workflows.signals import send_signal

MAX_WAIT_COUNT = 1000

Approve = bool | Callable[[e.Pending], bool | str] | None


@dataclass
class CrashScenario:
    directory: Path
    id: str
    config: RunConfig
    prompt: str
    approve: Approve
    replies: list[tuple[str, Reply]] | None
    """The replies to reuse, or None to send requests to the real models."""
    metadata: Json | None = None
    signals: Sequence[e.SignalSent] = ()

    @property
    def log_file(self) -> ScenarioLogFile:
        return ScenarioLogFile(self.directory / "log")

    async def run(self, kill_point: str, kill: Callable[[], None] | None) -> None:
        """Start or resume the run. At `kill_point`, call `kill`, or cancel the run if it's None."""
        journal = await ObservedJournal.open(self.directory / "journal.db")
        injector = journal.injector = FaultInjector(
            self.log_file, kill_point, self.id, self.replies
        )
        engine = injector.engine = Engine(journal, partial(create_driver, injector))
        previous_offset = clock.get_offset()
        clock.set_offset(self.log_file.read().clock_offset or previous_offset)
        task = asyncio.create_task(self._run_to_end(engine))
        injector.kill = kill or task.cancel
        try:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
        finally:
            task.cancel()
            await engine.close(wait=False)
            clock.set_offset(previous_offset)

    async def _run_to_end(self, engine: Engine) -> None:
        log = engine.get_log(f"crash-{self.id}")
        origin = e.Origin(factory=get_factory_reference(self.config.agent))
        first = e.RunStarted(
            self.config.agent.name,
            self.prompt,
            origin=origin,
            metadata=self.metadata,
            is_workflow=isinstance(self.config.agent, WorkflowSpec),
        )
        await engine.start_run(log, self.config, [first])
        await self._wait_until_idle(engine, log)
        state, wait_count = log.state, 0
        while state.status == "waiting":
            if (wait_count := wait_count + 1) > MAX_WAIT_COUNT:
                raise UsageError(
                    f"The run has waited {MAX_WAIT_COUNT} times, and may never end. "
                    "Pass an input with which it ends sooner."
                )
            # As on any resume: the crash may have kept a sub-agent's status from its parent.
            await self._continue_run(engine, log)
            if state.status == "waiting":
                if not await self._end_wait(engine, log):
                    break
                await self._continue_run(engine, log)
        answer = state.answer.text if state.answer else ""
        self.log_file.append(status=state.status, reason=state.reason, answer=answer)

    async def _continue_run(self, engine: Engine, log: RunLog) -> None:
        await control.requeue_run(log, [])
        await engine.dispatch_run(log, self.config)
        await self._wait_until_idle(engine, log)

    async def _end_wait(self, engine: Engine, log: RunLog) -> bool:
        """Make a decision, send a signal or skip to a deadline. Return False if none applies."""
        state = log.state
        if state.pending:
            pending = state.pending[0]
            is_step = (await engine.load_log(pending.run_id)).state.started.is_workflow
            # A denial would fail the workflow, and an approval might repeat the step.
            if is_step and pending.reason == "in_doubt" and not callable(self.approve):
                self.log_file.append(awaits_decision=True)
                return False
            await control.apply_decision(engine, log, await self._build_decision(pending, engine))
            return True
        waits = await _find_signal_waits(engine, log)
        sent_ids = self.log_file.read().sent_signal_ids
        for signal in self.signals:
            if signal.name in waits and signal.input_id not in sent_ids:
                await send_signal(engine, waits[signal.name], signal)
                return True
        if state.current_wait and state.current_wait.wake_at is not None:
            clock.advance(state.current_wait.wake_at - clock.get_time())
            self.log_file.append(clock_offset=clock.get_offset())
            return True
        self.log_file.append(missing_signals=sorted(waits))
        return False

    async def _wait_until_idle(self, engine: Engine, log: RunLog) -> None:
        """Wait for the run's driver, and raise the error that interrupted it, if any."""
        await engine.wait_until_idle(log.id)
        if log.state.is_active and self.config.error:
            raise self.config.error

    def _is_scripted(self, state: RunState) -> bool:
        """Return False if a real model may have chosen the arguments of a call of the run."""
        if isinstance(state, ConversationState) and state.setup:
            return all(model["spec"] == ScriptedModel.spec for model in state.setup.models)
        return not (self.replies or self.log_file.read().replies)

    async def _build_decision(self, pending: e.Pending, engine: Engine) -> Decision:
        verdict: bool | str | None = pending.reason == "question"
        if callable(self.approve):
            verdict = self.approve(pending)
        elif pending.reason == "approval":
            verdict = self.approve
            if verdict is None:
                verdict = self._is_scripted((await engine.load_log(pending.run_id)).state)
                self.log_file.append(denied=[] if verdict else [pending.name])
        if not verdict:
            return e.CallDenied(pending.call_id)
        if pending.reason != "question":
            return e.CallApproved(pending.call_id)
        return e.CallApproved(pending.call_id, answer="Yes." if verdict is True else verdict)


async def _find_signal_waits(engine: Engine, log: RunLog) -> dict[str, RunLog]:
    """Return by name the signals that the run tree waits for, each with a run that does."""
    state = log.state
    waits: dict[str, RunLog] = {}
    for child_id in state.open_children:
        if child := await engine.find_log(child_id):
            await child.catch_up()
            waits |= await _find_signal_waits(engine, child)
    if isinstance(state, WorkflowState):
        open_steps = (state.steps[id].scheduled for id in state.unfinished_calls)
        waits |= {step.name: log for step in open_steps if step.kind == "signal"}
    return waits
