"""Selection of the OpenTelemetry tracer provider. Nothing is imported unless one is configured."""

import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from importlib import import_module

lazy from opentelemetry.trace import TracerProvider

from outlast.core.errors import UsageError
from outlast.runtime.run_log import RunLog
from outlast.system import forks
from outlast.system.extras import require_extra
from outlast.system.threads import run_in_thread
lazy from outlast.runtime.tracing.spans import record_spans

logger = logging.getLogger(__name__)

_provider_lock = forks.create_lock()


@asynccontextmanager
async def trace_run(log: RunLog) -> AsyncIterator[None]:
    """Record the events of one drive as spans, if tracing is configured."""
    if provider := await _find_provider():
        async with record_spans(provider.get_tracer("outlast"), log):
            yield
    else:
        yield


async def _find_provider() -> TracerProvider | None:
    """Return the application's provider, or one for the configured OTLP endpoint, or None."""
    # While the module is still being imported, it lacks this function and no provider can have been
    # set.
    if get_provider := getattr(sys.modules.get("opentelemetry.trace"), "get_tracer_provider", None):
        provider: TracerProvider = get_provider()
        if type(provider).__name__ != "ProxyTracerProvider":
            return None if _is_disabled() or "NoOp" in type(provider).__name__ else provider
    endpoint = _get_otlp_setting("ENDPOINT")
    if not endpoint or _is_disabled():
        return None
    if "otlp" not in (os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"):
        return None

    def create_provider_once() -> TracerProvider | None:
        with _provider_lock:
            return _create_exporting_provider(endpoint, _get_otlp_setting("PROTOCOL"))

    return await run_in_thread(create_provider_once)


def _get_otlp_setting(name: str) -> str:
    get_variable = os.environ.get
    return get_variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or get_variable(
        f"OTEL_EXPORTER_OTLP_{name}", ""
    )


def _is_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"


@cache
def _create_exporting_provider(_endpoint: str, protocol: str) -> TracerProvider | None:
    """Return a provider that reads the other OTEL_ variables, and flushes when Python exits."""
    transport = "grpc" if protocol == "grpc" else "http"
    try:
        with require_extra("otel"):
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        exporter = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(exporter.OTLPSpanExporter()))
        return provider
    except ModuleNotFoundError:
        error_message = f"Install opentelemetry-exporter-otlp-proto-{transport}."
    except (UsageError, ValueError) as error:
        error_message = str(error)
    # The variables may be intended for another program, so an error must not fail the run.
    logger.warning("An OTLP endpoint is set, but no spans can be sent. %s", error_message)
    return None
