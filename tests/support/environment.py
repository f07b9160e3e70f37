"""Helpers for required executables, external data sets and polling."""

import os
import shutil
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def require_executable(name):
    """Return the path of `name`. If it is missing, skip the test, or fail it in CI."""
    if path := shutil.which(name):
        return path
    if os.environ.get("CI"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed")


def find_external_dataset(name):
    """Return the directory of a third-party data set, or None if it is absent."""
    directory = ROOT.parent / "shared" / "data" / name
    return directory if directory.exists() else None


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.01)
    return value
