"""Request costs in US dollars, from the data bundled with genai-prices. No network is used."""

import asyncio
import os
import re
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import cache, lru_cache
from threading import Thread

from outlast.core.messages import Usage
from outlast.models.providers import UNKNOWN_PROVIDER, ProviderConfig
from outlast.models.remote.endpoint import Endpoint
from outlast.system import forks
lazy from outlast.models.remote.pricing.storage import load_table
lazy from outlast.models.remote.pricing.table import ModelEntry, PriceTable

# Only their vendors serve these models, so any other provider is a gateway.
_VENDOR_PATTERNS = {"openai": r"gpt-\d|o\d\b", "anthropic": "claude-", "google": "gemini-"}


@cache
def _start_loading_prices() -> Future[PriceTable]:
    """Load the table in a thread during the first request, as a conversion would block the loop."""
    future: Future[PriceTable] = Future()
    future.set_running_or_notify_cancel()  # A cancelled waiter must not cancel the future.

    def load_prices() -> None:
        forks.register_thread()
        try:
            future.set_result(load_table())
        except Exception as error:
            future.set_exception(error)

    Thread(target=load_prices, name="outlast-prices", daemon=True).start()
    return future


if hasattr(os, "register_at_fork"):  # A child lacks the thread that would resolve the future.
    os.register_at_fork(after_in_child=_start_loading_prices.cache_clear)


@lru_cache(maxsize=256)
def _get_price_provider_id(provider_config: ProviderConfig, name: str) -> str:
    if provider_config is not UNKNOWN_PROVIDER:
        return provider_config.price_provider_id
    return next(
        (vendor for vendor, pattern in _VENDOR_PATTERNS.items() if re.match(pattern, name)), ""
    )


@lru_cache(maxsize=256)
def _find_model(provider_id: str, name: str) -> ModelEntry | None:
    return _start_loading_prices().result().find_model(provider_id, name)


def preload_prices(provider_config: ProviderConfig, name: str) -> None:
    if _get_price_provider_id(provider_config, name):
        _start_loading_prices()


async def compute_cost(endpoint: Endpoint, name: str, usage: Usage) -> float | None:
    provider_config = endpoint.provider_config
    if provider_config.self_hosted:  # Ollama also proxies to its paid cloud.
        return 0.0 if endpoint.is_loopback and not name.endswith("cloud") else None
    provider = _get_price_provider_id(provider_config, name)
    if not provider or not usage.total_tokens:
        return None
    if provider == "huggingface":  # The prices are those of the provider after the colon.
        name, _, served_by = name.partition(":")
        provider += f"_{served_by}"
    future = _start_loading_prices()
    if not future.done():
        await asyncio.wrap_future(future)
    model = _find_model(provider, name)
    return model.select_prices(datetime.now(UTC)).compute_cost(usage) if model else None
