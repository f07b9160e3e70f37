"""What a scenario of a crash test did. It is stored in a file, so that it survives the kill."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from outlast.core import events as e
from outlast.core.messages import Reply, ToolCall


class ScenarioLog(msgspec.Struct):
    status: e.Status = "failed"
    reason: str = "Its process died, and not by the test's kill."
    answer: str = ""
    was_killed: bool = False
    points: list[str] = []
    """The kill points that the run passed."""
    replies: list[tuple[str, Reply]] = []
    """The replies of real models, each with its position in the run tree."""
    entered: list[ToolCall] = []
    retried: list[str] = []
    in_doubt: list[ToolCall] = []
    denied: list[str] = []
    awaits_decision: bool = False
    sent_signal_ids: list[str] = []
    missing_signals: list[str] = []
    clock_offset: float | None = None
    """The value of `clock.get_offset()` after the latest skipped timer."""


@dataclass(frozen=True, slots=True)
class ScenarioLogFile:
    path: Path

    def append(self, **fields: object) -> None:
        """Set fields of the `ScenarioLog`. A list extends the field's earlier value."""
        with self.path.open("ab") as file:
            file.write(msgspec.json.encode(fields) + b"\n")

    def read(self) -> ScenarioLog:
        merged: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            for line in self.path.read_bytes().splitlines():
                for name, value in msgspec.json.decode(line).items():
                    merged[name] = merged.get(name, []) + value if type(value) is list else value
        return msgspec.convert(merged, ScenarioLog)
