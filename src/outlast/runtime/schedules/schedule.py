"""`Schedule`: the definition of the times at which an agent or a workflow runs."""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Any, get_args

from outlast.core.agent import AgentSpec
from outlast.core.errors import UsageError
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.loader import register_loaded_schedule
from outlast.runtime.validation import validate_message, validate_metadata
lazy from outlast.core.cron import Cron
lazy from outlast.core.schedule_info import OnMissed, OnOverlap, ScheduleInfo

MAX_NAME_LENGTH = 150
SCHEDULE_KEY = "schedule"
"""The key of the schedule's name in the metadata of its runs."""


class Schedule:
    """Starts a run of `target` at each tick of `cron`, while a process serves the schedule.

    Args:
        target: An agent or a workflow.
        cron: Five fields, or six with the second first.
        input: The agent's prompt, or the workflow's input.
        timezone: The IANA name of the time zone in which `cron` is read.
        name: Identifies the schedule in its journal. The default is the target's name.
        metadata: The metadata of each run, to which `schedule` and `scheduled_at` are added.
        on_missed: After downtime, "run_latest" runs the latest missed tick, and "skip" none.
        on_overlap: While an earlier run is unfinished, "skip" starts no other, and "allow" does.
    """

    def __init__(
        self,
        target: AgentSpec,
        cron: str,
        input: Any = None,
        *,
        timezone: str | tzinfo = "UTC",
        name: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        on_missed: OnMissed = "run_latest",
        on_overlap: OnOverlap = "skip",
    ) -> None:
        if not isinstance(target, AgentSpec):
            raise UsageError(f"A schedule's target must be an agent or a workflow, got {target!r}.")
        self.target = target
        self.cron = cron
        self.input = input
        self.timezone = str(timezone) if isinstance(timezone, tzinfo) else timezone
        self.name = target.name if name is None else name
        self.metadata = dict(metadata or {})
        self.on_missed = on_missed
        self.on_overlap = on_overlap
        self._validate()
        self.file = register_loaded_schedule(self)

    def __repr__(self) -> str:
        return f"<schedule {self.name}: {self.cron} ({self.timezone})>"

    def _validate(self) -> None:
        name = self.name
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise UsageError(
                f"A schedule's name must be a str of 1 to {MAX_NAME_LENGTH} printable characters."
            )
        Cron(self.cron, self.timezone)
        for option, choices in {"on_missed": OnMissed, "on_overlap": OnOverlap}.items():
            if (value := getattr(self, option)) not in get_args(choices):
                expected = " or ".join(map(repr, get_args(choices)))
                raise UsageError(f"Schedule '{name}': {option} must be {expected}, got {value!r}.")
        try:
            validate_metadata(self.metadata)
            if isinstance(self.target, WorkflowSpec):
                self.target.encode_input(self.input)
            else:
                validate_message(self.input, ())
        except UsageError as error:
            raise UsageError(
                f"Schedule '{name}' cannot start '{self.target.name}' with its `input` and "
                f"`metadata`. {error}"
            ) from None

    def build_info(self) -> ScheduleInfo:
        """Return the state of this schedule before it is first served."""
        return ScheduleInfo(
            self.name,
            self.target.name,
            self.cron,
            self.timezone,
            self.on_missed,
            self.on_overlap,
            self.file,
        )
