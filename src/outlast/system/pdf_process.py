"""A script that reads a PDF from stdin and streams one line of JSON for each page.

The first line is the number of pages, or "encrypted". A page that can't be read is null.
It imports nothing from this package, so that the process starts quickly.
"""

import faulthandler
import json
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from itertools import pairwise
from typing import Any, NamedTuple
from xml.etree import ElementTree

from pypdf import PageObject, PdfReader
from pypdf.errors import DependencyError, FileNotDecryptedError
from pypdf.generic import IndirectObject, StreamObject, create_string_object

# Bits of an annotation's /F and of a field's /Ff (ISO 32000, 12.5.3 and 12.7).
_HIDDEN_FLAGS = 1 << 1 | 1 << 5
_PASSWORD_FLAG = 1 << 13
_RADIO_FLAG = 1 << 15
_PUSH_BUTTON_FLAG = 1 << 16
_MAX_FIELD_DEPTH = 32
_MAX_SCRIPT_SIZE_RATIO = 0.9
_XFA_DATA = "{http://www.xfa.org/schema/xfa-data/1.0/}data"

type Insertion = tuple[int, str]  # an offset in the page's text, and the text to insert there


class _TextRun(NamedTuple):
    """Text in one font on one line. `start` and `end` are offsets in the page's text."""

    start: int
    end: int
    x: float
    y: float
    font_size: float


def _write_json_line(value: int | str | None) -> None:
    sys.stdout.write(json.dumps(value) + "\n")
    sys.stdout.flush()


def _extract_runs(page: PageObject) -> tuple[str, list[_TextRun]]:
    chunks: list[tuple[str, float, float, float]] = []

    def record_chunk(chunk: str, user_matrix: Any, matrix: Any, _font: Any, size: float) -> None:
        x = matrix[4] * user_matrix[0] + matrix[5] * user_matrix[2] + user_matrix[4]
        y = matrix[4] * user_matrix[1] + matrix[5] * user_matrix[3] + user_matrix[5]
        scale = math.hypot(*matrix[2:4]) * math.hypot(*user_matrix[2:4])
        chunks.append((chunk.strip(), x, y, size * scale))

    text = page.extract_text(visitor_text=record_chunk)
    runs: list[_TextRun] = []
    offset = 0
    for chunk, x, y, size in chunks:
        while text[offset : offset + 1].isspace():
            offset += 1
        if chunk and text.startswith(chunk, offset):  # pypdf reports an XObject's text twice
            runs.append(_TextRun(offset, offset + len(chunk), x, y, size))
            offset += len(chunk)
    return text, runs


def _mark_scripts(text: str, runs: list[_TextRun]) -> Iterator[Insertion]:
    """Mark superscripts and subscripts, which pypdf joins to their base: 10^4 is not 104."""
    for base, run in pairwise(runs):
        if base.end != run.start or run.font_size > base.font_size * _MAX_SCRIPT_SIZE_RATIO:
            continue
        # An offset made with the Ts operator is not reported, so small digits count as raised.
        is_shifted = abs(run.y - base.y) > base.font_size / 10
        if is_shifted or text[run.start - 1 : run.start + 1].isdecimal():
            yield run.start, "_" if is_shifted and run.y < base.y else "^"
            if text[run.end : run.end + 1].isalnum():
                yield run.end, " "


def _get_inherited(field: Any, key: str) -> Any:
    """Return the value of `key` in `field` or its nearest ancestor, or None."""
    for _ in range(_MAX_FIELD_DEPTH):
        if key in field:
            return field[key]
        if "/Parent" not in field:
            break
        field = field["/Parent"]
    return None


def _decode_text(value: Any) -> str:
    if isinstance(value, IndirectObject):
        value = value.get_object()
    if isinstance(value, StreamObject):
        value = create_string_object(value.get_data())
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return " ".join(str(value).split()) if isinstance(value, str | int | float) else ""


def _format_button_state(widget: Any, flags: int) -> str:
    """Return the state of a check box, or "" for a push button or an unselected radio button."""
    state = _decode_text(widget["/AS"] if "/AS" in widget else _get_inherited(widget, "/V"))
    state = state.removeprefix("/")
    if flags & _PUSH_BUTTON_FLAG:
        return ""
    if state in ("", "Off"):
        return "" if flags & _RADIO_FLAG else "not checked"
    options = _get_inherited(widget, "/Opt") or []
    if state.isdecimal() and int(state) < len(options):
        state = _decode_text(options[int(state)])
    return "checked" if state in ("Yes", "On") and not flags & _RADIO_FLAG else f"checked ({state})"


