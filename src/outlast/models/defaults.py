"""Selection of the default model."""

from outlast.core.errors import ModelError
from outlast.models.config import EMBEDDED_PROVIDER, Options
from outlast.models.model import Model, is_embedded_spec
from outlast.models.providers import PROVIDERS
from outlast.net.urls import validate_url
from outlast.system.settings import get_setting
lazy from outlast.models.remote.discovery import select_ollama_model
lazy from outlast.models.remote.endpoint import EndpointResolver


def model_from_settings(spec: str) -> Model:
    """Return the model for a `spec` from OUTLAST_MODEL or the CLI, applying OUTLAST_BASE_URL."""
    base_url = get_setting("OUTLAST_BASE_URL")
    if not base_url or is_embedded_spec(spec):
        return Model(spec)
    validate_url(base_url, "OUTLAST_BASE_URL")
    return Model(spec, base_url=base_url)


def configured_keys() -> list[str]:
    """Return the names of the providers' API key variables that are set."""
    return [
        name
        for provider_config in PROVIDERS.values()
        for name in provider_config.key_variables
        if get_setting(name)
    ]


async def choose_model() -> tuple[Model, str]:
    """Return the default model and a message that explains the choice."""
    if spec := get_setting("OUTLAST_MODEL"):
        model = model_from_settings(spec)
        return model, f"Using {model.spec}, which OUTLAST_MODEL names."
    for provider, provider_config in PROVIDERS.items():
        variable = next(filter(get_setting, provider_config.key_variables), None)
        if provider_config.default and variable:
            spec = f"{provider}/{provider_config.default}"
            return Model(spec), f"Using {spec}, since {variable} is set."
    if name := await _find_ollama_model():
        return Model(f"ollama/{name}"), f"Using ollama/{name}, since Ollama is running."
    reason = "Using the embedded model, since no key is set and no Ollama is running."
    return Model(EMBEDDED_PROVIDER), reason


async def _find_ollama_model() -> str | None:
    try:
        return await select_ollama_model(EndpointResolver(Options("ollama/any")).resolve_endpoint())
    except ModelError:
        return None
