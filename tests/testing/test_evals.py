import asyncio
import json
import runpy
import subprocess
import sys
import threading
from collections import deque
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import pytest

from outlast import Agent, Model, ModelError, Reply, Runtime, Usage, UsageError, tool
from outlast.testing import ScriptedModel, evaluate
from outlast.testing.evals.case_loader import read_cases
from outlast.tools import workspace
from tests.support.agents import add, create_scripted_agent, create_tool_call
from tests.support.environment import ROOT, wait_until
from tests.support.processes import OUTLAST, kill_process, run_cli, start_process

CALLS = [create_tool_call("add", a=1, b=2), create_tool_call("add", a=1, b=5)]


def write_cases(*cases):
    Path("cases.jsonl").write_text("".join(f"{json.dumps(case)}\n" for case in cases))
    return "cases.jsonl"


@pytest.mark.parametrize(
    ("answer", "passing_checks", "failing_checks"),
    [
        (" Paris\n", {"equals": "Paris"}, {"equals": "Par"}),
        ("42", {"expected": 42}, {"answer": 4}),
        ("42", {"expectedOutput": "42", "name": None, "tools": None}, {"exact": "4"}),
        ("true", {"equals": True}, {"equals": 1}),
        ("In Paris, 42", {"contains": ["paris", 42]}, {"includes": ["Paris", "Rome"]}),
        ("Paris", {"not_contains": "Rome"}, {"not contains": "PARIS"}),
        ("a 42 b", {"regex": r"\b\d\d\b"}, {"expect": {"matches": r"^\d"}}),
        ('```json\n{"a": {"b": 1, "c": 2}}\n```', {"json": {"a": {"b": 1}}}, {"json": {"b": 1}}),
        ('{"a": [1], "b": 2}', {"equals": {"b": 2, "a": [1]}}, {"equals": {"a": [1]}}),
        ("", {"tools": ["add", "add"]}, {"tools": ["add"] * 3}),
        ("", {"calls": ["add", {"tool": "add", "args": {"b": 2}}]}, {"tool": "sub"}),
        ("", {"tool": "add"}, {"tools": {"name": "add", "arguments": {"a": 2}}}),
        ("", {"not_tools": "sub"}, {"not_tools": ["add"]}),
        ("", {"no_tools": False}, {"no_tools": True}),
        ("", {"tags": ["x"], "note": "y"}, {"tools": []}),
    ],
)
def test_checks(answer, passing_checks, failing_checks):
    passing, failing = read_cases(
        [{"prompt": "p"} | passing_checks, {"input": "p"} | failing_checks]
    )
    assert list(passing.iter_failures(answer, CALLS)) == []
    assert len(list(failing.iter_failures(answer, CALLS))) == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('{"prompt": "p", "contians": "x"}', "unknown field 'contians'. Did you mean 'contains'?"),
        ('{"prompt": "p", "expect": {"city": "x"}}', "unknown field 'city'"),
        ('{"prompt": "p", "expected": {"name": "x"}}', "use equals or json"),
        ('{"prompt": "p",', "one JSON object on each line"),
        ('["p"]', "a case is a JSON object"),
        ('{"contains": "x"}', "no prompt"),
        ('{"prompt": " "}', "empty"),
        ('{"prompt": 1}', "Expected `str`"),
        ('{"prompt": "p", "input": "q"}', "'prompt' is given twice"),
        ('{"prompt": "p", "contains": "a", "contains": "b"}', "given twice"),
        ('{"prompt": "p", "contains": ""}', "an empty string"),
        ('{"prompt": "p", "regex": "("}', "not a valid regex"),
        ('{"prompt": "p", "tools": [{"name": "a", "argumnets": {}}]}', "argumnets"),
        ('{"prompt": "p", "id": "one"}', "an earlier case is named 'one'"),
    ],
)
def test_an_invalid_line_is_reported_before_anything_runs(line, expected, home):
    Path("cases.jsonl").write_text(f'{{"prompt": "p", "name": "one"}}\n\n{line}\n')
    with pytest.raises(UsageError, match=r"^cases\.jsonl, line 3: ") as raised:
        evaluate(create_scripted_agent("hello"), "cases.jsonl")
    assert expected in str(raised.value)
    assert not list(home.iterdir())


def test_a_bom_crlf_and_blank_lines_are_accepted():
    cases = [{"name": "a", "prompt": "é\u2028x", "equals": "b"}, {"name": "b", "prompt": "c"}]
    text = "\r\n \r\n".join(json.dumps(case, ensure_ascii=False) for case in cases)
    Path("saved.jsonl").write_bytes(f"\ufeff{text}".encode())
    assert read_cases("saved.jsonl") == read_cases(cases)
    for source in ("missing.jsonl", []):
        with pytest.raises(UsageError):
            read_cases(source)


