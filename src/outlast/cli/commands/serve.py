"""The `serve` command, which is also the default command."""

import asyncio
from typing import Annotated

from cyclopts import Parameter

from outlast.cli.options import DEFAULT_ASSISTANT_OPTIONS, AssistantOptions, ModelOption
from outlast.cli.process_tuning import limit_heap_growth
from outlast.cli.resolution import create_models, format_targets, resolve_targets
from outlast.server import create_app, launch


def run_server(
    *,
    host: Annotated[str, Parameter(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int | None, Parameter(help="The default is 8000, or the next free one.")
    ] = None,
    agent: Annotated[
        list[str] | None,
        Parameter(
            help="Your own agent or workflow, as file.py:name, in place of the assistant. "
            "The schedules of its file run too. Repeat it for several."
        ),
    ] = None,
    model: ModelOption = None,
    assistant: AssistantOptions = DEFAULT_ASSISTANT_OPTIONS,
    temporal: Annotated[
        str | None, Parameter(help="Submit runs to the workers of this Temporal server, HOST:PORT.")
    ] = None,
    open: Annotated[bool, Parameter(help="Open the chat in a browser.")] = False,
) -> None:
    """Serve the web chat, the dashboard and the HTTP API."""
    limit_heap_growth()
    targets = resolve_targets(agent, assistant)
    app = create_app(targets, model=create_models(model), temporal=temporal, names=[host])

    def print_url(url: str) -> None:
        names = format_targets(app.state.service.targets)
        print(f"Outlast serves {names} at\n\n  {url}\n")
        print("Whoever has that link can run commands here. Ctrl-C stops the server.", flush=True)

    with launch.create_listener(host, port) as listener:
        asyncio.run(launch.run_server(app, listener, print_url, open))
