"""Resolution of a model's URL, credentials and proxy."""

import os
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

from multidict import CIMultiDict
from yarl import URL

from outlast.core.errors import ModelError, UsageError
from outlast.models.config import Options
from outlast.models.providers import FORMAT_PROVIDERS, PROVIDERS, UNKNOWN_PROVIDER, ProviderConfig
from outlast.net.upstream_proxy import is_loopback, select_upstream_proxy
from outlast.net.urls import is_credential, strip_credentials, validate_url
from outlast.system import redaction
from outlast.system.settings import get_setting

_HELICONE_HOSTNAMES = {
    "api.openai.com": "oai.helicone.ai",
    "api.anthropic.com": "anthropic.helicone.ai",
}
_PROVIDERS_BY_ORIGIN = {
    URL(h.url).origin(): h for h in PROVIDERS.values() if h.url and not h.self_hosted
}


class Endpoint:
    """A base URL with its precomputed headers and proxy."""

    def __init__(
        self, options: Options, provider_config: ProviderConfig, address: str, key: str | None
    ) -> None:
        url = URL(address)
        self.provider_config = provider_config
        self.format = FORMAT_PROVIDERS.get(options.provider, provider_config.format)
        self.address = strip_credentials(address).rstrip("/")
        self.is_loopback = is_loopback(url)
        self.is_official = url.origin() in _PROVIDERS_BY_ORIGIN
        self.key_source = (
            "api_key=" if options.api_key else _get_key_variable(options, provider_config)
        )
        self.headers = CIMultiDict({"Content-Type": "application/json", "User-Agent": "outlast"})
        if self.format == "anthropic":
            self.headers["anthropic-version"] = "2023-06-01"
        if url.user or url.password:
            basic = b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode()
            redaction.register_credentials(basic)
            self.headers["Authorization"] = f"Basic {basic}"
        if key:
            if not (key.isascii() and key.isprintable()):
                message = (
                    f"The key in {self.key_source} contains an invalid character. Copy it again."
                )
                raise ModelError(message, "auth")
            # With a format-only provider name, the key goes in OpenAI's header.
            name = (
                "Authorization"
                if options.provider in FORMAT_PROVIDERS
                else provider_config.key_header
            )
            self.headers[name] = f"Bearer {key}" if name == "Authorization" else key
        self.headers.update(options.headers)
        self._base_url = url.with_user(None)
        self._uses_helicone = _is_helicone_enabled(options, self.is_official)
        if self._uses_helicone:
            self._route_through_helicone()
        try:
            self.proxy = select_upstream_proxy(self._base_url)
        except UsageError as error:  # The next fallback model may not need the proxy.
            raise ModelError(str(error)) from None
        self._urls: dict[str, URL] = {}

    def build_url(self, path: str) -> URL:
        """Return the base URL joined with `path`, keeping its query. "../" removes the version."""
        if path not in self._urls:
            base = self._base_url.path.rstrip("/").removesuffix("/chat/completions")
            relative_path, _, query = path.partition("?")
            if relative_path.startswith("../"):
                base = base.removesuffix("/v1")
                relative_path = relative_path[3:]
            url = self._base_url.with_path(f"{base}/{relative_path}", keep_query=True)
            self._urls[path] = url.update_query(query) if query else url
        return self._urls[path]

    def build_headers(self, run_id: str) -> CIMultiDict[str]:
        if not (self._uses_helicone and run_id):
            return self.headers
        session = {"Id": URL.build(path=run_id).raw_path, "Path": "/", "Name": "outlast"}
        headers = CIMultiDict({f"Helicone-Session-{k}": value for k, value in session.items()})
        headers.update(self.headers)
        return headers

    def _route_through_helicone(self) -> None:
        if not (key := get_setting("HELICONE_API_KEY")):
            raise ModelError("Helicone is enabled, but HELICONE_API_KEY is not set.", "auth")
        redaction.register_credentials(key)
        self.headers["Helicone-Auth"] = f"Bearer {key}"
        if self.is_official:  # Any other URL is a self-hosted Helicone.
            origin = self._base_url.origin()
            if origin.host not in _HELICONE_HOSTNAMES:
                self.headers["Helicone-Target-Url"] = str(origin)
            self._base_url = self._base_url.with_host(
                _HELICONE_HOSTNAMES.get(origin.host or "", "gateway.helicone.ai")
            )


