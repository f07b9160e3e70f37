"""`Run.stream_output`: the answer so far, from the deltas of a run's replies."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

from outlast.core import events as e
from outlast.core.agent import AgentSpec
from outlast.core.messages import FINAL_ANSWER
lazy from outlast.runtime.run_reader import RunReader

# Each parse reads the whole answer. Two rules keep their total cost linear: within a backlog of
# deltas the text must first grow by a fraction, and otherwise parsing gets a share of the time.
_MIN_GROWTH_FRACTION = 1 / 8
_DELAY_PER_PARSE_SECOND = 10
_MAX_EVENTS_SINCE_REPLY = 50


class _AnswerBuffer:
    """The deltas of the answer in the current reply. After a lost delta, it ignores that reply."""

    def __init__(self, root_agent: AgentSpec, agent_name: str) -> None:
        self._root_agent = root_agent
        self._agent = root_agent.get_agent_by_name(agent_name)
        self._next_index = 0
        self._next_parse_time = 0.0
        self._last_output: Any = None
        self._clear_text()

    def _clear_text(self) -> None:
        self._chunks: list[str] = []
        self._length = self._parsed_length = 0
        self._call_id = ""

    def add_event(self, event: e.Event) -> None:
        match event:
            case e.TextDelta() | e.ToolCallDelta():
                if not event.index:
                    self._clear_text()
                    self._next_index = 0
                if event.index == self._next_index:
                    self._next_index += 1
                    self._add_delta(event)
            case e.HandedOff():
                self._agent = self._root_agent.get_agent_by_name(event.agent)
            case e.Retrying() | e.ModelReplied() | e.RunResumed():
                self._clear_text()
                self._next_index = 0

    def _add_delta(self, delta: e.TextDelta | e.ToolCallDelta) -> None:
        call_id = ""
        if isinstance(delta, e.ToolCallDelta):
            call_id = delta.call_id
            if delta.name == FINAL_ANSWER and self._agent.output and not self._call_id:
                self._clear_text()
                self._call_id = call_id
        if call_id == self._call_id:
            self._chunks.append(delta.text)
            self._length += len(delta.text)

    def has_grown(self, fraction: float = 0.0) -> bool:
        return self._length - self._parsed_length > self._length * fraction

    async def wait_for_parse_time(self) -> None:
        await asyncio.sleep(max(0.0, self._next_parse_time - time.perf_counter()))

    def read_new_output(self) -> Any:
        """Return the answer so far, or None if it is invalid or unchanged."""
        started_at = time.perf_counter()
        text = "".join(self._chunks)
        self._chunks, self._parsed_length = [text], self._length
        schema = self._agent.output
        output = schema.parse_partial_answer(text) if schema else text
        is_new = self.record_output(output)
        ended_at = time.perf_counter()
        self._next_parse_time = ended_at + (ended_at - started_at) * _DELAY_PER_PARSE_SECOND
        return output if is_new else None

    def record_output(self, output: Any) -> bool:
        """Return True if `output` is a value that differs from the previous one."""
        if output is None or output == self._last_output:
            return False
        self._last_output = output
        return True


async def stream_output(run: RunReader, agent: AgentSpec | None) -> AsyncGenerator[Any]:
    """Yield partial outputs, then the final one. Without `agent`, only the final one."""
    state = await run.state()
    buffer = None
    if agent and state.is_active:
        buffer = _AnswerBuffer(agent, state.agent)
        recent_events = await run.history(state.seq - _MAX_EVENTS_SINCE_REPLY)
        start_seq = max(_find_request_start(recent_events), run.message_seq)
        async with aclosing(run.batches(start_seq)) as batches:
            async for batch in batches:
                for event in batch:
                    buffer.add_event(event)
                    is_due = buffer.has_grown(_MIN_GROWTH_FRACTION)
                    if is_due and (output := buffer.read_new_output()) is not None:
                        yield output
                if buffer.has_grown():
                    await buffer.wait_for_parse_time()
                    if (output := buffer.read_new_output()) is not None:
                        yield output
    result = await run.result()
    if result.output is not None and (not buffer or buffer.record_output(result.output)):
        yield result.output


def _find_request_start(events: Sequence[e.Event]) -> int:
    """Return a `seq` that follows the deltas of earlier replies, and precedes the current one's."""
    boundaries = (e.ModelReplied, e.RunQueued, e.RunResumed)
    return max((item.seq for item in events if isinstance(item, boundaries)), default=events[0].seq)
