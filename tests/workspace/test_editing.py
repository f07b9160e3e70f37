"""Properties of `edit_file`, on real files."""

import os
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from outlast.core.errors import ToolError
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.files.line_diff import LineMatcher
from outlast.tools.workspaces.files.operations import FileOperations
from outlast.tools.workspaces.files.replace import replace_once

fast_settings = settings(max_examples=100, derandomize=True, deadline=None, database=None)

texts = st.text("ab \t\né\x0c\u2028", max_size=20)
line_ends = st.sampled_from(["\n", "\r\n"])
separators = st.sampled_from([" ", "  ", "\t"])
trailing_spaces = st.sampled_from(["", " ", "\t "])


@st.composite
def draw_program(draw):
    """Return unique lines with varied whitespace, and the start and end of a range of them."""
    depths = draw(st.lists(st.integers(0, 3), min_size=1, max_size=6))
    indent_unit = draw(st.sampled_from(["    ", "  ", "\t"]))
    lines = [
        f"{indent_unit * depth}v{n}{draw(separators)}= 1{draw(trailing_spaces)}"
        for n, depth in enumerate(depths)
    ]
    first = draw(st.integers(0, len(lines) - 1))
    return lines, first, draw(st.integers(first + 1, len(lines)))


def alter_whitespace(draw, lines):
    """Return `lines` with altered whitespace: unindented, shifted or with tabs expanded."""
    indent = draw(
        st.sampled_from([str.lstrip, lambda line: f"  {line}", lambda line: line.expandtabs(4)])
    )
    return [re.sub(r"\s+= 1\s*", "     = 1", indent(line)) for line in lines]


def apply_edit(data, old, new, mode=0o644):
    """Edit a file that contains `data`. Return its new content, and the error message or None."""
    with tempfile.TemporaryDirectory() as directory:
        root, error = Path(directory).resolve(), None
        (path := root / "file").write_bytes(data)
        path.chmod(mode)
        try:
            files = FileOperations(
                root, AccessRules({str(root): Access.WRITE}), is_hidden=lambda path: False
            )
            files.edit_file("file", old, new)
        except ToolError as exception:
            error = str(exception)
        assert list(root.iterdir()) == [path]
        assert os.name != "posix" or path.stat().st_mode & 0o777 == mode
        return path.read_bytes(), error


@fast_settings
@given(
    st.tuples(texts, texts, texts, texts),
    line_ends,
    line_ends,
    st.sampled_from([b"", b"\xef\xbb\xbf", b"caf\xe9"]),
    st.sampled_from([0o600, 0o644, 0o751]),
)
def test_only_the_match_changes(parts, file_newline, argument_newline, start, mode):
    before, old, after, new = parts
    old = old.replace("a", "<", 1) if "a" in old else f"{old}<"
    # Non-ASCII text is rejected in a file that is not UTF-8, as test_files.py checks.
    assume(start != b"caf\xe9" or new.isascii())

    def encode_file(middle):
        return start + f"\n{before}{middle}{after}".replace("\n", file_newline).encode()

    quoted = (text.replace("\n", argument_newline) for text in (old, new))
    assert apply_edit(encode_file(old), *quoted, mode) == (encode_file(new), None)


@fast_settings
@given(st.lists(line_ends, min_size=1, max_size=6), st.data())
def test_each_line_ending_is_preserved(line_ends, data):
    text = "".join(f"v{n} = 1{end}" for n, end in enumerate(line_ends))
    n = data.draw(st.integers(0, len(line_ends) - 1))
    old = f"v{n}{data.draw(separators)}= 1"
    assert replace_once(text, old, f"v{n} = 2") == text.replace(f"v{n} = 1", f"v{n} = 2")


@fast_settings
@given(draw_program(), line_ends, st.booleans(), st.data())
def test_loose_match_changes_only_the_target_line(program, end, has_final_newline, data):
    lines, first, last = program
    old = alter_whitespace(data.draw, lines[first:last])
    target = data.draw(st.integers(0, len(old) - 1))
    new = [*old[:target], old[target].partition("v")[0] + "changed", *old[target + 1 :]]
    expected_lines = list(lines)
    expected_lines[first + target] = lines[first + target].partition("v")[0] + "changed"
    before, after = (
        (end.join(rows) + (end if has_final_newline else "")).encode()
        for rows in (lines, expected_lines)
    )
    final_newline = data.draw(st.sampled_from(["", "\n"]))
    assert apply_edit(before, "\n".join(old) + final_newline, "\n".join(new) + final_newline) == (
        after,
        None,
    )


