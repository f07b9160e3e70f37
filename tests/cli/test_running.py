import json
import re
import signal
import sys
from pathlib import Path

import pytest

from outlast import Agent, Runtime
from outlast.runtime.validation import MAX_PROMPT_LENGTH
from outlast.testing import ScriptedModel
from tests.support.agents import create_tool_call
from tests.support.environment import ROOT, wait_until
from tests.support.fake_provider import list_tool_results
from tests.support.processes import OUTLAST, kill_process, run_cli, run_python, start_process


def get_run_statuses():
    with Runtime() as runtime:
        return {info.id: info.status for info in runtime.list()}


def echo_last_result(request):
    return list_tool_results(request)[-1]


def start_and_wait_for_hold(*command):
    process = start_process(*command)
    wait_until(lambda: Path("holding").exists() or process.poll() is not None)
    assert process.poll() is None, process.communicate()
    return process


def test_run_prints_text_calls_and_a_summary_line(fake_provider):
    fake_provider.script = [
        create_tool_call("calculate", expression="1234 * 5678"),
        echo_last_result,
    ]
    completed = run_cli("run", "What is 1234 * 5678?", "--id", "sum")
    assert completed.stdout == "7006652\n"
    model_line, call_line, result_line, summary_line = completed.stderr.splitlines()
    assert model_line == "Using openai-chat/scripted, which OUTLAST_MODEL names."
    assert (call_line, result_line) == (
        '→ calculate(expression="1234 * 5678")',
        "← calculate: 7006652",
    )
    assert re.match(r"completed · run sum · [\d.]+ s · 200 tokens in, 20 out", summary_line)

    assert run_cli("run", "What is 1234 * 5678?", "--id", "sum").stdout == "7006652\n"
    assert len(fake_provider.requests) == 2


def test_json_is_the_only_output_on_stdout(fake_provider, shop_arguments):
    fake_provider.script = [create_tool_call("add", a=1, b=2), "It is 3."]
    result = json.loads(run_cli("run", *shop_arguments, "--json", "--id", "r", "go").stdout)
    assert (result["id"], result["status"], result["output"]) == ("r", "completed", "It is 3.")
    assert result["usage"].items() >= {"input_tokens": 200, "cost": None}.items()


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    ("argv", "prompt"),
    [
        ([], "piped é"),
        (["-"], "piped é"),
        (["Read", "this:", "-"], "Read this: piped é"),
        (["-5 + 3?"], "-5 + 3?"),
    ],
)
def test_the_prompt_can_come_from_standard_input(fake_provider, shop_arguments, argv, prompt):
    fake_provider.script = ["ok"]
    run_cli("run", *shop_arguments, *argv, input="\ufeffpiped é\r\n")
    assert fake_provider.requests[0]["messages"][-1]["content"] == prompt


def test_oversized_stdin_is_rejected_not_truncated(fake_provider, shop_arguments):
    text = "x" * (MAX_PROMPT_LENGTH - 5) + " " * 20 + "and the end"
    assert "over 20,000,000" in run_cli("run", *shop_arguments, input=text, code=2).stderr


def test_image_type_is_detected_from_its_content(fake_provider, shop_arguments):
    fake_provider.script = ["ok"]
    Path("photo.png").write_bytes(b"\xff\xd8\xff\xe0")
    run_cli("run", *shop_arguments, "--image", "photo.png", "What is it?")
    assert "data:image/jpeg;base64," in json.dumps(fake_provider.requests)


@pytest.mark.exhaustive
def test_shared_paths_stay_readable_in_later_turns(fake_provider, tmp_path):
    (file := tmp_path / "notes.txt").write_text("Shared words")
    fake_provider.script = [create_tool_call("read_file", path=str(file)), echo_last_result] * 2
    assert "Shared words" in run_cli("run", "--share", tmp_path, "--id", "r", "Read").stdout
    assert "Shared words" in run_cli("send", "r", "Again").stdout
    assert "Shared words" not in run_cli("run", "Read").stdout


def test_secrets_are_redacted_from_log_output(fake_provider):
    fake_provider.script = [create_tool_call("complain"), "Done."]
    Path("noisy.py").write_text(
        "import logging, os\nfrom outlast import Agent\n"
        "def complain(): logging.getLogger('x').error('%s!', os.environ['SOME_API_KEY'])\n"
        "agent = Agent('noisy', tools=[complain])"
    )
    completed = run_cli("run", "--agent", "noisy.py", "go", env={"SOME_API_KEY": "sk-12345678"})
    assert "[masked]!" in completed.stderr