def test_each_model_gets_a_score():
    paid = ScriptedModel(Reply("yes", usage=Usage(10, 2, cost=0.25)))
    cases = [{"prompt": "a", "equals": "yes"}, {"prompt": "a", "regex": "yes|no"}]
    report = evaluate(Agent("agent"), cases, models=[paid, ScriptedModel("no")])
    scores = [(score.model, score.pass_rate, score.usage.cost) for score in report.scores]
    assert scores == [("scripted", 1, 0.5), ("scripted #2", 0.5, 0)]
    (failure,) = report.failures
    assert f"outlast show {failure.run_id}" in str(report)
    with Runtime() as runtime:
        assert runtime.get(failure.run_id).result().output == "no"
    assert not report
    assert evaluate(create_scripted_agent("no"), cases, threshold=0.5)


def test_concurrency_reaches_but_never_exceeds_the_limit():
    barrier, active = asyncio.Barrier(3), []

    async def reply(request):
        active.append(request)
        count = len(active)
        await barrier.wait()
        active.remove(request)
        return str(count)

    report = evaluate(
        create_scripted_agent(reply), [{"prompt": str(n)} for n in range(9)], concurrency=3
    )
    assert max(result.answer for result in report.results) == "3"


def test_cases_run_sequentially_in_a_fixed_workspace(tmp_path):
    script = create_tool_call("write_file", path="a.txt", content="x"), "Written."
    agent = create_scripted_agent(*script, tools=[workspace(tmp_path)])
    assert not evaluate(agent, [{"prompt": "a"}, {"prompt": "b"}]).failures


def test_only_an_unchanged_run_is_reused():
    @dataclass
    class Shop:
        rate: int

    def create_eval_arguments(answer="3", offset=0, inner="", prompt="Add", deps=None, **options):
        def add(a: int, b: int):
            return a + b + offset

        helper = create_scripted_agent("x", name="helper", instructions=inner)
        agent = create_scripted_agent(CALLS[0], answer, tools=[add, helper.as_tool()], **options)
        return agent, [{"prompt": prompt}], deps

    def is_reused(agent, cases, deps, **options):
        return evaluate(agent, cases, deps=deps, **options).results[0].reused

    assert [
        is_reused(*create_eval_arguments()),
        is_reused(*create_eval_arguments()),
        is_reused(*create_eval_arguments(), fresh=True),
    ] == [False, True, False]
    changes = {"answer": "4", "offset": 1, "inner": "x", "prompt": "Sum", "instructions": "x"}
    for name, value in [*changes.items(), ("deps", Shop(1)), ("deps", Shop(2)), ("max_steps", 9)]:
        assert not is_reused(*create_eval_arguments(**{name: value})), name
    assert not any(is_reused(*create_eval_arguments(deps=date(2020, 1, day))) for day in (1, 2))
    (rechecked,) = evaluate(create_eval_arguments()[0], [{"prompt": "Add", "equals": "4"}]).results
    assert (rechecked.reused, rechecked.passed) == (True, False)


def test_a_failed_run_fails_its_case_and_is_retried():
    def reply(request):
        return "fine" if Path("fixed").exists() else ModelError("The key is wrong.")

    (result,) = evaluate(create_scripted_agent(reply), [{"prompt": "a"}]).failures
    assert result.faults == ["The run is failed. The key is wrong."]
    Path("fixed").touch()
    (retried,) = evaluate(create_scripted_agent(reply), [{"prompt": "a"}]).results
    assert (retried.run_id, retried.passed, retried.reused) == (result.run_id, True, False)


def test_a_sub_agents_call_that_waits_for_approval():
    helper = create_scripted_agent(CALLS[0], name="helper", tools=[tool(add, approval=True)])
    agent = create_scripted_agent(
        create_tool_call("helper", prompt="Add"), tools=[helper.as_tool()]
    )
    cases = [{"prompt": "a", "tools": "add"}, {"prompt": "a", "tools": "add", "contains": "3"}]
    calls_only, unanswered = evaluate(agent, cases).results
    assert calls_only.passed
    assert "needs approval" in unanswered.faults[0]


