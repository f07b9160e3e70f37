"""The agent loop: the planner selects an action, and an executor performs it."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from outlast.core import events as e
from outlast.core.actions import (
    AgentBinding,
    AppendEvents,
    CancelChild,
    ConfigureAgent,
    EvaluateApproval,
    RequestModel,
    RunGuardrail,
    StartCalls,
    TerminateRun,
    ValidatedCall,
    Wait,
)
from outlast.core.compaction import Compaction
from outlast.core.planner import MODEL_TASK_KEY, Action, select_next_action
from outlast.core.tool_calls import predict_startable_calls
from outlast.journal import codec
from outlast.runtime import control, deadlines
from outlast.runtime.executors.context import create_context
from outlast.runtime.executors.dispatch import (
    CallDispatcher,
    ConcurrentCallDispatcher,
    MiddlewareToolExecutor,
)
from outlast.runtime.executors.guardrail import GuardrailExecutor, SessionGuardrailExecutor
from outlast.runtime.executors.model import FallbackModelExecutor, ModelExecutor
from outlast.runtime.executors.setup import LiveSetupExecutor, SetupExecutor
from outlast.runtime.executors.tool import FunctionToolExecutor, route_builtin_tools
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.run_session import LiveSession, Operation, RunSession, validate_and_run
lazy from outlast.runtime.engine import Engine
lazy from outlast.runtime.executors.child_runs import cancel_abandoned_child


class Driver(Protocol):
    """Executes one kind of run. The engine creates one each time it acquires a run's lock."""

    async def drive(self, is_new: bool) -> None:
        """Return when the run has ended or is waiting. `is_new` means this process created it."""


type DriverFactory = Callable[[Engine, RunLog, RunConfig], Driver]


def create_conversation_driver(engine: Engine, log: RunLog, config: RunConfig) -> Driver:
    """Return a driver that uses the agent's real models, tools and guardrails."""
    session = LiveSession(engine, log, config)
    model_executor = FallbackModelExecutor(session)
    guardrail_executor = SessionGuardrailExecutor(session)
    tool_executor = route_builtin_tools(session, FunctionToolExecutor(session))
    return ConversationDriver(
        session,
        LiveSetupExecutor(session, model_executor.set_models),
        model_executor,
        ConcurrentCallDispatcher(
            session, MiddlewareToolExecutor(session, tool_executor, guardrail_executor)
        ),
        guardrail_executor,
    )


class ConversationDriver:
    """Drives an agent's run. All of its I/O goes through the objects that it is given."""

    def __init__(
        self,
        session: RunSession,
        setup_executor: SetupExecutor,
        model_executor: ModelExecutor,
        call_dispatcher: CallDispatcher,
        guardrail_executor: GuardrailExecutor,
    ) -> None:
        self._session = session
        self._state = session.log.conversation
        self._setup_executor = setup_executor
        self._model_executor = model_executor
        self._call_dispatcher = call_dispatcher
        self._guardrail_executor = guardrail_executor

    async def drive(self, is_new: bool) -> None:
        await validate_and_run(self._session, self._run_loop, is_new)

    async def _run_loop(self) -> None:
        session = self._session
        setup = self._setup_executor
        model = self._model_executor
        guardrails = self._guardrail_executor
        while await session.synchronize():
            binding = setup.binding
            match action := self._select_action(binding):
                case ConfigureAgent():
                    await session.run_interruptibly(setup.configure_agent())
                case _ if not isinstance(action, TerminateRun | Wait) and setup.is_evaluation_due():
                    session.start_task(MODEL_TASK_KEY, setup.evaluate_agent)
                case RequestModel() | Compaction() if setup.is_refresh_due():
                    await session.run_interruptibly(setup.refresh_tools())
                case RequestModel() if binding:
                    await self._call_model(partial(model.request_reply, action, binding), binding)
                case Compaction() if binding:
                    await self._call_model(partial(model.compact_history, action, binding), binding)
                case RunGuardrail():
                    context = create_context(session, action.event_template.call_id)
                    session.start_task(
                        MODEL_TASK_KEY, partial(guardrails.run_guardrail, action, context)
                    )
                case EvaluateApproval(call) if binding:
                    context = create_context(session, call.call.id)
                    session.start_task(
                        MODEL_TASK_KEY,
                        partial(guardrails.evaluate_approval, call, binding, context),
                    )
                case StartCalls(calls) if binding:
                    await self._call_dispatcher.start_calls(calls, binding)
                case AppendEvents(events):
                    if self._state.waitable_calls and binding and session.applies_deadlines:
                        events = deadlines.add_deadlines(events, self._state, binding)
                    await session.commit_decision(events)
                case CancelChild(child_id):
                    await cancel_abandoned_child(session, child_id)
                case TerminateRun():
                    await self._terminate_run()
                case Wait():
                    await deadlines.wait_for_change(session)

    async def _terminate_run(self) -> None:
        session = self._session
        # The engine references logs weakly, and these have the live output of sub-agents' calls.
        _retained_logs = control.list_descendant_logs(session.engine, session.log)
        await session.cancel_tasks()
        await control.terminate_run(session.engine, session.log, session.verify_ownership)

    def _select_action(self, binding: AgentBinding | None) -> Action:
        session = self._session
        if session.check_task_errors():
            return Wait()
        action = select_next_action(self._state, binding, session.active_tasks)
        return Wait() if session.engine.is_draining and isinstance(action, StartCalls) else action

    async def _call_model(self, operation: Operation, binding: AgentBinding) -> None:
        """Journal the outcome of `operation`, if possible in one write with its calls' starts."""
        events = await self._session.run_exclusively(MODEL_TASK_KEY, operation)
        match events:
            case [e.ModelReplied() as replied]:
                calls = self._get_startable_calls(replied, binding)
                if calls and await self._call_dispatcher.start_calls(calls, binding, replied):
                    return
        await self._session.append(*events)

    def _get_startable_calls(
        self, replied: e.ModelReplied, binding: AgentBinding
    ) -> list[ValidatedCall]:
        """Return the calls of a reply that can start before that reply has been journaled."""
        if (
            not replied.reply.tool_calls
            or replied.ignored_tools
            or self._session.must_stop
            or self._session.engine.is_draining
            or self._setup_executor.is_evaluation_due()
        ):
            return []
        stored = codec.round_trip_event(replied)
        return (
            [] if stored.redacted else predict_startable_calls(self._state, binding, stored.reply)
        )
