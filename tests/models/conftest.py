import os

import pytest

from outlast.models.remote import retry
from tests.models.server import FakeServer


@pytest.fixture
async def server(monkeypatch):
    """A scripted provider. It is also the proxy, so that no request can leave the machine."""
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_base_url", "_endpoint")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", os.environ["OUTLAST_HOME"])
    async with FakeServer() as server:
        monkeypatch.setenv("ALL_PROXY", server.origin)
        monkeypatch.setenv("OLLAMA_HOST", server.origin)
        yield server


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "_INITIAL_DELAY_SECONDS", 1e-5)
