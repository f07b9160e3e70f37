"""Answers that show output, through the real runtime and sandbox. Only the model is scripted."""

from pathlib import Path

import pytest

from outlast import Runtime, ToolCall, ToolResult, check_answer, check_call
from outlast.assistant import assistant
from outlast.assistant.verification.shown_output import find_invented_line
from outlast.assistant.verification.task_analysis import TaskAnalysis
from outlast.assistant.verification.task_record import load_current_task
from outlast.core.guardrails import REQUIRED_TOOLS_PREFIX
from outlast.testing import ScriptedModel, replay
from tests.assistant.scenarios import create_command_call, create_write_call
from tests.workspace.support import requires_sandbox

PRIMES_SOURCE = """\
primes = [n for n in range(2, 30) if all(n % d for d in range(2, n))]
print(*primes)
print("count:", len(primes))"""
PRIMES_OUTPUT = "2 3 5 7 11 13 17 19 23 29\ncount: 10"
AREA_SOURCE = "import math\nradius = 3\nprint(math.pi * radus ** 2)"


def create_fence(text, language=""):
    return f"\n```{language}\n{text}\n```\n"


PROGRAM = create_fence(PRIMES_SOURCE, "python")
PROGRAM_WITH_OUTPUT = PROGRAM + create_fence(PRIMES_OUTPUT)
WRITE_AND_RUN = [
    create_write_call("primes.py", PRIMES_SOURCE),
    create_command_call("python primes.py"),
]


def run_assistant(request, *replies, is_embedded=False, **options):
    """Return `verified` and the tools that each revision names. The last reply is repeated."""
    model = ScriptedModel(*replies[:-1], lambda _: replies[-1])
    model.spec = "local/scripted" if is_embedded else model.spec
    events = []
    result = assistant("project", model=model, **options).run(request, on_event=events.append)
    assert result.status == "completed", result.reason
    verdicts = (event for event in events if event.type == "checked" and event.subject == "answer")
    revisions = [verdict for verdict in verdicts if verdict.action == "revise"]
    tool_lists = [verdict.reason.partition(REQUIRED_TOOLS_PREFIX)[2] for verdict in revisions]
    assert [", ".join(verdict.required_tools) for verdict in revisions] == [
        tool_list if is_embedded else "" for tool_list in tool_lists
    ]
    return result.verified, [tuple(tool_list.replace(",", "").split()) for tool_list in tool_lists]


def create_file(name, content):
    Path("project").mkdir(exist_ok=True)
    Path("project", name).write_text(content)


@pytest.mark.parametrize(
    ("request_text", "answer"),
    [
        ("Write primes.py and run it.", f"Here:{PROGRAM}Real output:{create_fence(PRIMES_OUTPUT)}"),
        ("Schreibe primes.py und führe es aus.", PROGRAM_WITH_OUTPUT),
        ("primes.pyを書いて実行してください。", PROGRAM_WITH_OUTPUT),
        ("¿Puedes escribir primes.py y ejecutarlo?", PROGRAM_WITH_OUTPUT),
        ("Escribe y ejecuta un programa que imprima los primos.", PROGRAM_WITH_OUTPUT),
        ("30未満の素数を表示するスクリプトを書いて実行して。", PROGRAM_WITH_OUTPUT),
        (
            "Write and run a script for primes.",
            PROGRAM + create_fence("$ python p.py\n2 3", "bash"),
        ),
        ("Write primes.py.", PROGRAM),
        ("Write primes.py and run it.", "Ich habe primes.py ausgeführt."),
    ],
)
def test_program_that_was_only_shown_must_be_written(request_text, answer):
    assert run_assistant(request_text, answer) == (False, [("write_file",)])


@pytest.mark.parametrize(
    "answer",
    [
        create_fence("$ python area.py\n28.27", "console"),
        create_fence("python area.py\n28.27", "bash"),
        create_fence("python area.py", "bash") + "Ausgabe:" + create_fence("28.27"),
        "Salida:" + create_fence("3", "text"),
    ],
)
def test_existing_program_must_be_run(answer):
    create_file("area.py", AREA_SOURCE)
    read = ToolCall("read_file", {"path": "area.py"})
    assert run_assistant("Starte area.py.", read, answer) == (False, [("run_command",)])


def test_computed_answer_to_a_question_is_unverified_without_a_revision():
    assert run_assistant("Which primes are below 30?", PROGRAM_WITH_OUTPUT) == (False, [])


