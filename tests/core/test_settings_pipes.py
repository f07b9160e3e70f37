"""A `.env` that is a named pipe, as password managers mount it."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from outlast import UsageError
from outlast.system import pipes
from outlast.system.settings import get_setting

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")


def serve_pipe(path, *chunks, delay_seconds=0):
    """Create the pipe, and write `chunks` to its first reader."""
    os.mkfifo(path)

    def write():
        with suppress(BrokenPipeError), Path(path).absolute().open("wb", buffering=0) as pipe:
            for chunk in chunks:
                time.sleep(delay_seconds)
                pipe.write(chunk)

    threading.Thread(target=write, daemon=True).start()


@pytest.mark.parametrize("location", ["current", "home"])
def test_a_pipe_is_read_once_for_all_threads(location, home):
    directory = home if location == "home" else Path.cwd()
    serve_pipe(directory / ".env", b"\xef\xbb\xbfA_API_KEY=one\r\nB_API_KEY=two")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(get_setting, ["A_API_KEY", "B_API_KEY"] * 8)) == ["one", "two"] * 8


def test_a_connected_writer_may_wait_for_authorization(monkeypatch):
    monkeypatch.setattr(pipes, "CONNECT_TIMEOUT_SECONDS", 0.5)
    serve_pipe(".env", b"A_API_KEY=o", b"ne\n", delay_seconds=0.6)
    assert get_setting("A_API_KEY") == "one"


def test_copies_from_a_writer_that_reopens_the_pipe_count_once():
    serve_pipe(".env", b"A_API_KEY=one" * 3)
    assert get_setting("A_API_KEY") == "one"


def test_a_pipe_without_a_writer_is_reported_once(monkeypatch, caplog):
    monkeypatch.setattr(pipes, "CONNECT_TIMEOUT_SECONDS", 0.05)
    os.mkfifo(".env")
    assert [get_setting("A_API_KEY"), get_setting("B_API_KEY")] == [None, None]
    [record] = caplog.records
    assert "unlock the password manager" in record.message


def test_a_stalled_pipe_in_home_is_an_error_and_supplies_no_partial_value(home, monkeypatch):
    monkeypatch.setattr(pipes, "WRITE_TIMEOUT_SECONDS", 0.05)
    os.mkfifo(home / ".env")
    with (home / ".env").open("r+b", buffering=0) as writer:
        writer.write(b"OUTLAST_JOURNAL=/incompl")
        with pytest.raises(UsageError, match=r"\.env can't be read.*not written within"):
            get_setting("OUTLAST_JOURNAL")


def test_an_endless_pipe_is_refused(home):
    serve_pipe(home / ".env", b"A_API_KEY=", b"x" * (2 << 20))
    with pytest.raises(UsageError, match="more than 1 MB"):
        get_setting("A_API_KEY")
