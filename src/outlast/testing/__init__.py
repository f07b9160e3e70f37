"""Utilities for testing agents."""

from outlast.testing.crash.runner import Crash, CrashReport, crash_test
from outlast.testing.evals.runner import CaseResult, EvalReport, Score, evaluate
from outlast.testing.replayer.runner import replay
from outlast.testing.scripted_model import ScriptedModel
from outlast.testing.time_skipping import SkippingClock, skip_time

__all__ = [
    "CaseResult",
    "Crash",
    "CrashReport",
    "EvalReport",
    "Score",
    "ScriptedModel",
    "SkippingClock",
    "crash_test",
    "evaluate",
    "replay",
    "skip_time",
]
