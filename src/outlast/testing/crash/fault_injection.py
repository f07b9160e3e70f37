"""The kill points of a crash test: after each journal write, and inside each call."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding, ValidatedCall
from outlast.core.call_state import CallState
from outlast.core.errors import ModelError
from outlast.core.messages import Reply, Request
from outlast.core.model import EmitCallback, LanguageModel
from outlast.core.run_info import RunInfo
from outlast.core.run_state import RunState
from outlast.core.workflow import WorkflowSpec
from outlast.journal import codec
from outlast.journal.sqlite.journal import SQLiteJournal
from outlast.runtime.driver import ConversationDriver, Driver
from outlast.runtime.engine import Engine
from outlast.runtime.executors.dispatch import ConcurrentCallDispatcher, MiddlewareToolExecutor
from outlast.runtime.executors.guardrail import SessionGuardrailExecutor
from outlast.runtime.executors.model import FallbackModelExecutor
from outlast.runtime.executors.setup import LiveSetupExecutor
from outlast.runtime.executors.tool import FunctionToolExecutor, route_builtin_tools
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import LiveSession, RunSession
from outlast.testing.crash.scenario_log import ScenarioLogFile
from outlast.testing.scripted_model import ScriptedModel
lazy from outlast.core.workflow_state import WorkflowState
lazy from outlast.runtime.workflows.driver import create_workflow_driver


class FaultInjector:
    """Logs each kill point that the run tree passes, and calls `kill` at the chosen one."""

    engine: Engine
    kill: Callable[[], object]

    def __init__(
        self,
        log_file: ScenarioLogFile,
        kill_point: str,
        scenario_id: str,
        replies: list[tuple[str, Reply]] | None,
    ) -> None:
        self.log_file = log_file
        self.scenario_id = scenario_id
        self.replies = replies
        self._kill_point = kill_point
        self._is_killed = False
        self._point_counts: Counter[str] = Counter()

    def handle_write(self, run: RunInfo, events: list[e.Event]) -> None:
        """Pass the kill point after a journal write. `events` are not yet applied to the state."""
        state = self.engine.get_log(run.id).state
        for event in events:
            match event:
                case e.AttemptFailed():
                    self.log_file.append(retried=[event.call_id])
                case e.SignalSent():
                    self.log_file.append(sent_signal_ids=[event.input_id])
                case e.ToolFinished(outcome="unknown") | e.ApprovalRequested():
                    call = state.calls.get(event.call_id)
                    if call and call.in_doubt and not isinstance(call.decision, e.CallDenied):
                        self.log_file.append(in_doubt=[call.tool_call])
        if state.started.is_workflow or (
            isinstance(events[0], e.RunStarted) and events[0].is_workflow
        ):
            self.pass_point(f"after {_format_workflow_write(state, events)} ({run.agent})")
            return
        first = events[0]
        step = state.step
        calls = state.calls
        if isinstance(first, e.ModelReplied):  # the start of its calls may share the write
            step = step + 1
            calls = self.engine.get_log(run.id).conversation.create_call_states(first.reply)
            first = events[1] if events[1:] else first
        call_id = getattr(first, "call_id", "")
        suffix = f" of {_format_call(calls, call_id)}" if call_id else ""
        self.pass_point(f"after {first.type}{suffix} ({state.agent or run.agent}, step {step})")

    def pass_point(self, point: str) -> None:
        self._point_counts[point] += 1
        if self._point_counts[point] > 1:
            point += f" #{self._point_counts[point]}"
        self.log_file.append(points=[point])
        if point == self._kill_point and not self._is_killed:
            self.log_file.append(was_killed=True)
            self._is_killed = True
            self.kill()
        self.raise_if_killed()

    def format_position(self, state: RunState) -> str:
        """Describe a run's position in its tree without ids, which differ between scenarios."""
        # A workflow's step count depends on the timing of its concurrent steps.
        position = "workflow" if state.started.is_workflow else f"step {state.step}"
        if not state.started.parent:
            return position
        parent = self.engine.get_log(state.started.parent).state
        if state.id in parent.children.open:
            owner = f"{state.started.agent}({state.started.prompt!r})"
        elif isinstance(parent, WorkflowState):
            owner = _identify_child_step(parent, state.id)
        else:
            owner = f"call {[call.child for call in parent.calls.values()].index(state.id)}"
        return f"{self.format_position(parent)}, {owner}, {position}"

    def raise_if_killed(self) -> None:
        """Prevent writes and tool calls after a kill that only cancelled a task."""
        if self._is_killed:
            raise asyncio.CancelledError


