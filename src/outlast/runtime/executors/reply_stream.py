"""The live events of one model request, and what remains of them if it is cancelled."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.history import estimate_text_tokens
from outlast.core.messages import FINAL_ANSWER, Reply, Usage
from outlast.core.model import LanguageModel
from outlast.runtime.run_log import RunLog
from outlast.system.redaction import redact_partial_text

_Delta = e.TextDelta | e.ToolCallDelta
_AnyDelta = _Delta | e.ReasoningDelta


class ReplyStream:
    """Numbers the deltas of one reply, and drops those of an answer that may not be accepted."""

    def __init__(self, log: RunLog, withholds_answer: bool) -> None:
        self._log = log
        self.withholds_answer = withholds_answer
        self._is_waiting = False
        self._start_attempt()

    def _start_attempt(self) -> None:
        self._delta_count = 0
        self._deltas: list[_AnyDelta] = []

    def __call__(self, event: e.LiveEvent) -> None:
        if isinstance(event, _AnyDelta):
            self._is_waiting = False
            self._deltas.append(event)
        elif isinstance(event, e.Retrying):
            self._is_waiting = True
            self._start_attempt()
        elif isinstance(event, e.Notice) and event.kind == "queued":
            self._is_waiting = True
        if not isinstance(event, _Delta):
            self._log.emit(event)
        elif not (self.withholds_answer and _is_answer_delta(event)):
            self.emit_delta(event)

    def emit_delta(self, delta: _Delta) -> None:
        self._log.emit(replace(delta, index=self._delta_count))
        self._delta_count += 1

    @asynccontextmanager
    async def abandon_on_model_change(self) -> AsyncIterator[None]:
        """Leave the block if the run has other models while the request waits to be sent."""

        def check_models(event: e.Event) -> None:
            if self._is_waiting and self._log.conversation.new_models and not scope.expired():
                scope.reschedule(0)

        scope = asyncio.timeout(None)
        self._log.observers.append(check_models)
        try:
            async with scope:
                yield
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._log.observers.remove(check_models)

    async def build_partial_reply(self, model: LanguageModel, input_tokens: int) -> Reply | None:
        """Return the text that subscribers have received, or None if the model sent nothing.

        A provider reports usage at the end of a stream, so it is estimated.
        """
        if not self._deltas:
            return None
        output_tokens = estimate_text_tokens(*(delta.text for delta in self._deltas))
        usage = Usage(input_tokens, max(output_tokens, 1))
        return Reply(
            self._join_text(e.TextDelta),
            usage=replace(usage, cost=await model.estimate_cost(usage)),
            reasoning=self._join_text(e.ReasoningDelta),
            finish="cancelled",
            model=model.spec,
        )

    def _join_text(self, delta_class: type[e.LiveEvent]) -> str:
        if self.withholds_answer:
            return ""
        chunks = (delta.text for delta in self._deltas if type(delta) is delta_class)
        return redact_partial_text("".join(chunks))


def _is_answer_delta(delta: _Delta) -> bool:
    return isinstance(delta, e.TextDelta) or delta.name == FINAL_ANSWER
