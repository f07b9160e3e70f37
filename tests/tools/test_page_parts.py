import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.core.errors import ToolError
from outlast.tools.extraction import build_excerpt

FILLER = "The weather was mild and nothing of note took place. " * 8
BOOK = "\n\n".join(f"## Chapter {n}\n\n{FILLER}\n\n{FILLER}" for n in range(40))


def split_into_parts(text, size):
    """Return the text of each part, without its header, outline and footer."""
    part_count = int(re.match(r"\[part 1 of (\d+)\]", build_excerpt(text, size=size))[1])
    excerpts = [build_excerpt(text, part=n, size=size) for n in range(1, part_count + 1)]
    assert max(map(len, excerpts)) <= size
    return [
        re.split(r"\n\n\[(?:Outline|End of)", result.split("\n\n", 1)[1])[0] for result in excerpts
    ]


def test_short_text_is_returned_unchanged():
    assert build_excerpt("a\n\n\nb ", question="c") == "a\n\n\nb "


def test_parts_concatenate_to_the_text_and_never_end_in_a_heading():
    parts = split_into_parts(BOOK, 3000)
    assert "\n\n".join(parts) == BOOK
    assert not any(part.splitlines()[-1].startswith("#") for part in parts)


def test_outline_lists_the_part_of_each_heading():
    outline = re.findall(r"(?m)^(## .*) \(part (\d+)\)$", build_excerpt(BOOK, part=2))
    parts = split_into_parts(BOOK, 8000)
    assert len(outline) == 40
    assert all(f"{heading}\n" in parts[int(number) - 1] for heading, number in outline)


def test_long_outline_is_sampled_across_the_text():
    text = build_excerpt(BOOK * 30)
    part_count = int(re.match(r"\[part 1 of (\d+)", text)[1])
    assert "shortened" in text
    assert max(map(int, re.findall(r"\(part (\d+)\)", text))) > part_count * 0.9


@pytest.mark.parametrize(
    ("text", "part"), [(BOOK, 0), (BOOK, -1), (BOOK, 99), ("short", 2)], ids=range(4)
)
def test_out_of_range_part_is_rejected(text, part):
    with pytest.raises(ToolError, match=f"no part {part}: the text has"):
        build_excerpt(text, part=part)


def test_long_code_is_closed_and_reopened():
    lines = [line for n in range(300) for line in (f"# step {n}", "", f"    run({n})")]
    text = "\n".join(["````python", *lines, "````"])
    parts = [part.split("\n") for part in split_into_parts(text, 1000)]
    assert {(part[0], part[-1]) for part in parts} == {("````python", "````")}
    assert [line for part in parts for line in part[1:-1]] == lines
    assert "Outline" not in build_excerpt(text, size=1000)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_long_table_repeats_its_header(newline):
    header, rows = ["| n | square |", "| --- | --- |"], [f"| {n} | {n * n} |" for n in range(900)]
    text = newline.join(header + rows)
    parts = [part.split("\n") for part in split_into_parts(text, 1000)]
    assert all(part[:2] == header for part in parts)
    assert [row for part in parts for row in part[2:]] == rows
    assert re.search(r"(?s)\| n \| square \|.*\| 777 \|", build_excerpt(text, question="603729"))


@pytest.mark.parametrize(
    ("fact", "question"),
    [
        ("Refunds are granted within 30 days.", "What is the refund policy?"),
        ("Set max_retries to five.", "max retries"),
        ("Die Kündigungsfrist beträgt drei Monate.", "Wie lang ist die Frist?"),
        ("Le café est fermé.", "CAFE"),
        ("Доставка занимает три дня.", "сроки доставки"),
        ("東京タワーの高さは333メートルです。", "タワーの高さは？"),
        ("ราคาตั๋วคือห้าสิบบาท", "ตั๋วราคาเท่าไร"),
        ("भारत की राजधानी दिल्ली है।", "राजधानी क्या है"),
    ],
)
def test_a_question_finds_its_passage_and_names_the_part(fact, question):
    text = BOOK.replace("## Chapter 31\n\n", f"## Chapter 31\n\n{fact}\n\n")
    answer = build_excerpt(text, question=question)
    number, passage = re.search(r"\[part (\d+)\] Chapter 31\n(.*)", answer).groups()
    assert passage == fact
    assert answer.index(fact) < 120
    assert fact in build_excerpt(text, part=int(number))


def test_unmatched_question_returns_a_notice_and_the_outline():
    answer = build_excerpt(BOOK, question="zebras?")
    assert answer.startswith("[No passage matches")
    assert "## Chapter 39 (part" in answer


FRAGMENTS = ["\n", "\n\n", "```", "# ", "| a |\n| --- |\n", "word ", "x" * 700, "é. ", "> ", "\r\n"]


@settings(deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=40), st.integers(500, 1500))
def test_any_text_is_split_within_the_limit_without_loss(fragments, size):
    text = "".join(fragments) + "word " * 301
    assert "".join(split_into_parts(text, size)).count("é") >= text.count("é")
    assert len(build_excerpt(text, question="word", size=size)) <= size
