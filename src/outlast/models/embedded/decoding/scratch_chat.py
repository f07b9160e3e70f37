"""The embedded model's implementation of `ScratchChat`."""

from collections.abc import Mapping, Sequence

from outlast.core.reply_guide import ScratchChat
from outlast.models.embedded.chat_messages import build_chat, build_message, escape_control_tokens
from outlast.models.embedded.decoding import code_blocks
from outlast.models.embedded.decoding.backend import CompletionBackend


class EmbeddedScratchChat(ScratchChat):
    def __init__(self, backend: CompletionBackend, answer_start: str) -> None:
        self._backend = backend
        self._answer_start = answer_start

    async def classify_text(
        self, instructions: str, examples: Mapping[str, str], text: str
    ) -> dict[str, float]:
        rows = "".join(f"Message: {item}\nLabel: {label}\n" for item, label in examples.items())
        shared_prompt = await self._render([instructions], rows)
        await self._backend.load_shared_prompt(shared_prompt)
        tokens = await self._backend.get_token_probabilities(
            f"{shared_prompt}Message: {escape_control_tokens(' '.join(text.split()))}\nLabel:"
        )
        weights = {
            label: sum(
                probability
                for token, probability in tokens.items()
                if token.strip() and label.startswith(token.strip().lower())
            )
            for label in examples.values()
        }
        total = sum(weights.values()) or 1.0
        return {label: weight / total for label, weight in weights.items()}

    async def generate_code(
        self,
        messages: Sequence[str],
        prefix: str,
        path: str,
        *,
        first_line_start: str = "",
        temperature: float = 0.0,
    ) -> str | None:
        options = {"temperature": temperature, "seed": 1, "presence_penalty": 0}
        block = await code_blocks.generate_block(
            self._backend, await self._render(messages, prefix), path, options, first_line_start
        )
        return None if block.is_truncated else block.text

    async def _render(self, messages: Sequence[str], prefix: str) -> str:
        chat = [
            build_message("assistant" if index % 2 else "user", text)
            for index, text in enumerate(messages)
        ]
        prompt = await self._backend.render_chat(build_chat(chat))
        return prompt + self._answer_start + escape_control_tokens(prefix)
