"""How models are journaled, and the model instances that a journal cannot restore."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from outlast.core.agent import AgentSpec, ModelChoice
from outlast.core.errors import UsageError
from outlast.core.events import ModelSource, Overridden
from outlast.core.messages import Json, generate_id
from outlast.core.model import LanguageModel
from outlast.journal.codec import sanitize_value
from outlast.models import Model
from outlast.runtime.configured_model import DEFAULT_SPEC_KEY, ConfiguredModel

ModelChain = Sequence[LanguageModel]
"""A model, then its fallbacks."""

INSTANCE_KEY = "instance_of"
"""In the description of a model that its settings cannot restore, the key of its class name."""

MAX_REGISTERED_CHAINS = 1000


def to_model_list(choice: ModelChoice | None) -> list[LanguageModel]:
    if choice is None:
        return []
    if isinstance(choice, LanguageModel):
        return [choice]
    if isinstance(choice, str):
        return [Model(choice)]
    if isinstance(choice, list | tuple):
        return [model for item in choice for model in to_model_list(item)]
    raise UsageError(
        f"model must be a 'provider/name' string, a Model, or a list of those; got {choice!r}."
    )


def describe_models(models: ModelChain) -> list[Json]:
    """Return the description of each model, as the journal stores it."""
    return [sanitize_value(_describe_model(model)) for model in models]


def _describe_model(model: LanguageModel) -> Json:
    if type(model) is ConfiguredModel:
        return model.settings() | {DEFAULT_SPEC_KEY: model.default_spec}
    if type(model) is Model and not model.has_private_settings:
        return model.settings()
    # Without its module, which is `__main__` in a script and another name once that is imported.
    return model.settings() | {INSTANCE_KEY: type(model).__qualname__}


def extract_settings(description: Json) -> Json:
    """Return the keyword arguments for `Model` in a journaled `description`."""
    return {
        key: value
        for key, value in description.items()
        if key not in (INSTANCE_KEY, DEFAULT_SPEC_KEY)
    }


def requires_instance(descriptions: Iterable[Json]) -> bool:
    return any(INSTANCE_KEY in description for description in descriptions)


def find_chain(candidates: Iterable[ModelChain], descriptions: list[Json]) -> list[LanguageModel]:
    """Return the first candidate chain, or single model of one, that has these descriptions."""
    for chain in candidates:
        for models in (list(chain), *([model] for model in chain)):
            if describe_models(models) == descriptions:
                return models
    return []


class ModelRegistry:
    """The model instances that one runtime was given, for the later turns of its runs."""

    def __init__(self) -> None:
        self.server_models: ModelChain = ()
        """The models that a server was started with. It has equivalent ones after a restart."""
        self._chains: OrderedDict[str, ModelChain] = OrderedDict()

    def create_override(self, agent: AgentSpec | None, models: ModelChain) -> Overridden:
        """Return the event that selects `models`. Register them if only the caller has them."""
        descriptions = describe_models(models)
        source: ModelSource = "settings"
        instance_id = ""
        if requires_instance(descriptions):
            if agent and find_chain([to_model_list(agent.model)], descriptions) == list(models):
                source = "agent"
            elif find_chain([self.server_models], descriptions) == list(models):
                source = "server"
            else:
                source = "caller"
                instance_id = generate_id()
                self.register_chain(instance_id, models)
        return Overridden(descriptions, source=source, instance_id=instance_id)

    def register_chain(self, instance_id: str, models: ModelChain) -> None:
        self._chains[instance_id] = models
        self._chains.move_to_end(instance_id)
        if len(self._chains) > MAX_REGISTERED_CHAINS:
            self._chains.popitem(last=False)

    def get_chain(self, instance_id: str) -> ModelChain:
        if instance_id in self._chains:
            self._chains.move_to_end(instance_id)
        return self._chains.get(instance_id, ())
