"""How long the web chat takes to answer on the embedded model, from the message on. Linux only.

    python benchmarks/small/first_answer.py [--model ORG/REPO] [--typing-seconds 30]

The model is downloaded and converted beforehand, and no prompt is cached. The first message is sent
`--typing-seconds` after the page has started the warm-up. A restart is a `kill -9`.
"""

import argparse
import asyncio
import os
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from outlast.models.embedded.model import resolve_gguf_path
from outlast.models.embedded.weights import FALLBACK_MODEL, get_cache_directory

sys.path.append(str(Path(__file__).resolve().parents[1]))
from serving import start_server, use_temporary_home

FRANCE = "What is the capital of France?"
LONG = (
    "For context: I am writing a quiz for a class of twelve-year-olds, who have just spent a term "
    "on the countries of Europe, their rivers and their mountains. Each question should have one "
    "short answer, which I will read out. They have had Germany, Spain, Poland and Norway so far, "
    "and found those easy. Next week they go on to Africa, so this is the last of them. "
    "What is the capital of Italy?"
)


@asynccontextmanager
async def open_chat():
    async with start_server() as (session, *_):
        yield session
    await asyncio.sleep(5)  # the model's process saves the conversation, and ends


async def ask(session, title, run, expected, /, **command):
    async with session.ws_connect("/ws") as socket:
        start = time.perf_counter()
        await socket.send_json(command)
        assert (await socket.receive_json())["type"] == "done"
        await socket.send_json({"type": "watch", "run": run})
        while not (message := await socket.receive_json()).get("at_rest"):
            assert message["type"] != "error", message
        elapsed_seconds = time.perf_counter() - start
    assert expected in message["info"]["output"], message
    print(f"{title:44}{elapsed_seconds:6.1f} s", flush=True)


async def start(session, title, run, prompt, expected):
    await ask(session, title, run, expected, type="start", id=run, prompt=prompt)


async def follow_up(session, title, run, text, expected):
    await ask(session, title, run, expected, type="send", run=run, text=text)


async def warm_up(session):
    start = time.perf_counter()
    async with session.post("/api/warm-up", json={}, timeout=aiohttp.ClientTimeout()) as response:
        await response.read()
    print(f"{'The warm-up, from opening the page':44}{time.perf_counter() - start:6.1f} s")


async def main(typing_seconds):
    async with open_chat() as session:
        warm_up_task = asyncio.create_task(warm_up(session))
        await asyncio.wait([warm_up_task], timeout=typing_seconds)
        await start(session, f"The first ever, after {typing_seconds} s", "a", FRANCE, "Paris")
        await warm_up_task
        await start(session, "A new chat, with a call", "b", "What is 1234 * 5678?", "7006652")
        await start(session, "A new chat, with a long message", "c", LONG, "Rome")
        await follow_up(session, "Its next turn", "c", "And of Japan?", "Tokyo")
    async with open_chat() as session:
        await follow_up(session, "Its next turn, after a restart", "c", "And of Peru?", "Lima")
    async with open_chat() as session:
        await start(session, "A new chat, after a restart", "d", FRANCE, "Paris")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=FALLBACK_MODEL)
    parser.add_argument("--typing-seconds", type=int, default=30)
    arguments = parser.parse_args()
    resolve_gguf_path(arguments.model)
    with use_temporary_home():
        assets = Path(os.environ["OUTLAST_HOME"], "assets")
        # Share the converted models, and not the prompt cache.
        (assets / "outlast").mkdir(parents=True)
        (assets / "outlast" / "models").symlink_to(get_cache_directory("models"))
        os.environ.update(OUTLAST_MODEL=f"local/{arguments.model}", HF_ASSETS_CACHE=str(assets))
        asyncio.run(main(arguments.typing_seconds))
