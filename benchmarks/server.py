"""The server and its pages: python benchmarks/server.py [start token list overview long watchers]

A number among the arguments replaces the 100,000 runs of `list` and `overview`.
It needs Chromium, and Linux for the memory figure. The agents below are served from this file.
"""

import asyncio
import json
import os
import random
import re
import sys
import time
from contextlib import asynccontextmanager
from functools import reduce
from pathlib import Path
from statistics import median, quantiles

from msgspec.structs import replace
from serving import start_server, use_temporary_home

from outlast import Agent, AsyncRuntime
from outlast.core import events as e
from outlast.core.messages import Reply, ToolCall, Usage
from outlast.core.run_info import RunInfo, update_run_info
from outlast.journal import codec
from outlast.testing import ScriptedModel

RUNS = next((int(argument) for argument in sys.argv[1:] if argument.isdigit()), 100_000)
STEPS, WATCHERS, TOKENS = 2000, 500, 200


class TimestampModel(ScriptedModel):
    """Each token of a text is the time at which it arrived."""

    async def complete(self, request, emit=None):
        reply, text = await super().complete(request), ""
        await asyncio.sleep(1)  # for the watcher to come
        for _ in range(int(reply.text or 0)):
            await asyncio.sleep(0.02)
            emit(e.TextDelta(token := f"t{time.time() * 1000:.0f} "))
            text += token
        return replace(reply, text=text)


def look_up(n: int) -> str:
    """Look a number up."""
    return f"Entry {n}. " * 40


streamer = Agent("streamer", TimestampModel(str(TOKENS)))
worker = Agent("worker", TimestampModel(*[ToolCall("look_up", {"n": 1})] * 4, "50"), [look_up])


@asynccontextmanager
async def open_page(link):
    from playwright.async_api import async_playwright

    from outlast.tools.web.chromium import find_chromium

    async with async_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = await playwright.chromium.launch(executable_path=find_chromium(), args=flags)
        page = await browser.new_page()
        await page.goto(link)
        await page.locator(".composer").wait_for()
        yield page


async def measure_get(session, path):
    start_time = time.perf_counter()
    answer = await (await session.get(path)).json()
    return answer, (time.perf_counter() - start_time) * 1000


def get_peak_memory_mb(pid):
    status = Path(f"/proc/{pid}/status")
    return (
        int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) // 1024 if status.exists() else "?"
    )


def get_cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def format_distribution(values):
    return f"median {median(values):.0f} ms, 95% within {quantiles(values, n=20)[-1]:.0f} ms"


async def start():
    times = []
    for _ in range(5):
        start_time = time.perf_counter()
        async with start_server() as (session, _, _):
            await measure_get(session, "/api/runs")
            times.append(time.perf_counter() - start_time)
    print(f"From launch to the first answer, with the assistant: median {median(times):.2f} s")


WATCH_TOKENS = """total => new Promise((resolve) => {
  const delays = [];
  new MutationObserver(() => {
    const tokens = document.querySelector(".thread")?.textContent.match(/t\\d{13}/g) ?? [];
    for (const token of tokens.slice(delays.length)) delays.push(Date.now() - token.slice(1));
    if (delays.length >= total) resolve(delays);
  }).observe(document.body, { subtree: true, childList: true });
})"""


async def token():
    async with start_server(f"{__file__}:streamer") as (_, link, _), open_page(link) as page:
        await page.get_by_label("Message", exact=True).fill("Go")
        await page.keyboard.press("Enter")
        delays = await page.evaluate(WATCH_TOKENS, TOKENS)
        print(f"From a token's arrival to the page: {format_distribution(delays)}")


async def write_runs(count, steps):
    """Straight into the journal, over the past 89 days."""
    generator = random.Random(1)
    words = re.findall(r"[a-z]{3,}", Path(json.__file__).read_text())
    async with AsyncRuntime() as runtime:
        journal = (await runtime.engine()).journal
        for number in range(count):
            agent, model = (
                f"agent-{generator.randrange(6)}",
                f"openai/model-{generator.randrange(4)}",
            )
            usage = Usage(generator.randrange(9000), 200, cost=0.002)
            prompt = " ".join(generator.choices(words, k=generator.randrange(5, 60)))
            events = [e.RunStarted(agent, prompt), e.AgentSet(e.Setup(agent, [{"spec": model}]))]
            for step in range(steps - 1):
                call = ToolCall(f"tool_{generator.randrange(10)}", {"n": step})
                events.append(
                    e.ModelReplied(Reply("", [call], usage, model=model), len(events), 0.5)
                )
                events.append(e.ToolStarted(call.call_id, call.name))
                events.append(e.ToolFinished(call.call_id, call.name, look_up(step)))
            events.append(e.ModelReplied(Reply("Done.", [], usage, model=model), len(events), 0.5))
            events.append(e.RunFinished("failed" if generator.random() < 0.03 else "completed"))
            at = time.time() - 89 * 86400 * (count - number) / count
            events = [
                replace(event, seq=seq, at=at + seq / 2) for seq, event in enumerate(events, 1)
            ]
            info = reduce(update_run_info, events, RunInfo(f"run-{number}"))
            await journal.append(None, info, 1, list(map(codec.encode, events)))
            await asyncio.sleep(0)


