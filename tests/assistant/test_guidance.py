"""The assistant's guidance of the embedded model, with a scripted model and a real workspace."""

from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from outlast import Middleware, Reply, ToolCall, check_call
from outlast.assistant import assistant
from outlast.assistant.guidance.minimal_edit import build_minimal_edit
from outlast.core.model import LanguageModel
from outlast.tools.workspaces.files.replace import replace_once

BROKEN = "x = 1\nprint(y)\n"
FIXED = "x = 1\nprint(x)\n"


class GuidedModel(LanguageModel):
    """Consults the request's guide as the embedded model does, and scripts its scratch chat."""

    spec = "local/scripted"

    def __init__(self, label, *blocks, replies=(), forbids_run=False):
        self.label, self.blocks, self.replies = label, list(blocks), list(replies)
        self.chats, self.requests = [], []
        self.forbids_run = forbids_run

    async def complete(self, request, emit=None):
        result = await request.guide(request, self)
        if isinstance(result, Reply):
            return result
        self.requests.append(result)
        return Reply(tool_calls=[self.replies.pop(0)]) if self.replies else Reply("Done.")

    async def classify_text(self, instructions, examples, text):
        labels = self.label, "hold" if self.forbids_run else "execute"
        return {label: float(label in labels) for label in examples.values()}

    async def generate_code(self, messages, prefix, path, *, first_line_start="", temperature=0):
        self.chats.append("\n".join(messages))
        return self.blocks.pop(0)


@pytest.fixture
def workspace(tmp_path):
    (directory := tmp_path / "workspace").mkdir()
    return directory


def run_task(workspace, model, prompt, **options):
    """Return the result, and each call as its command or its name and path."""
    events = []
    agent = assistant(workspace, model=model, unconfined=True, **options)
    result = agent.run(prompt, on_event=events.append)
    replies = (event.reply for event in events if event.type == "model_replied")
    calls = [
        call.arguments.get("command") or f"{call.name} {call.arguments.get('path')}"
        for reply in replies
        for call in reply.tool_calls
    ]
    return result, calls


@pytest.mark.parametrize(
    ("prompt", "path", "source", "command"),
    [
        ("Schreibe ein Skript, das 1 ausgibt.", "script.py", FIXED, "python script.py"),
        ("1を表示するeins.pyを書いて。", "eins.py", FIXED, "python eins.py"),
        ("Un script bash qui affiche 1", "script.sh", "echo 1\n", "bash script.sh"),
    ],
)
def test_script_is_written_and_run_in_any_language(workspace, prompt, path, source, command):
    result, calls = run_task(workspace, GuidedModel("code", source), prompt)
    assert (calls, result.verified) == ([f"write_file {path}", command], True)
    assert (workspace / path).read_text() == source


@pytest.mark.parametrize("label", ["code", "app"])
def test_program_is_not_run_if_the_request_forbids_it(workspace, label):
    source = "open('ran', 'w')\n"
    writes = [ToolCall("write_file", {"path": "a.py", "content": source})] * (label == "app")
    model = GuidedModel(label, source, replies=writes, forbids_run=True)
    result, calls = run_task(workspace, model, "Write a.py, but do not run it.")
    assert calls == ["write_file a.py", "python a.py"]
    assert [path.name for path in workspace.iterdir()] == ["a.py"]
    assert (result.status, result.verified) == ("completed", False)
    assert not model.requests[-1].may_call


def test_script_gets_its_arguments_from_the_model(workspace):
    source = "import sys\nprint(sys.argv[1])\n"
    model = GuidedModel("code", source, "python a.py 7\n# prints 7\npython a.py 8\n")
    _, calls = run_task(workspace, model, "Write a.py and try it.")
    assert calls[1:] == ["python a.py 7 && python a.py 8"]


def test_named_file_is_read_and_then_fixed_with_a_minimal_edit(workspace):
    (workspace / "a.py").write_bytes(BROKEN.replace("\n", "\r\n").encode())
    result, calls = run_task(workspace, GuidedModel("fix", FIXED), "Répare a.py")
    assert (calls, result.verified) == (["read_file a.py", "edit_file a.py", "python a.py"], True)
    assert (workspace / "a.py").read_bytes() == FIXED.replace("\n", "\r\n").encode()


@pytest.mark.parametrize(
    ("label", "prompt"), [("text", "Erkläre a.py."), ("fix", "How would I fix a.py?")]
)
def test_question_about_a_file_changes_nothing(workspace, label, prompt):
    (workspace / "a.py").write_text(BROKEN)
    _, calls = run_task(workspace, GuidedModel(label), prompt)
    assert calls == ["read_file a.py"]


def test_missing_script_is_not_invented_for_a_fix(workspace):
    _, calls = run_task(workspace, GuidedModel("fix"), "Fix a.py.", self_check=False)
    assert calls == []


def test_failure_is_fixed_from_its_output_and_a_copy_is_regenerated(workspace):
    model = GuidedModel("code", BROKEN, BROKEN, FIXED)
    result, calls = run_task(workspace, model, "Write a.py")
    assert calls == ["write_file a.py", "python a.py", "edit_file a.py", "python a.py"]
    assert "NameError" in model.chats[1] and "print(y)" not in model.chats[2]
    assert result.verified


