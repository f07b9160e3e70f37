"""Files in messages and tool results: validation, storage and what the model reads."""

import pytest

from outlast import File, Image, ToolResult, UsageError
from outlast.core import files as core_files
from outlast.system import pdf
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
)
from tests.tools.test_page_pdf import build_pdf

DATA = build_pdf("Revenue rose")
PDF = File(DATA, name="q3.pdf", text="Revenue rose", page_count=1)
JPEG = b"\xff\xd8\xff\xe0"
TEXT = "név,ár\nalma,3 €\n"


def test_the_content_determines_the_type():
    assert Image(DATA).media_type == File(DATA, "text/plain").media_type == "application/pdf"
    assert Image(JPEG) == File(JPEG, "image/jpeg")
    assert File(b"Starts with %PDF-1.7", "text/plain").media_type == "text/plain"


@pytest.mark.parametrize(
    "file",
    [
        File(TEXT.encode()),
        File(TEXT.encode("utf-8-sig"), "text/csv"),
        File(TEXT.replace("\n", "\r\n").encode("utf-16"), "application/vnd.ms-excel"),
        File(TEXT.replace("\n", "\r").encode("utf-16-le"), "application/octet-stream"),
        File(TEXT.encode("cp1252"), "text/csv; charset=windows-1252"),
    ],
)
def test_saved_text_reads_like_clean_text(runtime, file):
    agent = create_scripted_agent("Seen")
    runtime.run(agent, "Read", files=[file])
    [turn] = get_last_request(agent).turns
    assert turn.text == f"Read\n\n<file>\n{TEXT}\n</file>" and not turn.images


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([File(b"", name="a.txt")], "'a.txt' is empty"),
        ([File(b"\xef\xbb\xbf\r\n")], "is empty"),
        ([File(b"PK\x03\x04", name="a.docx")], "'a.docx' has an unsupported type"),
        ([File(b"ID3", "audio/mpeg")], "unsupported type audio/mpeg"),
        ([File(TEXT.encode("cp1252"))], "text encoding.*UTF-8"),
        ([File(b"<html>", "application/pdf")], "not valid application/pdf"),
        ([File(b"x" * 2001)], "larger than the limit"),
        ([File(build_pdf("Secret", password="key"), name="a.pdf")], "'a.pdf' is an encrypted PDF"),
        (["report.pdf"], "File.from_path"),
        (PDF, "must be lists"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_file_is_rejected_before_anything_is_stored(
    runtime, monkeypatch, files, message
):
    monkeypatch.setattr(core_files, "MAX_FILE_BYTES", 2000)
    with pytest.raises(UsageError, match=message):
        runtime.run(create_scripted_agent("Seen"), "Read", files=files)
    assert runtime.list() == []


def test_from_path_keeps_only_the_name_and_explains_a_failure(tmp_path):
    (tmp_path / "scan.dat").write_bytes(DATA)
    assert File.from_path(tmp_path / "scan.dat") == File(DATA, "application/pdf", "scan.dat")
    with pytest.raises(UsageError, match=r"missing\.pdf cannot be read: No such file"):
        File.from_path(tmp_path / "missing.pdf")
    with pytest.raises(UsageError, match="from_path"):
        File("scan.dat")


def test_a_secret_in_a_text_file_is_redacted(runtime, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "sk-7f3a9c1e5b2d8f4a6c0e")
    agent = create_scripted_agent("Seen")
    runtime.run(agent, "Read", files=[File(f"key: {secret}".encode("utf-16"))])
    assert "key: [masked]" in get_last_request(agent).turns[0].text


def test_a_pdf_is_extracted_once_and_survives_a_fork_and_an_export(runtime, monkeypatch, tmp_path):
    agent = create_scripted_agent("One", "Two")
    run = runtime.start(agent, "", "a", files=[File(DATA, name="q3.pdf")])
    run.result()
    monkeypatch.delattr(pdf, "read_pdf")
    (tmp_path / "a.jsonl").write_bytes(runtime.export("a"))
    runtime.delete("a")
    runtime.restore(tmp_path / "a.jsonl")
    runtime.get("a", agent).fork(1, "And this?", files=[File(b"note")]).result()
    first, _, second = get_last_request(agent).turns
    [file] = first.images
    assert (file.data, file.name, file.page_count) == (DATA, "q3.pdf", 1)
    assert "Revenue rose" in file.text and "note" in second.text


def test_a_repeated_message_must_have_the_same_files(runtime):
    agent = create_scripted_agent("One", "Two")
    options = {"id": "a", "message_id": "m1"}
    for _ in range(2):
        run = runtime.send(agent, "Read", files=[PDF, File(b"note")], **options)
        assert run.result().output == "One"
    with pytest.raises(UsageError, match="other attachments"):
        runtime.send(agent, "Read", files=[File(b"note")], **options)


@pytest.mark.parametrize(
    ("value", "expected_text", "expected_files", "outcome"),
    [
        (PDF, "attached", [PDF], "ok"),
        (File(b"a\r\nb", name="a.txt"), '<file name="a.txt">\na\nb\n</file>', [], "ok"),
        ([PDF, File(JPEG)], "attached", [PDF, File(JPEG)], "ok"),
        (ToolResult("Saved.", files=[File(b""), PDF]), "Saved.\n\nError: ", [PDF], "error"),
    ],
)
def test_a_tool_returns_files(runtime, value, expected_text, expected_files, outcome):
    def fetch():
        return value

    agent = create_scripted_agent(create_tool_call("fetch"), "Done", tools=[fetch])
    runtime.run(agent, "Go")
    [result] = list_call_results(get_last_request(agent))
    assert expected_text in result.text
    assert (list(result.images), result.outcome) == (expected_files, outcome)


def test_a_long_pdf_is_cleared_and_then_read_in_pages(runtime):
    def fetch():
        return File(DATA, text="word " * 10_000, page_count=20)

    def reply(request):
        results = list_call_results(request)
        if len(results) == 1:
            return create_tool_call("read_result", call_id=results[0].call.call_id)
        return "Done" if results else create_tool_call("fetch")

    agent = create_scripted_agent(reply, tools=[fetch], window=10_000)
    run = runtime.start(agent, "Go")
    run.result()
    cleared, page = list_call_results(get_last_request(agent))
    assert filter_events(run, "compacted") and not cleared.images
    assert "word word" in page.text and "reads on" in page.text and not page.images