async def measure_lists():
    await write_runs(RUNS, 2)
    async with start_server(f"{__file__}:worker") as (session, _, pid):
        run_list, elapsed_ms = await measure_get(session, "/api/runs")
        print(f"With {run_list['total']:,} runs; the first list after launch: {elapsed_ms:.0f} ms")
        times = [(await measure_get(session, "/api/runs"))[1] for _ in range(20)]
        print(f"  with no page open: {format_distribution(times)}")
        page = await session.ws_connect("/ws")
        await page.send_json({"type": "watch_runs"})
        await page.receive()
        while (await measure_get(session, "/api/overview?days=90"))[0]["uncounted"]:
            await asyncio.sleep(0.2)
        _, elapsed_ms = await measure_get(session, "/api/runs?q=absent!")
        print(f"  the first search ever: {elapsed_ms:.0f} ms")
        searches = [
            "",
            "offset=90000",
            "status=failed&agent=agent-1",
            "q=object+string",
            "q=absent!",
        ]
        for path in [
            *(f"runs?{query}" for query in searches),
            "overview",
            "overview?by=tool&days=90",
        ]:
            times = [(await measure_get(session, f"/api/{path}"))[1] for _ in range(20)]
            print(f"  /api/{path}: {format_distribution(times)}")
        print(f"  peak memory: {get_peak_memory_mb(pid)} MB")
    async with start_server(f"{__file__}:worker") as (session, _, _):
        _, elapsed_ms = await measure_get(session, "/api/runs?q=absent!")
        print(f"  a search immediately after the next launch: {elapsed_ms:.0f} ms")


async def measure_first_overview():
    """Time the overview from the launch of a server that has never seen the journal."""
    await write_runs(RUNS, 2)
    async with start_server(f"{__file__}:worker") as (session, _, pid):
        await measure_get(session, "/api/config")
        start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds(pid)
        path = "/api/overview?days=90&timezone=Asia/Kolkata"
        while (overview := (await measure_get(session, path))[0])["uncounted"]:
            await asyncio.sleep(0.1)  # as the page does
        print(
            f"The first 90-day overview of {overview['total']['count']:,} runs: "
            f"{time.perf_counter() - start_time:.2f} s, "
            f"with {get_cpu_seconds(pid) - start_cpu_seconds:.2f} s of the server's CPU time"
        )
        print(f"  peak memory: {get_peak_memory_mb(pid)} MB")


OPEN = """async ([place, selector]) => {
  const began = performance.now();
  location.hash = place;
  while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
  return performance.now() - began;
}"""
SCROLL = """async () => {
  const frames = [];
  for (let last = await new Promise(requestAnimationFrame); frames.length < 200; ) {
    document.querySelector(".canvas").scrollTop += 120;
    const now = await new Promise(requestAnimationFrame);
    frames.push(now - last);
    last = now;
  }
  return frames;
}"""


async def long():
    await write_runs(1, STEPS)
    async with start_server(f"{__file__}:worker") as (_, link, _), open_page(link) as page:
        elapsed_ms = await page.evaluate(OPEN, ["#/runs/run-0", ".node"])
        print(f"A run of {STEPS:,} steps: the graph opens in {elapsed_ms:.0f} ms")
        print(f"  a frame while it scrolls: {format_distribution(await page.evaluate(SCROLL))}")
        await page.evaluate(OPEN, ["#/", ".welcome"])
        elapsed_ms = await page.evaluate(OPEN, ["#/chat/run-0", ".scroller:first-child .card"])
        print(f"  the chat opens in {elapsed_ms:.0f} ms")


async def watchers():
    async def watch(session, id):
        """Whether each stored event came once and in order, and the tokens made the answer."""
        events = []
        async with session.ws_connect("/ws") as socket:
            await socket.send_json({"type": "start", "prompt": "Go", "id": id})
            await socket.send_json({"type": "watch", "run": id})
            while not (message := await socket.receive_json()).get("at_rest"):
                events += message.get("events", ())
        text = "".join(event["text"] for event in events if event["type"] == "text_delta")
        stored = [event["seq"] for event in events if event["type"] != "text_delta"]
        info = message["info"]
        return stored == list(range(1, info["seq"] + 1)) and text == info["output"], len(events)

    async with start_server(f"{__file__}:worker") as (session, _, pid):
        outcomes = await asyncio.gather(*(watch(session, f"run-{n}") for n in range(WATCHERS)))
        complete_count, events = map(sum, zip(*outcomes, strict=True))
        print(f"{WATCHERS} runs at once, each on its own WebSocket: {complete_count} came whole")
        print(f"  {events:,} events; peak memory: {get_peak_memory_mb(pid)} MB")


PARTS = {
    "start": start,
    "token": token,
    "list": measure_lists,
    "overview": measure_first_overview,
    "long": long,
    "watchers": watchers,
}

if __name__ == "__main__":
    for name in [argument for argument in sys.argv[1:] if not argument.isdigit()] or PARTS:
        with use_temporary_home():
            asyncio.run(PARTS[name]())
