import os
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from outlast.system.settings import is_api_key_name
from tests.support.fake_provider import FakeProvider

SETTINGS = (
    "ANTHROPIC_",
    "AZURE_",
    "OLLAMA_",
    "OPENAI_",
    "OTEL_",
    "OUTLAST_",
    "SEARXNG_",
    "TEMPORAL_",
)

# A shell's background job ignores Ctrl-C, and so would every process that the tests start.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="add the slow, exhaustive tests")
    parser.addoption("--real-model", action="store_true", help="add tests that need the 1.7B model")


def is_exhaustive(item):
    """Return whether an `exhaustive` marker applies to this case of a test."""
    is_first_case = not hasattr(item, "callspec") or not any(item.callspec.indices.values())
    return any(
        not (marker.kwargs.get("except_first") and is_first_case)
        for marker in item.iter_markers("exhaustive")
    )


def pytest_collection_modifyitems(config, items):
    def skip_unless_requested(item, option):
        if not (config.getoption(option) or os.environ.get("CI")):
            item.add_marker(pytest.mark.skip(reason=f"runs in CI, and with {option}"))

    for item in items:
        if item.get_closest_marker("real_model"):
            item.add_marker(pytest.mark.timeout(1200))
            skip_unless_requested(item, "--real-model")
        elif is_exhaustive(item):
            skip_unless_requested(item, "--exhaustive")


@pytest.fixture(scope="session")
def closed_address():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(scope="session")
def create_directory(tmp_path_factory):
    """Return a function that creates a directory. `mktemp` would list all the earlier ones."""
    parent = tmp_path_factory.mktemp("env")
    return lambda prefix: tempfile.mkdtemp(prefix=prefix, dir=parent)


@pytest.fixture(autouse=True)
def isolated_environment(create_directory, monkeypatch, closed_address):
    """No test sees the developer's keys, settings, journal or `.env`."""
    for name in list(os.environ):
        if name.startswith(SETTINGS) or is_api_key_name(name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OLLAMA_HOST", closed_address)
    monkeypatch.setenv("OUTLAST_HOME", create_directory("home"))
    monkeypatch.chdir(create_directory("cwd"))


@pytest.fixture
def home(isolated_environment):
    return Path(os.environ["OUTLAST_HOME"])


@pytest.fixture
def fake_provider(isolated_environment, monkeypatch):
    """A fake provider, which is also the default model of this process and its children."""
    with FakeProvider() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
