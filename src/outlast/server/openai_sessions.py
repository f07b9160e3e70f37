"""Maps OpenAI requests to runs. A client sends the full conversation and no run id."""

import time
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, Literal

from pydantic import BaseModel, Field

from outlast.core.events import MessageSent
from outlast.core.file_parts import decode_file_part
from outlast.core.messages import generate_id
from outlast.journal.queries import RunFilter, list_runs
from outlast.server import commands
from outlast.server.caller import Caller
from outlast.server.service import Service
from outlast.server.uploads import Upload

COMPLETION_NOTE_KEY = "completion"
WAITING_NOTICE = "This is waiting for an external event, and continues when that arrives."
"""What a chat client is told of a turn that waits for a signal."""

_MAX_CACHED_ANSWERS = 10_000
_RETRY_WINDOW_SECONDS = 60


class Part(BaseModel):
    type: Literal["text", "image_url", "file"]
    text: str = ""
    image_url: dict[str, Any] = {}
    file: dict[str, Any] = {}


class Message(BaseModel):
    role: str
    content: str | list[Part] | None = None

    @property
    def parts(self) -> list[Part]:
        content = self.content or []
        return [Part(type="text", text=content)] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.parts if part.type == "text")

    @property
    def uploads(self) -> list[Upload]:
        files = [decode_file_part(part.model_dump()) for part in self.parts if part.type != "text"]
        return [
            Upload.model_construct(
                name=file.name or file.media_type.replace("/", "."), data=file.data
            )
            for file in files
        ]


class Completion(BaseModel):
    model: str = Field(description="The name of an agent.")
    messages: list[Message] = Field(min_length=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None


def prepend_transcript(transcript: Sequence[tuple[str, str]], prompt: str) -> str:
    """Return `prompt` after a quotation of a client's earlier messages, each a role and a text."""
    quotation = "\n\n".join(f"{role}: {text}" for role, text in transcript)
    return f"<conversation>\n{quotation}\n</conversation>\n\n{prompt}" if transcript else prompt


def _compute_digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=8).hexdigest()


def _hash_prefixes(caller: Caller, agent: str, messages: Sequence[Message]) -> list[str]:
    """Return a hash of each prefix of the conversation. A run id starts with one of them."""
    prefix_hashes = [agent]
    for message in messages:
        files = [part.image_url or part.file for part in message.parts if part.type != "text"]
        prefix_hashes.append(
            caller.derive_run_id(prefix_hashes[-1], message.role, message.text.strip(), files)
        )
    return prefix_hashes


class OpenAISessions:
    def __init__(self) -> None:
        self._answer_positions: dict[str, tuple[str, int]] = {}

    def record_answer(
        self, caller: Caller, completion: Completion, text: str, run_id: str, seq: int
    ) -> None:
        chat = [*completion.messages, Message(role="assistant", content=text)]
        self._answer_positions[_hash_prefixes(caller, completion.model, chat)[-1]] = run_id, seq
        if len(self._answer_positions) > _MAX_CACHED_ANSWERS:
            del self._answer_positions[next(iter(self._answer_positions))]

    async def begin_turn(
        self, service: Service, completion: Completion, headers: Mapping[str, str]
    ) -> str:
        """Attach to a retried turn, continue a run or start a new one, and return the run id."""
        prefix_hashes = _hash_prefixes(service.caller, completion.model, completion.messages)
        idempotency_key = headers.get("idempotency-key")
        turn_id = prefix_hashes[-1] + (_compute_digest(idempotency_key) if idempotency_key else "")
        # OpenAI's clients retry automatically after a timeout, and count retries in this header.
        is_retry = idempotency_key or headers.get("x-stainless-retry-count", "0") != "0"
        async with service.get_lock(f"turn {turn_id}"):
            if is_retry:
                run_id = await self._find_existing_turn(
                    service, prefix_hashes, turn_id, ignore_age=bool(idempotency_key)
                )
                if run_id:
                    return run_id
            run_id = await self._continue_run(
                service, completion.messages[-1], prefix_hashes[-2], turn_id
            )
            if run_id:
                return run_id
            run_id = turn_id if idempotency_key else turn_id + generate_id(4)
            return await self._start_run(service, completion, run_id)

    async def _continue_run(
        self, service: Service, last_message: Message, prefix_hash: str, turn_id: str
    ) -> str | None:
        run_id, seq = self._answer_positions.pop(prefix_hash, ("", 0))
        if run_id and await self._is_unchanged(service, run_id, seq):
            run = await service.get_run(run_id)
            state = await run.state()
            prior_usage = state.usage.input_tokens, state.usage.output_tokens
            await run.note(
                COMPLETION_NOTE_KEY, {"turn": turn_id, "after": state.seq, "spent": prior_usage}
            )
            send = commands.Send(text=last_message.text, files=last_message.uploads)
            await send.execute(service, run_id)
            return run_id
        return None

    async def _start_run(self, service: Service, completion: Completion, run_id: str) -> str:
        *earlier_messages, last_message = completion.messages
        transcript = [(message.role, message.text) for message in earlier_messages]
        prompt = prepend_transcript(transcript, last_message.text)
        files = [upload for message in completion.messages for upload in message.uploads]
        start = commands.Start(prompt=prompt, agent=completion.model, files=files)
        return await start.start_run(service, run_id)

    async def _is_unchanged(self, service: Service, run_id: str, seq: int) -> bool:
        """Return False if the run was deleted, or has received other messages since `seq`."""
        later_events = await service.journal.read(run_id, seq - 1)
        has_new_message = any(isinstance(event, MessageSent) for event in later_events)
        return bool(later_events) and not has_new_message

    async def _find_existing_turn(
        self, service: Service, prefix_hashes: list[str], turn_id: str, ignore_age: bool
    ) -> str | None:
        """Return the id of the run that already has `turn_id`, or None.

        This queries the journal, since the server may have restarted after the first attempt.
        """
        run_filter = RunFilter(
            id_ranges=[
                (prefix_hash, f"{prefix_hash}g") for prefix_hash in prefix_hashes[1:][-400:]
            ],
            metadata=service.caller.required_metadata or None,
        )
        infos = await list_runs(service.journal, run_filter, limit=20, order_by="updated")
        for info in infos:
            state = await service.load_state(info.id)
            note = state.notes.get(COMPLETION_NOTE_KEY)
            if note:
                is_same_turn = note["turn"] == turn_id and state.seq > note["after"] + 1
            else:
                is_same_turn = info.id.startswith(turn_id)
            is_recent = state.is_active or time.time() - info.updated < _RETRY_WINDOW_SECONDS
            if is_same_turn and (ignore_age or is_recent):
                await service.recovery.recover_run(info.id)
                return info.id
        return None
