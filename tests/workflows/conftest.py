import pytest

from outlast import AsyncRuntime, Runtime
from outlast.system import clock


@pytest.fixture(autouse=True)
def reset_clock():
    yield
    clock.set_offset(0)


@pytest.fixture
def runtime(tmp_path):
    runtime = Runtime(tmp_path / "journal.db")
    yield runtime
    runtime.close(wait=False)


@pytest.fixture
async def async_runtime(tmp_path):
    runtime = AsyncRuntime(tmp_path / "journal.db")
    yield runtime
    await runtime.close(wait=False)
