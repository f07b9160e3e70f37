"""PDF forms, PDF superscripts and XML encodings."""

from io import BytesIO

import pytest
from pypdf import PdfReader, PdfWriter

from outlast.tools import read_page
from outlast.tools.extraction import extract_pdf_text
from tests.support.fake_website import create_response_handler
from tests.support.fake_website import serve as serve


def build_stream(text):
    return f"<< /Length {len(text)} >>\nstream\n{text}\nendstream"


def build_pdf(content_stream, annotations=(), extra_objects=(), form=""):
    """Return a one-page PDF. `extra_objects` are numbered from 5."""
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R /AcroForm << {form} >> >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 595 842] /Contents 4 0 R"
        f" /Annots [{' '.join(annotations)}] /Resources << /Font << /F << /Type /Font"
        " /Subtype /Type1 /BaseFont /Helvetica >> >> >> >>",
        build_stream(content_stream),
        *extra_objects,
    ]
    data, table = "%PDF-1.7\n", "0000000000 65535 f \n"
    for number, body in enumerate(objects, 1):
        table += f"{len(data):010} 00000 n \n"
        data += f"{number} 0 obj\n{body}\nendobj\n"
    size = len(objects) + 1
    trailer = f"trailer\n<< /Size {size} /Root 1 0 R >>\nstartxref\n{len(data)}\n%%EOF\n"
    return f"{data}xref\n0 {size}\n{table}{trailer}".encode("latin-1")


def draw_text(text, x, y):
    return f"BT /F 12 Tf {x} {y} Td ({text}) Tj ET\n"


def build_widget(entries, x=200, y=700):
    return f"<< /Subtype /Widget /Rect [{x} {y - 4} {x + 14} {y + 12}] {entries} >>"


def read_lines(data):
    return extract_pdf_text(data).splitlines()[2:]


def test_form_values_appear_beside_their_printed_labels():
    labels = [("Name", 50, 700), ("Age", 300, 700), ("I agree", 70, 650), ("Notes", 50, 600)]
    widgets = [
        build_widget("/FT /Tx /T (f4) /V (Two\\rlines)", 50, 570),
        build_widget("/FT /Btn /T (f3) /V /Yes /AS /Yes", 50, 650),
        build_widget("/FT /Tx /T (f2) /V (41)", 340, 700),
        build_widget("/FT /Tx /T (f1) /V <FEFF005A006F00EB>", 100, 700),
    ]
    content_stream = "".join(draw_text(*label) for label in labels) + draw_text("End", 50, 400)
    assert read_lines(build_pdf(content_stream, widgets)) == [
        "Name [f1: Zoë] Age [f2: 41]",
        "[f3: checked] I agree",
        "Notes [f4: Two lines]",
        "End",
    ]


def test_each_field_type_is_read():
    expected_by_entries = {
        "/FT /Tx /T (a) /TU (Full name:) /V (Ann)": "[Full name: Ann]",
        "/FT /Tx /T (stream) /V 6 0 R": "[stream: Long text]",
        "/FT /Tx /T (zero) /V (0)": "[zero: 0]",
        "/FT /Btn /T (box) /AS /Off": "[box: not checked]",
        "/Parent 5 0 R /AS /1": "[size: checked (Large)]",
        "/Parent 5 0 R /AS /Off": "",
        "/FT /Ch /T (land) /Opt [[(fr) (France)] (Peru)] /V [(fr) (Peru)]": "[land: France, Peru]",
        "/FT /Sig /T (witness) /V << /Type /Sig >>": "[witness: signed]",
        "/FT /Tx /T (empty)": "",
        "/FT /Tx /T (hidden) /F 2 /V (x)": "",
        "/FT /Tx /T (password) /Ff 8192 /V (x)": "",
        "/FT /Btn /T (print) /Ff 65536": "",
        "/FT /Tx /T (damaged) /Ff (x) /V (x)": "",
        "/Parent 7 0 R": "",
    }
    annotations = [
        *map(build_widget, expected_by_entries),
        "null",
        "<< /Subtype /FreeText /Rect [0 0 9 9] /Contents (Typed over) >>",
    ]
    objects = [
        "<< /FT /Btn /Ff 32768 /T (size) /V /1 /Opt [(Small) (Large)] >>",
        build_stream("Long text"),
        "<< /Parent 7 0 R >>",
    ]
    expected = " ".join(filter(None, [*expected_by_entries.values(), "[Typed over]"]))
    assert read_lines(build_pdf("", annotations, objects)) == [expected]


def test_encrypted_form_without_a_password_is_read():
    data = build_pdf(draw_text("Name", 50, 700), [build_widget("/FT /Tx /T (a) /V (Ann)")])
    writer = PdfWriter(clone_from=PdfReader(BytesIO(data)))
    writer.encrypt("", "owner", algorithm="AES-128")
    writer.write(output := BytesIO())
    assert read_lines(output.getvalue()) == ["Name [a: Ann]"]


def test_dynamic_xfa_form_values_are_read():
    datasets = (
        '<x:datasets xmlns:x="http://www.xfa.org/schema/xfa-data/1.0/">'
        "<x:data><form><city>Lima</city><zip/></form></x:data></x:datasets>"
    )
    form = "/Fields [] /XFA [(datasets) 5 0 R]"
    data = build_pdf(draw_text("Please wait", 50, 700), [], [build_stream(datasets)], form)
    assert read_lines(data) == ["Please wait", "[city: Lima]"]


@pytest.mark.parametrize(
    ("operators", "expected"),
    [
        ("(10) Tj /F 8 Tf 13.3 4 Td (4) Tj", "10^4"),
        ("(10) Tj /F 8 Tf 4 Ts (4) Tj", "10^4"),
        ("(H) Tj /F 8 Tf 8.6 -3 Td (2) Tj /F 12 Tf 4.4 3 Td (O) Tj", "H_2 O"),
        ("(S) Tj /F 9 Tf (MALL) Tj", "SMALL"),
    ],
)
def test_pdf_superscript_is_separated_from_its_base(operators, expected):
    assert read_lines(build_pdf(f"BT /F 12 Tf 50 700 Td {operators} ET")) == [expected]


@pytest.mark.parametrize("media_type", ["application/rss+xml", "application/xhtml+xml"])
@pytest.mark.parametrize(
    ("declaration", "codec", "header_charset"),
    [
        ('encoding="Shift_JIS"', "shift_jis", None),
        ("encoding = 'koi8-r' standalone='yes'", "koi8-r", None),
        ('encoding="UTF-16"', "utf-16", None),
        ('encoding="UTF-16"', "utf-16-be", None),
        ('encoding="UTF-16"', "utf-8", None),
        ('encoding="ISO-8859-1"', "utf-8-sig", None),
        ('encoding="ISO-8859-1"', "utf-8", "utf-8"),
        ("", "utf-8", None),
    ],
)
async def test_xml_declaration_sets_the_encoding(
    serve, media_type, declaration, codec, header_charset
):
    body = f'<?xml version="1.0" {declaration}?><p>Привет</p>'.encode(codec)
    site = await serve(
        {"/": create_response_handler(body=body, content_type=media_type, charset=header_charset)}
    )
    assert "Привет" in await read_page(site.url)
