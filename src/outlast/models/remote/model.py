"""A model that is reached over HTTP: its endpoint, wire format and context window."""

import re
from importlib import import_module
from typing import cast

from msgspec.structs import replace

from outlast.core.errors import ModelError
from outlast.core.events import RequestEncoding
from outlast.core.messages import Reply, Request, Usage
from outlast.core.model import EmitCallback, LanguageModel
from outlast.models.config import Options
from outlast.models.formats.request_encoder import RequestEncoder
from outlast.models.providers import (
    FORMAT_PROVIDERS,
    FormatName,
    ProviderConfig,
    get_default_context_window,
)
from outlast.models.remote import pricing
from outlast.models.remote.endpoint import Endpoint, EndpointResolver
from outlast.models.remote.error_messages import explain_error
from outlast.models.remote.errors import UnknownModelError, is_responses_required
from outlast.models.remote.exchange import Exchange, ModelSession
from outlast.models.remote.refused_files import FileFilter
from outlast.net.urls import strip_credentials
lazy from outlast.models.remote import catalog, discovery

_RESERVED_OUTPUT_TOKENS = 8_000
_RESPONSES_UNSUPPORTED = (
    r"(not |un)support.{0,40}\bresponses\b|responses api.{0,40}(not supported|enabled only)"
    r"|(api version|^model) not supported|requested operation is unsupported"
)
_OLLAMA_V1_WARNING = (
    "this URL serves only Ollama's /v1, which cannot set the context window. "
    "Set OLLAMA_CONTEXT_LENGTH on the server, and context_window= to match."
)


class RemoteModel(LanguageModel):
    def __init__(self, options: Options) -> None:
        self.spec = options.spec
        self._options = options
        self._resolver = EndpointResolver(options)
        self._session: ModelSession | None = None
        self._server_context_window: int | None = None

    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        session = self._get_session()
        pricing.preload_prices(session.endpoint.provider_config, self._options.name)
        if session.format == "ollama":
            session.encoder.context_window = await self._get_full_context_window()
        exchange = Exchange(session, request, emit)
        try:
            return await exchange.run()
        except ModelError as error:
            failure = explain_error(error, session.endpoint, self._options, exchange.failure_count)
            format = self._select_other_format(error, session)
        if format:
            reply = await self._switch_format(session, format, request, emit)
            if reply:
                return reply
        raise failure

    async def _switch_format(
        self,
        previous: ModelSession,
        format: FormatName,
        request: Request,
        emit: EmitCallback | None,
    ) -> Reply | None:
        """Repeat `request` in `format` and keep that format. Return None if it is rejected too."""
        endpoint = previous.endpoint
        session = self._get_session()
        if session.format != format:  # Otherwise a concurrent request has already switched.
            session = self._create_session(endpoint, format)
        exchange = Exchange(session, request, emit)
        try:
            reply = await exchange.run()
        except ModelError as error:
            if _is_missing_path(error) or self._select_other_format(error, session):
                return None
            raise explain_error(error, endpoint, self._options, exchange.failure_count) from None
        self._session = session
        if previous.format == "ollama":
            session.warn_once(_OLLAMA_V1_WARNING, emit)
        return reply

    def _select_other_format(self, error: ModelError, session: ModelSession) -> FormatName | None:
        """Return the format to try next, if `error` rejects the format of `session`."""
        if error.kind not in ("invalid", "no_tools"):
            return None
        message = str(error).lower()
        options = self._options
        if session.format == "chat":
            return "responses" if is_responses_required(error) else None
        # Gateways, Azure's older paths and some of its models have only Chat Completions.
        if options.provider not in ("openai", "azure", "ollama") or session.endpoint.is_official:
            return None
        field = re.search(r"(?:unknown|unsupported) parameter: '(\w+)'", message)
        is_chat_field = field and field[1] in options.extra_body
        is_rejected = _is_missing_path(error) or re.search(_RESPONSES_UNSUPPORTED, message)
        return "chat" if is_rejected or is_chat_field else None

    async def get_context_window(self) -> int:
        context_window = await self._get_full_context_window()
        default_tokens = min(_RESERVED_OUTPUT_TOKENS, context_window // 8)
        reserved_tokens = self._options.max_output_tokens or default_tokens
        return context_window - min(reserved_tokens, context_window // 2)

    async def estimate_cost(self, usage: Usage) -> float | None:
        endpoint = self._resolver.resolve_endpoint()
        return await pricing.compute_cost(endpoint, self._options.name, usage)

    async def check(self) -> str | None:
        endpoint = self._resolver.resolve_endpoint()
        try:
            return await catalog.check_model(endpoint, self._options)
        except ModelError as error:
            raise explain_error(error, endpoint, self._options) from None

    def render(self, request: Request, encoding: RequestEncoding) -> bytes:
        options = self._options
        provider_config, address = self._resolver.resolve_provider()
        default_format = FORMAT_PROVIDERS.get(options.provider, provider_config.format)
        format = cast(FormatName, encoding.format) or default_format
        encoder = self._create_encoder(format, provider_config, address)
        encoder.set_quirks(encoder.quirks.union(encoding.quirks))
        if encoding.context_window:
            encoder.options = replace(options, context_window=encoding.context_window)
        return encoder.encode_body(
            FileFilter(request, options.spec, False).filter_request(request),
            encoding.is_streamed if options.stream is None else options.stream,
            encoding.max_output_tokens or encoder.get_max_output_tokens(),
        )

    def _get_session(self) -> ModelSession:
        endpoint = self._resolver.resolve_endpoint()
        if not self._session or self._session.endpoint is not endpoint:
            self._session = self._create_session(endpoint, endpoint.format)
        return self._session

    def _create_session(self, endpoint: Endpoint, format: FormatName) -> ModelSession:
        encoder = self._create_encoder(format, endpoint.provider_config, endpoint.address)
        return ModelSession(endpoint, format, encoder)

    def _create_encoder(
        self, name: FormatName, provider_config: ProviderConfig, address: str
    ) -> RequestEncoder:
        module_name = f"openai_{name}" if name in ("chat", "responses") else name
        module = import_module(f"outlast.models.formats.{module_name}")
        encoder_class: type[RequestEncoder] = module.ENCODER_CLASS
        return encoder_class(self._options, provider_config, strip_credentials(address).rstrip("/"))

    async def _get_full_context_window(self) -> int:
        options = self._options
        if options.context_window:
            return options.context_window
        if options.provider in discovery.WINDOW_READERS and self._server_context_window is None:
            self._server_context_window = await discovery.fetch_context_window(
                self._resolver, options
            )
        return self._server_context_window or get_default_context_window(options.name)


def _is_missing_path(error: ModelError) -> bool:
    names_model = isinstance(error, UnknownModelError) or "model" in str(error).lower()
    return error.status in (404, 405) and not names_model