@pytest.mark.exhaustive
def test_escape_sequences_from_a_model_or_tool_are_sanitized(fake_provider, shop_arguments):
    escape_sequences = "\x1b]0;title\x07\x1b[2J\x9b[bold]text[/nope] &#27;[2J"
    fake_provider.script = [
        create_tool_call(escape_sequences, text=escape_sequences),
        escape_sequences,
    ]
    for env in ({}, {"FORCE_COLOR": "1", "TERM": "xterm"}):
        processes = [run_cli("run", *shop_arguments, escape_sequences, env=env)]
        processes += [
            run_cli("runs", env=env),
            run_cli("show", next(iter(get_run_statuses())), env=env),
        ]
        for text in (completed.stdout + completed.stderr for completed in processes):
            assert "[bold]text[/nope]" in text
            assert not re.search("\x1b]0|\x07|\x9b|\x1b\\[2J", text)


@pytest.mark.exhaustive
def test_failed_run_prints_its_error_and_can_be_resumed(fake_provider, shop_arguments):
    fake_provider.script = [401]
    failed = run_cli("run", *shop_arguments, "--id", "r", "--json", "go", code=1)
    assert json.loads(failed.stdout)["status"] == "failed"
    assert "Check the key" in failed.stderr and "outlast resume r" in failed.stderr
    fake_provider.script = ["Fixed."]
    assert run_cli("resume", "r").stdout == "Fixed.\n"


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    ("argv", "code", "message"),
    [
        (["run", "--model", "openai/gpt-5.4-mini", "hi"], 1, "OPENAI_API_KEY"),
        (["run", "--model", "opnai/x", "hi"], 2, "anthropic"),
        (["run"], 2, "empty"),
        (["run", "--nonsense", "hi"], 2, "--nonsense"),
        (["run", "--image", "missing.png", "hi"], 2, "not an image file"),
        (["run", "--image", "text.png", "hi"], 2, "not an image file"),
        (["run", "--share", "nowhere", "hi"], 2, "--share nowhere does not exist"),
        (["run", "--agent", "shop.py", "--share", ".", "hi"], 2, "are for the assistant"),
        (["--port", "70000"], 2, "Can't listen"),
        (["run", "--agent", "missing.py:agent", "hi"], 2, "no file .*--agent"),
        (["run", "--agent", "shop.py:nobody", "hi"], 2, "no agent 'nobody' .it has: shop"),
        (["run", "--agent", "broken.py", "hi"], 2, "broken.py, line 2: ZeroDivisionError"),
        (["run", "--agent", "twice.py", "hi"], 2, "two tools named 'len'"),
        (["resume"], 2, "No run is interrupted"),
        *[
            ([name, "ghost"], 2, "no run 'ghost'")
            for name in ("show", "resume", "approve", "cancel")
        ],
        (["delete", "--older-than", "soon"], 2, "Write it as 30d"),
    ],
)
def test_invalid_input_gets_one_clear_error(argv, code, message):
    Path("shop.py").write_text("from outlast import Agent\nagent = Agent('shop')")
    Path("text.png").write_text("No picture")
    Path("broken.py").write_text("\n1 / 0")
    Path("twice.py").write_text("from outlast import Agent\nAgent('a', tools=[len, len])")
    assert re.search(message, run_cli(*argv, code=code).stderr)


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize("termination", ["kill", "interrupt"])
def test_resume_finds_the_latest_run_and_its_agent_from_any_directory(
    fake_provider, shop_arguments, tmp_path, termination
):
    fake_provider.script = [create_tool_call("hold"), "Finished."]
    process = start_and_wait_for_hold(*OUTLAST, "run", *shop_arguments, "--id", "slow", "go")
    if termination == "kill":
        kill_process(process)
    else:
        process.send_signal(signal.SIGINT)
        assert "outlast resume slow" in process.communicate()[1] and process.returncode == 130
    assert get_run_statuses() == {"slow": "interrupted"}
    Path("released").touch()
    assert run_cli("resume", cwd=tmp_path, env={"OUTLAST_MODEL": ""}).stdout == "Finished.\n"
    assert len(fake_provider.requests) == 2


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    "script_tail",
    [
        "agent.run('go', deps='us')",
        "import asyncio; asyncio.run(agent.arun('go', deps='us'))",
        "from outlast import Runtime\nwith Runtime() as r: r.start(agent, 'go', deps='us')",
        "def main():\n    Agent('inner', tools=[hold]).run('go', deps='us')\nmain()",
    ],
)
def test_loading_a_script_without_a_main_guard_starts_no_run(
    fake_provider, shop_arguments, script_tail
):
    fake_provider.script = [create_tool_call("hold"), echo_last_result]
    Path("script.py").write_text(
        f"{Path('shop.py').read_text()}\n{script_tail}\nopen('after', 'w')"
    )
    kill_process(start_and_wait_for_hold(sys.executable, "script.py"))
    Path("released").touch()
    (run_id,) = get_run_statuses()
    assert run_cli("resume", run_id[:5]).stdout == "held for us\n"
    assert get_run_statuses() == {run_id: "completed"} and not Path("after").exists()


