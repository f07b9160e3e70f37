"""Reading a named pipe with timeouts. A plain `open` waits forever if the pipe has no writer."""

import os
import time
from pathlib import Path

CONNECT_TIMEOUT_SECONDS = 2.0
WRITE_TIMEOUT_SECONDS = 20.0
"""A password manager may first ask its user to authorize the read."""

_MAX_BYTES = 1 << 20
_POLL_INTERVAL_SECONDS = 0.002


def read_pipe(path: Path) -> bytes:
    """Return what one writer writes. Raises OSError if it is absent, stalls or writes too much."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    start_time = time.monotonic()
    content = b""
    has_writer = False
    try:
        while True:
            try:
                chunk = os.read(descriptor, _MAX_BYTES)
            except BlockingIOError:
                has_writer = True
                chunk = b""
            else:
                if not chunk and (content or has_writer):
                    return content
            if chunk:
                content += chunk
                # A writer that reopens the pipe at once appends copies, and hides the end of file.
                period = (content * 2).find(content, 1)
                if period < len(content) and b"=" in content:
                    return content[:period]
                if len(content) > _MAX_BYTES:
                    raise OSError(f"the named pipe supplied more than {_MAX_BYTES >> 20} MB")
            timeout = WRITE_TIMEOUT_SECONDS if has_writer or content else CONNECT_TIMEOUT_SECONDS
            if time.monotonic() - start_time > timeout:
                raise TimeoutError(f"the named pipe was not written within {timeout:g} s")
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        os.close(descriptor)
