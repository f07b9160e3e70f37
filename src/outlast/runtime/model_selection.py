"""Selection of a run's models: the caller's, the agent's, the parent's, or the journaled ones."""

import logging
from contextlib import suppress

from outlast.core.conversation_state import ConversationState
from outlast.core.errors import UsageError
from outlast.core.events import Notice, Overridden
from outlast.core.messages import Json
from outlast.core.model import LanguageModel
from outlast.core.toolset import Scope
from outlast.models import Model, choose_model
from outlast.runtime.configured_model import (
    DEFAULT_SPEC_KEY,
    ConfiguredModel,
    create_configured_model,
    follows_base_url,
)
from outlast.runtime.model_registry import (
    INSTANCE_KEY,
    ModelChain,
    describe_models,
    find_chain,
    to_model_list,
)
from outlast.runtime.run_config import RunConfig
from outlast.system.settings import get_setting

__all__ = ["describe_models", "resolve_models", "select_models", "to_model_list"]

logger = logging.getLogger(__name__)


async def resolve_models(
    config: RunConfig, state: ConversationState, scope: Scope, agent_models: list[LanguageModel]
) -> list[LanguageModel]:
    """Return the models for the next request. `agent_models` are those of the current agent."""
    return select_models(config, state, agent_models) or [await _choose_default_model(scope)]


def select_models(
    config: RunConfig, state: ConversationState, agent_models: list[LanguageModel]
) -> list[LanguageModel]:
    """Return the run's journaled models, unless a user or its agent has since specified others.

    Returns an empty list if the default applies. Raises UsageError if the run's models are
    instances that this process does not have.
    """
    setup = state.setup
    if state.new_models:
        descriptions = state.new_models
    elif state.started.parent and not agent_models and config.inherited_models:
        return list(config.inherited_models)
    elif not setup or (agent_models and not _have_equal_settings(agent_models, setup.named_models)):
        return agent_models or list(config.inherited_models)
    else:
        descriptions = setup.models
    override = state.model_override
    if override and override.source and override.models == descriptions:
        models = find_chain(_list_override_candidates(config, override), descriptions)
    else:
        models = _find_agent_models(config, state, agent_models, descriptions)
    if models and models == agent_models:
        return models
    models = models or [_restore_model(state, description) for description in descriptions]
    return _apply_base_url(config, state, models, descriptions)


def _have_equal_settings(models: ModelChain, descriptions: list[Json]) -> bool:
    """Compare without the class names, which format 1 does not store."""
    return [*map(_drop_class_name, describe_models(models))] == [
        *map(_drop_class_name, descriptions)
    ]


def _drop_class_name(description: Json) -> Json:
    return {key: value for key, value in description.items() if key != INSTANCE_KEY}


def _list_override_candidates(config: RunConfig, override: Overridden) -> list[ModelChain]:
    """Instances with equal descriptions can differ, so only the recorded source may supply one."""
    config_models = config.models if config.instance_id in ("", override.instance_id) else ()
    match override.source:
        case "agent":
            return [to_model_list(config.agent.model)]
        case "server":
            return [config.registry.server_models, config_models]
    return [config.registry.get_chain(override.instance_id), config_models]


def _find_agent_models(
    config: RunConfig,
    state: ConversationState,
    agent_models: list[LanguageModel],
    descriptions: list[Json],
) -> list[LanguageModel]:
    """Find the models that an agent named, or that a format 1 override describes."""
    is_overridden = state.new_models or state.model_override
    candidates: list[ModelChain] = [config.models if is_overridden else (), agent_models]
    # The agent that specified the models may no longer be a handoff target.
    with suppress(UsageError):
        candidates.append(to_model_list(config.agent.get_agent_by_name(state.model_owner).model))
    candidates.append(config.inherited_models)
    matches = (chain for chain in candidates if _have_equal_settings(chain, descriptions))
    return list(next(matches, ()))


def _restore_model(state: ConversationState, description: Json) -> LanguageModel:
    if DEFAULT_SPEC_KEY in description:
        return ConfiguredModel(**description)
    if not (class_name := description.get(INSTANCE_KEY)):
        with suppress(UsageError):  # format 1 stores a custom model's spec with no class name
            return Model(**description)
    if class_name == "Model":
        kind = "a Model with its own credentials"
    elif class_name is None:
        kind = "an instance"
    else:
        kind = f"an instance of {class_name}"
    raise UsageError.from_template(
        t"Run {state.id:run} uses model '{description['spec']}' through {kind}, which a journal "
        t"cannot restore. Pass it again with runtime.resume(agent, id, model=...), or select "
        t"another model with model= or --model."
    )


def _apply_base_url(
    config: RunConfig,
    state: ConversationState,
    models: list[LanguageModel],
    descriptions: list[Json],
) -> list[LanguageModel]:
    """Move each model that follows OUTLAST_BASE_URL to the variable's current value."""
    command_models = (*config.models, *config.registry.server_models)
    specs = {model.spec for model in command_models if isinstance(model, ConfiguredModel)}
    updated_models = [
        create_configured_model(model.spec)
        if type(model) in (Model, ConfiguredModel) and follows_base_url(description, state, specs)
        else model
        for model, description in zip(models, descriptions, strict=True)
    ]
    # An instance caches its provider's quirks, so it is reused if its settings are unchanged.
    return models if describe_models(updated_models) == descriptions else updated_models


async def _choose_default_model(scope: Scope) -> LanguageModel:
    model, message = await choose_model()
    logger.info(message)
    scope.emit(Notice(message, kind="default_model"))
    return create_configured_model(model.spec) if get_setting("OUTLAST_MODEL") else model
