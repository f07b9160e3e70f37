"""An application with a tracer provider of its own gets a run's spans inside its own."""

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlast import Agent


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


exporter, provider = InMemorySpanExporter(), TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

with trace.get_tracer("shop").start_as_current_span("request"):
    Agent(name="adder", tools=[add]).run("What is 2 + 3?")

spans = {span.context.span_id: span for span in exporter.get_finished_spans()}
for span in spans.values():
    if span.parent:
        print(f"{span.name}, in {spans[span.parent.span_id].name}")
