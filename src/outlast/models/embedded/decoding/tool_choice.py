"""The decision to call a tool or answer, for a model whose template has no tools.

It rests on the probabilities of the tool name's first token.
The reply's first token is no signal, since it only follows the style of the previous turn. Neither
is the end of a call list, which depends on how the brackets are tokenized.
"""

from collections.abc import Sequence
from typing import NamedTuple

from outlast.core.deferred_tools import FOUND_TOOLS_KEY
from outlast.core.messages import FINAL_ANSWER, CallResult, ToolCall, ToolSpec
from outlast.models.embedded.decoding.prompt import get_answer_tool_name


class ToolChoiceProbabilities(NamedTuple):
    answer: float
    best_tool: float
    """The probability of the most likely real tool."""
    best_token: str
    """The first token of that tool's name."""

    @classmethod
    def from_tokens(
        cls, tokens: dict[str, float], tools: Sequence[ToolSpec]
    ) -> ToolChoiceProbabilities:
        probabilities = dict(tokens)
        answer = probabilities.pop(get_answer_tool_name(tools), 0.0)
        if any(tool.name == FINAL_ANSWER for tool in tools):
            answer += probabilities.pop(FINAL_ANSWER.partition("_")[0], 0.0)
        best_tool, best_token = max(
            (probability, token) for token, probability in probabilities.items()
        )
        return cls(answer, best_tool, best_token)

    def should_call(self, results: Sequence[CallResult]) -> bool:
        if any(result.failed for result in results):
            return self.answer < 0.5
        if any(FOUND_TOOLS_KEY in (result.details or {}) for result in results):
            return self.answer < 0.5  # a search has done none of the work
        if results:  # once the work is done, probability is spread over the tools
            return self.answer < 0.3 and self.best_tool > 0.5
        # The model is biased towards a call, so even a low answer probability is significant.
        return self.answer < 0.12

    def is_uncertain(self) -> bool:
        """Return True if answering is plausible: it has almost no probability if a tool fits."""
        return self.answer > 0.0005

    def should_call_again(self, previous_call: ToolCall, is_list_continued: bool) -> bool:
        """Return True if another call should follow `previous_call`.

        Unless the model continued the list itself, only the same tool is called again, because a
        different one may need this call's result.
        """
        if is_list_continued:
            return self.answer < 0.3
        return (
            self.answer < 0.003
            and self.best_tool > 0.9
            and previous_call.name.startswith(self.best_token)
        )
