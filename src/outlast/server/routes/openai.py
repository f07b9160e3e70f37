"""OpenAI's Chat Completions, so that existing chat clients can talk to an agent."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal, TypedDict, override
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException

from outlast.core import events as e
from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UsageError
from outlast.core.messages import NO_USAGE, Json, Usage, generate_id
from outlast.runtime.run import AsyncRun
from outlast.server import openai_sessions
from outlast.server.access import allow_users
from outlast.server.background_tasks import complete_background_task, is_background_task
from outlast.server.caller import require_permission
from outlast.server.event_filter import checks_answers
from outlast.server.event_streams import create_sse_response, encode_sse_event
from outlast.server.openai_sessions import Completion
from outlast.server.openapi import document_response
from outlast.server.schemas import MsgspecResponse, encode_json
from outlast.server.service import Service, ServiceDependency

router = APIRouter(prefix="/v1", tags=["OpenAI-compatible"])


class AgentModel(TypedDict):
    id: str
    """The agent's name."""
    object: Literal["model"]
    created: int
    owned_by: str


class AgentModelList(TypedDict):
    object: Literal["list"]
    data: list[AgentModel]


class ChatCompletion(TypedDict):
    """With `stream`, the response is server-sent events of `chat.completion.chunk` objects."""

    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Json]
    """One item, whose `message.content` is the answer."""
    usage: dict[str, int]
    """This turn's `prompt_tokens`, `completion_tokens` and `total_tokens`."""


@router.get("/models", name="models", responses=document_response(AgentModelList))
@allow_users
async def list_models(service: ServiceDependency) -> MsgspecResponse:
    """The agents, as models."""
    return MsgspecResponse(
        {
            "object": "list",
            "data": [_describe_agent_as_model(service, name) for name in service.agents],
        }
    )


@router.get("/models/{name:path}", name="model", responses=document_response(AgentModel))
@allow_users
async def get_model(service: ServiceDependency, name: str) -> MsgspecResponse:
    """One agent, as a model."""
    return MsgspecResponse(_describe_agent_as_model(service, unquote(name)))


def _describe_agent_as_model(service: Service, name: str) -> AgentModel:
    if name not in service.agents:
        raise HTTPException(404, f"Name an agent as the model: {', '.join(service.agents)}.")
    return {"id": name, "object": "model", "created": 0, "owned_by": "outlast"}


@router.post("/chat/completions", name="complete", responses=document_response(ChatCompletion))
@allow_users
async def create_completion(
    service: ServiceDependency, completion: Completion, request: Request
) -> Response:
    """Talk to an agent. It uses its own tools and settings, and answers with text."""
    _describe_agent_as_model(service, completion.model)
    if completion.messages[-1].role != "user":
        raise UsageError("The last item of messages must have the role 'user'.")
    turn_class = _TaskTurn if is_background_task(completion, request.headers) else _Turn
    turn = turn_class(service, completion, request)
    await turn.begin_turn()
    headers = {"Outlast-Run": quote(turn.run_id)} if turn.run_id else {}
    if completion.stream:
        response = create_sse_response(turn.stream_chunks(), service.caller)
        response.headers.update(headers)
        return response
    text = "".join([chunk async for chunk in turn.stream_text(is_streaming=False)])
    choice = {
        "message": {"role": "assistant", "content": text},
        "finish_reason": turn.finish_reason,
    }
    return MsgspecResponse(
        turn.build_payload("chat.completion", choice) | {"usage": turn.usage}, 200, headers
    )


def _get_unsent_text(event: e.Event, reply_text: str) -> str:
    """Return the text of `event` that has not been streamed yet.

    Text deltas are not journaled, so a stream that started late may have missed part of a reply.
    """
    if isinstance(event, e.ModelReplied) and event.reply.text.strip() not in reply_text:
        text = event.reply.text
        return text.removeprefix(reply_text) if text.startswith(reply_text) else f"\n\n{text}"
    return event.text if isinstance(event, e.TextDelta) else ""


