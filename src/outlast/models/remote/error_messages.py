"""User-facing model error messages: the source, the provider's message, and a hint."""

from outlast.core.errors import ModelError
from outlast.models.config import Options
from outlast.models.remote.endpoint import Endpoint
from outlast.models.remote.errors import UnknownModelError, UnreachableError
from outlast.system.redaction import redact_secrets

MODEL_CHOICE_HINT = (
    "choose another with model=, --model or OUTLAST_MODEL. "
    "An existing run keeps its model until `outlast resume ID --model PROVIDER/NAME`."
)


def format_error(error: ModelError, endpoint: Endpoint, spec: str) -> str:
    status = f" (HTTP {error.status})" if error.status not in (None, 200) else ""
    location = "" if endpoint.address == endpoint.provider_config.url else f" at {endpoint.address}"
    return redact_secrets(f"{spec}{location}{status}: {str(error).rstrip('.')}.")


def explain_error(
    error: ModelError, endpoint: Endpoint, options: Options, attempt_count: int = 1
) -> ModelError:
    """Return `error` with its source and a hint."""
    if error.kind == "bad_call":  # The model reads this message.
        return error
    parts = [format_error(error, endpoint, options.spec)]
    if attempt_count > 1:
        parts.append(f"It was tried {attempt_count} times.")
    parts.append(_get_hint(error, endpoint, options))
    return ModelError(" ".join(parts).strip(), error.kind, error.status, error.retry_after)


def _get_hint(error: ModelError, endpoint: Endpoint, options: Options) -> str:
    if isinstance(error, UnreachableError):
        is_local = endpoint.is_loopback
        return "Start the server, or correct its address." if is_local else "Check the network."
    is_not_found = error.status == 404 and error.kind == "invalid"
    if is_not_found and endpoint.format == "ollama":
        return f"Get the model with `ollama pull {options.name}`."
    if isinstance(error, UnknownModelError):
        hint = f"Check the model's name. If the model is retired, {MODEL_CHOICE_HINT}"
        if (default := endpoint.provider_config.default) not in ("", options.name):
            hint += f" The default for this provider is {options.provider}/{default}."
        return hint
    if is_not_found:
        return (
            "Check the model's name, and that base_url ends in its version, such as /v1. "
            f"If the model is retired, {MODEL_CHOICE_HINT}"
        )
    return {
        "auth": f"Check the key in {endpoint.key_source}.",
        "billing": "Add credit to the account, raise its spend limit, or use another model.",
        "rate_limit": f"Try again in {error.retry_after or 60:.0f} s, or use another model.",
        "unavailable": "Try again later, or use another model.",
        "overflow": "Reduce the input, or use a model with a larger context window.",
    }.get(error.kind, "")