@fast_settings
@given(draw_program(), st.integers(0, 2), st.integers(0, 2), st.data())
def test_loose_match_can_be_removed_or_padded_with_blank_lines(program, above, below, data):
    lines, first, last = program
    old = "\n".join(alter_whitespace(data.draw, lines[first:last])) + "\n"
    lines = [f"{line}\n" for line in lines]
    head, middle, tail = (
        "".join(rows) for rows in (lines[:first], lines[first:last], lines[last:])
    )
    assert replace_once(head + middle + tail, old, "") == head + tail
    padded = replace_once(head + middle + tail, old, "\n" * above + old + "\n" * below)
    assert padded == head + "\n" * above + middle + "\n" * below + tail


@fast_settings
@given(draw_program(), line_ends, st.booleans(), st.data())
def test_two_matches_change_nothing(program, end, exact, data):
    lines, first, last = program
    old = "\n".join(lines[first:last] if exact else alter_whitespace(data.draw, lines[first:last]))
    before = end.join(lines * 2).encode()
    after, error = apply_edit(before, old, "new")
    assert after == before
    assert f"at lines {first + 1} and {first + 1 + len(lines)}" in error


@fast_settings
@given(texts, texts, texts)
def test_no_match_changes_nothing(text, old, new):
    assume("".join(old.split()) not in "".join(text.split()))
    after, error = apply_edit(text.encode(), old, new)
    assert after == text.encode()
    assert "is not in the file" in error


@fast_settings
@given(*[st.lists(st.sampled_from("abcdefgh"), max_size=30)] * 2)
def test_diff_opcodes_transform_one_text_into_the_other(a, b):
    opcodes = LineMatcher(a, b).get_opcodes()
    assert [line for _, i, end, _, _ in opcodes for line in a[i:end]] == a
    output_chunks = (a[i:end] if tag == "equal" else b[j:stop] for tag, i, end, j, stop in opcodes)
    assert [line for lines in output_chunks for line in lines] == b


SOURCE = "class A:\n    def f(self):\n        return  1\n\n    def g(self):\n        return 2\n"


@pytest.mark.parametrize(
    ("text", "old", "new", "expected"),
    [
        (
            SOURCE,
            "def f(self):\n    return 1\n",
            "def f(self):\n    if x:\n        return 3\n",
            SOURCE.replace("return  1", "if x:\n            return 3"),
        ),
        (
            "if a:\n\tb()\n",
            "if a:\n    b()",
            "if a:\n    if c:\n        b()",
            "if a:\n\tif c:\n\t\tb()\n",
        ),
        (
            "if a:\n    b()\n",
            "if a:\n\tb()",
            "if a:\n\tif c:\n\t\tb()",
            "if a:\n    if c:\n        b()\n",
        ),
        ("a\n  b \nc\n", "b\n", "", "a\nc\n"),
        ("a\r\nb\r\nc\r\n", "a\r\nb\n", "x\ny\n", "x\r\ny\r\nc\r\n"),
        ("a\r\nb\r\n", "\nb", "\nc", "a\r\nc\r\n"),
        ("if a:\n    b(1,  2)\n", "    b(1, 2)", "    b()\nc()", "if a:\n    b()\nc()\n"),
    ],
)
def test_whitespace_differences_are_tolerated(text, old, new, expected):
    assert replace_once(text, old, new) == expected


def test_no_match_lists_similar_lines_and_two_matches_are_rejected():
    with pytest.raises(ToolError, match=r"5\t    def g\(self\):\n6\t        return 2"):
        replace_once(SOURCE, "def g(self, x):\n    return 2", "")
    with pytest.raises(ToolError, match="lines 2 and 5"):
        replace_once(SOURCE, "(self)", "")
    with pytest.raises(ToolError, match="lines 1 and 2"):
        replace_once("a  b\na   b\n", "a b", "")
