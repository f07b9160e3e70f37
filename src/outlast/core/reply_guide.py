"""The interface through which an agent guides the embedded model's replies."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from outlast.core.messages import Reply, Request


class ScratchChat(Protocol):
    """Asks the model outside the conversation, with no tools or instructions in its prompt.

    Nothing is streamed, and the generated tokens count towards the step's usage.
    """

    async def classify_text(
        self, instructions: str, examples: Mapping[str, str], text: str
    ) -> dict[str, float]:
        """Return the probability that `text` has each of the labels in `examples`' values.

        The labels must differ in their first letter.
        """

    async def generate_code(
        self,
        messages: Sequence[str],
        prefix: str,
        path: str,
        *,
        first_line_start: str = "",
        temperature: float = 0.0,
    ) -> str | None:
        """Return the content of a code block for `path`, or None if it is truncated.

        `messages` alternate between the user and the model, whose reply begins with `prefix`.
        """


class ReplyGuide(Protocol):
    async def __call__(self, request: Request, chat: ScratchChat) -> Reply | Request:
        """Return the reply to `request`, or the request that the model is to reply to.

        A request without turns is a warm-up, in which the guide can load its own prompts.
        """
