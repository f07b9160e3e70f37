"""Validated model options, and their serialization without credentials."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from outlast.core.errors import UsageError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.models.json_codec import decode, encode
from outlast.models.providers import FORMAT_PROVIDERS, PROVIDERS
from outlast.net.urls import is_credential, strip_credentials, validate_url
from outlast.system import redaction

EMBEDDED_PROVIDER = "local"
"""The provider in an embedded model's spec. Alone, it is the spec of the default one."""

Protocol = Literal["native", "react", "react-line"]
PositiveInt = Annotated[int, Meta(gt=0)]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Options(Struct, frozen=True, omit_defaults=True):
    spec: str
    base_url: str | None = None
    api_key: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = {}
    protocol: Protocol = "native"
    stream: bool | None = None
    retries: Annotated[int, Meta(ge=0)] | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None
    context_window: PositiveInt | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    max_output_tokens: PositiveInt | None = None
    extra_body: Json = {}
    replay_reasoning: bool = True
    helicone: bool | None = None
    max_concurrency: PositiveInt | None = None
    requests_per_minute: Annotated[float, Meta(gt=0, le=1e9)] | None = None

    def __repr__(self) -> str:
        return f"Options({self.to_public_json()})"

    @property
    def provider(self) -> str:
        return self.spec.partition("/")[0]

    @property
    def name(self) -> str:
        return self.spec.partition("/")[2]

    def to_public_json(self) -> Json:
        """Return the explicitly set options, without credentials."""
        fields: Json = msgspec.to_builtins(self)
        if self.base_url:
            fields["base_url"] = strip_credentials(self.base_url)
        explicit_key = fields.pop("api_key", None)
        provider_config = PROVIDERS.get(self.provider)
        if self.base_url and provider_config:
            has_key_header = provider_config.key_header.lower() in map(str.lower, self.headers)
            # A resumed run must not send the provider's key to this URL instead.
            if explicit_key or has_key_header:
                fields.setdefault("api_key_env", "")
        headers = fields.pop("headers", {}).items()
        if public_headers := {
            name: value for name, value in headers if not is_credential(name, value)
        }:
            fields["headers"] = public_headers
        masked: Json = decode(redaction.redact_secrets(encode(fields).decode()))
        return masked


def parse_options(**arguments: Any) -> Options:
    """Validate the `Model` arguments, and register their credentials for redaction."""
    for name in ("spec", "base_url", "api_key"):
        if isinstance(arguments[name], str):
            arguments[name] = arguments[name].strip() or None
    if arguments["protocol"] not in ("native", "react", "react-line"):
        raise UsageError(
            f"protocol must be 'native', 'react' or 'react-line', got {arguments['protocol']!r}."
        )
    try:
        serialized = msgspec.to_builtins({k: v for k, v in arguments.items() if v is not None})
        options = msgspec.convert(serialized, Options)
    except (TypeError, msgspec.ValidationError) as error:
        detail = str(error).replace("$.", "")
        raise UsageError(f"Invalid model setting: {detail}. See help(outlast.Model).") from None
    redaction.register_credentials(options.api_key)
    redaction.register_variables(options.headers.items())
    if options.extra_body:
        redaction.register_embedded_secrets(encode(options.extra_body).decode())
    for name, value in options.headers.items():
        if not (_HEADER_NAME.fullmatch(name) and value.isprintable()):
            raise UsageError(f"headers[{name!r}] contains a line break or an invalid character.")
    if options.base_url:
        validate_url(options.base_url, "base_url")
    _validate_spec(options)
    return options


def _validate_spec(options: Options) -> None:
    if options.provider == EMBEDDED_PROVIDER:
        if options.base_url:
            raise UsageError(
                "base_url is not supported by the embedded model 'local'. "
                "For a server, use openai-chat/NAME."
            )
        if options.max_concurrency or options.requests_per_minute:
            raise UsageError(
                "max_concurrency and requests_per_minute are not supported by the embedded model "
                "'local', which has no rate limit and queues its own requests. Remove them."
            )
        return
    if options.provider not in PROVIDERS and options.provider not in FORMAT_PROVIDERS:
        raise UsageError(
            f"Unknown provider in model spec '{truncate_to_line(options.spec)}'. "
            "Use provider/name, "
            f"with one of: {', '.join(sorted([*PROVIDERS, *FORMAT_PROVIDERS, EMBEDDED_PROVIDER]))}."
        )
    if not options.name:
        raise UsageError(
            f"Model spec '{options.spec}' has no model name. Use {options.provider}/NAME."
        )
