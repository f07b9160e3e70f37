"""The `worker` command: drives runs, timers and schedules, on one machine or for Temporal."""

import asyncio
import signal
from collections.abc import Callable

from outlast.cli.log_formatting import configure_log_redaction
from outlast.cli.options import DEFAULT_ASSISTANT_OPTIONS, AssistantOptions
from outlast.cli.output import print_status
from outlast.cli.process_tuning import limit_heap_growth
from outlast.cli.resolution import format_targets, resolve_targets
from outlast.core.errors import UsageError
from outlast.journal import open_journal, resolve_location
from outlast.runtime.engine import Engine
from outlast.runtime.serving import Targets, drain_engine, start_serving
from outlast.system.extras import require_extra
from outlast.system.settings import get_setting


def run_worker(
    *,
    agent: list[str] | None = None,
    temporal: str | None = None,
    concurrency: int = 100,
    grace: float = 25,
    assistant: AssistantOptions = DEFAULT_ASSISTANT_OPTIONS,
) -> None:
    """Resume interrupted runs, and fire timers and schedules, alone or in a Temporal cluster.

    Args:
        agent: An agent or a workflow to serve, as file.py:name, with the schedules of its file.
            Repeat it for several. In a cluster, the default is the assistant.
        temporal: Temporal's HOST:PORT. The default is OUTLAST_TEMPORAL.
        concurrency: The maximum number of concurrent runs of each agent.
        grace: After SIGTERM or Ctrl-C, the seconds that running tools get to finish.
    """
    address = temporal or get_setting("OUTLAST_TEMPORAL")
    if not (address or agent):
        raise UsageError(
            "Pass what to serve as --agent file.py:name. For a cluster, pass the server as "
            "--temporal HOST:PORT, or set OUTLAST_TEMPORAL."
        )
    if concurrency < 1:
        raise UsageError(f"--concurrency must be 1 or more, got {concurrency}.")
    if not 0 <= grace <= 86_400:
        raise UsageError(f"--grace must be from 0 to 86400 seconds, got {grace:g}.")
    limit_heap_growth()
    location = resolve_location()
    targets = Targets.collect(resolve_targets(agent, assistant))
    configure_log_redaction("%(asctime)s %(message)s")
    if address:
        asyncio.run(_serve_cluster(location, address, targets, concurrency, grace))
    else:
        asyncio.run(_serve_locally(location, targets, concurrency, grace))


async def _serve_locally(
    location: str, targets: Targets, concurrency: int, grace_seconds: float
) -> None:
    engine = Engine(await open_journal(location))
    try:
        stopping = asyncio.Event()
        _install_signal_handlers(stopping.set)
        await start_serving(engine, targets, "", concurrency=concurrency)
        print_status(f"Serving {format_targets(targets)} on {engine.journal.name}.")
        await stopping.wait()
        await drain_engine(engine, grace_seconds)
    finally:
        await engine.close(wait=False)


async def _serve_cluster(
    location: str, address: str, targets: Targets, concurrency: int, grace_seconds: float
) -> None:
    with require_extra("cluster"):
        from outlast.runtime.temporal.client import Cluster
        from outlast.runtime.temporal.worker import Worker

    journal = await open_journal(location)
    try:
        cluster = await Cluster.connect(journal, address)
        worker = Worker(cluster, targets, concurrency, grace_seconds)
        _install_signal_handlers(worker.stop)
        names = format_targets(targets)
        print_status(
            f"Serving {names} from {address} ({cluster.client.namespace}), on {journal.name}."
        )
        await worker.run()
    finally:
        await journal.close()


def _install_signal_handlers(stop: Callable[[], None]) -> None:
    """Call `stop` on the first SIGINT or SIGTERM. A second signal kills the process."""
    loop = asyncio.get_running_loop()
    signals = (signal.SIGINT, signal.SIGTERM)

    def start_draining(*_: object) -> None:
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)
        loop.call_soon_threadsafe(stop)
        loop.call_soon_threadsafe(print_status, "Handing the runs over, as their tools finish.")

    for signal_number in signals:
        signal.signal(signal_number, start_draining)
