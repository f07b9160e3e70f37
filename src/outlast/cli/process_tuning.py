"""Tuning of the garbage collector and the C heap, in processes that Outlast owns."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
lazy import ctypes

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8


@contextmanager
def suspend_collection() -> Iterator[None]:
    """Disable garbage collection in the block, and at exit, when the OS frees all memory."""
    gc.disable()
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def enable_collection_at_exit() -> None:
    """Re-enable collection at exit: a file that user code leaves open is flushed only then."""
    atexit.unregister(gc.freeze)


def limit_heap_growth() -> None:
    """Configure glibc's allocator to release freed memory. Call this before any thread starts.

    By default, glibc retains freed blocks of up to 32 MB in one arena per thread. Python
    periodically rebuilds its 2 MB table of interned strings in an arbitrary thread, so a server
    would grow by that much each time.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt:
        mallopt(_ARENA_MAX, 1)
        mallopt(_MMAP_THRESHOLD, 1 << 20)
        mallopt(_TRIM_THRESHOLD, 2 << 20)
