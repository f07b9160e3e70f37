"""The baseline: a bare loop on aiohttp and msgspec, with no retries, limits or resume.

It makes one SQLite commit for each prompt, reply and result. The variant is SQLite's `synchronous`
setting: NORMAL never flushes, and FULL flushes each commit.
"""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import aiohttp
from common import ECHO_SCHEMA, MODEL_NAME, RunAgent, Workload, echo
from msgspec import Struct
from msgspec.json import Decoder, decode, encode

HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer none"}


class Function(Struct):
    name: str
    arguments: str


class Call(Struct):
    id: str
    type: str
    function: Function


class Message(Struct, omit_defaults=True):
    role: str
    content: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class Choice(Struct):
    message: Message


class Reply(Struct):
    choices: list[Choice]


class Delta(Struct):
    content: str = ""


class ChunkChoice(Struct):
    delta: Delta


class Chunk(Struct):
    choices: list[ChunkChoice]


decode_reply = Decoder(Reply).decode
decode_chunk = Decoder(Chunk).decode


@asynccontextmanager
async def open_peer(
    base_url: str, db: str, variant: str, workload: Workload
) -> AsyncIterator[RunAgent]:
    async def read_streamed_text(response: aiohttp.ClientResponse, run_id: str) -> Message:
        deltas = []
        async for line in response.content:
            if line.startswith(b"data: {"):
                deltas.append(decode_chunk(line.removeprefix(b"data: ")).choices[0].delta.content)
                workload.on_delta(run_id, deltas[-1])
        return Message(role="assistant", content="".join(deltas))

    async def request_reply(messages: list[Message], run_id: str) -> Message:
        fields = {"model": MODEL_NAME, "messages": messages, "tools": [ECHO_SCHEMA]}
        body = encode(fields | {"stream": bool(workload.on_delta)})
        async with session.post(
            f"{base_url}/chat/completions", data=body, headers=HEADERS
        ) as response:
            response.raise_for_status()
            if workload.on_delta:
                return await read_streamed_text(response, run_id)
            return decode_reply(await response.read()).choices[0].message

    async def run(prompt: str, run_id: str) -> str:
        messages: list[Message] = []

        def record(message: Message) -> None:
            row = (run_id, len(messages), encode(message))
            journal.execute("INSERT INTO log VALUES (?, ?, ?)", row)
            messages.append(message)

        async def call_tool(call: Call) -> None:
            result = await echo(**decode(call.function.arguments))
            record(Message(role="tool", content=result, tool_call_id=call.id))

        record(Message(role="user", content=prompt))
        while True:
            record(message := await request_reply(messages, run_id))
            if not message.tool_calls:
                return message.content
            await asyncio.gather(*map(call_tool, message.tool_calls))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=1000)) as session:
        with closing(sqlite3.connect(db, isolation_level=None)) as journal:
            journal.executescript(
                f"PRAGMA journal_mode=WAL; PRAGMA synchronous={variant};"
                "CREATE TABLE IF NOT EXISTS log(run TEXT, seq INT, body BLOB, UNIQUE(run, seq))"
            )
            yield run
