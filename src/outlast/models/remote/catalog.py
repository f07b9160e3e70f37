"""Check a model against its provider's list of models."""

from datetime import UTC, datetime
from typing import Any
lazy from difflib import get_close_matches

from outlast.core.errors import ModelError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.models.config import Options
from outlast.models.remote.endpoint import Endpoint
from outlast.models.remote.error_messages import MODEL_CHOICE_HINT
from outlast.models.remote.errors import UnknownModelError
from outlast.models.remote.transport import fetch_json

# The shutdown date at OpenAI, Anthropic, Mistral and OpenRouter.
_RETIREMENT_FIELDS = ("shutdown_date", "retires_at", "deprecation", "expiration_date")
_MAX_SUGGESTIONS = 5


async def check_model(endpoint: Endpoint, options: Options) -> str | None:
    """Raise `ModelError` unless the model is served. Return a warning if it is deprecated."""
    provider_config = endpoint.provider_config
    name = options.name
    if endpoint.format == "ollama":
        await fetch_json(endpoint, "../api/show", {"model": name})
        return None
    if provider_config.key_check_path:
        await _fetch_optional(endpoint, provider_config.key_check_path)
    entries = _index_entries(await _fetch_optional(endpoint, provider_config.models_path))
    if not (entries and provider_config.lists_model_names) or _accepts_any_name(entries, name):
        return None
    # After a colon, routers take a variant or an upstream provider.
    name = name.removeprefix("models/")
    entry = entries.get(name) or entries.get(name.rpartition(":")[0])
    if entry := entry or await _fetch_entry(endpoint, name):
        return _check_lifecycle(entry, options.spec)
    similar_names = get_close_matches(name, entries, _MAX_SUGGESTIONS, cutoff=0)
    suggestions = truncate_to_line(", ".join(similar_names), 400)
    raise UnknownModelError(f"the provider does not list this model. Its closest: {suggestions}")


async def _fetch_optional(endpoint: Endpoint, path: str) -> Any:
    """Return None if the provider lacks `path`, as many compatible servers do."""
    try:
        return await fetch_json(endpoint, path)
    except ModelError as error:
        if error.status not in (404, 405, 501):
            raise
        return None


async def _fetch_entry(endpoint: Endpoint, name: str) -> Json | None:
    """Look up one model. That finds an alias, or a model beyond the list's first page."""
    try:
        entry = await fetch_json(endpoint, f"models/{name}")
    except ModelError:
        return None
    return next(iter(_index_entries([entry]).values()), None)


def _index_entries(listing: Any) -> dict[str, Json]:
    """Map each id and alias in `listing` to its entry."""
    if isinstance(listing, dict):
        listing = listing.get("data") or listing.get("models")
    entries: dict[str, Json] = {}
    for entry in listing if isinstance(listing, list) else ():
        if isinstance(entry, dict) and (model_id := entry.get("id") or entry.get("name")):
            entries[str(model_id).removeprefix("models/")] = entry
            for alias in entry.get("aliases") or ():
                entries.setdefault(str(alias), entry)
    return entries


def _accepts_any_name(entries: dict[str, Json], name: str) -> bool:
    """llama.cpp ignores the name, gateways list wildcards, and OpenRouter's presets are private."""
    return "@preset/" in name or any(
        entry.get("owned_by") == "llamacpp" or (key.endswith("*") and name.startswith(key[:-1]))
        for key, entry in entries.items()
    )


def _check_lifecycle(entry: Json, spec: str) -> str | None:
    date = next((str(entry[field])[:10] for field in _RETIREMENT_FIELDS if entry.get(field)), "")
    # Only `shutdown_date` is final: the other dates may pass while the model is still served.
    is_shut_down = entry.get("shutdown_date") and date < datetime.now(UTC).date().isoformat()
    if is_shut_down or entry.get("lifecycle") == "retired" or entry.get("active") is False:
        raise UnknownModelError("the provider lists this model as retired")
    if not (date or entry.get("lifecycle") == "deprecated"):
        return None
    schedule = f", with the end date {date}" if date else ""
    successor = entry.get("deprecation_replacement_model")
    recommendation = f" The provider recommends {successor}." if successor else ""
    return (
        f"{spec} is deprecated{schedule}.{recommendation} Before it is retired, {MODEL_CHOICE_HINT}"
    )
