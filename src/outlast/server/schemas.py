"""The response types and their JSON encoding, shared by HTTP and the WebSocket."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

import msgspec
from starlette.responses import JSONResponse

from outlast.core.errors import MessagePart
from outlast.core.events import Pending, Status
from outlast.core.memory import Memory
from outlast.core.messages import Json
from outlast.core.run_info import RunInfo
from outlast.core.schedule_info import ScheduleInfo
from outlast.journal.chat_text import ForkInfo

MissingInput = Literal["agent", "deps", "journal"]

encode_json = msgspec.json.Encoder().encode


# The names and docstrings of these structs are published in the OpenAPI document.
class ShellCommand(msgspec.Struct, frozen=True):
    text: str
    """A POSIX shell command for the server's machine."""
    missing: list[MissingInput]
    """What it may lack: the agent's file, the run's `deps`, or a PostgreSQL journal's URL."""


class Run(RunInfo, frozen=True, kw_only=True):
    seq: int
    """The number of its latest event."""
    output: Any
    """The answer or the workflow's result, once it has completed."""
    reason: str
    """Why it failed or stopped."""
    pending: list[Pending]
    """The calls that wait for `approve`, `deny` or `answer`."""
    verified: bool | None
    """Whether a guardrail verified the answer, or null if none tried."""
    usage: Json
    """Token counts by kind, and `cost`."""
    served: bool
    """Whether this server can drive it."""
    resume_command: ShellCommand | None
    """What continues a root run that is not served. Only the operator gets it."""
    holds_processes: bool
    """Whether its tools hold resources, such as an app, that `close` releases."""
    working_seconds: float
    """Its time without sleeps, waits for input and downtime."""
    working_as_of: float | None
    """While the run works, the Unix time up to which `working_seconds` is counted."""
    message_seq: int | None = None
    """The `seq` of the message that `message_id` selected."""


class RunTime(msgspec.Struct):
    """Its fields are those of `Run`."""

    working_seconds: float
    working_as_of: float | None


class Page(msgspec.Struct):
    runs: list[RunInfo]
    total: int
    """The number of matching runs, on all pages."""
    statuses: dict[str, int]
    """The number of runs by status that match `q`, `agent` and `metadata`."""
    sleeping_count: int
    """How many of the `waiting` ones wait only for a timer."""
    agents: list[str]
    """The agents of the runs that match `metadata`."""
    forks: dict[str, ForkInfo] = {}
    """By run id, if `forks` was requested."""
    working_times: dict[str, RunTime] = {}
    """By run id, if `times` was requested."""


class History(TypedDict):
    events: Sequence[Any]
    """Each has `type`, `seq` and `at`. Its other fields are omitted at their defaults."""


class Deletion(TypedDict):
    deleted: list[str]
    """The ids of everything that was deleted."""


class ScheduleStatus(ScheduleInfo, frozen=True, kw_only=True):
    """A schedule, with the status of its last run. `served` says whether this server runs it."""

    last_status: Status | None
    is_last_run_sleeping: bool
    served: bool
    run_command: ShellCommand | None
    """What runs a schedule that is not served."""


class ScheduleList(msgspec.Struct):
    schedules: list[ScheduleStatus]


class MemoryList(msgspec.Struct):
    memories: list[Memory]
    has_more: bool


class Fault(msgspec.Struct, omit_defaults=True):
    """An error, in the format that OpenAI's clients read too."""

    status: int
    """The HTTP status."""
    message: str
    """The cause and the fix."""
    parts: Sequence[MessagePart] = ()
    """If `message` has ids of runs or calls, its pieces in order, with each id marked."""


class Refusal(msgspec.Struct):
    error: Fault


class MsgspecResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode_json(content)
