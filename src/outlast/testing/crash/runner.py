"""The crash test: kill a run at every point, resume it, and report the outcome."""

import os
import signal
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from outlast.core.agent import AgentSpec
from outlast.core.errors import OutlastError, UsageError
from outlast.core.events import SignalSent, Status
from outlast.core.formatting import format_tool_call
from outlast.core.messages import ToolCall, generate_id
from outlast.core.metadata import Metadata
from outlast.core.workflow import WorkflowSpec
from outlast.runtime.run_config import RunConfig
from outlast.runtime.validation import validate_message, validate_metadata
from outlast.system.error_formatting import format_error
from outlast.system.event_loop import block_on
from outlast.testing.crash.scenario import Approve, CrashScenario
from outlast.testing.crash.scenario_log import ScenarioLog
lazy from outlast.runtime.workflows.signals import build_signal


@dataclass(frozen=True, slots=True)
class Crash:
    """One kill, and the outcome of the resume."""

    point: str
    status: Status
    answer: str
    reason: str
    repeated: list[ToolCall]
    """Calls that ran more often than they would have without the kill."""
    in_doubt: list[ToolCall]
    """Calls whose outcome was reported to the model or the user as unknown."""
    awaits_decision: bool = False
    """True if the resume was left `waiting` for a person to decide on a step in doubt."""


@dataclass(frozen=True, slots=True, repr=False)
class CrashReport:
    status: Status
    """The status of the baseline run, which is not killed."""
    crashes: list[Crash]
    killed: bool
    """False if fork() is unavailable, in which case runs were cancelled in this process."""
    denied: list[str]
    """The tools that were not tested because they need approval."""
    missing_signals: Sequence[str] = ()
    """The signals for which the baseline run was left `waiting`."""

    @property
    def repeated(self) -> list[str]:
        """The names of the tools with a repeated call."""
        return sorted({call.name for crash in self.crashes for call in crash.repeated})

    @property
    def in_doubt(self) -> list[str]:
        """The names of the tools with a call left in doubt."""
        return sorted({call.name for crash in self.crashes for call in crash.in_doubt})

    @property
    def unfinished(self) -> list[Crash]:
        """The resumes that neither had the baseline's status, nor await a decision."""
        return [
            crash
            for crash in self.crashes
            if crash.status != self.status and not crash.awaits_decision
        ]

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        """Whether no resume is `unfinished`, and none repeated a call."""
        return not (self.unfinished or self.repeated)

    def __repr__(self) -> str:
        return "\n".join(self._format_lines())

    def _format_lines(self) -> Iterator[str]:
        total = len(self.crashes)
        verb = "Killed" if self.killed else "Interrupted"
        undecided_count = sum(crash.awaits_decision for crash in self.crashes)
        finished_count = total - len(self.unfinished) - undecided_count
        suffix = f", and {undecided_count} wait for a decision" if undecided_count else ""
        yield f"{verb} at {total} points; {finished_count} resumes {self.status}{suffix}."
        if not self.killed:
            yield "There is no fork() here, so no process died and the tools kept their memory."
        for title, kind in (("Repeated", "repeated"), ("Left in doubt", "in_doubt")):
            points_by_call = defaultdict(list)
            for crash in self.crashes:
                for call in getattr(crash, kind):
                    points_by_call[format_tool_call(call.name, call.arguments, 80)].append(
                        crash.point
                    )
            yield f"{title}:" if points_by_call else f"{title}: none."
            for call, points in points_by_call.items():
                location_text = (
                    f"at {len(points)} points, the first" if points[1:] else "when killed"
                )
                yield f"  {call}, {location_text} {points[0]}"
        for crash in self.unfinished:
            yield f"Ended {crash.status} when killed {crash.point}: {crash.reason}"
        if self.denied:
            yield f"Denied, and so not tested: {', '.join(self.denied)}. Pass approve=True."
        if self.missing_signals:
            yield f"Left waiting for signals: {', '.join(self.missing_signals)}. Pass signals=."


