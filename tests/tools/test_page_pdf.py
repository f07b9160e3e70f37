import sys
from io import BytesIO

import pytest
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from outlast.core.errors import ToolError
from outlast.core.files import MAX_FILE_BYTES
from outlast.system import pdf
from outlast.tools.extraction import extract_pdf_text


def build_dictionary(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def build_pdf(*texts, password=None, repeat=1):
    """Return a PDF with a page for each of `texts`. The last text is drawn `repeat` times."""
    writer = PdfWriter()
    font = build_dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for number, text in enumerate(texts, 1):
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = build_dictionary(Font=build_dictionary(F=font))
        stream = DecodedStreamObject()
        operators = f"BT /F 9 Tf 10 100 Td ({text}) Tj ET\n".encode()
        stream.set_data(operators * (repeat if number == len(texts) else 1))
        page.replace_contents(stream.flate_encode())
    if password is not None:
        writer.encrypt(password, "owner", algorithm="AES-128")
    writer.write(file := BytesIO())
    return file.getvalue()


def test_each_page_has_a_heading():
    expected = "## Page 1\n\nOne\n\n## Page 2\n\n[no text]\n\n## Page 3\n\nThree"
    assert extract_pdf_text(build_pdf("One", "", "Three")) == expected


def test_pdf_with_an_empty_password_is_read():
    assert "Open" in extract_pdf_text(build_pdf("Open", password=""))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "damaged"),
        (build_pdf("Cut")[:200], "damaged"),
        (build_pdf("Secret", password="key"), "encrypted"),
        (build_pdf("", ""), "only images"),
    ],
    ids=range(4),
)
def test_unreadable_pdf_raises_its_cause_and_prints_nothing(data, cause, capfd):
    with pytest.raises(ToolError, match=cause):
        extract_pdf_text(data)
    assert capfd.readouterr() == ("", "")


def test_oversized_file_is_rejected():
    with pytest.raises(ToolError, match="larger than 50 MB"):
        extract_pdf_text(bytes(MAX_FILE_BYTES + 1))


def test_character_limit_truncates_at_a_page_with_a_notice(monkeypatch):
    monkeypatch.setattr(pdf, "MAX_CHARACTERS", 8)
    text = extract_pdf_text(build_pdf("One", "Two", "Three"))
    assert text.startswith("[Only 2 of 3 pages were read: the limit is 8 characters.]")
    assert text.endswith("Two")


def test_slow_page_times_out(monkeypatch):
    monkeypatch.setattr(pdf, "MAX_SECONDS", 1.0)
    with pytest.raises(ToolError, match="limit of 1 seconds"):
        extract_pdf_text(build_pdf("Slow", repeat=1_000_000))


def test_without_the_extra_the_error_has_its_install_command(monkeypatch):
    data = build_pdf("One")
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(ToolError, match=r"pip install .*outlast\[pdf\]"):
        extract_pdf_text(data)
