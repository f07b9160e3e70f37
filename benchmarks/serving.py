"""A real `outlast serve`, for the benchmarks that need one."""

import os
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager

import aiohttp

TOKEN = "benchmark-token"


@contextmanager
def use_temporary_home():
    with tempfile.TemporaryDirectory() as directory:
        for name in [name for name in os.environ if name.startswith("OUTLAST_")]:
            del os.environ[name]
        os.environ.update(
            OUTLAST_HOME=directory, OUTLAST_TOKEN=TOKEN, OUTLAST_MODEL="openai/unused"
        )
        yield


@asynccontextmanager
async def start_server(*agents):
    """Yield a client session, the URL and the process id. Agents are named as for `--agent`."""
    command = [sys.executable, "-m", "outlast", "serve", "--port", "0"]
    command += [f"--agent={agent}" for agent in agents]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        link = next(text.strip() for text in process.stdout if "#token" in text)
        session = aiohttp.ClientSession(
            link.partition("/#")[0],
            headers={"Authorization": f"Bearer {TOKEN}"},
            connector=aiohttp.TCPConnector(limit=0),
            raise_for_status=True,
        )
        try:
            yield session, link, process.pid
        finally:
            await session.close()
            process.kill()
