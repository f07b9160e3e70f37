"""The `skills` toolset."""

import os
from pathlib import Path

import pytest

from outlast import UsageError
from outlast.testing.evals.fingerprint import compute_fingerprint
from outlast.tools import skills
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)

DESCRIPTION = "Fill forms: use it for café menus and issue #12."
CLEAN = f'---\nname: pdf\ndescription: "{DESCRIPTION}"\n---\n\n# Steps\n\n---\nFill it.\n'


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def load_skills(toolset, *arguments):
    """Return the instructions, and the result of `load_skill` for each of `arguments`."""
    calls = [create_tool_call("load_skill", **item) for item in arguments]
    agent = create_scripted_agent(*calls, "Done.", tools=[toolset])
    agent.run("Go.")
    request = get_last_request(agent)
    return request.instructions, [result.text for result in list_call_results(request)]


def replace_description(value):
    return CLEAN.replace(f' "{DESCRIPTION}"', value)


VARIANTS = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "padding": "\n" + CLEAN.replace("---\n", "--- \n", 2),
    "unquoted": replace_description(f" {DESCRIPTION}"),
    "tab": replace_description(f"\t'{DESCRIPTION}' # a comment"),
    "wrapped": replace_description(" " + DESCRIPTION.replace(" café", "\n  café")),
    "next line": replace_description(f"\n  {DESCRIPTION}"),
    "wrapped early": replace_description(" " + DESCRIPTION.replace(" forms", "\n  forms")),
    "folded": replace_description(" >\n  " + DESCRIPTION.replace(" café", "\n  café")),
    "literal": replace_description(" |\n  " + DESCRIPTION.replace(" café", "\n  café")),
    "no name": CLEAN.replace("name: pdf\n", ""),
    "other fields": CLEAN.replace("name:", "hint: [a] [b]\nmetadata:\n  version: 1.0\nName:"),
}


@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_a_file_reads_the_same_however_it_was_saved(content):
    write_file("skills/pdf/SKILL.md", content)
    instructions, results = load_skills(skills("skills"), {"name": "pdf"})
    assert instructions.splitlines()[1:] == [f"- pdf: {DESCRIPTION}"]
    assert results == ["# Steps\n\n---\nFill it."]


def test_prose_is_not_read_as_yaml_syntax():
    descriptions = [
        "Closes #12 and C#",
        "[beta] Charts",
        "[beta]",
        "`ls` help",
        '"Big" files',
        "no",
    ]
    for index, description in enumerate(descriptions):
        write_file(
            f"skills/{index}/SKILL.md", f"---\nname: {index}\ndescription: {description}\n---"
        )
    instructions, _ = load_skills(skills("skills"))
    assert instructions.splitlines()[1:] == [
        f"- {i}: {text}" for i, text in enumerate(descriptions)
    ]


def test_a_bad_skill_is_reported_and_the_others_load(caplog):
    problems = {
        "between two `---` lines": "# No frontmatter",
        "no `description`": "---\nname: x\n---\n",
        "not valid YAML at line 3": "---\nname: x\n- y\n---\n",
        "a space after": "---\ndescription:text\n---\n",
        "must be text": "---\ndescription:\n  - a\n---\n",
        "Save it as UTF-8": CLEAN.encode("cp1252"),
        "over the limit": CLEAN + "x" * 2**20,
        "recursion": "---\n" + "- " * 2000 + "\n---\n",
    }
    for index, content in enumerate(problems.values()):
        write_file(f"skills/bad{index}/SKILL.md", content)
    write_file("skills/documents/pdf/SKILL.md", CLEAN)
    write_file("skills/manual/SKILL.md", "---\ndescription: x\ndisable-model-invocation: true\n---")
    names = [f"bad{index}" for index in range(len(problems))]
    instructions, results = load_skills(skills("skills"), *({"name": name} for name in names))
    assert instructions.splitlines()[1:] == [f"- pdf: {DESCRIPTION}"]
    for problem, result in zip(problems, results, strict=True):
        assert problem in result and problem in caplog.text
    assert "The skills are: pdf." in load_skills(skills("skills"), {"name": "manual"})[1][0]


def test_only_the_skills_own_files_can_be_read():
    write_file("installed/pdf/SKILL.md", CLEAN)
    write_file("installed/pdf/references/forms.md", "Forms.\r\n".encode("utf-16"))
    write_file("installed/pdf/.env", "SHOP_PASSWORD=private-Zx81kQ0p")
    write_file("installed/pdf-2/notes.md", "private")
    Path("installed/pdf/link.md").symlink_to("../pdf-2/notes.md")
    os.mkfifo("installed/pdf/pipe")
    Path("skills").mkdir()
    Path("skills/pdf").symlink_to("../installed/pdf")
    outside = Path("installed/pdf-2/notes.md").absolute()
    refused = ["../pdf-2/notes.md", str(outside), "link.md", ".env", "pipe", "references", "a\0"]
    arguments = [{"name": "pdf", "path": path} for path in ["", "references/forms.md", *refused]]
    _, [skill, reference, *errors] = load_skills(skills("skills"), *arguments)
    assert "references/forms.md" in skill and str(Path("installed/pdf").resolve()) in skill
    assert reference == "Forms.\n"
    assert all(text.startswith("Error") and "private" not in text for text in errors)


def test_the_first_directory_wins_and_an_edit_applies_to_the_next_run():
    write_file("first/pdf/SKILL.md", CLEAN + "First.")
    write_file("second/SKILL.md", CLEAN + "Second.")
    toolset = skills("first", Path("second"))
    fingerprint = compute_fingerprint(toolset)
    assert load_skills(toolset, {"name": "PDF"})[1][0].endswith("First.")
    Path("first/pdf/SKILL.md").unlink()
    assert load_skills(toolset, {"name": "pdf"})[1][0].endswith("Second.")
    assert compute_fingerprint(toolset) != fingerprint


def test_no_skills_add_nothing_and_a_missing_directory_is_an_error():
    agent = create_scripted_agent("Done.", tools=[skills(".")])
    agent.run("Go.")
    assert not get_last_request(agent).instructions and not get_last_request(agent).tools
    for directories in ([], ["missing"], [["."]], [""]):
        with pytest.raises(UsageError):
            skills(*directories)


def test_a_directory_that_becomes_a_symlink_during_a_run_is_not_listed():
    write_file("skills/pdf/SKILL.md", CLEAN)
    write_file("outside/private.txt", "x")

    def replace_directory():
        Path("skills/pdf").rename("moved")
        Path("skills/pdf").symlink_to("../outside")

    calls = create_tool_call("replace_directory"), create_tool_call("load_skill", name="pdf")
    agent = create_scripted_agent(*calls, "Done.", tools=[skills("skills"), replace_directory])
    agent.run("Go.")
    assert list_call_results(get_last_request(agent))[-1].text.endswith("Fill it.")
