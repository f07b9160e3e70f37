"""`Runtime` and `Run`: blocking wrappers that execute the async classes on a private thread.

They work from synchronous code, from several threads, and inside a running event loop.
"""

import inspect
import os
from collections.abc import Callable, Coroutine, Iterator
from functools import wraps
from pathlib import Path
from types import TracebackType
from typing import Any, Concatenate, Self, Unpack

from outlast.core.agent import AgentSpec
from outlast.core.events import Event, Status
from outlast.core.result import Result
from outlast.journal import Location
from outlast.runtime.event_stream import OnEvent, forward_event
from outlast.runtime.run import AsyncRun
from outlast.runtime.run_start import RunOptions, StartOptions
from outlast.runtime.runtime import AsyncRuntime
from outlast.system.event_loop import block_on, iterate_blocking, schedule_generator_close

type Method[**P, T] = Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]


def _wrap_blocking[**P, T](method: Method[P, T]) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return block_on(method(self.inner, *args, **kwargs))

    return wrapper


def _wrap_blocking_run[**P, T](
    method: Method[P, AsyncRun[T]],
) -> Callable[Concatenate[Any, P], Run[T]]:
    @wraps(method)
    def wrapper(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Run[T]:
        return Run(block_on(method(self.inner, *args, **kwargs)))

    return wrapper


def _wrap_blocking_fork[**P, T](
    method: Method[P, AsyncRun],
) -> Callable[Concatenate[Run[T], P], Run[T]]:
    """Wrap a method of `AsyncRun` that returns a run with the same output type."""
    return _wrap_blocking_run(method)


class Run[OutputT = Any]:
    """A handle on a run. It drives the run when needed, unless it is from `get` with no agent."""

    def __init__(self, inner: AsyncRun[OutputT]) -> None:
        self.inner = inner
        """Its methods must run on the private loop, through `block_on`."""
        self.id = inner.id

    def __repr__(self) -> str:
        return repr(self.inner)

    @property
    def status(self) -> Status:
        return self.info().status

    @property
    def folder(self) -> Path:
        return self.inner.folder

    @property
    def message_seq(self) -> int:
        return self.inner.message_seq

    def events(self, after: int | None = None, *, through_timers: bool = False) -> Iterator[Event]:
        """Yield stored and live events after `seq` number `after`, until the run is idle."""
        process_id = os.getpid()
        batches = self.inner.batches(after, through_timers=through_timers)

        async def read_next_batch() -> list[Event]:
            return await anext(batches, [])

        try:
            while batch := block_on(read_next_batch()):
                yield from batch
                after = batch[-1].seq
                if process_id != os.getpid():  # `batches` reads through the parent's connection
                    process_id = os.getpid()
                    batches = self.inner.batches(after, through_timers=through_timers)
        finally:
            schedule_generator_close(batches)

    def stream_output(self) -> Iterator[OutputT]:
        """Yield the output so far as the model writes it, and finally `result().output`."""
        return iterate_blocking(self.inner.stream_output())

    def result(self) -> Result[OutputT]:
        """Wait until the run ends, needs an input or has no driver. Raise RunError on failure."""
        return block_on(self.inner.result())

    def outcome(self, *, through_timers: bool = True) -> Result[OutputT]:
        """Wait like `result`, but return a failed run's `Result` instead of raising."""
        return block_on(self.inner.outcome(through_timers=through_timers))

    fork = _wrap_blocking_fork(AsyncRun.fork)
    info = _wrap_blocking(AsyncRun.info)
    state = _wrap_blocking(AsyncRun.state)
    history = _wrap_blocking(AsyncRun.history)
    get_messages = _wrap_blocking(AsyncRun.get_messages)
    send = _wrap_blocking(AsyncRun.send)
    select_message = _wrap_blocking(AsyncRun.select_message)
    approve = _wrap_blocking(AsyncRun.approve)
    deny = _wrap_blocking(AsyncRun.deny)
    answer = _wrap_blocking(AsyncRun.answer)
    signal = _wrap_blocking(AsyncRun.signal)
    cancel = _wrap_blocking(AsyncRun.cancel)
    set_model = _wrap_blocking(AsyncRun.set_model)
    rename = _wrap_blocking(AsyncRun.rename)
    note = _wrap_blocking(AsyncRun.note)
    add_system_message = _wrap_blocking(AsyncRun.add_system_message)
    close = _wrap_blocking(AsyncRun.close)


class Runtime:
    """Leaving `with` waits until its runs end or wait for a user. An exception interrupts them.

    Args:
        journal: A SQLite path or a PostgreSQL URL. The default is in OUTLAST_HOME.
        temporal: The address of a Temporal server, whose workers then drive the runs.
    """

    def __init__(self, journal: Location | None = None, temporal: str | None = None) -> None:
        self.inner = AsyncRuntime(journal, temporal)
        self.temporal = self.inner.temporal

    def __enter__(self) -> Self:
        block_on(self.inner.engine())
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close(wait=error_type is None)

    def run[DepsT, OutputT](
        self,
        agent: AgentSpec[DepsT, OutputT],
        prompt: Any = None,
        id: str | None = None,
        deps: DepsT | None = None,
        on_event: OnEvent | None = None,
        **options: Unpack[RunOptions],
    ) -> Result[OutputT]:
        """Start a run and wait for it. Ctrl-C leaves it `interrupted`."""
        return run_blocking(self.inner, agent, prompt, id, deps, on_event, options)

    def get[DepsT = Any, OutputT = Any](
        self, id: str, agent: AgentSpec[DepsT, OutputT] | None = None, deps: DepsT | None = None
    ) -> Run[OutputT]:
        """Return a handle on a run. With `agent`, a message or a decision makes it drive."""
        return Run(block_on(self.inner.get(id, agent, deps)))

    start = _wrap_blocking_run(AsyncRuntime.start)
    send = _wrap_blocking_run(AsyncRuntime.send)
    resume = _wrap_blocking_run(AsyncRuntime.resume)
    delete = _wrap_blocking(AsyncRuntime.delete)
    export = _wrap_blocking(AsyncRuntime.export)
    restore = _wrap_blocking(AsyncRuntime.restore)
    serve = _wrap_blocking(AsyncRuntime.serve)
    list_schedules = _wrap_blocking(AsyncRuntime.list_schedules)
    pause_schedule = _wrap_blocking(AsyncRuntime.pause_schedule)
    resume_schedule = _wrap_blocking(AsyncRuntime.resume_schedule)
    delete_schedule = _wrap_blocking(AsyncRuntime.delete_schedule)
    run_schedule = _wrap_blocking_run(AsyncRuntime.run_schedule)
    list_memories = _wrap_blocking(AsyncRuntime.list_memories)
    delete_memory = _wrap_blocking(AsyncRuntime.delete_memory)
    clear_memories = _wrap_blocking(AsyncRuntime.clear_memories)
    close = _wrap_blocking(AsyncRuntime.close)
    list = _wrap_blocking(AsyncRuntime.list)


def run_blocking(
    runtime: AsyncRuntime,
    agent: AgentSpec,
    prompt: Any,
    id: str | None,
    deps: Any,
    on_event: OnEvent | None,
    options: StartOptions,
) -> Result:
    if on_event is None:
        return block_on(runtime.run(agent, prompt, id, deps, **options))
    # The callback runs in the caller's thread, where it can block, print to a notebook cell or use
    # the runtime.
    run = Run(block_on(runtime.start(agent, prompt, id, deps, replay=False, **options)))
    try:
        for event in run.events(through_timers=True):
            callback_result = forward_event(event, on_event)
            if inspect.iscoroutine(callback_result):
                block_on(callback_result)
        return run.result()
    finally:
        block_on(run.inner.detach())
