"""Support for `fork()`, as gunicorn's preload and multiprocessing call it.

A child has its parent's memory and descriptors, but none of its other threads. So a fork waits
until those threads have left their critical sections, and the child neither uses nor finalizes an
inherited connection: either would act on a socket or a lock that the parent still uses.
"""

import atexit
import os
import sys
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any, Protocol
from weakref import WeakSet, WeakValueDictionary
lazy import asyncio
lazy import ctypes

_IMPORT_TIMEOUT_SECONDS = 10
_LOOP_TIMEOUT_SECONDS = 1


class ForkAware(Protocol):
    def reset_after_fork(self) -> None:
        """Called in the child, before `fork()` returns. It must not block."""


_instances: WeakSet[ForkAware] = WeakSet()
_reset_locks: WeakSet[Any] = WeakSet()
_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
_retained: list[object] = []
_thread_state = threading.local()
_section_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_registry_lock = threading.RLock()


def register(instance: ForkAware) -> None:
    """Call `instance.reset_after_fork()` in each child. `instance` is referenced weakly."""
    _instances.add(instance)


def create_lock() -> threading.Lock:
    """Return a lock that is unlocked in a child, whichever thread held it in the parent."""
    lock = threading.Lock()
    _reset_locks.add(lock)
    return lock


def register_thread() -> threading.RLock:
    """Make a fork wait for the imports and the `postpone_fork` sections of the current thread."""
    with _registry_lock:
        lock = _section_locks[threading.get_ident()] = _thread_state.lock = threading.RLock()
    return lock


def postpone_fork() -> threading.RLock:
    """Return a context manager during which no other thread can fork.

    Enter it before taking any other lock, and do not await inside it. It does not exclude other
    threads' sections, since each thread has its own lock.
    """
    return getattr(_thread_state, "lock", None) or register_thread()


def register_running_loop() -> None:
    """Make a fork pause the running event loop, and wait for its thread's imports."""
    with postpone_fork():
        _loops.add(asyncio.get_running_loop())


def retain(instance: object) -> None:
    """Keep an inherited object from being finalized in this child, even at interpreter exit."""
    if not _retained:
        atexit.register(lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(_retained)))
    _retained.append(instance)


def detach_descriptor(descriptor: int) -> None:
    """Drop this child's reference to a socket or pipe, so that its peer sees the parent close it.

    The number stays allocated, so the object that owns it can never close an unrelated file.
    """
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    os.dup2(null_descriptor, descriptor, inheritable=False)
    if null_descriptor != descriptor:
        os.close(null_descriptor)


def _is_other_thread_importing() -> bool:
    """Return True if another thread is importing a module that the child may need.

    A module that is being imported during a fork stays locked and incomplete in the child.
    """
    # asyncio's executor resolves host names, which imports a codec.
    executor_thread_ids = {
        thread.ident for thread in threading.enumerate() if thread.name.startswith("asyncio_")
    }
    module_locks = getattr(sys.modules["_frozen_importlib"], "_module_locks", {})
    for name, reference in module_locks.copy().items():
        owner = getattr(reference(), "owner", None)
        if owner not in (None, threading.get_ident()) and (
            owner in _section_locks or owner in executor_thread_ids or name.startswith("outlast.")
        ):
            return True
    return False


def _pause_loops(cleanup: ExitStack) -> None:
    """Stop other threads' loops between two callbacks, where they hold no lock of OpenSSL's."""
    resumed = threading.Event()
    deadline = time.monotonic() + _LOOP_TIMEOUT_SECONDS
    cleanup.callback(resumed.set)

    def pause_loop(paused: threading.Event) -> None:
        paused.set()
        resumed.wait()

    for loop in _loops.copy():
        if loop.is_running() and loop is not asyncio._get_running_loop():
            with suppress(RuntimeError):  # The loop has just closed.
                paused = threading.Event()
                loop.call_soon_threadsafe(pause_loop, paused)
                while not paused.wait(0.01) and loop.is_running() and time.monotonic() < deadline:
                    pass


def _pause_threads() -> None:
    acquired = _thread_state.acquired = ExitStack()
    deadline = time.monotonic() + _IMPORT_TIMEOUT_SECONDS
    while True:
        _pause_loops(acquired)
        acquired.enter_context(_registry_lock)
        for lock in list(_section_locks.values()):
            acquired.enter_context(lock)
        if not _is_other_thread_importing() or time.monotonic() > deadline:
            return
        acquired.close()
        time.sleep(0.02)


def _resume_threads() -> None:
    if acquired := getattr(_thread_state, "acquired", None):
        acquired.close()


def _reset_in_child() -> None:
    global _registry_lock
    _registry_lock = threading.RLock()
    _section_locks.clear()
    _loops.clear()
    vars(_thread_state).clear()
    for lock in _reset_locks:
        lock._at_fork_reinit()
    for instance in list(_instances):
        instance.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_threads, after_in_parent=_resume_threads, after_in_child=_reset_in_child
    )
