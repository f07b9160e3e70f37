"""The child process that hosts a model. It runs as a script, and exits when its stdin closes.

llama.cpp aborts on some invalid files, writes to stderr, and cannot be interrupted while loading. A
separate process isolates the user's program from all three.

The first line of stdin holds the settings. The last line names the directory, if any, in which to
save the KV cache on exit, so that it is saved even if the parent is killed.
"""

import json
import os
import shutil
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

_SAVE_TIMEOUT_SECONDS = 30


def start_server(settings: dict[str, Any], address_future: Future[str]) -> Any:
    import xllamacpp

    # Start this thread after the import: on Windows, a pending read of stdin blocks DLL loading.
    threading.Thread(
        target=exit_on_stdin_close, args=[settings, address_future], daemon=True
    ).start()
    params = xllamacpp.CommonParams()
    params.model.path = settings["path"]
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = settings["threads"]
    if settings["speculative"]:
        # Calls and edits mostly copy from the prompt, and verifying a few tokens costs little more
        # than generating one. The draft is whatever last followed the two most recent tokens.
        speculative_types = xllamacpp.common_speculative_type
        params.speculative.types = [speculative_types.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE]
        params.speculative.ngram_simple.size_n = 2
        params.speculative.ngram_simple.size_m = 3
    gpu = xllamacpp.ggml_backend_dev_type.GGML_BACKEND_DEVICE_TYPE_GPU
    if all(device["type"] != gpu for device in xllamacpp.get_device_info()):
        # On a CPU, flash attention is faster only for long batches, which are rare in a step.
        params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    for name, value in settings["llama"].items():
        setattr(params, name, value)
    return xllamacpp.Server(params)


def exit_on_stdin_close(settings: dict[str, Any], address_future: Future[str]) -> None:
    try:
        directory = None
        for line in sys.stdin:
            directory = json.loads(line)
        if directory:
            save_state(settings["llama"], address_future.result(), Path(directory))
    finally:
        os._exit(0)


def save_state(llama_options: dict[str, Any], address: str, directory: Path) -> None:
    """Save the KV cache in `directory`. It is not created: if missing, its run was deleted."""
    temporary_path = Path(llama_options["slot_save_path"], f"{os.getpid()}.draft")
    connection = HTTPConnection(address.removeprefix("http://"), timeout=_SAVE_TIMEOUT_SECONDS)
    headers = {"Authorization": f"Bearer {llama_options['api_keys'][0]}"}
    try:
        connection.request(
            "POST", "/slots/0?action=save", json.dumps({"filename": temporary_path.name}), headers
        )
        if connection.getresponse().status == 200:
            temporary_path = Path(shutil.move(temporary_path, directory / temporary_path.name))
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            model_key = Path(llama_options["slot_save_path"]).name
            temporary_path.replace(directory / f"{model_key}.{temporary_path.stat().st_size}")
    finally:
        with suppress(OSError):
            temporary_path.unlink()


if __name__ == "__main__":
    parent_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirect llama.cpp's stdout to the log
    address: Future[str] = Future()
    server = start_server(json.loads(sys.stdin.readline()), address)
    address.set_result(server.listening_address)
    parent_pipe.write(f"{server.listening_address}\n")
    parent_pipe.flush()
    threading.Event().wait()
