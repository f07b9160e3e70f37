"""The verdict on changes and commands, for results that are costly to produce in a sandbox."""

import pytest

from outlast.assistant.verification.guardrail import build_verdict
from outlast.assistant.verification.task_analysis import TaskAnalysis
from outlast.assistant.verification.task_record import TaskRecord
from outlast.core.messages import CallResult, ToolCall


def build_write_result(path, content=""):
    call = ToolCall("write_file", {"path": path, "content": content})
    return CallResult(call, "Wrote it.", details={"path": path, "diff": ""})


def build_command_result(command, exit_code=0, text="", **details):
    call = ToolCall("run_command", {"command": command})
    details |= {"exit_code": exit_code, "has_output": text != NO_OUTPUT}
    return CallResult(call, text, details=details)


def build_interrupted_result(name, **arguments):
    return CallResult(ToolCall(name, arguments), "Unknown.", "unknown")


async def get_verdict(results):
    return await build_verdict(TaskAnalysis(TaskRecord("Go", results=results), "Done."), None)


WRITE_APP = build_write_result("app.py")
DENIED = CallResult(ToolCall("run_command", {"command": "make"}), "No.", "denied")
NO_OUTPUT = "(no output)\n[exit code 0]"


@pytest.mark.parametrize(
    ("expected", "results"),
    [
        (None, []),
        (None, [build_write_result("notes.md")]),
        (None, [build_command_result("grep x missing", 2)]),
        ("revise", [WRITE_APP]),
        ("revise", [build_command_result("pytest", 1)]),
        ("revise", [WRITE_APP, build_command_result("pytest"), WRITE_APP]),
        ("revise", [WRITE_APP, build_command_result("pytest", None, timed_out=True)]),
        (
            "revise",
            [WRITE_APP, build_command_result("pytest", 1), build_command_result("cat app.py")],
        ),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result("cd x && .venv/bin/pip install -r r.txt 2>&1 | tail; ls -l"),
            ],
        ),
        (
            "revise",
            [WRITE_APP, build_command_result("# look first\necho 'a; python app.py' &> log")],
        ),
        ("revise", [WRITE_APP, build_command_result("python app.py", None, pid=7)]),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result(
                    "python app.py; echo done", text="Traceback (most recent call last)"
                ),
            ],
        ),
        ("revise", [build_command_result("cat > a.py <<'END'\nprint(1)\nEND", changed=["a.py"])]),
        (
            True,
            [build_command_result("cat > a.py <<END\nit's\nEND\npython a.py", changed=["a.py"])],
        ),
        (
            True,
            [
                WRITE_APP,
                build_command_result("pytest", 1),
                WRITE_APP,
                build_command_result("cd x && A=1 pytest | tail"),
                build_write_result("README.md"),
            ],
        ),
        (
            True,
            [
                WRITE_APP,
                build_command_result("python app.py", None, pid=7),
                build_command_result("curl -f localhost"),
                build_command_result("kill 7", 1),
            ],
        ),
        (False, [WRITE_APP, DENIED]),
        ("revise", [WRITE_APP, build_command_result("python app.py", text=NO_OUTPUT)]),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result("pytest"),
                WRITE_APP,
                build_command_result("python app.py", text=NO_OUTPUT),
            ],
        ),
        (
            True,
            [
                WRITE_APP,
                build_command_result("pytest"),
                build_command_result("python app.py", text=NO_OUTPUT),
            ],
        ),
        (
            True,
            [WRITE_APP, build_command_result("python app.py", text=NO_OUTPUT, changed=["out.csv"])],
        ),
        (None, [build_command_result("python app.py", text=NO_OUTPUT)]),
        ("revise", [build_write_result("bin/tool", "#!/bin/sh")]),
        ("revise", [WRITE_APP, build_command_result("python app.py || true")]),
        ("revise", [WRITE_APP, build_command_result("pytest; echo done", text="1 failed in 0.1s")]),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result('node a.js; echo "exit: $?"', text="exit: 1\n[exit code 0]"),
            ],
        ),
        (
            True,
            [
                WRITE_APP,
                build_command_result('node a.js; echo "exit: $?"', text="exit: 0\n[exit code 0]"),
            ],
        ),
        (
            True,
            [
                WRITE_APP,
                build_command_result("python app.py && cat log", text="error: as expected"),
            ],
        ),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result("curl localhost", text="<h1>Internal Server Error</h1>"),
            ],
        ),
        (
            "revise",
            [WRITE_APP, build_command_result("pytest && sed -i s/a/b/ app.py", changed=["app.py"])],
        ),
        (
            True,
            [
                WRITE_APP,
                build_command_result("python app.py && cat page.html", changed=["page.html"]),
            ],
        ),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result("for f in *.py; do nl $f; done; [ -f app.py ] && python -V"),
            ],
        ),
        (True, [WRITE_APP, build_command_result("env A=1 timeout 5 python app.py")]),
        (
            True,
            [
                WRITE_APP,
                build_command_result("python app.py & sleep 1; curl -f localhost; kill %1"),
            ],
        ),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result("pytest"),
                build_interrupted_result("edit_file", path="app.py"),
            ],
        ),
        (
            "revise",
            [
                WRITE_APP,
                build_command_result("pytest"),
                build_interrupted_result("run_command", command="sed -i s/a/b/ app.py"),
            ],
        ),
    ],
)
async def test_verdict_depends_on_changes_and_commands(expected, results):
    verdict = await get_verdict(results)
    assert (verdict.verified if verdict.action == "pass" else verdict.action) == expected


async def test_edit_is_required_only_if_code_changed():
    failure = build_command_result("pytest", 1)
    assert (await get_verdict([failure])).required_tools == ()
    assert (await get_verdict([WRITE_APP, failure])).required_tools == ("write_file", "edit_file")
