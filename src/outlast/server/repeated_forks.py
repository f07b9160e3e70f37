"""Recognizing a fork command that a client repeats because its response was lost."""

from outlast.core import events as e
from outlast.core.workflow import WorkflowSpec
from outlast.journal.codec import sanitize_value
from outlast.server.service import Service


async def is_same_fork(
    service: Service, fork_id: str, source_id: str, step: int, message: str | None
) -> bool:
    """Return True if the run `fork_id` was forked from `source_id` at `step`, with `message`."""
    if not await service.has_run(fork_id):
        return False
    events = await (await service.get_run(fork_id)).history()
    fork_event = next((item for item in reversed(events) if isinstance(item, e.RunForked)), None)
    if not fork_event or (fork_event.source, fork_event.step) != (source_id, step):
        return False
    if message is None:
        return True
    loaded_agent = await service.get_run_agent(source_id)
    if loaded_agent and isinstance(loaded_agent.agent, WorkflowSpec):
        message = loaded_agent.agent.encode_input(loaded_agent.agent.parse_input(message))
    # At step 0, the message has replaced the prompt.
    for event in events[fork_event.seq :] if step else events:
        if isinstance(event, e.RunStarted | e.MessageSent):
            text = event.prompt if isinstance(event, e.RunStarted) else event.text
            # The content of attached text files follows the message.
            return f"{text}\n\n".startswith(f"{sanitize_value(message)}\n\n")
    return False