class _Turn:
    """One chat completion request and its response."""

    def __init__(self, service: Service, completion: Completion, request: Request) -> None:
        self._service = service
        self._completion = completion
        self._sessions: openai_sessions.OpenAISessions = request.app.state.openai_sessions
        self._headers = request.headers
        self._base_url = str(request.url).rpartition("v1/chat/completions")[0]
        self._common_fields = {"id": f"chatcmpl-{generate_id()}", "created": int(time.time())}
        self._after_seq = 0
        self._prior_usage = NO_USAGE
        self.run_id = ""
        self.finish_reason = "stop"
        self.usage: Json = {}

    async def begin_turn(self) -> None:
        self.run_id = await self._sessions.begin_turn(
            self._service, self._completion, self._headers
        )
        note = (await self._service.load_state(self.run_id)).notes.get(
            openai_sessions.COMPLETION_NOTE_KEY, {}
        )
        self._after_seq, self._prior_usage = note.get("after", 0), Usage(*note.get("spent", ()))

    async def stream_text(self, is_streaming: bool) -> AsyncGenerator[str]:
        """Yield the answer. Sent text cannot be retracted, so each reply starts a paragraph."""
        run = await self._service.get_run(self.run_id)
        sent_text = ""
        reply_text = ""
        last_reply_text = ""
        async with aclosing(self._follow_events(run)) as events:
            async for event in events:
                text = _get_unsent_text(event, reply_text) if is_streaming else ""
                if text:
                    chunk = f"\n\n{text}" if sent_text and not reply_text else text
                    sent_text = sent_text + chunk
                    reply_text = reply_text + text
                    yield chunk
                if isinstance(event, e.Retrying | e.ModelReplied):
                    reply_text, last_reply_text = "", reply_text
        final_text = await self._get_final_text()
        if not (reply_text or last_reply_text).rstrip().endswith(final_text.strip()):
            chunk = f"\n\n{final_text}" if sent_text else final_text
            yield chunk
            sent_text += chunk
        state = await run.state()
        if not state.started.is_workflow:  # which takes no further message
            self._sessions.record_answer(
                self._service.caller, self._completion, sent_text, self.run_id, state.seq
            )

    async def _follow_events(self, run: AsyncRun) -> AsyncGenerator[e.Event]:
        event_filter = await self._service.create_event_filter(run.id, is_chat=True)
        async with aclosing(run.batches(self._after_seq, through_timers=True)) as batches:
            async for batch in batches:
                for event in event_filter.apply(batch):
                    yield event

    async def _get_final_text(self) -> str:
        run = await self._service.describe_run(self.run_id)
        total, link = Usage(**run.usage), f"{self._base_url}#/chat/{quote(self.run_id, safe='')}"
        is_operator = self._service.caller.is_operator  # the linked page needs the token
        self._set_usage(total)
        if run.status == "waiting":
            if not run.pending:
                return openai_sessions.WAITING_NOTICE
            pending_call = run.pending[0]
            if pending_call.reason == "question":
                return str(pending_call.arguments["question"])
            request = f"your approval: {link}" if is_operator else "approval."
            notice = f"The call of {pending_call.name} needs {request}"
            if pending_call.rule_error:
                notice += f"\n\nIts approval rule raised {pending_call.rule_error}"
            state = await self._service.load_state(self.run_id)
            unread_messages = state.inbox if isinstance(state, ConversationState) else []
            return (
                f"{notice}\n\nYour message is read once you decide." if unread_messages else notice
            )
        if run.status not in ("completed", "stopped"):
            # An automatic retry by the client would start a second run.
            message = f"Run {self.run_id} is {run.status}: {run.reason}"
            message += f" See {link}" if is_operator else ""
            raise HTTPException(502, message, {"X-Should-Retry": "false"})
        self.finish_reason = "stop" if run.status == "completed" else "length"
        output = run.reason if run.output is None else run.output
        return output if isinstance(output, str) else encode_json(output).decode()

    def _set_usage(self, total: Usage) -> None:
        self.usage = {
            "prompt_tokens": total.input_tokens - self._prior_usage.input_tokens,
            "completion_tokens": total.output_tokens - self._prior_usage.output_tokens,
            "total_tokens": total.total_tokens - self._prior_usage.total_tokens,
        }

    def build_payload(self, object_type: str, *choices: Json) -> Json:
        indexed_choices = [{"index": 0, "finish_reason": None, **choice} for choice in choices]
        return self._common_fields | {
            "object": object_type,
            "model": self._completion.model,
            "choices": indexed_choices,
        }

    async def stream_chunks(self) -> AsyncGenerator[bytes]:
        def encode_chunk(*choices: Json, **extra_fields: Any) -> bytes:
            return encode_sse_event(
                self.build_payload("chat.completion.chunk", *choices) | extra_fields
            )

        yield encode_chunk({"delta": {"role": "assistant", "content": ""}})
        async with aclosing(self.stream_text(is_streaming=self._can_stream())) as text_chunks:
            async for text in text_chunks:
                yield encode_chunk({"delta": {"content": text}})
        yield encode_chunk({"delta": {}, "finish_reason": self.finish_reason})
        if (self._completion.stream_options or {}).get("include_usage"):
            yield encode_chunk(usage=self.usage)
        yield b"data: [DONE]\n\n"

    def _can_stream(self) -> bool:
        """Return False if the answer has an output type, or a guardrail may still block it."""
        agent = self._service.agents[self._completion.model].agent
        is_typed = any(item.output for item in agent.iterate_reachable_agents())
        return not (is_typed or checks_answers(agent))


class _TaskTurn(_Turn):
    """A client's background task, sent directly to the model. `run_id` stays empty."""

    @override
    async def begin_turn(self) -> None:
        """Only authorize. `stream_text` sends the request, while the heartbeat is active."""
        action = "send a background task, which bypasses the agent's instructions and limits"
        require_permission(self._service.caller.can_override, action, "can_override")

    @override
    async def stream_text(self, is_streaming: bool) -> AsyncGenerator[str]:
        reply = await complete_background_task(self._service, self._completion)
        self._set_usage(reply.usage)
        self.finish_reason = {"refused": "content_filter"}.get(reply.finish, reply.finish)
        yield reply.text
