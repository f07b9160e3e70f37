"""Decoding of a reply in the ReAct protocol, which a small model skips unless it is enforced."""

from collections.abc import Awaitable, Callable

from outlast.core.messages import ModelTurn, Reply, Request, UserTurn
from outlast.models.embedded.decoding.backend import CompletionBackend

_FIRST_STEP = r'root ::= "Thought: " [^\n]+ "\n" ("Action: " [^\n]+ "\nPAUSE" | "Answer: " .+)'
# The thought is optional after a result, since forcing one only leads to another action.
_NEXT_STEP = r'root ::= ("Thought: " [^\n]+ "\n")? ("Action: " [^\n]+ "\nPAUSE" | "Answer:")'
_ACTION = r'root ::= "Thought: " [^\n]+ "\nAction: " [^\n]+ "\nPAUSE"'
_ANSWER = 'root ::= "Answer: " .+'


async def generate_react_reply(
    backend: CompletionBackend,
    request: Request,
    prompt: str,
    stream_reply: Callable[[str], Awaitable[Reply]],
) -> Reply:
    """`stream_reply` takes a grammar. A repeat of the previous action is replaced by an answer."""
    if request.required_tools:
        return await stream_reply(_ACTION)
    match request.turns:
        case [*_, ModelTurn(reply=previous_reply), UserTurn(from_person=False)]:
            step = await backend.generate_text(prompt, {"grammar": _NEXT_STEP})
            action = step.text.partition("Action: ")[2]
            if action and not previous_reply.text.endswith(f"Action: {action}"):
                return Reply(step.text, finish="length" if step.is_truncated else "stop")
            return await stream_reply(_ANSWER)
    return await stream_reply(_FIRST_STEP)
