"""URL validation, and the removal of credentials from a URL that is stored."""

from urllib.parse import unquote, urlsplit

from outlast.core.errors import UsageError
from outlast.system import redaction
from outlast.system.secret_detection import may_name_secret


def is_credential(name: str, value: str) -> bool:
    """Return True if a header or query parameter must stay out of the journal."""
    is_azure_function_key = name == "code"
    return (
        is_azure_function_key or may_name_secret(name) or redaction.redact_secrets(value) != value
    )


def validate_url(url: str, source: str) -> None:
    """Raise UsageError unless `url` is an HTTP(S) URL, and register its secrets for redaction."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or " " in url:
        raise UsageError(
            f"{source} is not an address. Use an http or https URL, such as http://localhost:8000/v1."
        )
    pairs = (pair.partition("=") for pair in parts.query.split("&"))
    secrets = [value for name, _, value in pairs if is_credential(name, value)]
    redaction.register_credentials(*secrets, *map(unquote, secrets))
    redaction.register_embedded_secrets(url)


def strip_credentials(url: str) -> str:
    parts = urlsplit(url)
    pairs = [
        pair for pair in parts.query.split("&") if not is_credential(*pair.partition("=")[::2])
    ]
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="&".join(pairs)).geturl()
