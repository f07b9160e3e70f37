"""The assistant with its own servers and real Chromium. Only the model is scripted."""

import json
import signal
import socket
import sys
from pathlib import Path

import pytest

from outlast import AsyncRuntime
from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from outlast.tools.web import browser, browser_session
from outlast.tools.web.chromium import find_chromium
from outlast.tools.workspaces.servers import list_conversation_ports
from tests.assistant import web_app_scenario
from tests.assistant.web_app_scenario import SERVE
from tests.support.agents import create_tool_call, list_call_results
from tests.support.environment import require_executable
from tests.support.processes import run_process, run_python
from tests.support.repositories import create_repository, run_git, write_files
from tests.workspace.support import requires_sandbox, serve_directory

pytestmark = [requires_sandbox, pytest.mark.timeout(300)]


@pytest.fixture
async def chromium():
    if not find_chromium():
        require_executable("chromium")
    yield
    await browser._instances.discard(find_chromium(), False)


class Conversation:
    """Makes one tool call in each turn of a run of the assistant."""

    def __init__(self, runtime, directory):
        self._runtime, self._replies, self.id = runtime, [], directory
        self._model = ScriptedModel(lambda request: self._replies.pop(0))
        self._agent = assistant(directory, model=self._model, self_check=False)

    async def call_tool(self, name, **arguments):
        self._replies = [create_tool_call(name, **arguments), "Done."]
        run = await self._runtime.send(self._agent, "Next", id=self.id)
        assert (await run.result()).status == "completed"
        return list_call_results(self._model.requests[-1])[-1]

    async def list_ports(self):
        journal = (await self._runtime.engine()).journal
        return await list_conversation_ports(self.id, journal.private_paths)


@pytest.fixture
async def runtime():
    async with AsyncRuntime() as runtime:
        yield runtime


@pytest.mark.exhaustive
@pytest.mark.parametrize("crash_after", ["", "Edited index.html"])
def test_assistant_builds_tests_fixes_and_commits_a_web_app(crash_after, chromium):
    project = create_repository(Path("project"), {"README.md": "# Greeter\n"})
    if crash_after:
        killed = run_process(sys.executable, web_app_scenario.__file__, crash_after, timeout=250)
        assert killed.returncode == -signal.SIGKILL, killed.stdout + killed.stderr
    finished = run_python(web_app_scenario.__file__, timeout=250)
    status, verified, answer, preview = json.loads(finished.stdout)
    assert (status, verified) == ("completed", True) and answer.startswith("Committed")
    assert "A\tindex.html" in preview and "nameInput.value" in preview
    assert run_git(project, "log", "--format=%s") == "Add a greeter\nStart"
    assert "nameInput.value" in run_git(project, "show", "HEAD:index.html")
    assert run_git(project, "status", "--short") == ""


async def test_read_page_reaches_a_port_only_while_the_conversation_alone_listens(runtime):
    write_files(Path("own"), {"page.txt": "mine"})
    own, other = Conversation(runtime, "own"), Conversation(runtime, "other")
    server = (await own.call_tool(SERVE.name, **SERVE.arguments)).details
    (port,) = server["ports"]
    url = f"localhost:{port}/page.txt"
    assert (await own.list_ports(), await other.list_ports()) == ([port], [])
    assert "mine" in (await own.call_tool("read_page", url=url)).text
    assert "not a public address" in (await other.call_tool("read_page", url=url)).text

    stop = f"kill {server['pid']}; while curl -so /dev/null {url}; do sleep 0.05; done"
    await own.call_tool("run_command", command=stop)
    with socket.create_server(("127.0.0.1", port)):
        assert "None of your commands" in (await own.call_tool("read_page", url=url)).text
        command = f"python -m http.server {port} --bind 127.0.0.2"
        shadow = await own.call_tool("run_command", command=command, background=True)
        assert shadow.details["ports"] == [port] and await own.list_ports() == []
        assert "not a public address" in (await own.call_tool("read_page", url=url)).text


@pytest.mark.exhaustive
async def test_browser_reports_errors_and_applies_the_policy_to_every_request(
    runtime, chromium, tmp_path, monkeypatch
):
    monkeypatch.setattr(browser, "MAX_SECONDS", 200)
    monkeypatch.setattr(browser_session, "MAX_SETTLE_SECONDS", 60)
    conversation = Conversation(runtime, "project")

    async def use_browser(action, **arguments):
        return await conversation.call_tool("browser", action=action, **arguments)

    with serve_directory(tmp_path) as private:
        page = f"""<img src="missing.png"><iframe src="http://{private.host}/frame"></iframe>
        <select onchange="alert(this.value)"><option>a<option value="b">Bee</select>
        <a href="http://{private.host}/link" target="_blank">Away</a>
        <script>
          fetch("http://{private.host}/fetch").catch(() => {{}});
          new WebSocket("ws://{private.host}/socket");
          console.error("broken </quoted>");
        </script>"""
        write_files(Path("project"), {"index.html": page})
        url = (await conversation.call_tool(SERVE.name, **SERVE.arguments)).details["url"]
        assert "No page is open" in (await use_browser("look")).text
        assert "not a public address" in (await use_browser("open", url=private.host)).text
        assert "can't be opened" in (await use_browser("open", url=tmp_path.as_uri())).text

        opened = await use_browser("open", url=url)
        assert opened.images[0].media_type == "image/jpeg" and opened.details["has_failed"]
        assert "Console error: broken &lt;/quoted>" in opened.text
        assert "missing.png: HTTP 404" in opened.text
        assert "/frame: 127.0.0.1 is not a public address" in opened.text
        selected = await use_browser("type", selector="select", text="Bee")
        assert "Accepted the alert dialog: b" in selected.text
        invalid = await use_browser("click", selector="a[")
        assert invalid.outcome == "error" and invalid.images
        await use_browser("click", selector="text=Away")
        assert private.paths == []

    instance = await browser._instances.get(find_chromium(), False)
    await (await instance.ensure_started())[0].close()
    assert "cookies and storage are gone" in (await use_browser("press", text="Enter")).text
    assert (await use_browser("open", url=url)).images
