"""The event loop of a workflow's function, which runs only when the driver steps it.

Its ready queue is separate from the process's loop, so the driver knows exactly when every task
of the function is blocked. It delivers one result at a time, at those points only. The order of
everything that the function does then depends only on the order of the results.
"""

import asyncio
import logging
import sys
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from contextvars import Context, copy_context
from itertools import count
from typing import Any, NoReturn, cast

from outlast.core.errors import UsageError
from outlast.system import threads
from outlast.system.event_loop import active_workflow

logger = logging.getLogger(__name__)

TIMEOUT_NAME = "asyncio.timeout"
"""The step name of every asyncio timer that is not a sleep."""
MAX_PASSES = 1_000_000
"""The limit on consecutive passes over the ready queue, which ends a busy wait."""
_MAX_CANCEL_ROUNDS = 10

type TimerFactory = Callable[[str, float], asyncio.Future[Any]]
"""Returns the future of a durable timer with a name and a duration in seconds."""


class Scheduler:
    """The tasks and the ready queue of one execution of a workflow's function."""

    def __init__(self, create_timer: TimerFactory, start_time: float) -> None:
        self.host_loop = asyncio.get_running_loop()
        self.loop = _get_workflow_loop(self.host_loop)
        self.create_timer = create_timer
        self.on_ready: Callable[[], None] | None = None
        """Called on the process's loop when other code has unblocked a task."""
        self.time = start_time
        """The value of `loop.time()`. It advances only when a result is delivered."""
        self.host_tasks: set[asyncio.Future[Any]] = set()
        """Unrecorded work on the process's loop. No result may be delivered until it ends."""
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.task_numbers = count(1)
        self._ready: deque[asyncio.Handle] = deque()
        self._host_context = copy_context()
        self._is_running = False

    @property
    def has_ready_task(self) -> bool:
        return bool(self._ready)

    def is_current_task_alone(self) -> bool:
        """Return True if every task would be blocked once the current one awaits a result."""
        if self._ready or self.host_tasks or len(self.tasks) != 1:
            return False
        (task,) = self.tasks
        return task is asyncio.current_task() and not task.cancelling()

    def start_task[T](self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        context = self._host_context.copy()
        context.run(active_workflow.set, self)
        return context.run(self.loop.create_task, coroutine, context=context)

    def add_handle(self, handle: asyncio.Handle) -> None:
        self._ready.append(handle)
        if not self._is_running and self.on_ready:
            self.host_loop.call_soon_threadsafe(self.on_ready, context=self._host_context)

    def run_on_host[T](self, operation: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
        """Execute `operation` on the process's loop, on the first execution and on each replay."""
        future: asyncio.Future[T] = self.loop.create_future()

        async def execute() -> T:
            return await operation()

        def copy_outcome(task: asyncio.Task[T]) -> None:
            self.host_tasks.discard(task)
            if task.cancelled():
                future.cancel()
            elif not future.done() and (error := task.exception()):
                future.set_exception(error)
            elif not future.done():
                future.set_result(task.result())
            if self.on_ready:
                self.on_ready()

        task = self.host_loop.create_task(execute(), context=self._host_context.copy())
        task.add_done_callback(copy_outcome)
        self.host_tasks.add(task)
        return future

    def run_until_blocked(self, unblock: Callable[[], bool]) -> None:
        """Run the tasks. Each time that all are blocked, call `unblock`, until it returns False."""
        host_loop = asyncio._get_running_loop()
        host_task = asyncio.current_task() if host_loop else None
        if host_task:
            asyncio._leave_task(self.host_loop, host_task)
        asyncio._set_running_loop(self.loop)
        token = active_workflow.set(self)
        generator_hooks = sys.get_asyncgen_hooks()
        sys.set_asyncgen_hooks(None, self._close_generator)
        self._is_running = True
        try:
            self._drain_ready_queue()
            while not self.host_tasks and unblock():
                self._drain_ready_queue()
        finally:
            self._is_running = False
            sys.set_asyncgen_hooks(*generator_hooks)
            active_workflow.reset(token)
            asyncio._set_running_loop(host_loop)
            if host_task:
                asyncio._enter_task(self.host_loop, host_task)

    def _close_generator(self, generator: AsyncGenerator[Any]) -> None:
        """Close an abandoned async generator here, since its cleanup code may await steps."""
        if self.tasks:
            self.start_task(generator.aclose())

    def _drain_ready_queue(self) -> None:
        ready = self._ready
        pass_count = 0
        while ready:
            if (pass_count := pass_count + 1) > MAX_PASSES:
                ready.clear()
                raise UsageError(
                    "The workflow polls with asyncio.sleep(0), so no step can finish. "
                    "Await the task, or use asyncio.wait."
                )
            for _ in range(len(ready)):
                handle = ready.popleft()
                if not handle.cancelled():
                    handle._run()

    def close(self) -> None:
        """Cancel the remaining tasks, and let them unwind."""
        for host_task in list(self.host_tasks):
            host_task.cancel()
        self.host_tasks.clear()
        rounds = iter(range(_MAX_CANCEL_ROUNDS))

        def cancel_tasks() -> bool:
            for task in list(self.tasks):
                task.cancel()
            return bool(self.tasks) and next(rounds, None) is not None

        if self.tasks:
            self.run_until_blocked(cancel_tasks)


def _get_scheduler(context: Context | None = None) -> Scheduler | None:
    scheduler = context.get(active_workflow) if context is not None else None
    return cast(Scheduler | None, scheduler or active_workflow.get())


def _require_scheduler() -> Scheduler:
    scheduler = _get_scheduler()
    assert scheduler, "only a workflow's tasks run on this loop"
    return scheduler


def _reject_io(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "A workflow's function is replayed, so it cannot open connections or start processes. "
        "Move that code into a function, and call it with `await context.run_step(function)`."
    )


class _OrderedTask(asyncio.Task[Any]):
    """Hashed by its number in the workflow and not by its address.

    Sets of tasks, as in `asyncio.wait` and `TaskGroup`, then have the same order on replay.
    """

    def __init__(self, coroutine: Any, scheduler: Scheduler, **options: Any) -> None:
        self._number = next(scheduler.task_numbers)
        super().__init__(coroutine, loop=scheduler.loop, **options)

    def __hash__(self) -> int:
        return self._number


def _create_completion_iterator(awaitables: Iterable[Any], timeout: float | None) -> Any:
    """In a workflow, start the coroutines of `asyncio.as_completed` in their given order.

    asyncio starts them in the order of their addresses, so on replay others would be the first to
    acquire a semaphore. It offers no hook for that.
    """
    if isinstance(asyncio._get_running_loop(), _WorkflowLoop):
        awaitables = [asyncio.ensure_future(item) for item in dict.fromkeys(awaitables)]
    return _CompletionIterator(awaitables, timeout)


_CompletionIterator = vars(asyncio.tasks)["_AsCompletedIterator"]
vars(asyncio.tasks)["_AsCompletedIterator"] = _create_completion_iterator


class _WorkflowLoop:
    """Routes each callback to the scheduler that its context names.

    It has the part of an event loop's interface that tasks, futures and timeouts use.
    The workflows of one host loop share it, because a semaphore binds to the first loop it sees.
    """

    def __init__(self, host_loop: asyncio.AbstractEventLoop) -> None:
        self._host_loop = weakref.proxy(host_loop)

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if not (scheduler := _get_scheduler(context)):
            return self._host_loop.call_soon_threadsafe(callback, *args, context=context)
        handle = asyncio.Handle(callback, args, scheduler.loop, context)
        scheduler.add_handle(handle)
        return handle

    call_soon_threadsafe = call_soon

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Any:
        """Start a durable timer. The future that is returned serves as its handle."""
        if delay <= 0:
            return self.call_soon(callback, *args, context=context)
        is_sleep = getattr(callback, "__module__", "") == "asyncio.futures"
        name = "asyncio.sleep" if is_sleep else TIMEOUT_NAME
        timer = _require_scheduler().create_timer(name, round(delay, 4))
        context = copy_context() if context is None else context
        timer.add_done_callback(lambda _: timer.cancelled() or callback(*args), context=context)
        return timer

    def call_at(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        return self.call_later(when - self.time(), callback, *args, context=context)

    def time(self) -> float:
        return _require_scheduler().time

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=cast(asyncio.AbstractEventLoop, self))

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        scheduler = _require_scheduler()
        context = options.get("context")
        if context is not None and context.get(active_workflow) is not scheduler:
            context.run(active_workflow.set, scheduler)
        options["eager_start"] = bool(options.get("eager_start"))
        task = _OrderedTask(coro, scheduler, **options)
        scheduler.tasks[task] = None
        task.add_done_callback(scheduler.tasks.pop)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:
        return _require_scheduler().run_on_host(lambda: threads.run_in_thread(func, *args))

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        # An unretrieved error of a step is in the journal, and each replay would repeat it.
        logger.debug("%s", context.get("message"))

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return True

    def is_closed(self) -> bool:
        return False

    add_reader = add_writer = getaddrinfo = sock_connect = _reject_io
    create_connection = create_unix_connection = create_server = _reject_io
    create_datagram_endpoint = subprocess_exec = subprocess_shell = _reject_io


_loops: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _WorkflowLoop]
_loops = weakref.WeakKeyDictionary()


def _get_workflow_loop(host_loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    if host_loop not in _loops:
        _loops[host_loop] = _WorkflowLoop(host_loop)
    return cast(asyncio.AbstractEventLoop, _loops[host_loop])