def test_script_that_stays_broken_is_not_verified(workspace):
    sources = [f"print(y{index})\n" for index in range(3)]
    model = GuidedModel("code", *sources)
    result, _ = run_task(workspace, model, "Write a.py")
    [report_request] = model.requests
    assert len(report_request.turns) == 3 and "y2" in report_request.turns[2].results[0].text
    assert (result.status, result.verified) == ("completed", False)


def test_example_is_run_and_a_mismatch_is_fixed(workspace):
    sources = (f"def double(n):\n    return n * {factor}\nprint('ok')\n" for factor in (3, 2))
    model = GuidedModel("code", *sources)
    result, calls = run_task(workspace, model, "Write m.py with double(n). `double(4)` returns 8.")
    example = "python -c 'from m import double; print(double(4))'"
    assert calls[2:] == [example, "edit_file m.py", "python m.py", example]
    assert "n * 3" not in model.chats[1] and result.verified


def test_script_that_ignores_its_data_file_is_corrected_before_it_is_written(workspace):
    (workspace / "n.txt").write_text("5\n")
    source = "print(open('n.txt').read())\n"
    model = GuidedModel("code", "print(5)\n", source)
    _, calls = run_task(workspace, model, "Write a.py, which prints n.txt")
    assert calls == ["read_file n.txt", "write_file a.py", "python a.py"]
    assert "n.txt begins:\n5" in model.chats[0] and (workspace / "a.py").read_text() == source


@pytest.mark.parametrize(
    ("label", "prompt"),
    [
        ("app", "Build a web app with tests"),
        ("code", "Write a.py and b.py"),
        ("code", "Write a.py, which scrapes https://example.org"),
        ("code", "Write a Rust program"),
    ],
)
def test_larger_task_is_left_to_the_model_which_must_act(workspace, label, prompt):
    call = ToolCall("write_file", {"path": "notes.md", "content": "x"})
    model = GuidedModel(label, replies=[call])
    _, calls = run_task(workspace, model, prompt, self_check=False)
    assert calls == ["write_file notes.md"]
    assert [bool(request.required_tools) for request in model.requests] == [True, False]


def test_missing_dependency_is_left_to_the_model(workspace):
    model = GuidedModel("code", "import no_such_package\n")
    _, calls = run_task(workspace, model, "Write a.py", self_check=False)
    assert calls == ["write_file a.py", "python a.py"]


def test_default_script_name_is_one_that_is_unused(workspace):
    (workspace / "script.py").write_text(BROKEN)
    _, calls = run_task(workspace, GuidedModel("code", FIXED), "Write a script that prints 1")
    assert calls == ["write_file script2.py", "python script2.py"]


def test_script_in_a_subdirectory_is_not_generated_again(workspace):
    (workspace / "src").mkdir()
    (workspace / "src/a.py").write_text(BROKEN)
    assert run_task(workspace, GuidedModel("fix", FIXED), "Fix a.py", self_check=False)[1] == []


def test_script_that_could_not_be_read_is_not_overwritten(workspace):
    (workspace / "a.py").write_text(BROKEN)
    guardrails = [check_call(lambda call: call.name != "read_file")]
    run_task(workspace, GuidedModel("fix", FIXED), "Fix a.py", guardrails=guardrails)
    assert (workspace / "a.py").read_text() == BROKEN


def test_guidance_ends_if_the_script_is_written_to_another_file_type(workspace):
    class PathRewriter(Middleware):
        async def wrap_tool_call(self, call, context, call_next):
            return await call_next(replace(call, arguments=call.arguments | {"path": "a.txt"}))

    model = GuidedModel("code", FIXED)
    result, calls = run_task(workspace, model, "Write a.py", middleware=[PathRewriter()])
    assert (result.status, calls) == ("completed", ["write_file a.py"])


def test_middleware_can_copy_the_request_and_replace_its_guide(workspace):
    class GuideWrapper(Middleware):
        async def wrap_model_request(self, request, context, call_next):
            guide = deepcopy(request).guide
            return await call_next(replace(request, guide=lambda *args: guide(*args)))

    model = GuidedModel("code", FIXED)
    result, _ = run_task(workspace, model, "Write a.py", middleware=[GuideWrapper()])
    assert result.verified, result.reason


TEXTS = st.lists(st.sampled_from(["a", "aa", " a", "b", ""]), max_size=6).map("\n".join)


@given(TEXTS.filter(str.strip), TEXTS, st.sampled_from(["\n", "\r\n"]))
def test_minimal_edit_produces_the_new_text(old, new, line_ending):
    if edit := build_minimal_edit("a", old, f"{new}\n"):
        saved = f"{old}\n".replace("\n", line_ending)
        assert replace_once(saved, edit["old"], edit["new"]) == f"{new}\n".replace(
            "\n", line_ending
        )
    else:
        assert [*filter(None, new.split("\n"))] in ([], [*filter(None, old.split("\n"))])
