"""The `response_time` tool, which times a request over new connections."""

from collections import defaultdict
from time import perf_counter
from typing import Any

lazy import aiohttp

from outlast.core.text import truncate_to_line
from outlast.core.tool import tool
from outlast.net.upstream_proxy import select_upstream_proxy
from outlast.tools.web.fetch import fetch, format_status_line, parse_web_url


class _RequestTimer:
    def __init__(self) -> None:
        self.timestamps_ms: dict[str, list[float]] = defaultdict(list)
        self.trace = aiohttp.TraceConfig()
        for phase in ("request", "dns_resolvehost", "connection_create"):
            self._add_hook(f"{phase}_start")
            self._add_hook(f"{phase}_end")

    def _add_hook(self, event_name: str) -> None:
        async def record_time(*_: Any) -> None:
            self.timestamps_ms[event_name].append(perf_counter() * 1000)

        getattr(self.trace, f"on_{event_name}").append(record_time)

    def get_duration_ms(self, phase: str) -> float:
        return sum(self.timestamps_ms[f"{phase}_end"]) - sum(self.timestamps_ms[f"{phase}_start"])


@tool(on_crash="retry")
async def response_time(url: str) -> str:
    """Measure how fast a website responds. Takes a URL or a domain."""
    timer = _RequestTimer()
    response = await fetch(parse_web_url(url), traces=[timer.trace])
    start_ms, *redirects = timer.timestamps_ms["request_start"]
    total_ms = perf_counter() * 1000 - start_ms
    dns_ms = timer.get_duration_ms("dns_resolvehost")
    connect_ms = timer.get_duration_ms("connection_create") - dns_ms
    notes = [format_status_line(response.status), f"{len(response.body):,} bytes"]
    if redirects:
        noun = "redirects" if len(redirects) > 1 else "redirect"
        notes.append(f"after {len(redirects)} {noun}")
    if select_upstream_proxy(response.url):
        notes.append("through a proxy")
    return (
        f"{truncate_to_line(str(response.url.with_user(None)), 200)} "
        f"responded in {total_ms:.0f} ms in total "
        f"({', '.join(notes)}). DNS {dns_ms:.1f} ms, connect {connect_ms:.1f} ms, "
        f"first byte after {timer.timestamps_ms['request_end'][-1] - start_ms:.1f} ms."
    )
