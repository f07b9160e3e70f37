"""Models whose address comes from OUTLAST_BASE_URL, and when a run follows a change of it."""

from collections.abc import Collection
from typing import Any

from outlast.core.conversation_state import ConversationState
from outlast.core.messages import Json
from outlast.models import Model, model_from_settings
from outlast.models.providers import FORMAT_PROVIDERS
from outlast.system.settings import get_setting

DEFAULT_SPEC_KEY = "default_spec"
"""In the journaled description of a `ConfiguredModel`, the key of its `default_spec`."""


class ConfiguredModel(Model):
    """A model named by OUTLAST_MODEL, `--model` or the chat's picker."""

    def __init__(self, default_spec: str, **settings: Any) -> None:
        super().__init__(**settings)
        self.default_spec = default_spec
        """The value of OUTLAST_MODEL when the address was read, or "" if it was not set."""


def create_configured_model(spec: str) -> ConfiguredModel:
    """Return the model `spec` at the current OUTLAST_BASE_URL."""
    return ConfiguredModel(
        get_setting("OUTLAST_MODEL") or "", **model_from_settings(spec).settings()
    )


def follows_base_url(
    description: Json, state: ConversationState, command_specs: Collection[str]
) -> bool:
    """Return True if the current OUTLAST_BASE_URL is meant for the run's model `description`.

    The variable may now be set for another model, whose address must get neither this run's
    conversation nor its provider's key. `command_specs` are this process's `--model` values.
    """
    spec = description["spec"]
    default_spec = get_setting("OUTLAST_MODEL") or ""
    provider = spec.partition("/")[0]
    is_named = spec == default_spec or spec in command_specs
    has_default_provider = provider == default_spec.partition("/")[0]
    if DEFAULT_SPEC_KEY not in description:
        # Format 1 does not record where an address came from, so only a failure justifies a move.
        override = state.model_override
        is_set_in_code = bool(override.source if override else state.model_owner)
        is_picked = bool(override) and has_default_provider and provider in FORMAT_PROVIDERS
        return (
            state.has_failed
            and bool(get_setting("OUTLAST_BASE_URL"))
            and not is_set_in_code
            and description.keys() <= {"spec", "base_url"}
            and (is_named or is_picked)
        )
    if not get_setting("OUTLAST_BASE_URL"):
        # It may only be missing from this shell, and a wire format has no address of its own.
        return is_named and state.has_failed and provider not in FORMAT_PROVIDERS
    if is_named:
        return True
    if description[DEFAULT_SPEC_KEY] != default_spec:
        return False
    if has_default_provider:
        return True
    # An earlier command's `--model`. A provider's key moves only from an address that is failing.
    is_failing = state.has_failed or not state.step
    return (
        "base_url" in description
        and not command_specs
        and (provider in FORMAT_PROVIDERS or is_failing)
    )