def crash_test(
    agent: AgentSpec,
    prompt: Any = None,
    *,
    deps: Any = None,
    metadata: Metadata | None = None,
    approve: Approve = None,
    signals: Mapping[str, object] | Sequence[tuple[str, object]] = (),
    reset: Callable[[], object] = lambda: None,
    live: bool = False,
) -> CrashReport:
    """Run an agent or a workflow once as a baseline, then once per kill point.

    Tools and steps execute in every run. Timers are skipped.

    Args:
        prompt: An agent's prompt, or a workflow's input.
        approve: Whether to approve calls, or a function that takes the `Pending` and returns that
            decision or a question's answer. The default approves only a `ScriptedModel`'s calls.
        signals: Values by name, or (name, value) pairs. Each is sent once, when it is awaited.
        reset: Called before each run, to restore the state that the tools change.
        live: Send requests to a real model in every run. By default, the baseline run's replies
            are reused.
    """
    if not isinstance(agent, AgentSpec):
        raise UsageError(f"agent must be an Agent, got {agent!r}. Call crash_test(agent, prompt).")
    if isinstance(agent, WorkflowSpec):
        prompt = agent.encode_input(prompt)
    else:
        validate_message(prompt, ())
    signal_events = _build_signals(signals)
    metadata = validate_metadata(metadata)
    can_fork = hasattr(os, "fork")

    def run_scenario(point: str, baseline: ScenarioLog | None) -> ScenarioLog:
        reset()
        with TemporaryDirectory(prefix="outlast-crash-") as directory:
            replies = baseline.replies if baseline and not live else None
            scenario = CrashScenario(
                Path(directory),
                generate_id(),
                RunConfig(agent, deps),
                prompt,
                approve,
                replies,
                metadata,
                signal_events,
            )
            for kill_point in (point, "") if point else ("",):
                if can_fork:
                    _run_in_child(scenario, kill_point)
                else:
                    block_on(scenario.run(kill_point, None))
            return scenario.log_file.read()

    baseline = run_scenario("", None)
    if baseline.status == "failed":
        hint = " To approve its calls, pass approve=True." if baseline.denied else ""
        raise OutlastError(f"The run fails even without a crash: {baseline.reason}{hint}")
    runs = ((point, run_scenario(point, baseline)) for point in baseline.points)
    crashes = [
        Crash(
            point,
            log.status,
            log.answer,
            log.reason,
            _find_repeated_calls(log, baseline),
            log.in_doubt,
            log.awaits_decision,
        )
        for point, log in runs
        if log.was_killed  # with different timing, a run may never reach the point
    ]
    denied = sorted({*baseline.denied})
    return CrashReport(baseline.status, crashes, can_fork, denied, baseline.missing_signals)


def _build_signals(
    signals: Mapping[str, object] | Sequence[tuple[str, object]],
) -> list[SignalSent]:
    pairs = signals.items() if isinstance(signals, Mapping) else signals
    if not (
        isinstance(pairs, Collection)
        and all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs)
    ):
        raise UsageError(
            f"signals must be a dict of values by name, or (name, value) pairs; got {signals!r}."
        )
    return [build_signal(name, value, str(index)) for index, (name, value) in enumerate(pairs)]


def _find_repeated_calls(log: ScenarioLog, baseline: ScenarioLog) -> list[ToolCall]:
    """Return the calls that the resume retried, or that the model repeated after a crash."""
    calls = {call.call_id: call for call in log.entered}
    execution_counts = Counter(call.call_id for call in log.entered) - Counter(log.retried)
    baseline_counts = Counter(
        map(_get_call_key, {call.call_id: call for call in baseline.entered}.values())
    )
    call_counts: Counter[str] = Counter()
    repeated = []
    for call_id, call in calls.items():
        call_key = _get_call_key(call)
        call_counts[call_key] += 1
        if execution_counts[call_id] > 1 or call_counts[call_key] > baseline_counts[call_key] > 0:
            repeated.append(call)
    return repeated


def _get_call_key(call: ToolCall) -> str:
    return f"{call.name}{sorted(call.arguments.items())}"


def _run_in_child(scenario: CrashScenario, kill_point: str) -> None:
    """Run `scenario` in a forked process.

    Forking needs no pickling, so closures work, and each child starts with the test's memory.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # the child starts its own threads
        pid = os.fork()
    if not pid:
        try:
            # Keep runs that the tools start out of the user's journal and projects too.
            os.environ["OUTLAST_JOURNAL"] = str(scenario.directory / "other.db")
            os.environ["OUTLAST_PROJECTS"] = str(scenario.directory / "projects")
            os.environ["OTEL_SDK_DISABLED"] = "true"
            block_on(scenario.run(kill_point, lambda: os.kill(os.getpid(), signal.SIGKILL)))
        except BaseException as error:
            scenario.log_file.append(status="failed", reason=format_error(error))
        finally:
            os._exit(0)
    try:
        os.waitpid(pid, 0)
    except BaseException:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        raise
