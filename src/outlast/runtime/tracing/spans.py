"""Conversion of events to spans, following OpenTelemetry's GenAI conventions."""

import json
import logging
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from itertools import takewhile
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, Tracer
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from outlast.core import events as e
from outlast.core.attachments import create_user_turn
from outlast.core.messages import Json, ModelTurn, Reply, Turn, Usage, UserTurn
from outlast.core.text import truncate_middle
from outlast.runtime.run_log import RunLog
lazy from outlast.core.workflow_state import Step, WorkflowState

logger = logging.getLogger(__name__)

_CAPTURE_CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_MAX_TEXT_LENGTH = 40_000
_WAIT_KINDS = ("timer", "signal")
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "openai-chat": "openai",
    "openai-responses": "openai",
    "xai": "x_ai",
}
_propagator = TraceContextTextMapPropagator()
_parent_call_spans: dict[str, Span] = {}
"""For each sub-agent's run id, the span of the call that started it."""


@asynccontextmanager
async def record_spans(tracer: Tracer, log: RunLog) -> AsyncIterator[None]:
    """Record the run's spans. The first is journaled, so any process can continue the trace."""
    trace_note = log.state.notes.get("trace") or {}
    has_own_trace = trace_note.get("run") == log.id  # a fork has its source's note
    caller_span = trace.get_current_span()
    first_span = trace.get_current_span(_propagator.extract(trace_note, Context()))
    parent, linked_span = (first_span, caller_span) if has_own_trace else (caller_span, first_span)
    if log.id in _parent_call_spans:
        parent = _parent_call_spans[log.id]
        linked_span = first_span
    linked_context = linked_span.get_span_context()
    links = [Link(linked_context)] if linked_context.is_valid else []
    spans = SpanRecorder(tracer, log, parent, links)
    log.observers.append(spans.handle_event)
    try:
        with trace.use_span(
            spans.agent_span, record_exception=False, set_status_on_exception=False
        ):
            if not has_own_trace:
                note = {"run": log.id}
                _propagator.inject(note)
                await log.append(e.Noted("trace", note))
            yield
    finally:
        log.observers.remove(spans.handle_event)
        spans.close()