@pytest.mark.exhaustive
def test_missing_agent_error_names_the_agent_option(fake_provider, shop_arguments):
    fake_provider.script = [create_tool_call("hold"), "Finished."]
    guarded_source = (
        "from shop import *\nif __name__ == '__main__': Agent('shop', tools=[hold]).run('go')"
    )
    Path("script.py").write_text(
        guarded_source.replace("from shop import *", "from tools import *")
    )
    Path("tools.py").write_text(Path("shop.py").read_text().replace("agent = ", "# "))
    kill_process(start_and_wait_for_hold(sys.executable, "script.py"))
    Path("released").touch()
    assert "--agent file.py:name" in run_cli("resume", code=2).stderr
    Path("bare.py").write_text("from outlast import Agent\nagent = Agent('shop')")
    assert "needs tool 'hold'" in run_cli("resume", "--agent", "bare.py", code=2).stderr
    assert run_cli("resume", *shop_arguments).stdout == "Finished.\n"


@pytest.mark.exhaustive
def test_agent_from_a_factory_in_a_package_is_reloaded(fake_provider):
    fake_provider.script = ["one", "two"]
    Path("app").mkdir()
    Path("app/__init__.py").touch()
    Path("app/names.py").write_text("NAME = 'made'")
    source = "from outlast import Agent\nfrom .names import NAME\ndef make(): return Agent(NAME)"
    Path("app/agents.py").write_text(source)
    run_cli("run", "--agent", "app/agents.py:make", "--id", "r", "go")
    assert run_cli("send", "r", "more").stdout == "two\n"


def test_approve_and_deny_continue_the_run(fake_provider, shop_arguments):
    fake_provider.script = [
        [create_tool_call("pay", amount=5), create_tool_call("pay", amount=6)],
        echo_last_result,
    ]
    waiting = run_cli("run", *shop_arguments, "--id", "r", "--json", "go", code=3)
    first, second = (pending["call_id"] for pending in json.loads(waiting.stdout)["pending"])
    assert f"outlast approve r {first}" in waiting.stderr
    assert "Several calls are pending" in run_cli("approve", "r", code=2).stderr
    run_cli("approve", "r", first, "--arguments", '{"amount": 4}', code=3)
    assert "already decided" in run_cli("approve", "r", first, code=2).stderr
    assert "Too dear" in run_cli("deny", "r", second, "--reason", "Too dear").stdout
    assert Path("paid").read_text() == "4\n"


@pytest.mark.exhaustive
def test_send_and_cancel_reach_a_live_run(fake_provider, shop_arguments):
    fake_provider.script = [
        create_tool_call("hold"),
        lambda request: request["messages"][-1]["content"],
    ]
    owner = start_and_wait_for_hold(*OUTLAST, "run", *shop_arguments, "--id", "r", "go")
    assert "is cancelled" in run_cli("cancel", "r").stderr
    owner.communicate()
    assert owner.returncode == 5
    assert run_cli("send", "r", "Go", "on").stdout == "Go on\n"

    Path("holding").unlink()
    owner = start_and_wait_for_hold(*OUTLAST, "run", *shop_arguments, "--id", "live", "go")
    sender = start_process(*OUTLAST, "send", "live", "A correction")
    with Runtime() as runtime:
        wait_until(lambda: runtime.get("live").history()[-1].type == "message_sent")
    Path("released").touch()
    assert owner.communicate()[0] == sender.communicate()[0] == "A correction\n"


def test_a_question_is_answered_with_send(fake_provider, shop_arguments):
    fake_provider.script = [create_tool_call("ask_user", question="Which?"), echo_last_result]
    assert "outlast send r" in run_cli("run", *shop_arguments, "--id", "r", "go", code=3).stderr
    assert run_cli("send", "r", "The red one").stdout == "The red one\n"