REVERSAL = create_fence("items = [1, 2, 3]\nitems.reverse()\nprint(items)", "python")
SQUARES = create_fence(
    "def f():\n    for n in range(4):\n        yield n * n\nprint(*f())", "python"
)


@pytest.mark.parametrize(
    ("request_text", "answer"),
    [
        ("How do I reverse a list?", REVERSAL + "Output:" + create_fence("[3, 2, 1]")),
        ("how do i reverse a list", REVERSAL + "Output:" + create_fence("[3, 2, 1]", "output")),
        ("リストを逆順にする方法を教えて", REVERSAL + create_fence("[3, 2, 1]")),
        ("Wie funktionieren Generatoren?", SQUARES + create_fence("0 1 4 9")),
        ("Explain generators.", "They are lazy. " * 30 + SQUARES + create_fence("0 1 4 9")),
        ("Explain slicing.", create_fence(">>> 'abc'[::-1]\n'cba'", "python")),
        ("How do I list branches?", create_fence("$ git branch\n* main", "console")),
        ("Explain Node.js and __init__.py.", "Node.js is a runtime." + REVERSAL),
        ("Explain llama.cpp.", "llama.cpp runs models." + REVERSAL + create_fence("[3, 2, 1]")),
        ("Describe train.py in nanoGPT.", "train.py has the training loop. " * 20),
        ("How would I write backup.sh?", create_fence("#!/bin/sh\ntar cf a.tar .", "sh")),
        ("Write primes.py.", "Up to which number should primes.py go?"),
        ("Write a haiku.", create_fence("An old pond\nA frog jumps in")),
        (f"Fix my primes.py:{PROGRAM}", PROGRAM),
        ("Explain this:" + create_fence("$ make\nError 2"), create_fence("$ make\nError 2")),
    ],
)
def test_explanation_is_not_flagged(request_text, answer):
    assert run_assistant(request_text, answer) == (None, [])


def test_file_that_the_request_names_must_be_read_and_changed():
    create_file("area.py", AREA_SOURCE)
    read = ToolCall("read_file", {"path": "area.py"})
    correction = create_fence(AREA_SOURCE.replace("radus", "radius"), "python")
    assert run_assistant("Repariere area.py.", "area.py ist repariert.") == (
        False,
        [("read_file",)],
    )
    assert run_assistant("Arregla area.py.", read, correction) == (
        False,
        [("write_file", "edit_file")],
    )
    assert run_assistant("Explica area.py.", read, create_fence(AREA_SOURCE)) == (None, [])


def test_string_literal_in_a_script_is_a_quotation_only_in_reply_to_a_question():
    create_file("hello.py", 'print("Hello from my little script")')
    replies = (
        ToolCall("read_file", {"path": "hello.py"}),
        create_fence("Hello from my little script"),
    )
    assert run_assistant("Run hello.py.", *replies) == (False, [("run_command",)])
    assert run_assistant("Which greeting is in hello.py?", *replies) == (None, [])


def test_file_in_a_subdirectory_is_not_missing():
    Path("project/src").mkdir(parents=True)
    create_file("src/area.py", AREA_SOURCE)
    assert run_assistant("Fix area.py.", "I fixed area.py.") == (False, [("read_file",)])


def test_file_that_was_pasted_in_an_earlier_message_is_not_missing():
    model = ScriptedModel("It prints primes.", PROGRAM)
    with Runtime() as runtime:
        run = runtime.start(assistant(model=model), f"This is my primes.py:{PROGRAM}")
        run.result()
        run.send("Add comments to primes.py.")
        assert (run.result().verified, len(model.requests)) == (None, 2)


def test_revision_for_a_missing_file_replays_after_the_file_was_written(tmp_path):
    model = ScriptedModel(PROGRAM, WRITE_AND_RUN[0], "Done.", "Done.")
    with Runtime() as runtime:
        run = runtime.start(assistant("project", model=model), "Write primes.py.")
        assert run.result().verified is False
        (tmp_path / "run.jsonl").write_bytes(runtime.export(run.id))
    assert replay(assistant("project"), tmp_path / "run.jsonl").verified is False


def test_file_that_was_not_found_may_be_reported():
    read = ToolCall("read_file", {"path": "area.py"})
    assert run_assistant("Fix area.py.", read, "There is no area.py.") == (None, [])