class EndpointResolver:
    """Reads the settings for each request, so that a corrected API key applies immediately."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._address: str | None = None
        self._provider_config = UNKNOWN_PROVIDER
        self._cached: tuple[str | None, Endpoint] | None = None

    def resolve_provider(self) -> tuple[ProviderConfig, str]:
        """Return the provider and its base URL. No API key is required."""
        address = self._options.base_url or self._resolve_address()
        if address != self._address:
            self._address = address
            self._cached = None
            self._provider_config = PROVIDERS.get(self._options.provider) or _find_provider(address)
        return self._provider_config, address

    def resolve_endpoint(self) -> Endpoint:
        provider_config, address = self.resolve_provider()
        key = self._options.api_key or self._resolve_api_key(address)
        if not self._cached or self._cached[0] != key:
            redaction.register_credentials(key)
            self._cached = (
                key,
                Endpoint(self._options, provider_config, _restore_credentials(address), key),
            )
        return self._cached[1]

    def _resolve_address(self) -> str:
        provider = self._options.provider
        if provider in FORMAT_PROVIDERS and (address := get_setting("OUTLAST_BASE_URL")):
            validate_url(address, "OUTLAST_BASE_URL")
            return address
        provider_config = PROVIDERS.get(provider, PROVIDERS["openai"])
        address = (
            get_setting(provider_config.url_variable) if provider_config.url_variable else None
        )
        if not address:
            if not provider_config.url:
                raise ModelError(
                    f"{provider} requires {provider_config.url_variable} or base_url=."
                )
            return provider_config.url
        if provider == "ollama":
            address = _parse_ollama_host(address)
        validate_url(address, provider_config.url_variable)
        url = URL(address)
        # Anthropic's own SDK adds the version to any path.
        lacks_path = url.path == "/" or (provider == "anthropic" and "/v1" not in url.path)
        return address.rstrip("/") + provider_config.path if lacks_path else address

    def _resolve_api_key(self, address: str) -> str | None:
        options = self._options
        provider_config = self._provider_config
        if options.api_key_env is not None:
            key = get_setting(options.api_key_env) if options.api_key_env else None
        elif (key := get_setting("OUTLAST_API_KEY")) and _is_default_address(address):
            return key
        elif provider_config is UNKNOWN_PROVIDER:
            return None
        else:
            key = (
                get_setting(*provider_config.key_variables)
                or ("HF_TOKEN" in provider_config.key_variables and _read_hf_token())
                or None
            )
        if not key and not any(is_credential(*header) for header in options.headers.items()):
            variable = _get_key_variable(options, provider_config)
            if options.api_key_env or URL(address).origin() in _PROVIDERS_BY_ORIGIN:
                raise ModelError(
                    f"{options.spec} requires an API key, but {variable} is not set. "
                    "Set it in the environment or in a .env file.",
                    "auth",
                )
        return key


def _find_provider(address: str) -> ProviderConfig:
    """Return the provider whose API key belongs to `address`, for a format-only spec."""
    origin = URL(address).origin()
    if openai_base_url := get_setting(
        "OPENAI_BASE_URL"
    ):  # OPENAI_API_KEY is then the key for that URL.
        validate_url(openai_base_url, "OPENAI_BASE_URL")
        if URL(openai_base_url).origin() == origin:
            return PROVIDERS["openai"]
    return _PROVIDERS_BY_ORIGIN.get(origin, UNKNOWN_PROVIDER)


def _get_key_variable(options: Options, provider_config: ProviderConfig) -> str:
    if options.api_key_env is None and provider_config.key_variables:
        return next(
            filter(get_setting, provider_config.key_variables), provider_config.key_variables[0]
        )
    return options.api_key_env or "api_key= (or OUTLAST_API_KEY, for OUTLAST_BASE_URL)"


def _is_default_address(address: str) -> bool:
    default = get_setting("OUTLAST_BASE_URL")
    return default is not None and strip_credentials(default) == strip_credentials(address)


def _restore_credentials(address: str) -> str:
    """Restore the credentials of `address` from the settings, since the journal omits them."""
    if address == strip_credentials(address) and _is_default_address(address):
        address = get_setting("OUTLAST_BASE_URL") or address
        validate_url(address, "OUTLAST_BASE_URL")
    return address


def _parse_ollama_host(value: str) -> str:
    """Convert OLLAMA_HOST to a URL. As a listen address, "0.0.0.0" or ":11434" means loopback."""
    if "://" not in value:
        host_port, slash, path = value.partition("/")
        port = "" if host_port.rpartition(":")[2].isdigit() else ":11434"
        value = f"http://{host_port}{port}{slash}{path}"
    return value.replace("//0.0.0.0", "//127.0.0.1").replace("//:", "//127.0.0.1:")


def _read_hf_token() -> str | None:
    """Return the token that `hf auth login` saved."""
    directory = Path(os.environ.get("HF_HOME") or "~/.cache/huggingface").expanduser()
    with suppress(OSError, UnicodeError):
        return (directory / "token").read_text(encoding="utf-8-sig").strip()
    return None


def _is_helicone_enabled(options: Options, is_official: bool) -> bool:
    if options.helicone is not None:
        return options.helicone
    flag = (get_setting("OUTLAST_HELICONE") or "").lower()
    return flag in ("1", "true", "yes", "on") and is_official
