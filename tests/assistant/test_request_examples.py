"""A request's examples: how they are parsed, and that they are run."""

import pytest

from outlast import ToolCall
from outlast.assistant import assistant
from outlast.assistant.parsing.request_parser import parse_request
from outlast.testing import ScriptedModel
from tests.assistant.scenarios import create_command_call, create_write_call
from tests.assistant.test_shown_output import create_file, run_assistant
from tests.workspace.support import requires_sandbox

SLUG_EXAMPLE = 'slugify("A b")', "a-b"
FACTORIAL_EXAMPLE = "python x.py 5", "120"
SLUG_SOURCE = 'def slugify(text):\n    return text.lower().replace(" ", "-")\n'
SLUG_REQUEST = 'Schreibe slug.py: `slugify("A b")` -> `a-b`'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('`slugify("A b")` -> `a-b`', [SLUG_EXAMPLE]),
        ('slugify("A b") → a-b.', [SLUG_EXAMPLE]),
        ('So that slugify("A b") should return "a-b".', [SLUG_EXAMPLE]),
        ('slugify("A b")は「a-b」を返す。', [SLUG_EXAMPLE]),
        ("```\n>>> slugify(\"A b\")\n'a-b'\n```", [SLUG_EXAMPLE]),
        (">>> slugify(\"A b\")\n'a-b'\n\nThanks", [SLUG_EXAMPLE]),
        ('```python\nassert slugify("A b") == "a-b"\n```', [SLUG_EXAMPLE]),
        ("`python x.py 5` prints 120", [FACTORIAL_EXAMPLE]),
        ("python x.py 5 soll 120 ausgeben.", [FACTORIAL_EXAMPLE]),
        ("`python x.py 5` debe imprimir `120`.", [FACTORIAL_EXAMPLE]),
        ("`python x.py 5`は120を出力します。", [FACTORIAL_EXAMPLE]),
        ("```console\n$ python x.py 5\n120\n```", [FACTORIAL_EXAMPLE]),
        ("`python x.py 5` should print:\n```\n120\n```", [FACTORIAL_EXAMPLE]),
        ("```sh\npython x.py 5\n```\nAusgabe:\n```\n120\n```", [FACTORIAL_EXAMPLE]),
        ("```\n$ python x.py 5\n1 2 ...\n```", []),
        ("f(1) == 2 and f([1, 2]) == [[1], [2]]", [("f(1)", "2"), ("f([1, 2])", "[[1], [2]]")]),
        ("initials(name): 'ada king' should return 'AK'.", [("initials('ada king')", "AK")]),
        ("Write gcd(a, b), and run it for 1071 and 462.", []),
        ("is_leap(year) returns True or False. Run it on 1900 and 2024", []),
        ("f(text): try 'racecar' and 'hello'.", []),
        ("`python x.py 5` prints the first 5 primes.", []),
        ("`python x.py <n>` prints 120. Put `f(2)` in `x.py`. f(3) returns an `int`.", []),
        ("Run `python x.py 5`. Then add 3 tests.", []),
        ("```\n$ python x.py\nTraceback (most recent call last):\nKeyError: 1\n```", []),
    ],
)
def test_examples_are_parsed_in_any_language(text, expected):
    assert [(item.source, item.expected) for item in parse_request(text).examples] == expected


def test_script_names_exclude_products_urls_and_stack_frames():
    text = 'src/a.pyとgröße.sh, Node.js, https://a.test/b.py, data.csv\n  File "c.py", line 1'
    assert parse_request(text).script_names == ["src/a.py", "größe.sh"]


@requires_sandbox
def test_example_is_run_and_a_mismatch_is_revised():
    def run_suggested_command(request):
        return create_command_call(request.turns[-1].text.splitlines()[2])

    wrong_source = SLUG_SOURCE.replace('"-"', '"_"') + "print(slugify('x'))"
    model = ScriptedModel(
        [create_write_call("slug.py", wrong_source), create_command_call("python slug.py")],
        "Fertig.",
        run_suggested_command,
        "Fertig.",
        create_write_call("slug.py", SLUG_SOURCE),
        "Fertig.",
        run_suggested_command,
        "Fertig.",
    )
    events = []
    result = assistant(model=model).run(SLUG_REQUEST, on_event=events.append)
    verdicts = [event for event in events if event.type == "checked" and event.code]
    assert result.verified is True
    assert "did not give `a-b`" in verdicts[1].reason
    assert verdicts[-1].code == "examples_matched"
    assert str(verdicts[-1]).endswith('Matched your examples: slugify("A b")')


@requires_sandbox
def test_passing_assertion_counts_as_running_the_example():
    test_source = "from slug import slugify\nassert slugify('A b') == 'a-b'\n"
    calls = [
        create_write_call("slug.py", SLUG_SOURCE),
        create_write_call("check.py", test_source),
        create_command_call("python check.py"),
    ]
    assert run_assistant(SLUG_REQUEST, calls, "Fertig.") == (True, [])


@requires_sandbox
@pytest.mark.parametrize(
    ("output", "command", "expected"),
    [
        ("120", "python3 ./x.py 5 2>&1", (True, [])),
        ("120", "python x.py 4", (False, [("run_command",)] * 2)),
        ("1200", "python x.py 5", (False, [("write_file", "edit_file")] * 2)),
    ],
)
def test_command_example_needs_its_arguments_and_its_result(output, command, expected):
    calls = [create_write_call("x.py", f"print({output})"), create_command_call(command)]
    assert run_assistant("Write x.py: `python x.py 5` prints 120.", calls, "Done.") == expected


@requires_sandbox
@pytest.mark.parametrize(
    ("request_text", "reproduces_bug"),
    [("`python x.py 5` prints 24. Fix it.", True), ("`python x.py 5` gibt 24 statt 120.", False)],
)
def test_wrong_result_in_a_bug_report_is_not_expected(request_text, reproduces_bug):
    create_file("x.py", "print(24)")
    edit = ToolCall("edit_file", {"path": "x.py", "old": "24", "new": "120"})
    calls = [create_command_call("python x.py 5")] if reproduces_bug else []
    calls += edit, create_command_call("python x.py 5")
    assert run_assistant(request_text, calls, "Done.") == (True, [])
