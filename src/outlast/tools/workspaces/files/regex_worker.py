"""Regular expression matching in a child process, because `re` cannot be interrupted."""

import marshal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from outlast.core.errors import ToolError

MAX_MATCH_SECONDS = 20.0

# The worker enforces the timeout itself, so it also ends if Outlast is killed. faulthandler's
# watchdog thread does not need the interpreter lock, which a match holds.
_WORKER_CODE = r"""
import faulthandler, itertools, marshal, re, sys
while True:
    pattern, text, max_count, timeout = marshal.load(sys.stdin.buffer)
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        matches = enumerate(map(re.compile(pattern, re.IGNORECASE).search, text.split("\n")))
        positions = ((index, match.start()) for index, match in matches if match)
        reply = list(itertools.islice(positions, max_count))
    except (re.PatternError, ValueError, OverflowError, RecursionError) as error:
        reply = str(error)
    faulthandler.cancel_dump_traceback_later()
    marshal.dump(reply, sys.stdout.buffer)
    sys.stdout.buffer.flush()
"""


class MatchTimeoutError(Exception):
    """Matching has used all of MAX_MATCH_SECONDS."""


class RegexWorker:
    def __init__(self, process: subprocess.Popen[bytes], pattern: str) -> None:
        self._process = process
        self._pattern = pattern
        self._remaining_seconds = MAX_MATCH_SECONDS

    def find_matches(self, text: str, max_count: int) -> list[tuple[int, int]]:
        """Return the line index and the column of the first match in each line of `text`."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        if self._remaining_seconds <= 0:
            raise MatchTimeoutError
        try:
            stdin.write(marshal.dumps((self._pattern, text, max_count, self._remaining_seconds)))
            stdin.flush()
            start_time = time.monotonic()
            reply: str | list[tuple[int, int]] = marshal.load(stdout)
        except EOFError, BrokenPipeError:
            raise MatchTimeoutError from None
        self._remaining_seconds -= time.monotonic() - start_time
        if isinstance(reply, str):
            raise ToolError(f"`text` is not a valid Python regular expression: {reply}.")
        return reply


@contextmanager
def start_regex_worker(pattern: str) -> Iterator[RegexWorker]:
    """Yield a worker that matches `pattern`, ignoring case, for MAX_MATCH_SECONDS in total."""
    argv = [sys.executable, "-I", "-S", "-c", _WORKER_CODE]
    pipe = subprocess.PIPE
    with (
        suppress(BrokenPipeError),  # closing stdin flushes what a dead worker did not read
        subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process,
    ):
        try:
            yield RegexWorker(process, pattern)
        finally:
            process.kill()