def _format_call(calls: Mapping[str, CallState], call_id: str) -> str:
    number = f" {list(calls).index(call_id) + 1}" if len(calls) > 1 else ""
    return f"call{number} to {calls[call_id].tool_call.name}"


def _format_workflow_write(state: RunState, events: Sequence[e.Event]) -> str:
    """Describe a write without step numbers and arguments, which may differ between scenarios."""
    event = next((item for item in events if isinstance(item, e.ToolStarted)), events[0])
    call = state.calls.get(getattr(event, "call_id", ""))
    name = call.tool_call.name if call else getattr(event, "name", "")
    return f"{event.type} of {name}" if name else event.type


def _identify_child_step(workflow: WorkflowState, child_id: str) -> str:
    """Identify a step without its prompt, which may contain a time or an id."""
    label_counts: Counter[str] = Counter()
    for step in workflow.steps.values():
        label = f"{step.scheduled.name}{[item.index for item in step.scheduled.maps]}"
        label_counts[label] += 1
        if step.call.child == child_id:
            break
    return f"{label} #{label_counts[label]}"


def create_driver(
    injector: FaultInjector, engine: Engine, log: RunLog, config: RunConfig
) -> Driver:
    """Return the default driver, with a kill point in each tool call and with cached replies."""
    if isinstance(config.agent, WorkflowSpec):
        return create_workflow_driver(engine, log, config, partial(_ObservedToolExecutor, injector))
    session = LiveSession(engine, log, config)
    model_executor = FallbackModelExecutor(session)
    guardrail_executor = SessionGuardrailExecutor(session)
    observed_executor = _ObservedToolExecutor(injector, session)
    tool_executor = MiddlewareToolExecutor(
        session, route_builtin_tools(session, observed_executor), guardrail_executor
    )

    def set_models(models: Sequence[LanguageModel]) -> None:
        cached_models = [
            model if isinstance(model, ScriptedModel) else _CachedModel(model, log.state, injector)
            for model in models
        ]
        model_executor.set_models(cached_models)

    return ConversationDriver(
        session,
        LiveSetupExecutor(session, set_models),
        model_executor,
        ConcurrentCallDispatcher(session, tool_executor),
        guardrail_executor,
    )


class ObservedJournal(SQLiteJournal):
    """Adds a kill point after each write."""

    injector: FaultInjector

    async def append(
        self, before: RunInfo | None, after: RunInfo, seq: int, bodies: Sequence[bytes]
    ) -> bool:
        self.injector.raise_if_killed()
        is_stored = await super().append(before, after, seq, bodies)
        if is_stored:
            self.injector.handle_write(after, [*map(codec.decode, bodies)])
        return is_stored


@dataclass
class _ObservedToolExecutor:
    """Adds a kill point where a tool has had its effect and its result is not yet journaled."""

    injector: FaultInjector
    session: RunSession
    attempts: set[tuple[str, int]] = field(default_factory=set)

    async def execute_call(
        self, validated_call: ValidatedCall, binding: AgentBinding
    ) -> Sequence[e.Event]:
        state = self.session.log.state
        self.injector.raise_if_killed()
        call = validated_call.call
        if (call.id, call.attempts) in self.attempts:  # middleware has called `call_next` again
            self.injector.log_file.append(retried=[call.id])
        self.attempts.add((call.id, call.attempts))
        if not call.is_tool_suspended:
            self.injector.log_file.append(entered=[call.tool_call])
        events = await FunctionToolExecutor(self.session).execute_call(validated_call, binding)
        if state.started.is_workflow:
            point = f"inside {call.tool_call.name} ({state.agent})"
        else:
            point = (
                f"inside {_format_call(state.calls, call.id)} ({state.agent}, step {state.step})"
            )
        self.injector.pass_point(point)
        return events


class _CachedModel(LanguageModel):
    """Gives each later scenario the replies of the first, with call ids that are unique to it."""

    def __init__(self, model: LanguageModel, state: RunState, injector: FaultInjector) -> None:
        self.spec = model.spec
        self._model = model
        self._state = state
        self._injector = injector

    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        injector = self._injector
        position = injector.format_position(self._state)
        if request.is_summary:
            position += ", summary"
        if injector.replies is None:
            reply = await self._model.complete(request, emit)
            injector.log_file.append(replies=[(position, reply)])
        elif cached_reply := dict(injector.replies).get(position):
            reply = cached_reply
        else:
            raise ModelError("It needs a reply that the first run did not. Pass live=True.")
        calls = [
            replace(call, call_id=call.call_id + injector.scenario_id) for call in reply.tool_calls
        ]
        return replace(reply, tool_calls=calls)
