"""Queries to self-hosted servers: context windows, and the choice of an Ollama model."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

from outlast.core.errors import ModelError
from outlast.models.config import Options
from outlast.models.remote.endpoint import Endpoint, EndpointResolver
from outlast.models.remote.transport import fetch_json
from outlast.system.settings import get_setting

_OLLAMA_CONTEXT_WINDOW = 65_536  # Ollama recommends this for agents; more costs much memory.
_MALFORMED_RESPONSE_ERRORS = (AttributeError, LookupError, TypeError, ValueError)


async def fetch_context_window(resolver: EndpointResolver, options: Options) -> int | None:
    """Return the server's context window for the model: 0 if unknown, None if the query failed."""
    default_size = _OLLAMA_CONTEXT_WINDOW if options.provider == "ollama" else 0
    try:
        return int(
            await WINDOW_READERS[options.provider](resolver.resolve_endpoint(), options.name)
        )
    except ModelError as error:
        return default_size if error.status and error.status < 500 else None
    except _MALFORMED_RESPONSE_ERRORS:
        return default_size


async def _fetch_ollama_window(endpoint: Endpoint, name: str) -> int:
    details = await fetch_json(endpoint, "../api/show", {"model": name})
    model_info = details["model_info"]
    trained_size: int = model_info[f"{model_info['general.architecture']}.context_length"]
    configured_sizes = re.findall(r"num_ctx\s+(\d+)", details.get("parameters") or "")
    configured_sizes += re.findall(r"\d+", get_setting("OLLAMA_CONTEXT_LENGTH") or "")
    return min(trained_size, max([_OLLAMA_CONTEXT_WINDOW, *map(int, configured_sizes)]))


async def _fetch_llamacpp_window(endpoint: Endpoint, name: str) -> int:
    return int((await fetch_json(endpoint, "../props"))["default_generation_settings"]["n_ctx"])


async def _fetch_vllm_window(endpoint: Endpoint, name: str) -> int:
    models = (await fetch_json(endpoint, "models"))["data"]
    return int({model["id"]: model for model in models}[name]["max_model_len"])


async def _fetch_lmstudio_window(endpoint: Endpoint, name: str) -> int:
    return int((await fetch_json(endpoint, f"../api/v0/models/{name}"))["loaded_context_length"])


WINDOW_READERS: dict[str, Callable[[Endpoint, str], Awaitable[int]]] = {
    "ollama": _fetch_ollama_window,
    "llamacpp": _fetch_llamacpp_window,
    "vllm": _fetch_vllm_window,
    "lmstudio": _fetch_lmstudio_window,
}


async def select_ollama_model(endpoint: Endpoint) -> str | None:
    """Return the newest local model that supports tools, or else chat. Cloud models are skipped."""
    chat_model = None
    with suppress(*_MALFORMED_RESPONSE_ERRORS):
        for model in (await fetch_json(endpoint, "../api/tags", timeout_seconds=2))["models"]:
            name: str = model["name"]
            if model.get("remote_host") or name.endswith("cloud"):
                continue
            capabilities = None
            with suppress(ModelError, KeyError):
                capabilities = (await fetch_json(endpoint, "../api/show", {"model": name}))[
                    "capabilities"
                ]
            if "tools" in (capabilities or ()):
                return name
            supports_chat = "completion" in capabilities if capabilities else "embed" not in name
            if supports_chat:
                chat_model = chat_model or name
    return chat_model
