"""The `Model` class, which selects an implementation from a model spec."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Never, cast
lazy from difflib import get_close_matches

from msgspec import to_builtins
from msgspec.structs import replace

from outlast.core.errors import ModelError, UsageError
from outlast.core.events import Notice, RequestEncoding
from outlast.core.files import File
from outlast.core.messages import Json, Reply, Request, Usage, UserTurn
from outlast.core.model import EmitCallback, LanguageModel
from outlast.core.tool import Tool, tool
from outlast.models.config import EMBEDDED_PROVIDER, Options, Protocol, parse_options
from outlast.models.files import (
    UnreadPdfError,
    prepare_files,
    read_unread_pdfs,
    shorten_earlier_pdfs,
)
from outlast.models.providers import PROVIDERS
from outlast.system.extras import get_install_command, is_installed
from outlast.system.imports import import_without_collection
from outlast.system.settings import get_setting
lazy from outlast.models.chat_completions import build_chat_request
lazy from outlast.models.embedded.model import EmbeddedModel
lazy from outlast.models.react.model import ReAct
lazy from outlast.models.remote.model import RemoteModel

log = logging.getLogger(__name__)


def is_embedded_spec(spec: str) -> bool:
    """Return True if `spec` names a model that Outlast runs itself."""
    return spec.strip().partition("/")[0] == EMBEDDED_PROVIDER


class Model(LanguageModel):
    """A language model. Constructing one does no I/O and needs no API key.

    Args:
        spec: `provider/name`, split at the first slash, or `local` for the embedded model.
        base_url: The provider's URL, with its version segment (`.../v1`).
        api_key: The API key. The default is the provider's standard environment variable.
        api_key_env: Another variable to read the key from, or "" to read none.
        headers: Additional headers for every request.
        protocol: "native" tool calling, "react" (JSON actions) or "react-line".
        stream: Whether to request a stream. The default streams if there may be a listener.
        retries: The maximum number of retries after transient errors. The default is 12.
        timeout: The read timeout in seconds. The default is 900, or 300 once output has begun.
        context_window: The context window in tokens, if it differs from the built-in default.
        temperature: Sent only if set.
        max_output_tokens: Sent only if set, or if the provider requires a limit.
        extra_body: Provider-specific request fields. None as a value removes a field.
        replay_reasoning: False omits earlier reasoning text from Chat Completions requests.
        helicone: Whether to send requests through Helicone. The default is OUTLAST_HELICONE.
        max_concurrency: The maximum number of this model's requests in flight in the process.
        requests_per_minute: The maximum rate of those requests, which are evenly spaced.
    """

    def __init__(
        self,
        spec: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        api_key_env: str | None = None,
        headers: Mapping[str, str] | None = None,
        protocol: Protocol = "native",
        stream: bool | None = None,
        retries: int | None = None,
        timeout: float | None = None,
        context_window: int | None = None,
        temperature: float | None = None,
        max_output_tokens: int | None = None,
        extra_body: Json | None = None,
        replay_reasoning: bool = True,
        helicone: bool | None = None,
        max_concurrency: int | None = None,
        requests_per_minute: float | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            raise _build_unknown_setting_error(min(unknown))
        self._options = parse_options(
            spec=spec,
            base_url=base_url,
            api_key=api_key,
            api_key_env=api_key_env,
            headers=dict(headers or {}),
            protocol=protocol,
            stream=stream,
            retries=retries,
            timeout=timeout,
            context_window=context_window,
            temperature=temperature,
            max_output_tokens=max_output_tokens,
            extra_body=extra_body,
            replay_reasoning=replay_reasoning,
            helicone=helicone,
            max_concurrency=max_concurrency,
            requests_per_minute=requests_per_minute,
        )
        self.spec = self._options.spec

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self.settings().items()]
        return f"Model({', '.join(settings).removeprefix('spec=')})"

    async def ask(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        tools: Sequence[Tool | Callable[..., Any]] = (),
        *,
        instructions: str = "",
        files: Sequence[File] = (),
        images: Sequence[File] = (),
    ) -> Reply:
        """Send one request and return the reply. `tools` are offered but never executed.

        `prompt` is a user's message, or a list of Chat Completions messages.
        """
        specs = [(item if isinstance(item, Tool) else tool(item)).spec for item in tools]
        if isinstance(prompt, str):
            text, files, _ = await prepare_files(prompt, images, files)
            return await self.complete(Request([UserTurn(text, files)], instructions, specs))
        if images or files:
            raise UsageError("With a list of messages, put each file in its message's content.")
        return await self.complete(await build_chat_request(prompt, instructions, specs))

    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        request = self._merge_builtin_tools(request)
        # Both errors are rare, so no other request pays for a scan of its turns.
        try:
            return await self._complete_with_protocol(request, emit)
        except UnreadPdfError:
            await read_unread_pdfs(request.turns)
            return await self.complete(request, emit)
        except ModelError as error:
            if error.kind != "overflow":
                raise
            turns = shorten_earlier_pdfs(request.turns, await self.get_context_window())
            if turns is None:
                raise
        notice = f"Only the start of the earlier PDFs fits the context window of {self.spec}."
        log.warning(notice)
        if emit:
            emit(Notice(notice))
        return await self.complete(replace(request, turns=turns), emit)

    async def _complete_with_protocol(self, request: Request, emit: EmitCallback | None) -> Reply:
        adapter = self._protocol_adapter
        try:
            return await adapter.complete(request, emit)
        except ModelError as error:
            if error.kind != "no_tools" or adapter is not self._inner or not request.tools:
                raise
        notice = f"{self.spec} does not support tools, so they are offered as text (ReAct)."
        log.info(notice)
        if emit:
            emit(Notice(notice))
        react = self._create_react_adapter("react")
        reply = await react.complete(request, emit)
        self._protocol_adapter = react
        return reply

    def _merge_builtin_tools(self, request: Request) -> Request:
        # An unneeded tool distracts a small model, which has no signatures to invalidate.
        is_unneeded = (
            self._options.provider == EMBEDDED_PROVIDER and not request.has_truncated_output
        )
        if is_unneeded or not request.builtin_tools:
            return request
        return replace(request, tools=[*request.tools, *request.builtin_tools], builtin_tools=())

    async def warm_up(self, request: Request | None, emit: EmitCallback | None = None) -> None:
        await self._protocol_adapter.warm_up(request, emit)

    async def get_context_window(self) -> int:
        return await self._protocol_adapter.get_context_window()

    async def estimate_cost(self, usage: Usage) -> float | None:
        return await self._inner.estimate_cost(usage)

    async def check(self) -> str | None:
        """Raise `ModelError` unless the provider is reachable and serves the model.

        Return a warning if the provider has deprecated the model. No tokens are spent.
        """
        if self._options.provider != EMBEDDED_PROVIDER:
            return await cast("RemoteModel", self._inner).check()
        if not is_installed("local"):
            raise ModelError(
                f"The embedded model requires an extra: {get_install_command('local')}"
            )
        return None

    def render(self, request: Request, encoding: RequestEncoding | None = None) -> bytes | None:
        """Return the JSON body for `request` without I/O, or None for an embedded model.

        `encoding` is that of a recorded request. The default is a streamed one.
        """
        if self._options.provider == EMBEDDED_PROVIDER:
            return None
        encoding = encoding or RequestEncoding(is_streamed=True)
        protocol = self._options.protocol if encoding.protocol == "native" else encoding.protocol
        request = self._merge_builtin_tools(request)
        try:
            if protocol != "native":
                request = ReAct(self._inner, protocol).convert_request(request)
            return cast("RemoteModel", self._inner).render(request, encoding)
        except UnreadPdfError:
            return None

    def settings(self) -> Json:
        return self._options.to_public_json()

    @property
    def has_private_settings(self) -> bool:
        """Whether `settings()` omits a credential that the provider's variable does not hold."""
        options = self._options
        provider = None if options.base_url else PROVIDERS.get(options.provider)
        if (
            provider
            and options.api_key_env is None
            and options.api_key == get_setting(*provider.key_variables)
        ):
            options = replace(options, api_key=None)
        return bool(to_builtins(options) != self.settings())

    @cached_property
    def _protocol_adapter(self) -> LanguageModel:
        protocol = self._options.protocol
        return self._inner if protocol == "native" else self._create_react_adapter(protocol)

    def _create_react_adapter(self, protocol: Literal["react", "react-line"]) -> LanguageModel:
        return ReAct(self._inner, protocol)

    @cached_property
    def _inner(self) -> LanguageModel:
        options = self._options
        if options.provider != EMBEDDED_PROVIDER:
            import_without_collection("outlast.models.remote.model")  # It imports aiohttp.
            return RemoteModel(options)
        return EmbeddedModel(
            options.name,
            context_window=options.context_window,
            temperature=options.temperature,
            max_output_tokens=options.max_output_tokens,
            native=options.protocol == "native",
        )


def _build_unknown_setting_error(name: str) -> UsageError:
    matches = get_close_matches(name, Options.__struct_fields__, 1, cutoff=0.7)
    suggestion = f" Did you mean {matches[0]}?" if matches else ""
    return UsageError(
        f"Model has no setting '{name}'.{suggestion} A provider-specific request field belongs in "
        f"extra_body, as in Model(spec, extra_body={{'{name}': ...}})."
    )
