"""The operations that decoding requires of the inference server."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from outlast.core.events import LiveEvent
from outlast.core.messages import Json


class Completion(NamedTuple):
    text: str
    is_truncated: bool = False
    stop_string: str = ""
    """The item of the `stop` option that ended it, which `text` does not include."""


class CompletionBackend(Protocol):
    def emit(self, event: LiveEvent) -> None: ...

    async def generate_text(
        self, prompt: str, options: Json, on_text: Callable[[str], None] | None = None
    ) -> Completion:
        """Return the continuation of `prompt`. `options` are those of llama.cpp's /completion."""

    async def select_continuation(
        self, prompt: str, continuations: Sequence[str], biased_token_ids: Sequence[int] = ()
    ) -> int:
        """Return the index of the continuation that greedy decoding of `prompt` follows."""

    async def get_token_probabilities(self, prompt: str) -> dict[str, float]:
        """Return the most likely tokens after `prompt`."""

    async def load_shared_prompt(self, text: str) -> None:
        """Load `text`, with which many prompts begin, into the KV cache, from disk if saved."""

    async def tokenize(self, text: str) -> list[Json]: ...

    async def render_chat(self, chat: Json) -> str:
        """Return `chat` rendered with the model's chat template."""
