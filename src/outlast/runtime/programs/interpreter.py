"""One execution of a program in a Monty process, which pauses whenever it needs a result.

Its clock and its random numbers come from its caller, so the same results give the same execution.
"""

import json
import random
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any, Protocol

import msgspec

from outlast.core.messages import Json
from outlast.core.text import sanitize_for_storage, truncate_middle, truncate_to_line
from outlast.core.tool import coerce_to_tool_result
from outlast.runtime.programs import source
from outlast.runtime.programs.limits import ProgramLimits, estimate_expanded_size
from outlast.runtime.programs.monty import load_monty
from outlast.runtime.programs.output import BoundedText, ProgramOutput
from outlast.runtime.workflows.replay import StepRequest
from outlast.system import threads

_PROGRAM_FILENAME = "<python-input-1>"
_MAX_ARGUMENTS_LENGTH = 20_000_000
_MAX_OTHER_SUSPENSIONS = 100_000
"""Reads of the clock and the like, which the limit on CPU time does not cover."""
_SUSPENSIONS_PER_CALL = 4
_MAX_RANDOM_BYTES = 1 << 20
_MAX_FRAMES = 10
_MAX_MESSAGE_LENGTH = 4000
_FUTURE = {"future": ...}


class LimitExceededError(Exception):
    """Ends a program, which cannot catch it."""


class ProgramHost(Protocol):
    def get_time(self) -> float: ...

    def create_calls(self, calls: Iterable[tuple[str, list[Any], Json]]) -> list[StepRequest]:
        """Take each call's identifier, positional arguments and keyword arguments.

        Raise TypeError for the program to catch, or LimitExceededError. No call then counts.
        """

    def create_timer(self, seconds: float) -> StepRequest:
        """Raise LimitExceededError if the program may not sleep for `seconds`."""

    async def wait_if_stopping(self) -> None:
        """Return only if this process is not about to interrupt the run."""


@dataclass(frozen=True, slots=True)
class CallBatch:
    """The calls of one `asyncio.gather`, for which the program gets one result."""

    requests: list[StepRequest]
    return_exceptions: bool


@dataclass(slots=True)
class Pause:
    """Every task of the program is blocked."""

    requests: dict[int, StepRequest | CallBatch] = field(default_factory=dict)
    """By the interpreter's id, the steps that it has requested since its previous pause."""
    blocking_id: int | None = None
    """The id of a `time.sleep`, before whose result no other may be delivered."""


