"""The assistant builds, tests and commits a web app: python web_app_scenario.py [CRASH_AFTER]

With CRASH_AFTER, the process sends itself SIGKILL when a tool's result has that text.
"""

import json
import os
import signal
import sys

from outlast import Runtime
from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from outlast.tools.web import browser, browser_session
from tests.support.agents import create_tool_call, list_call_results

PAGE = """\
<!doctype html><title>Greeter</title>
<label>Name <input id="nameInput"></label><button onclick="greet()">Greet</button><h1></h1>
<script>
function greet() { document.querySelector("h1").textContent = "Hello, " + nameImput.value; }
</script>
"""
SERVE = create_tool_call("run_command", command="python -m http.server 0", background=True)


def create_test_calls(results):
    url = next(r.details["url"] for r in reversed(results) if "ports" in (r.details or {}))
    return [
        create_tool_call("browser", action="open", url=url),
        create_tool_call("browser", action="type", selector="#nameInput", text="Ada"),
        create_tool_call("browser", action="click", selector='role=button[name="Greet"]'),
    ]


def get_reply(request):
    """Return the next reply from the results alone, as a model does."""
    results = list_call_results(request)
    if not results:
        return [create_tool_call("write_file", path="index.html", content=PAGE), SERVE]
    last = results[-1]
    if "The browser was closed" in last.text:
        assert any("None of your commands listens" in result.text for result in results[-3:])
        return SERVE
    if last.call.name in ("run_command", "edit_file"):
        return create_test_calls(results)
    if "ReferenceError: nameImput is not defined" in last.text:
        return create_tool_call("edit_file", path="index.html", old="nameImput", new="nameInput")
    if "Hello, Ada" in last.text:
        assert "No console or network errors" in last.text and last.images[0].is_image
        return create_tool_call("git_commit", message="Add a greeter", paths=["index.html"])
    return last.text


def main(crash_after=""):
    def get_reply_or_crash(request):
        if crash_after and any(crash_after in r.text for r in list_call_results(request)):
            os.kill(os.getpid(), signal.SIGKILL)
        return get_reply(request)

    browser.MAX_SECONDS = browser_session.ACTION_TIMEOUT_SECONDS = 200  # for a loaded machine
    agent = assistant("project", model=ScriptedModel(get_reply_or_crash))
    with Runtime() as runtime:
        run = runtime.start(agent, "Build a greeter, and commit it", id="greeter")
        assert run.result().status == "waiting", run.result()
        (pending,) = run.result().pending
        run.approve(pending.call_id)
        result = run.result()
    print(json.dumps([result.status, result.verified, result.output, pending.preview]))


if __name__ == "__main__":
    main(*sys.argv[1:])