def _format_field_value(widget: Any) -> str:
    value = _get_inherited(widget, "/V")
    flags = _get_inherited(widget, "/Ff") or 0
    match _get_inherited(widget, "/FT"):
        case "/Btn":
            return _format_button_state(widget, flags)
        case "/Sig":
            return "signed" if isinstance(value, dict) else ""
        case "/Ch":  # an option may be a pair of a stored value and a displayed label
            options = [option.get_object() for option in _get_inherited(widget, "/Opt") or []]
            pairs = (option for option in options if isinstance(option, list))
            labels = {_decode_text(pair[0]): _decode_text(pair[-1]) for pair in pairs}
            names = map(_decode_text, value if isinstance(value, list) else [value])
            return ", ".join(labels.get(name, name) for name in names)
    return "" if flags & _PASSWORD_FLAG else _decode_text(value)


def _format_annotation(annotation: Any) -> str:
    """Return `[label: value]` for a form field, `[text]` for a text box, and otherwise ""."""
    if "/F" in annotation and annotation["/F"] & _HIDDEN_FLAGS:
        return ""
    label = value = ""
    if annotation.get("/Subtype") == "/FreeText":  # how a form without fields is filled in
        value = _decode_text(_get_inherited(annotation, "/Contents"))
    elif annotation.get("/Subtype") == "/Widget":
        label = _decode_text(_get_inherited(annotation, "/TU") or _get_inherited(annotation, "/T"))
        value = _format_field_value(annotation)
    return value and (f"[{label.rstrip(':')}: {value}]" if label else f"[{value}]")


def _locate_field(rectangle: list[float], runs: list[_TextRun], text: str) -> int:
    """Return the offset in `text` at which the value of the field in `rectangle` belongs."""
    left = min(rectangle[::2])
    bottom = min(rectangle[1::2])
    top = max(rectangle[1::2])
    same_line = [run for run in runs if bottom - run.font_size / 2 <= run.y <= top]
    if before := [run for run in same_line if run.x <= left]:
        return max(before, key=lambda run: (run.x, run.y)).end
    if same_line:
        return min(same_line, key=lambda run: run.x).start
    above = [run for run in runs if run.y > top]
    nearest = min(above, key=lambda run: math.hypot((run.x - left) / 4, run.y - top), default=None)
    return nearest.end if nearest else len(text)


def _build_field_insertions(page: PageObject, text: str, runs: list[_TextRun]) -> list[Insertion]:
    """Put each form value beside the text printed next to it: field names often mean nothing."""
    fields = []
    annotations = page.annotations
    for reference in annotations if isinstance(annotations, list) else []:
        with suppress(Exception):  # a damaged annotation must not lose the rest of the page
            annotation = reference.get_object()
            if value := _format_annotation(annotation):
                rectangle = [float(number.get_object()) for number in annotation["/Rect"]]
                position = -round(rectangle[1] / 5), rectangle[0]
                fields.append((position, _locate_field(rectangle, runs, text), value))
    return [
        (offset, f"{value} " if text[offset : offset + 1].strip() else f" {value}")
        for _, offset, value in sorted(fields, key=lambda field: field[0])
    ]


def _read_page(page: PageObject) -> str:
    text, runs = _extract_runs(page)
    insertions = [*_mark_scripts(text, runs), *_build_field_insertions(page, text, runs)]
    parts: list[str] = []
    start = 0
    for offset, insertion in sorted(insertions, key=lambda insertion: insertion[0]):
        parts += text[start:offset], insertion
        start = offset
    return "".join(parts) + text[start:]


def _read_xfa_values(reader: PdfReader) -> str:
    """Return the values of a dynamic XFA form, whose only page asks for another viewer."""
    with suppress(Exception):  # no such form, or a damaged one
        if not reader.root_object["/AcroForm"].get("/Fields"):  # type: ignore[attr-defined]
            datasets = ElementTree.fromstring((reader.xfa or {})["datasets"])
            return "".join(
                f"\n[{element.tag.rpartition('}')[2]}: {value}]"
                for data in datasets.iter(_XFA_DATA)
                for element in data.iter()
                if (value := _decode_text(element.text))
            )
    return ""


def main(max_characters: int) -> None:
    try:
        reader = PdfReader(BytesIO(sys.stdin.buffer.read()))
        _write_json_line(len(reader.pages))
    except FileNotDecryptedError, DependencyError:
        _write_json_line("encrypted")
        return
    for index, page in enumerate(reader.pages):
        try:
            text = _read_page(page) + ("" if index else _read_xfa_values(reader))
        except Exception:
            # A corrupt page can raise any error, and the next page may be intact.
            _write_json_line(None)
            continue
        max_characters -= len(text)
        if max_characters < 0:
            return
        _write_json_line(text)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(float(sys.argv[2]), exit=True)  # if the caller is killed
    main(int(sys.argv[1]))