class SpanRecorder:
    def __init__(self, tracer: Tracer, log: RunLog, parent: Span, links: list[Link]) -> None:
        self._tracer = tracer
        self._log = log
        self._state = log.state
        self._captures_content = os.getenv(_CAPTURE_CONTENT_VARIABLE, "").lower() in (
            "true",
            "span_only",
            "span_and_event",
        )
        self._agent_spans: list[Span] = []
        self._call_spans: dict[str, tuple[Span, str | None]] = {}
        self._last_event_at = 0.0
        self._start_agent_span(parent, links)
        if self._state.started.is_workflow:
            input_turns = [create_user_turn(self._state.started)]
        else:
            input_turns = [message.turn for message in log.conversation.inbox]
        self._set_content(self.agent_span, {"input.messages": [*map(_convert_turn, input_turns)]})

    @property
    def agent_span(self) -> Span:
        return self._agent_spans[-1]

    def _start_agent_span(self, parent: Span, links: list[Link]) -> None:
        operation = "invoke_workflow" if self._state.started.is_workflow else "invoke_agent"
        span = self._start_span(operation, self._state.agent, parent, {}, links=links)
        self._agent_spans.append(span)

    def _start_span(
        self, operation: str, name: str, parent: Span, extra_attributes: Json, **options: Any
    ) -> Span:
        name_key = "workflow.name" if self._state.started.is_workflow else "agent.name"
        run_attributes = {name_key: self._state.agent, "conversation.id": self._state.id}
        attributes = _prefix_attributes(
            {"operation.name": operation} | run_attributes | extra_attributes
        )
        context = trace.set_span_in_context(parent)
        return self._tracer.start_span(
            f"{operation} {name}", context, attributes=attributes, **options
        )

    def _set_content(self, span: Span, values: Json) -> None:
        if self._captures_content:
            span.set_attributes(
                _prefix_attributes({name: _format_value(value) for name, value in values.items()})
            )

    def handle_event(self, event: e.Event) -> None:
        try:
            self._record_event(event)
        except Exception:  # an application's span processor may raise anything
            logger.exception("Run %s has an event that could not be traced", self._state.id)

    def _record_event(self, event: e.Event) -> None:
        match event:
            case e.ModelReplied():
                self._record_chat_span(event.reply, event.at - event.seconds, event.at)
            case e.Compacted(summary=str(summary), usage=Usage() as usage):
                self._record_chat_span(
                    Reply(summary, usage=usage), self._last_event_at, event.at, is_compaction=True
                )
            case e.ToolStarted():
                self._start_call_span(event.call_id, event.name, event.child)
            case e.ToolFinished() if (
                step := self._find_step(event.call_id)
            ) and step.scheduled.kind in _WAIT_KINDS:
                self._record_wait_span(step.scheduled, event)
            case e.ToolFinished():
                # A call has no span if it was rejected, or interrupted by a crash.
                if event.call_id not in self._call_spans:
                    self._start_call_span(event.call_id, event.name, None)
                self._set_content(
                    self._call_spans[event.call_id][0], {"tool.call.result": event.output}
                )
                self._end_call_span(event.call_id, event.outcome)
            case e.AttemptFailed():
                self._end_call_span(event.call_id, "error")
            case e.ApprovalRequested() | e.ChildWaiting() if event.call_id in self._call_spans:
                self._end_call_span(event.call_id, "waiting")
            case e.HandedOff():
                self._start_agent_span(self.agent_span, [])
            case e.Checked():
                verdict = {"guardrail": event.guardrail, "action": event.action}
                self.agent_span.add_event("outlast.checked", verdict | {"subject": event.subject})
            case e.Retrying():
                self.agent_span.add_event("outlast.retrying", {"attempt": event.attempt})
        if not isinstance(event, e.LiveEvent):
            self._last_event_at = event.at

    def _record_chat_span(
        self, reply: Reply, start: float, end: float, is_compaction: bool = False
    ) -> None:
        setup = self._log.conversation.setup
        usage = reply.usage
        assert setup
        settings = next(
            (item for item in setup.models if item["spec"] == reply.model), setup.models[0]
        )
        provider, _, model = settings["spec"].partition("/")
        response_model = reply.model.partition("/")[2] or reply.model
        attributes = {
            "provider.name": _PROVIDERS.get(provider, provider),
            "request.model": model or provider,
            "request.temperature": settings.get("temperature"),
            "request.max_tokens": settings.get("max_output_tokens"),
            "response.model": response_model or None,
            "response.finish_reasons": [_convert_reply(reply)["finish_reason"]],
            "usage.input_tokens": usage.input_tokens,
            "usage.output_tokens": usage.output_tokens,
            "usage.cache_read.input_tokens": usage.cached_tokens or None,
            "usage.cache_write.input_tokens": usage.cache_write_tokens or None,
            "usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        }
        options = {"kind": SpanKind.CLIENT, "start_time": int(start * 1e9)}
        span = self._start_span("chat", model or provider, self.agent_span, attributes, **options)
        if usage.cost is not None:
            span.set_attribute("outlast.cost", usage.cost)
        if is_compaction:
            span.set_attribute("outlast.compaction", True)
        elif self._captures_content:
            input_messages = [*map(_convert_turn, self._get_new_turns(reply))][::-1]
            system_parts = [_build_text_part(setup.instructions)]
            self._set_content(
                span, {"input.messages": input_messages, "system_instructions": system_parts}
            )
        self._set_content(span, {"output.messages": [_convert_reply(reply)]})
        span.end(int(end * 1e9))

    def _get_new_turns(self, reply: Reply) -> Iterator[Turn]:
        """Return the turns since the previous reply, newest first.

        With the full history in each span, the size of a trace would grow quadratically.
        """
        turns = reversed(self._log.conversation.history.turns)
        earlier_turns = (
            turn for turn in turns if not (isinstance(turn, ModelTurn) and turn.reply is reply)
        )
        return takewhile(lambda turn: not isinstance(turn, ModelTurn), earlier_turns)

    def _find_step(self, call_id: str) -> Step | None:
        return self._state.steps[call_id] if isinstance(self._state, WorkflowState) else None

    def _record_wait_span(self, scheduled: e.StepScheduled, finished: e.ToolFinished) -> None:
        """Record a wait once it has ended, since it may have begun in another process."""
        start_time = int(scheduled.at * 1e9)
        span = self._start_span("wait", scheduled.name, self.agent_span, {}, start_time=start_time)
        span.set_attributes(_describe_step(scheduled))
        if scheduled.kind == "signal" and finished.outcome == "ok":
            self._set_content(span, {"tool.call.result": finished.output})
        _end_span(span, finished.outcome, has_failed=False)

    def _start_call_span(self, call_id: str, name: str, child: str | None) -> None:
        attributes = {"tool.name": name, "tool.call.id": call_id, "tool.type": "function"}
        span = self._start_span("execute_tool", name, self.agent_span, attributes)
        self._call_spans[call_id] = span, child
        if step := self._find_step(call_id):
            span.set_attributes(_describe_step(step.scheduled))
        if call := self._state.calls.get(call_id):
            self._set_content(span, {"tool.call.arguments": call.arguments})
        if child:
            _parent_call_spans[child] = span

    def _end_call_span(self, call_id: str, outcome: str) -> None:
        span, child = self._call_spans.pop(call_id)
        _parent_call_spans.pop(child or "", None)
        _end_span(span, outcome, has_failed=outcome not in ("ok", "waiting", "denied", "cancelled"))

    def close(self) -> None:
        state = self._state
        for call_id in list(self._call_spans):
            self._end_call_span(call_id, "interrupted")
        status = "interrupted" if state.is_active else state.status
        for span in reversed(self._agent_spans):
            if state.answer:
                self._set_content(span, {"output.messages": [_convert_reply(state.answer)]})
            reason = (
                state.reason if self._captures_content else None
            )  # it may quote the conversation
            _end_span(span, status, status in ("failed", "interrupted"), reason)


def _end_span(span: Span, status: str, has_failed: bool, reason: str | None = None) -> None:
    span.set_attribute("outlast.status", status)
    if has_failed:
        span.set_attribute("error.type", status)
        span.set_status(StatusCode.ERROR, reason)
    span.end()


def _describe_step(scheduled: e.StepScheduled) -> Json:
    attributes: Json = {"outlast.step.kind": scheduled.kind}
    if scheduled.maps:
        attributes["outlast.step.map_indexes"] = [item.index for item in scheduled.maps]
    return attributes


def _prefix_attributes(values: Json) -> Json:
    return {f"gen_ai.{name}": value for name, value in values.items() if value is not None}


def _format_value(value: object) -> str:
    return truncate_middle(value, _MAX_TEXT_LENGTH) if isinstance(value, str) else json.dumps(value)


def _build_text_part(text: str) -> Json:
    return {"type": "text", "content": _format_value(text)}


def _convert_turn(turn: Turn) -> Json:
    if isinstance(turn, ModelTurn):
        return _convert_reply(turn.reply)
    if isinstance(turn, UserTurn):
        return {"role": "user", "parts": [_build_text_part(turn.text)]}
    kind = {"type": "tool_call_response"}
    parts = [kind | {"id": result.call.call_id, "response": result.text} for result in turn.results]
    return {"role": "tool", "parts": parts}


def _convert_reply(reply: Reply) -> Json:
    calls = [
        {"type": "tool_call", "id": call.call_id, "name": call.name, "arguments": call.arguments}
        for call in reply.tool_calls
    ]
    finish_reason = "tool_call" if calls else reply.finish.replace("refused", "content_filter")
    parts = [_build_text_part(reply.text), *calls] if reply.text else calls
    return {"role": "assistant", "parts": parts, "finish_reason": finish_reason}