class Interpreter:
    """Use it on the process's event loop. An error of the program is part of its output."""

    def __init__(self, code: str, seed: str, limits: ProgramLimits, host: ProgramHost) -> None:
        self._code = code
        self._executed_code = source.replace_gather(code)
        self._seed = seed
        self._limits = limits
        self._host = host
        self._random = random.Random(f"urandom {seed}")
        self._printed = BoundedText(limits.max_output_length)
        self._resources = AsyncExitStack()
        self._monty: Any = None
        self._session: Any = None
        self._snapshot: Any = None
        self._await_offset: int | None = None
        """The byte offset of the `await` that the main task last blocked on."""
        self._rejected_calls: deque[dict[int, Json]] = deque()
        """By the interpreter's id, the undelivered errors of calls with invalid arguments."""
        self._exported_bytes = 0

    async def start(self, identifiers: Iterable[str]) -> Pause | ProgramOutput:
        """Start the process, and execute the program with a function for each of `identifiers`."""
        self._monty = await threads.run_in_thread(load_monty)
        return await self._run_until_blocked(partial(self._start_program, identifiers))

    async def resume(self, call_id: int, result: Json) -> Pause | ProgramOutput:
        """Continue with `result`, which has either `return_value` or `exception`."""
        is_future = isinstance(self._snapshot, self._monty.AsyncFutureSnapshot)
        argument = {call_id: result} if is_future else result
        return await self._run_until_blocked(partial(self._snapshot.resume, argument))

    async def close(self) -> None:
        """Kill the process, even while it executes."""
        await self._resources.aclose()

    async def _start_program(self, identifiers: Iterable[str]) -> Any:
        limits = self._limits
        pool = self._monty.AsyncMonty(
            max_processes=1,
            min_processes=0,
            execution_clock="cpu" if sys.platform == "linux" else "wall",
            request_timeout=limits.max_cpu_seconds * 10 + 60,
        )
        await self._resources.enter_async_context(pool)
        session = pool.checkout(
            limits={
                "max_feed_duration_secs": limits.max_cpu_seconds,
                "max_memory": limits.max_memory_bytes,
                "max_suspensions": limits.max_calls * _SUSPENSIONS_PER_CALL
                + _MAX_OTHER_SUSPENSIONS,
            },
            os_policy={
                "datetime": "call_host",
                "sleep": "call_host",
                "random_start": {"seed": self._seed},
            },
        )
        self._session = await self._resources.enter_async_context(session)
        await self._session.feed_run(source.build_prelude(identifiers))
        return await self._session.feed_start(
            self._executed_code,
            print_callback=lambda stream, text: self._printed.append(text),
        )

    async def _run_until_blocked(
        self, proceed: Callable[[], Awaitable[Any]]
    ) -> Pause | ProgramOutput:
        monty, pause = self._monty, Pause()
        try:
            self._snapshot = await proceed()
            while not isinstance(snapshot := self._snapshot, monty.MontyComplete):
                if isinstance(snapshot, monty.AsyncFutureSnapshot):
                    self._record_position(snapshot.position)
                    if not self._rejected_calls:
                        return pause
                    self._snapshot = await snapshot.resume(self._rejected_calls.popleft())
                elif isinstance(snapshot, monty.AsyncFunctionSnapshot) and (
                    result := self._handle_call(snapshot, pause)
                ):
                    if pause.blocking_id is not None:
                        return pause
                    self._snapshot = await snapshot.resume(result)
                else:  # an undefined name, or a file: the interpreter raises the usual error
                    self._snapshot = await snapshot.resume_auto()
            return await self._build_output(snapshot.output, bool(pause.requests))
        except (monty.MontyError, LimitExceededError) as error:
            if isinstance(error, monty.MontyCrashedError):
                await self._host.wait_if_stopping()
            return ProgramOutput(self._printed.get_text(), error=self._format_error(error))

    def _record_position(self, position: Any) -> None:
        if position.filename == _PROGRAM_FILENAME:
            self._await_offset = position.start

    def _handle_call(self, snapshot: Any, pause: Pause) -> Json | None:
        """Return the result of a call of the host, or None if the program may not make it."""
        name, args = snapshot.function_name, snapshot.args
        self._record_position(snapshot.position)
        if not snapshot.is_os_function:
            if name == source.HOST_BATCH_FUNCTION:
                return self._handle_batch(snapshot, pause)
            if name != source.HOST_FUNCTION:
                return None
            try:
                (request,) = self._host.create_calls([self._convert_arguments(args)])
            except (TypeError, ValueError, RecursionError) as error:
                # It is raised once the main task has blocked, so that its line is known.
                exception = TypeError(f"invalid arguments: {error}")
                self._rejected_calls.append({snapshot.call_id: {"exception": exception}})
            else:
                pause.requests[snapshot.call_id] = request
            return _FUTURE
        now = self._host.get_time()
        match name, args:
            case "time.sleep" | "asyncio.sleep", [seconds] if seconds > 0:
                pause.requests[snapshot.call_id] = self._host.create_timer(seconds)
                pause.blocking_id = snapshot.call_id if name == "time.sleep" else None
                return _FUTURE
            case "time.sleep" | "asyncio.sleep", _:
                return {"return_value": None}
            case "time.time", _:
                return {"return_value": now}
            case "date.today", _:
                return {"return_value": datetime.fromtimestamp(now, UTC).date()}
            case "datetime.now", [zone]:
                value = datetime.fromtimestamp(now, zone or UTC)
                return {"return_value": value if zone else value.replace(tzinfo=None)}
            case "os.urandom", [size] if size <= _MAX_RANDOM_BYTES:
                return {"return_value": self._random.randbytes(size)}
        return None

    def _handle_batch(self, snapshot: Any, pause: Pause) -> Json:
        """Request the calls of a gather. If one is invalid, the program makes each separately."""
        exported_bytes = self._exported_bytes
        try:
            calls, return_exceptions = snapshot.args
            requests = self._host.create_calls(map(self._convert_arguments, calls))
        except TypeError, ValueError, RecursionError:
            self._exported_bytes = exported_bytes
            return {"return_value": None}
        pause.requests[snapshot.call_id] = CallBatch(requests, bool(return_exceptions))
        return _FUTURE

    def _count_exported_bytes(self, value: object) -> None:
        """Apply `max_memory_bytes` to the copies of the program's values in this process."""
        self._exported_bytes += estimate_expanded_size(value, self._monty.MontyClassProxy)
        if self._exported_bytes > (limit := self._limits.max_memory_bytes):
            raise LimitExceededError(
                f"The arguments of a program's calls and its value may take at most {limit:,} "
                "bytes in all. Pass less data."
            )

    def _convert_arguments(self, arguments: object) -> Any:
        self._count_exported_bytes(arguments)
        data = msgspec.to_builtins(arguments, enc_hook=self._get_attributes, str_keys=True)
        text = json.dumps(data, allow_nan=False)
        if len(text) > _MAX_ARGUMENTS_LENGTH:
            raise ValueError(f"they exceed {_MAX_ARGUMENTS_LENGTH:,} characters")
        return msgspec.json.decode(text, type=tuple[str, list[Any], dict[str, Any]])

    def _get_attributes(self, value: Any) -> object:
        if isinstance(value, self._monty.MontyClassProxy):
            return value.attributes
        if isinstance(value, BaseException):
            return repr(value)
        raise TypeError(f"{truncate_to_line(repr(value))} has no JSON form")

    async def _build_output(self, value: object, has_open_calls: bool) -> ProgramOutput:
        text = None if value is None else self._format_value(value)
        unawaited = await self._session.feed_run(source.UNAWAITED_NAMES)
        return ProgramOutput(
            self._printed.get_text(),
            text,
            unawaited=list(map(str, unawaited)),
            has_open_calls=has_open_calls,
        )

    def _format_value(self, value: object) -> str:
        try:
            self._count_exported_bytes(value)
            with suppress(TypeError, ValueError, RecursionError):  # it has no JSON form
                value = msgspec.to_builtins(value, enc_hook=self._get_attributes)
            text = coerce_to_tool_result(value).text
        except (ValueError, RecursionError) as error:
            raise LimitExceededError(f"The program's value cannot be shown: {error}") from None
        return truncate_middle(text, self._limits.max_output_length)

    def _format_error(self, error: Any) -> str:
        """Return the error, and then the lines of the program that led to it."""
        monty = self._monty
        line_numbers: list[int] = []
        if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            message = error.display("type-msg")
            frames = error.traceback()
            line_numbers = [frame.line for frame in frames if frame.filename == _PROGRAM_FILENAME]
        elif isinstance(error, monty.MontyCrashedError):
            cause = "exceeded its time limit" if error.timed_out else "crashed"
            message = f"The interpreter {cause}: {error}"
        else:
            message = str(error)
        is_resource_error = isinstance(error, monty.MontyError) and isinstance(
            error.exception(), TimeoutError | MemoryError
        )
        if not line_numbers and self._await_offset is not None and not is_resource_error:
            line_numbers = [self._executed_code.encode().count(b"\n", 0, self._await_offset) + 1]
        lines = dict(enumerate(self._code.split("\n"), 1))
        locations = (
            f"  line {number}: {truncate_to_line(lines.get(number, ''), 200)}"
            for number in line_numbers[-_MAX_FRAMES:]
        )
        message = sanitize_for_storage(truncate_middle(message, _MAX_MESSAGE_LENGTH))
        return "\n".join([message, *locations])
