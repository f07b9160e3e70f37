import pytest

from outlast import AsyncRuntime
from tests.workspace.conversation import Conversation
from tests.workspace.support import open_workspace


@pytest.fixture
def root(tmp_path):
    directory = tmp_path / "my wörkspace"
    directory.mkdir()
    return directory


@pytest.fixture
async def tools(root):
    async with open_workspace(root) as tools:
        yield tools


@pytest.fixture
async def async_runtime(isolated_environment):
    async with AsyncRuntime() as runtime:
        yield runtime


@pytest.fixture
def conversation(async_runtime, root):
    return Conversation(async_runtime, root)
