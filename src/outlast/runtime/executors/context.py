"""The views of a session that toolsets, tools and guardrails receive."""

import asyncio
from contextlib import suppress

from outlast.core.conversation_state import ConversationState
from outlast.core.events import ToolOutput
from outlast.core.text import sanitize_for_storage
from outlast.core.tool import Context
from outlast.runtime.run_session import RunSession
from outlast.runtime.scope import RunScope
from outlast.system import redaction


def create_scope(session: RunSession) -> RunScope:
    # Stored on the session, it would form a reference cycle that delays freeing the run's state.
    return RunScope(session.log, session.config, session.append, session.engine.resource_registries)


def create_context(session: RunSession, call_id: str) -> Context:
    """Return the `Context` for one tool call or guardrail. Its `emit` is thread-safe."""
    loop = asyncio.get_running_loop()

    def emit_output(text: str) -> None:
        event = ToolOutput(call_id, redaction.redact_secrets(sanitize_for_storage(text)))
        with suppress(RuntimeError):  # the thread of a cancelled call may outlive the event loop
            loop.call_soon_threadsafe(session.log.emit, event)

    # A program's calls belong to the conversation of its agent.
    owner = session.config.agent_session or session
    state = owner.log.state
    deps = owner.config.active_deps
    scope = create_scope(owner)
    turns = state.history.turns if isinstance(state, ConversationState) else []
    return Context(
        state.id,
        call_id,
        deps,
        emit_output,
        turns,
        scope,
        state.has_redactions,
        scope.metadata,
        agent_name=state.agent,
    )