def test_the_command_compares_models_on_the_assistant(fake_provider):
    fake_provider.script = [
        lambda request: "Paris" if request["model"] == "good" else "[red]\x1b[2JRome"
    ]
    file = write_cases(
        {"id": "capital", "question": "France?", "answer": "Paris"}, {"prompt": "Hi"}
    )
    command = "eval", file, "--model", "openai-chat/good", "--model", "openai-chat/poor"
    result = run_cli(*command, code=1)
    assert "Failed: capital, on openai-chat/poor" in result.stdout
    assert "[red]\ufffd[2JRome" in result.stdout
    assert [row.split()[:3] for row in result.stdout.splitlines()[-2:]] == [
        ["openai-chat/good", "2/2", "100%"],
        ["openai-chat/poor", "1/2", "50%"],
    ]
    assert "4/4 done, 1 failed" in result.stderr
    report = json.loads(run_cli(*command, "--json", "--threshold", "0.5").stdout)
    assert [result["reused"] for result in report["results"]] == [True] * 4
    assert len(fake_provider.requests) == 4
    assert "from 0 to 1" in run_cli(*command, "--threshold", "90", code=2).stderr


@pytest.mark.exhaustive
def test_a_killed_eval_resumes_and_changed_code_starts_new_runs(fake_provider):
    released = threading.Event()

    def first(request):
        assert request["messages"][-1]["content"] == "a" or released.wait(60)
        return create_tool_call("look")

    fake_provider.script = first, lambda request: request["messages"][-1]["content"]
    Path("shelf.py").write_text("def item():\n    return 'old'")
    Path("mine.py").write_text(
        "import shelf\nfrom outlast import Agent\n"
        "def look():\n    return shelf.item() in {'x', 'y'} or shelf.item()\n"
        "agent = Agent('mine', tools=[look])"
    )
    file = write_cases(*({"prompt": prompt, "equals": "old"} for prompt in "ab"))
    command = "eval", file, "--agent", "mine.py:agent", "--concurrency", "1"
    process = start_process(*OUTLAST, *command)
    wait_until(lambda: len(fake_provider.requests) == 3)
    kill_process(process)
    released.set()
    assert "1 of 2 runs are from an earlier eval" in run_cli(*command).stderr
    assert len(fake_provider.requests) == 5
    Path("shelf.py").write_text("def item():\n    return 'newer'")
    assert "Answer: newer" in run_cli(*command, code=1).stdout


def test_a_lazy_import_has_the_same_fingerprint_before_and_after_its_first_use():
    Path("mine.py").write_text(
        "from outlast.testing.evals.fingerprint import compute_fingerprint\n"
        "lazy from shelf import item\n"
        "def look():\n    return item()\n"
        "print(compute_fingerprint(look), look() and compute_fingerprint(look))"
    )
    digests = []
    for value in ("old", "newer"):
        Path("shelf.py").write_text(f"def item():\n    return {value!r}")
        digests.append(set(subprocess.check_output([sys.executable, "mine.py"]).split()))
    assert [len(run_digests) for run_digests in digests] == [1, 1] and digests[0] != digests[1]


def test_a_module_imported_at_call_time_affects_the_fingerprint():
    Path("mine.py").write_text("def look():\n    import shelf")
    agent = create_scripted_agent(
        "x", tools=[runpy.run_path(str(Path("mine.py").absolute()))["look"]]
    )
    reused = []
    for text in ("old = 1", "old = 1", "new = 2"):
        Path("shelf.py").write_text(text)
        reused.append(evaluate(agent, [{"prompt": "a"}]).results[0].reused)
    assert reused == [False, True, False]


def test_the_example(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/testing_an_agent.py"))
    example["test_it_does_what_it_did"](tmp_path)
    example["test_no_crash_pays_twice"]()
    example["test_its_answers"](tmp_path)


@pytest.mark.real_model
@pytest.mark.xdist_group("embedded")
def test_an_eval_on_the_embedded_model():
    model = Model("local/HuggingFaceTB/SmolLM2-1.7B-Instruct", temperature=0, max_output_tokens=40)
    question = "What is the capital of France?"
    cases = [{"prompt": question, "contains": city} for city in ("Paris", "Timbuktu")]
    report = evaluate(Agent("geographer", model), cases)
    assert [result.passed for result in report.results] == [True, False]
    assert report.scores[0].usage.output_tokens > 0


@dataclass(slots=True)
class Shop:
    rate: int


@dataclass(slots=True)
class Branch(Shop):
    town: str = "Ulm"


@pytest.mark.parametrize("deps", [Branch, lambda n: {("rate", n)}, lambda n: deque([n]), range])
def test_different_deps_create_different_runs(deps):
    agent = Agent("clerk", ScriptedModel("Hello."))
    reports = [evaluate(agent, [{"prompt": "Hi"}], deps=deps(n)) for n in (1, 2, 1)]
    assert [report.results[0].reused for report in reports] == [False, False, True]


def test_composed_and_decomposed_accents_match():
    checks = dict.fromkeys(("equals", "contains", "not_contains"), "cafe\u0301")
    (case,) = read_cases([{"prompt": "Where?", **checks}])
    assert list(case.iter_failures("caf\xe9", [])) == ['The answer has "cafe\u0301".']
