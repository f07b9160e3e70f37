"""The embedded model: open weights on this machine, with no API key and no server to set up."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from msgspec.structs import replace

from outlast.core.messages import Json, Reply, Request
from outlast.core.model import EmitCallback, LanguageModel
from outlast.models.config import EMBEDDED_PROVIDER
from outlast.models.embedded.progress import ProgressReporter
from outlast.models.embedded.weights import (
    ModelSource,
    describe_model,
    find_local_model,
    prepare_model,
    read_trained_context_size,
    resolve_gguf_path,
)
from outlast.system.threads import run_in_thread
lazy from outlast.models.embedded.completion import CompletionSession
lazy from outlast.models.embedded.server import LlamaServer, get_shared_server, require_llama_cpp

__all__ = ["EmbeddedModel", "describe_model", "resolve_gguf_path"]

# The default limit, since the whole KV cache is held in memory.
_MAX_DEFAULT_CONTEXT_TOKENS = 32_768
_ASSUMED_CONTEXT_TOKENS = 8192  # for a model that has not been downloaded yet
_DEFAULT_MAX_OUTPUT_TOKENS = 4096
_RESERVED_OUTPUT_TOKENS = 1024


class EmbeddedModel(LanguageModel):
    """`name` is "" for the default model, ORG/REPO[:QUANT], or the path of a file or directory.

    With `native=False` it generates plain text, for the ReAct adapter to parse.
    """

    def __init__(
        self,
        name: str = "",
        *,
        context_window: int | None = None,
        temperature: float | None = None,
        max_output_tokens: int | None = None,
        native: bool = True,
    ) -> None:
        self.name = name
        self.spec = f"{EMBEDDED_PROVIDER}/{name}" if name else EMBEDDED_PROVIDER
        self._context_window = context_window
        self._max_output_tokens = max_output_tokens
        self._sampling: Json = {"n_predict": max_output_tokens or _DEFAULT_MAX_OUTPUT_TOKENS}
        if temperature is not None:
            self._sampling["temperature"] = temperature
        if not native:  # stop before the model hallucinates a tool result
            self._sampling["stop"] = ["\nObservation:", "\nAction_Response:"]
        self._loaded: tuple[ModelSource, LlamaServer] | None = None

    async def get_context_window(self) -> int:
        context_size = (
            self._loaded[1].context_size
            if self._loaded
            else await run_in_thread(self._get_context_size)
        )
        return context_size - min(
            self._max_output_tokens or _RESERVED_OUTPUT_TOKENS, context_size // 4
        )

    def _get_context_size(self, name: str | None = None) -> int:
        trained_size = read_trained_context_size(name or self.name)
        requested_size = self._context_window or (
            _MAX_DEFAULT_CONTEXT_TOKENS if trained_size else _ASSUMED_CONTEXT_TOKENS
        )
        return min(requested_size, trained_size or requested_size)

    async def complete(self, request: Request, emit: EmitCallback | None = None) -> Reply:
        async with self._open_session(emit) as (source, server, session):
            if not request.run_id:  # its state must not be saved for the previous run
                server.set_cache_directory(None)
            reply = await session.generate_reply(request)
        return replace(reply, model=f"local/{source.name}")

    async def warm_up(self, request: Request | None, emit: EmitCallback | None = None) -> None:
        # A download takes gigabytes, and the user may yet select another model.
        if await run_in_thread(find_local_model, self.name):
            async with self._open_session(emit) as (_, _, session):
                if request:
                    await session.warm_up(request)

    @asynccontextmanager
    async def _open_session(
        self, emit: EmitCallback | None
    ) -> AsyncIterator[tuple[ModelSource, LlamaServer, CompletionSession]]:
        """Load the model and wait for its slot, reporting the progress of the work ahead."""
        report_progress = ProgressReporter(emit)
        async with AsyncExitStack() as stack:
            with report_progress.subscribe_to(self.name):
                if not self._loaded or not self._loaded[1].is_alive():
                    self._loaded = await run_in_thread(self._load_model, report_progress)
                source, server = self._loaded
                client = await stack.enter_async_context(server.acquire_slot(report_progress))
            session = CompletionSession(server, client, self._sampling, emit, report_progress)
            with report_progress.publish_to(self.name):
                yield source, server, session

    def _load_model(self, report_progress: ProgressReporter) -> tuple[ModelSource, LlamaServer]:
        require_llama_cpp()  # fail before downloading gigabytes of weights
        source = prepare_model(self.name, report_progress)
        context_size = self._get_context_size(str(source.file))
        return source, get_shared_server(source.file, context_size, source.sampling)
