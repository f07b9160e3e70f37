import pytest

from outlast import AsyncRuntime, Runtime
from tests.support.services import DATABASES, postgres, postgres_url  # noqa: F401


@pytest.fixture(params=DATABASES)
def journal(request, tmp_path):
    """The journal location. Each test that uses it runs on both SQLite and PostgreSQL."""
    if request.param == "postgres":
        return request.getfixturevalue("postgres_url")
    return str(tmp_path / "journal.db")


@pytest.fixture
def runtime(journal):
    runtime = Runtime(journal)
    yield runtime
    runtime.close(wait=False)


@pytest.fixture
def second_runtime(journal):
    """A second runtime on the same journal. Like another process, it shares no other state."""
    runtime = Runtime(journal)
    yield runtime
    runtime.close(wait=False)


@pytest.fixture
async def async_runtime(journal):
    runtime = AsyncRuntime(journal)
    yield runtime
    await runtime.close(wait=False)
