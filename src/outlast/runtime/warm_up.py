"""Loading an embedded model and an agent's prompt prefix while the user types the first message.

It journals nothing, contacts no hosted model, downloads nothing and calls no user function.
"""

import logging
from contextlib import AsyncExitStack

from msgspec.structs import replace

from outlast.core.agent import AgentSpec, ModelChoice
from outlast.core.errors import OutlastError
from outlast.core.events import AgentSet, Event, RunStarted, Setup
from outlast.core.messages import Request, generate_id
from outlast.core.model import EmitCallback, LanguageModel
from outlast.core.request_builder import build_request
from outlast.core.tool import Tool
from outlast.core.toolset import Kit, Toolset
from outlast.core.workflow import WorkflowSpec
from outlast.journal import codec
from outlast.journal.base import Journal
from outlast.models import choose_model
from outlast.models.model import is_embedded_spec
from outlast.runtime.agent_setup import ToolRegistry
from outlast.runtime.model_registry import describe_models, to_model_list
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_log import RunLog
from outlast.runtime.runtime import AsyncRuntime
from outlast.runtime.scope import RunScope

logger = logging.getLogger(__name__)


async def warm_up_agent(
    runtime: AsyncRuntime, agent: AgentSpec, model: ModelChoice | None, emit: EmitCallback
) -> None:
    """Warm up the model that a new run would use, if it is embedded. `model` overrides the agent's.

    Errors are only logged, since the first message reports them.
    """
    if runtime.temporal or isinstance(agent, WorkflowSpec):  # a worker would load the model
        return
    try:
        models = to_model_list(model) or to_model_list(agent.model) or [(await choose_model())[0]]
        if is_embedded_spec(models[0].spec):
            request = await preview_request(await runtime.get_journal(), agent, models)
            await models[0].warm_up(request, emit)
    except OutlastError as error:
        logger.info("The warm-up of agent '%s' failed: %s", agent.name, error)


async def preview_request(
    journal: Journal, agent: AgentSpec, models: list[LanguageModel]
) -> Request | None:
    """Return a new run's request without turns, or None if only a run can determine it."""
    log = RunLog(journal, generate_id())
    started = RunStarted(agent.name, "")
    log.initialize_state(started)
    state = log.conversation

    async def apply_in_memory(event: Event) -> None:
        # The round trip redacts secrets, as it does for a run.
        state.apply(codec.round_trip_event(replace(event, seq=state.seq + 1)))

    specs = [model.spec for model in models]
    scope = RunScope(log, RunConfig(agent), apply_in_memory, {}, selected_specs=specs)
    await apply_in_memory(started)
    entries: list[Tool | Kit] = []
    async with AsyncExitStack() as resources:
        for item in agent.tools:
            if isinstance(item, Tool):
                entries.append(item)
            elif isinstance(item, Toolset):
                if not (preview := item.open_preview(scope)):
                    return None
                entries.append(await resources.enter_async_context(preview))
    registry = ToolRegistry(agent, entries)
    if registry.is_conditional:
        return None
    _, setup = registry.bind(state, Setup(agent.name, describe_models(models), []))
    await apply_in_memory(AgentSet(setup))
    return replace(build_request(state), turns=[], run_id="", guide=registry.guide)
