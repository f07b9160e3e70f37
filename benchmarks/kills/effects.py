"""The log of what tools did and what callers were told, which is independent of the journal."""

import os
import time
from pathlib import Path
from typing import Literal

import msgspec

FILE_NAME = "effects"
"""In the trial's directory, which is the working directory of each victim."""

type WorkKind = Literal["call", "request"]
type AcknowledgementKind = Literal["event", "status", "result", "decision", "signal", "memory"]


class Effect(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: WorkKind | AcknowledgementKind
    run_id: str = ""
    call_id: str = ""
    key: str = ""
    """For a call, the operation that it performs, as `RUN/NAME`. RUN is the root run's id."""
    index: int = 0
    """A request's step, an event's `seq`, or a signal's value."""
    value: object = None
    pid: int = 0
    at: float = 0.0

    @property
    def is_work(self) -> bool:
        return self.kind in ("call", "request")


_decoder = msgspec.json.Decoder(Effect)


def record_effect(kind: WorkKind | AcknowledgementKind, **fields) -> None:
    effect = Effect(kind, pid=os.getpid(), at=time.time(), **fields)
    with Path(FILE_NAME).open("ab", buffering=0) as file:
        file.write(msgspec.json.encode(effect) + b"\n")


def decode_effects(content: bytes) -> list[Effect]:
    """Decode the complete lines. Another process may be writing the last one."""
    return _decoder.decode_lines(content.rpartition(b"\n")[0])


def read_effects(directory: Path = Path()) -> list[Effect]:
    return decode_effects((directory / FILE_NAME).read_bytes())


def collect_receipts(effects: list[Effect], run_id: str) -> dict[str, str]:
    """Return, by key, the receipt of the latest execution of each operation of a root run."""
    return {effect.key: effect.value for effect in effects if effect.key.startswith(f"{run_id}/")}