def test_fork_show_export_import_and_delete(fake_provider, shop_arguments):
    fake_provider.script = [
        create_tool_call("add", a=1, b=2),
        lambda request: request["messages"][-1]["content"],
    ]
    run_cli("run", *shop_arguments, "--id", "run-1", "go")
    fork = json.loads(run_cli("fork", "run-1", 1, "Otherwise", "--json").stdout)
    assert fork["output"] == "Otherwise"
    assert re.search(r"step 1  → add\(a=1, b=2\)", run_cli("show", "run").stdout)
    assert json.loads(run_cli("show", "run", "--json").stdout)["events"][0]["prompt"] == "go"
    assert [row["id"] for row in json.loads(run_cli("runs", "--json").stdout)] == [
        fork["id"],
        "run-1",
    ]

    Path("run.jsonl").write_text(run_cli("export", "run-1").stdout)
    assert "Deleted 2 runs" in run_cli("delete", "--older-than", "0s").stderr
    run_cli("import", "run.jsonl")
    assert get_run_statuses() == {"run-1": "completed"}


def test_an_ambiguous_prefix_lists_the_runs(fake_provider):
    fake_provider.script = ["ok"]
    for run_id in ("ab1", "ab2"):
        Agent("agent").run("go", id=run_id)
    assert "ab2, ab1" in run_cli("show", "ab", code=2).stderr


def test_doctor_reports_passing_checks_and_hints_for_failures(fake_provider, home, closed_address):
    key = "sk-doctor-0123456789"
    healthy_output = run_cli("doctor", env={"GROQ_API_KEY": key}).stdout
    assert (
        "GROQ_API_KEY" in healthy_output
        and key not in healthy_output
        and "scripted can be reached" in healthy_output
    )

    (home / "broken.db").write_bytes(b"nonsense" * 99)
    broken_environment = {
        "OUTLAST_BASE_URL": f"http://{closed_address}/v1",
        "OUTLAST_JOURNAL": str(home / "broken.db"),
        "SSL_CERT_FILE": "missing.pem",
    }
    failing_output = run_cli("doctor", env=broken_environment, code=1).stdout
    for line in ("Model .*Start the server", "Journal .*backup", "Certificates .*unset it"):
        assert re.search(f"✗ {line}", failing_output)


@pytest.mark.real_model
@pytest.mark.xdist_group("embedded")
def test_embedded_model_calculates_and_survives_a_kill_without_an_api_key():
    run = [ROOT / "scripts" / "run"]
    process = start_process(*run, "run", "What is 1234 * 5678?")
    stderr_text = ""
    while "← calculate" not in stderr_text and (line := process.stderr.readline()):
        stderr_text += line
    kill_process(process)
    assert "embedded model" in stderr_text and "← calculate: 7006652" in stderr_text
    assert list(get_run_statuses().values()) == ["interrupted"]

    answer, steps = start_process(*run, "resume").communicate()
    assert "7006652" in answer.replace(",", "") and "→ calculate" not in steps
    assert list(get_run_statuses().values()) == ["completed"]


@pytest.mark.exhaustive
def test_run_with_unrecoverable_deps_requires_the_agent_option(fake_provider, shop_arguments):
    fake_provider.script = [create_tool_call("pay", amount=5), "Paid."]
    Path("shop.py").write_text(
        Path("shop.py").read_text() + "if __name__ == '__main__': agent.run('go', 'r', deps=1)"
    )
    run_python("shop.py")
    assert "started with `deps`" in run_cli("approve", "r", code=2).stderr
    assert get_run_statuses() == {"r": "waiting"}
    assert run_cli("approve", "r", *shop_arguments).stdout == "Paid.\n"


@pytest.mark.exhaustive
def test_file_left_open_by_an_agent_is_flushed_at_exit(fake_provider):
    Path("diary.py").write_text(
        "from outlast import Agent\n"
        "diary = open('diary', 'a')\n"
        "def note() -> int:\n"
        "    return diary.write('noted ')\n"
        "agent = Agent('diarist', tools=[note])\n"
    )
    fake_provider.script = [create_tool_call("note"), "Done", create_tool_call("note"), "Done"]
    run_cli("run", "--agent", "diary.py", "--id", "r", "go")
    run_cli("send", "r", "again")
    assert Path("diary").read_text() == "noted noted "


def test_run_list_columns_are_aligned():
    with Runtime() as runtime:
        runtime.run(Agent("a", ScriptedModel("Done")), "Two\nlines", "long-id")
        runtime.run(Agent("日本語の名", ScriptedModel("Done")), "[bold]Go", "r")
    header, wide_row, ascii_row = run_cli("runs").stdout.splitlines()
    assert header.startswith("ID       STATUS     AGENT       STARTED")
    assert wide_row.startswith("r        completed  日本語の名  ") and wide_row.endswith(
        "  [bold]Go"
    )
    assert ascii_row.index("Two lines") == header.index("PROMPT")
