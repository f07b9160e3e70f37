"""The llama.cpp server: a child process that listens on loopback and requires a random API key."""

import asyncio
import atexit
import json
import os
import secrets
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp

from outlast.core.errors import ModelError, UsageError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.models.embedded import weights
from outlast.models.embedded.progress import ProgressReporter
from outlast.models.remote.errors import parse_error_payload
from outlast.system import forks
from outlast.system.extras import get_install_command, is_installed
from outlast.system.settings import get_setting

_MAX_THREADS = 8  # decoding is memory-bound, so more threads only add contention
_BATCH_SIZE = 128  # tokens; a cancellation is noticed, and progress reported, between batches
# A recurrent model rewinds by restoring a checkpoint. Each takes about 50 MB for Qwen3.5-4B, both
# in memory and in a saved state.
_MAX_CHECKPOINTS = 16
_SAVE_TIMEOUT_SECONDS = 10
_STALE_FILE_SECONDS = 120
_PROGRESS_TEXT = "Reading the conversation"
_servers: dict[tuple[int, Path, int], LlamaServer] = {}
_start_lock = forks.create_lock()


def require_llama_cpp() -> None:
    if not is_installed("local"):
        raise UsageError(
            "The 'local' extra is needed for the embedded model. "
            f"Install it with: {get_install_command('local')}"
        )


def get_shared_server(path: Path, context_size: int, sampling: Json | None = None) -> LlamaServer:
    """Return this process's server for a model, starting it if necessary. This call blocks."""
    key = (os.getpid(), path.resolve(), context_size)
    with _start_lock:
        if key not in _servers or not _servers[key].is_alive():
            _servers[key] = LlamaServer(path, context_size, sampling or {})
        return _servers[key]


