import pytest
from rich.console import Console

from outlast import Reply
from outlast import events as e
from outlast.cli.event_printer import EventPrinter
from outlast.cli.markdown_stream import MarkdownBuffer, render_markdown


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([], "One two three\n"),
        (["One ", "two ", "three"], "One two three\n"),
        (["\nOne two ", "three\n"], "\nOne two three\n"),
        (["One "], "One two three\n"),
        (["three"], "three\nOne two three\n"),
        (["One ", "three"], "One three\nOne two three\n"),
    ],
)
def test_full_reply_is_printed_despite_missed_deltas(tokens, expected, capsys):
    with EventPrinter() as printer:
        for token in tokens:
            printer(e.TextDelta(token))
        printer(e.ModelReplied(Reply("One two three"), 0))
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("chunk_size", [1, 7])
def test_buffer_splits_only_between_blocks(chunk_size):
    blocks = ["Intro\n\n- a\n\n- b\n\n", "```py\nx\n\ny\n```\n\n", "# End\n"]
    text, buffer = "".join(blocks), MarkdownBuffer()
    parts = [
        buffer.append(text[start : start + chunk_size]) for start in range(0, len(text), chunk_size)
    ]
    assert [*filter(None, parts), buffer.flush()] == blocks


def test_long_buffer_renders_its_tail_as_code():
    buffer, console = MarkdownBuffer(), Console(width=40)
    buffer.append("```\n" + "".join(f"# *line* {n}\n" for n in range(1000)))
    with console.capture() as capture:
        console.print(buffer)
    assert "# *line* 999" in capture.get() and capture.get().count("\n") < 30


def test_code_block_with_nested_fences_is_not_split():
    block, buffer = "````md\n# Use\n\n```sh\nmake\n```\n\nThat is all.\n````\n\n", MarkdownBuffer()
    assert buffer.append(block) == ""
    assert buffer.append("```inline``` code\n\n") == block
    assert buffer.append("End\n") == "```inline``` code\n\n"


def test_markdown_preserves_html_like_text():
    console = Console(width=60)
    with console.capture() as capture:
        console.print(
            render_markdown("Set <your-key>\nin `&#39;`&#x202e;\n\n<div>\nList<T>\n</div>")
        )
    lines = [line.strip() for line in capture.get().splitlines()]
    assert lines == ["Set <your-key>", "in &#39;\ufffd", "", "<div>", "List<T>", "</div>"]
