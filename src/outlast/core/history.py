"""The conversation as the model sees it: complete call/result pairs, truncated to fit."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from outlast.core.chat_messages import ChatMessage, convert_to_turns
from outlast.core.files import File
from outlast.core.messages import CallResult, Json, ModelTurn, Reply, ResultsTurn, Turn, UserTurn
from outlast.core.text import truncate_middle

READ_RESULT = "read_result"
MAX_RESULT_LENGTH = 40_000

BYTES_PER_TOKEN = 3.5
_TOKENS_PER_IMAGE = 1_000
_TOKENS_PER_PAGE = 260  # Gemini's count for a page's image. The provider's usage corrects it.
_TOKENS_PER_MESSAGE = 8
_MIN_CLEARED_LENGTH = 200


def estimate_text_tokens(*texts: str) -> int:
    text = "".join(texts)
    byte_count = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return int(byte_count / BYTES_PER_TOKEN)


def estimate_turn_tokens(turn: Turn) -> int:
    """Return the estimated token count of `turn`."""
    if isinstance(turn, UserTurn):
        return _estimate_message_tokens(turn)
    if isinstance(turn, ResultsTurn):
        return sum(map(_estimate_message_tokens, turn.results))
    reply = turn.reply
    calls = [(call.name, call.id, call.arguments) for call in reply.tool_calls]
    calls_json = msgspec.json.encode(calls).decode() if calls else "[]"
    return estimate_text_tokens(reply.text, reply.reasoning, calls_json) + _TOKENS_PER_MESSAGE


def _estimate_message_tokens(message: UserTurn | CallResult) -> int:
    file_tokens = sum(map(_estimate_file_tokens, message.images)) if message.images else 0
    return estimate_text_tokens(message.text) + file_tokens + _TOKENS_PER_MESSAGE


def _estimate_file_tokens(file: File) -> int:
    pdf_tokens = estimate_text_tokens(file.text or "") + file.page_count * _TOKENS_PER_PAGE
    return max(_TOKENS_PER_IMAGE, pdf_tokens)


def get_max_result_length(context_window: int, call_count: int = 1) -> int:
    """Return the maximum number of characters of one result that the model sees.

    The `call_count` results of one reply share a third of `context_window`.
    """
    return max(400, min(MAX_RESULT_LENGTH, int(context_window * BYTES_PER_TOKEN / 3 / call_count)))


def truncate_result(output: str, call_id: str, max_length: int) -> str:
    hint = f'; {READ_RESULT}("{call_id}", start={max_length * 2 // 3}) reads on'
    return truncate_middle(output, max_length, hint)


def format_edited_result(text: str, edited_arguments: Json | None) -> str:
    """Return the result `text` of a call, with a note if its approver changed its arguments."""
    if edited_arguments is None:
        return text
    edited_json = msgspec.json.encode(edited_arguments).decode()
    return f"(A person changed the arguments to {edited_json}.)\n{text}"


def clear_tool_output(turn: Turn) -> Turn:
    """Return `turn` with its long tool output and its files replaced by a reference."""
    if not isinstance(turn, ResultsTurn):
        return turn
    return ResultsTurn([_clear_result(result) for result in turn.results])


def _clear_result(result: CallResult) -> CallResult:
    if len(result.text) < _MIN_CLEARED_LENGTH and not result.images:
        return result
    return replace(result, text=f'[Cleared. {READ_RESULT}("{result.call.call_id}")]', images=())


def select_retained_turns(old_turns: Sequence[Turn], recent_turns: Sequence[Turn]) -> list[Turn]:
    """Return the turns of `old_turns` that are retained verbatim next to their summary.

    These are the first user message, and the latest one unless it is in `recent_turns`.
    """
    user_turns: list[Turn] = [
        turn for turn in old_turns if isinstance(turn, UserTurn) and turn.from_person
    ]
    has_recent_user_turn = any(
        isinstance(turn, UserTurn) and turn.from_person for turn in recent_turns
    )
    if has_recent_user_turn or len(user_turns) < 2:
        return user_turns[:1]
    return [user_turns[0], user_turns[-1]]


@dataclass(slots=True)
class History:
    """The turns of a conversation. Only compaction changes a turn that a request has sent."""

    turns: list[Turn] = field(default_factory=list)
    instructions: str = ""
    """The leading system messages of an imported conversation."""
    token_count: int = 0
    has_truncated_output: bool = False
    """True if any tool output was truncated or cleared. `read_result` can still read it."""
    omitted_images: dict[str, frozenset[str]] = field(default_factory=dict)
    """By model spec, the digests of the files that the model has refused."""

    def append_turn(self, turn: Turn) -> None:
        if isinstance(turn, ModelTurn):
            self._apply_omissions(turn.reply)
        self.turns.append(turn)
        self.token_count += estimate_turn_tokens(turn)

    def remove_last_turn(self) -> None:
        self.token_count -= estimate_turn_tokens(self.turns.pop())

    def import_messages(self, messages: Sequence[ChatMessage]) -> None:
        self.instructions, turns = convert_to_turns(messages)
        for turn in turns:
            if isinstance(turn, ResultsTurn):
                turn = ResultsTurn(list(map(self._truncate_imported_result, turn.results)))
            self.append_turn(turn)

    def _truncate_imported_result(self, result: CallResult) -> CallResult:
        self.has_truncated_output |= len(result.text) > MAX_RESULT_LENGTH
        text = truncate_result(result.text, result.call.call_id, MAX_RESULT_LENGTH)
        return replace(result, text=text)

    def _apply_omissions(self, reply: Reply) -> None:
        """Omit from later requests what the provider rejected in the request for `reply`."""
        if refused_files := reply.omitted_images + reply.converted_pdfs:
            digests = self.omitted_images.get(reply.model, frozenset()).union(refused_files)
            self.omitted_images = self.omitted_images | {reply.model: digests}
        if reply.discards_opaque:
            self.turns = [t.strip_opaque() if isinstance(t, ModelTurn) else t for t in self.turns]

    def compact_turns(self, turn_count: int, summary: str | None) -> None:
        old_turns = self.turns[:turn_count]
        recent_turns = self.turns[turn_count:]
        if summary is None:
            old_turns = [clear_tool_output(turn) for turn in old_turns]
            self.has_truncated_output = True
        else:
            summary_turn = UserTurn(
                f"A summary of the work so far:\n\n{summary}", from_person=False
            )
            retained_turns = select_retained_turns(old_turns, recent_turns)
            old_turns = [*retained_turns[:1], summary_turn, *retained_turns[1:]]
        self.turns = old_turns + recent_turns
        self.token_count = sum(map(estimate_turn_tokens, self.turns))