def _get_thread_count() -> int:
    if raw_value := get_setting("OUTLAST_LOCAL_THREADS"):
        if not raw_value.isdecimal() or not 0 < int(raw_value) <= 512:
            raise UsageError(
                f"OUTLAST_LOCAL_THREADS must be an integer from 1 to 512, got '{raw_value}'."
            )
        return int(raw_value)
    affinity = getattr(os, "sched_getaffinity", None)
    core_count = len(affinity(0)) if affinity else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container may see more cores than it may use
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        core_count = min(core_count, max(1, int(quota) // int(period)))
    # On large machines, half of the cores are usually hyperthreads or efficiency cores.
    return min(core_count, max(4, core_count // 2), _MAX_THREADS)


class LlamaServer:
    def __init__(self, path: Path, context_size: int, sampling: Json) -> None:
        self.path = path
        self.sampling = sampling
        """The publisher's recommended sampling parameters."""
        self.context_size = context_size
        self.slot_directory = weights.get_cache_directory("prompts") / weights.compute_fingerprint(
            path
        )
        """The directory in which the KV states of evaluated prompts are saved."""
        self.loaded_prefixes: set[str] = set()
        self.cache_directory: Path | None = None
        self.api_key = secrets.token_urlsafe(32)
        self._queue: deque[Future[None]] = deque()
        self._queue_lock = threading.Lock()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        with suppress(OSError):  # with a read-only cache, prompts are not saved
            self.slot_directory.mkdir(0o700, parents=True, exist_ok=True)
            # left by a process that died while saving
            for temporary_path in self.slot_directory.glob("*.draft"):
                if temporary_path.stat().st_ctime < time.time() - _STALE_FILE_SECONDS:
                    temporary_path.unlink()
        thread_count = _get_thread_count()
        llama_options = {
            "n_ctx": context_size,
            "n_batch": _BATCH_SIZE,
            "n_ctx_checkpoints": _MAX_CHECKPOINTS,
            "api_keys": [self.api_key],
            "cors_origins": "",
            "ui": False,
            "warmup": False,
            "verbosity": 1,
            "cache_ram_mib": 2048,
            "slot_save_path": f"{self.slot_directory}{os.sep}",
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("server_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # Spin-waiting threads lose most of their throughput on a loaded machine.
            env={"OMP_WAIT_POLICY": "passive", "GGML_NO_BACKTRACE": "1", **os.environ},
            # A separate session keeps Ctrl-C, which interrupts the run, from unloading the model.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        atexit.register(self._stop, os.getpid())
        self._send_line(
            {
                "path": str(path),
                "threads": thread_count,
                # Rejecting a draft truncates the KV cache, which a recurrent model cannot do.
                "speculative": weights.is_plain_transformer(path),
                "llama": llama_options,
            }
        )
        assert self._process.stdout
        self.address = self._process.stdout.readline().decode().strip()
        if not self.address:
            error = self._build_load_error()
            self._stop(os.getpid())
            raise error

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def set_cache_directory(self, directory: Path | None) -> None:
        """Set where the server saves its KV cache when this process exits. None disables saving."""
        if directory != self.cache_directory:
            self.cache_directory = directory
            self._send_line(str(directory) if directory else None)

    def _send_line(self, value: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            os.write(self._process.stdin.fileno(), json.dumps(value).encode() + b"\n")

    def _stop(self, owner_pid: int) -> None:
        if owner_pid == os.getpid():
            with suppress(OSError), self._process:
                if self.cache_directory:
                    with suppress(subprocess.TimeoutExpired):
                        self._process.communicate(timeout=_SAVE_TIMEOUT_SECONDS)
                self._process.kill()
            # remove a state file that the server did not finish saving
            with suppress(OSError):
                (self.slot_directory / f"{self._process.pid}.draft").unlink()
            self._log.close()

    def _build_load_error(self) -> ModelError:
        exit_code = self._process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        if "libgomp" in log:
            return ModelError(
                "The embedded model needs the system library libgomp. Install it with "
                "`apt-get install libgomp1` or `dnf install libgomp`."
            )
        hint = "If the file is damaged or incomplete, delete it and download it again."
        if "unknown model architecture" in log:
            hint = "Choose another model, or serve this one with a newer llama.cpp or Ollama."
        elif "alloc" in log or exit_code == -9:
            hint = "If memory is short, choose a smaller model or a smaller context_window."
        elif exit_code == -4:  # an illegal instruction
            hint = "This processor may lack AVX2: build xllamacpp from source, or use Ollama."
        lines = log.strip().splitlines() or [f"exit code {exit_code}"]
        cause = next((line for line in lines if "error" in line.lower()), lines[-1])
        cause = truncate_to_line(cause.rpartition(" E ")[2], 300)
        return ModelError(f"{self.path} could not be loaded ({cause}). {hint}")

    @asynccontextmanager
    async def acquire_slot(
        self, report_progress: ProgressReporter | None = None
    ) -> AsyncIterator[LlamaClient]:
        """Yield a client with exclusive use of the server, in FIFO order across all event loops.

        A reply takes several requests, and another run's request between them would evict its
        prompt from the cache.
        """
        released: Future[None] = Future()
        released.set_running_or_notify_cancel()  # so that a cancelled waiter can't cancel it
        with self._queue_lock:
            predecessors = list(self._queue)
            self._queue.append(released)
        try:
            for predecessor in reversed(predecessors):
                if not predecessor.done():
                    await asyncio.wrap_future(predecessor)
            async with aiohttp.ClientSession(
                self.address,
                # The server closes a connection after a stream without announcing it.
                connector=aiohttp.TCPConnector(force_close=True),
                headers={"Authorization": f"Bearer {self.api_key}"},
                timeout=aiohttp.ClientTimeout(),
            ) as session:
                yield LlamaClient(session, report_progress or ProgressReporter())
        finally:
            with self._queue_lock:
                self._queue.remove(released)
            released.set_result(None)


class LlamaClient:
    """An HTTP client for the server. Cancelling a request disconnects, which stops decoding."""

    def __init__(self, session: aiohttp.ClientSession, report_progress: ProgressReporter) -> None:
        self._session = session
        self._report_progress = report_progress

    async def request_json(self, path: str, body: Json | None = None) -> Any:
        with _translate_connection_errors():
            async with self._session.request(
                "POST" if body else "GET", path, json=body
            ) as response:
                return _parse_response(await response.read())

    async def evaluate_prompt(self, text: str, description: str = _PROGRESS_TEXT) -> int:
        """Load `text` into the KV cache. Return the number of tokens that were not cached."""
        body = {"prompt": text, "n_predict": 0}
        chunks = [chunk async for chunk in self.stream("/completion", body, description)]
        return int(chunks[-1]["timings"]["prompt_n"])

    async def stream(
        self, path: str, body: Json, description: str = _PROGRESS_TEXT
    ) -> AsyncGenerator[Json]:
        """Yield the generated chunks. Report a prompt of several batches under `description`."""
        chunks = self._read_chunks(path, body | {"stream": True, "return_progress": True})
        async with aclosing(chunks):
            async for chunk in chunks:
                if not (progress := chunk.get("prompt_progress")):
                    yield chunk
                elif (total := progress["total"] - progress["cache"]) > _BATCH_SIZE:
                    done = progress["processed"] - progress["cache"]
                    self._report_progress(description, done, total, unit="tokens")

    async def _read_chunks(self, path: str, body: Json) -> AsyncGenerator[Json]:
        with _translate_connection_errors():
            async with self._session.post(path, json=body, read_bufsize=2**24) as response:
                if not response.ok:
                    _parse_response(await response.read())
                async for line in response.content:
                    if line.startswith(b"data: {"):
                        yield _parse_response(line[6:])


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError as error:
        raise ModelError(
            "The embedded model's process ended, perhaps for lack of memory. Resume the run to "
            "start it again, or choose a smaller model or a smaller context_window.",
            "unavailable",
        ) from error


def _parse_response(data: bytes) -> Any:
    value = json.loads(data.decode(errors="replace"))
    if isinstance(value, dict) and value.get("error"):
        error = parse_error_payload(value)
        raise ModelError(f"The embedded model: {error}", error.kind)
    return value