@pytest.mark.parametrize("details", [{"diff": "+1"}, {"changed": True}, {"path": 1, "diff": {}}])
def test_details_of_a_custom_tool_are_not_a_change_to_code(details):
    def sync_records():
        return ToolResult("Synced.", details=details)

    replies = ToolCall("sync_records"), "Done."
    assert run_assistant("Sync.", *replies, tools=[sync_records]) == (None, [])


def test_quoted_data_file_is_not_invented():
    create_file("sales.csv", "item,amount\npen,3\n")
    create_file("total.py", "print(3)")
    read = ToolCall("read_file", {"path": "sales.csv"})
    answer = create_fence("item,amount\npen,3")
    assert run_assistant("Show the input of total.py.", read, answer) == (None, [])


@requires_sandbox
def test_shown_output_is_compared_with_the_real_run():
    faithful_answers = [
        create_fence(PRIMES_OUTPUT),
        create_fence("$ python primes.py\n2 3 5 ... 29\n[exit code 0]", "console"),
        create_fence("2, 3, 5, 7,\n11, 13\n... (4 more)\ncount: 10  # as expected"),
        create_fence("project/\n├── primes.py\n└── README.md"),
        create_fence("pip install -r requirements.txt\npython primes.py --limit 50"),
        create_fence("LIMIT=50\nDEBUG=1") + create_fence('{"limit": 50}', "json"),
        "A limits.txt could be:" + create_fence("50\n60"),
        create_fence("primes.py <limit>"),
    ]
    invented_answers = [
        create_fence("2 3 5 7 11 13 17 19 23 27"),
        create_fence("count: 11", "text"),
        create_fence("All primes found"),
        PROGRAM + create_fence("[2, 3, 5, 9]", "python"),
        create_fence("python primes.py", "sh") + create_fence('{"count": 12}', "json"),
    ]
    records = []

    async def capture_record(answer, context):
        records.append(await load_current_task(context.scope.log))

    replies = WRITE_AND_RUN, invented_answers[0]
    guardrails = [check_answer(capture_record)]
    assert run_assistant("Write primes.py.", *replies, guardrails=guardrails) == (False, [(), ()])
    flagged_answers = [
        answer
        for answer in (*faithful_answers, *invented_answers)
        if find_invented_line(TaskAnalysis(records[0], answer), records[0])
    ]
    assert flagged_answers == invented_answers


@requires_sandbox
def test_revisions_continue_while_they_make_progress():
    replies = (
        PROGRAM_WITH_OUTPUT,
        create_write_call("primes.py", "print(primes)"),
        "Fertig.",
        create_command_call("python primes.py"),
        "Fertig.",
        create_write_call("primes.py", PRIMES_SOURCE),
        "Fertig.",
        create_command_call("python primes.py"),
        create_fence("count: 11"),
        create_fence("count: 10"),
    )
    write, run = ("write_file",), ("run_command",)
    assert run_assistant("Schreibe primes.py.", *replies, is_embedded=True) == (
        True,
        [write, run, ("write_file", "edit_file"), run, ()],
    )


def test_revisions_are_bounded_despite_progress():
    replies = [r for n in range(9) for r in (create_write_call("a.py", f"print({n})"), "Done.")]
    assert run_assistant("Go", *replies) == (False, [("run_command",)] * 6)


def test_output_of_a_denied_run_is_unverified_without_a_revision():
    create_file("area.py", AREA_SOURCE)
    replies = create_command_call("python area.py"), create_fence("28.27")
    guardrails = [check_call(lambda call: False)]
    assert run_assistant("Run area.py.", *replies, guardrails=guardrails) == (False, [])


@requires_sandbox
def test_output_of_an_earlier_task_counts_after_compaction():
    def ponder(thought: str):
        return "Noted."

    thoughts = (ToolCall("ponder", {"thought": f"{n} " * 4000}) for n in range(20))
    real_output = create_fence("$ python primes.py\ncount: 10")
    replies = iter([WRITE_AND_RUN, "Done.", *thoughts, real_output])
    model = ScriptedModel(
        lambda request: next(replies, create_fence("count: 12")) if request.tools else "A summary.",
        window=20_000,
    )
    with Runtime() as runtime:
        run = runtime.start(assistant(model=model, tools=[ponder]), "Write primes.py.")
        assert run.result().verified is True
        run.send("Think, then repeat the output of primes.py.")
        assert (run.result().output, run.result().verified) == (real_output, None)
        assert "count: 10" not in repr(model.requests[-1].turns)
        run.send("Noch einmal.")
        assert run.result().verified is False
