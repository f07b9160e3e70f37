"""The server's periodic work: closing idle tools, and marking the runs that it owns."""

import asyncio
import time

from outlast.core.run_state import RunState
from outlast.runtime.recovery import log_errors
from outlast.runtime.runtime import AsyncRuntime
from outlast.tools.workspaces.servers import list_app_ports

SERVER_OWNER = "server"
_IDLE_TIMEOUT_SECONDS = 1800
_IDLE_CHECK_INTERVAL_SECONDS = 60


class MaintenanceLoop:
    def __init__(self, runtime: AsyncRuntime) -> None:
        self._runtime = runtime

    async def run_forever(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_CHECK_INTERVAL_SECONDS)
            for run_id in list(self._runtime.get_resource_holder_ids()):
                with log_errors(f"The tools of run {run_id} can't be closed"):
                    await self._close_if_idle(run_id)

    async def take_ownership(self, run_id: str) -> None:
        """Mark a script's run that this server now drives, so that the server recovers it too."""
        if self._runtime.has_active_task(run_id):
            run = await self._runtime.get(run_id)
            if not is_owned_by_server(await run.state()):
                await run.note("host", SERVER_OWNER)

    async def _close_if_idle(self, run_id: str) -> None:
        """Close an idle run's shells and browsers, unless it has a background process."""
        run = await self._runtime.get(run_id)
        if time.time() - (await run.info()).updated <= _IDLE_TIMEOUT_SECONDS:
            return
        # A server that was started with `&` leaves no note.
        ports = await list_app_ports(run_id, (await self._runtime.get_journal()).private_paths)
        has_background_process = ports or (await run.state()).notes.get("background")
        if not has_background_process and not self._runtime.has_active_task(run_id):
            await run.close()


def is_owned_by_server(state: RunState) -> bool:
    return SERVER_OWNER in (state.started.origin.host, state.notes.get("host"))
