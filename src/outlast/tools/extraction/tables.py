"""Normalization of HTML tables for Markdown, whose tables are grids of one-line cells."""

from outlast.tools.extraction.dom import Element, Text, get_line

_MAX_SPAN = 1000
_MAX_SINGLE_ROW_LENGTH = 300
_MAX_REPEATED_LENGTH = 200  # characters of a cell that is repeated in each row that it spans


def _get_children(element: Element, *tags: str) -> list[Element]:
    return [node for node in element if type(node) is Element and node.tag in tags]


def _pop_span(cell: Element, name: str) -> int:
    value = (cell.attr(name) or "").strip()
    cell.attrs.pop(name, None)
    return max(1, min(int(value), _MAX_SPAN)) if value.isdecimal() and len(value) < 9 else 1


def _pad_to_grid(rows: list[Element], cells: list[list[Element]]) -> bool:
    """Give each row a cell for each column. Return False if the grid would be mostly padding."""
    padding_budget = 100 + 3 * sum(map(len, cells))
    row_spans: dict[int, tuple[int, str]] = {}  # by column: the last row spanned, and the text
    widths = []
    for row_index, (row, row_cells) in enumerate(zip(rows, cells, strict=True)):
        column = 0
        for cell in (*row_cells, None):
            while (row_span := row_spans.get(column)) and row_span[0] >= row_index:
                copy = Element("td", children=[Text(row_span[1])])
                if cell:
                    cell.insert_before(copy)
                else:
                    row.append(copy)
                column = column + 1
                padding_budget = padding_budget - 1
            if cell:
                width = _pop_span(cell, "colspan")
                height = _pop_span(cell, "rowspan")
                if height > 1:
                    last_row = row_index + height - 1
                    row_spans |= dict.fromkeys(range(column, column + width), (last_row, ""))
                    row_spans[column] = (last_row, get_line(cell)[:_MAX_REPEATED_LENGTH])
                for _ in range(width - 1):
                    cell.insert_after(Element("td"))
                column = column + width
                padding_budget = padding_budget - width + 1
            if padding_budget < 0:
                return False
        widths.append(column)
    max_width = max(widths)
    if max_width * len(rows) - sum(widths) > padding_budget:
        return False
    for row, width in zip(rows, widths, strict=True):
        row.extend(Element("td") for _ in range(max_width - width))
    return True


def normalize_tables(content: Element) -> None:
    """Convert data tables to rectangular grids, and layout tables to plain blocks."""
    for image in content.select("td > img[alt]:only-child"):  # such as a tick for "yes"
        image.replace_with(Text(f" {image.attr('alt')} "))
    for table in content.select("table"):
        groups = _get_children(table, "thead", "tbody", "tfoot")
        rows = [row for group in groups for row in _get_children(group, "tr")]
        cells = [_get_children(row, "td", "th") for row in rows]
        widths = set(map(len, cells))
        is_data = (
            max(widths, default=0) > 1
            and table.attr("role") not in ("presentation", "none")
            and not table.find(["table", "pre", "h1", "h2"])
            and (len(rows) > 1 or len(table.text) < _MAX_SINGLE_ROW_LENGTH)
        )
        if is_data and (len(widths) > 1 or table.select_one("[colspan], [rowspan]")):
            is_data = _pad_to_grid(rows, cells)
        if not is_data:
            for part in (table, *groups, *rows, *_get_children(table, "caption")):
                part.tag = "div"
            for cell in (cell for row in cells for cell in row):
                cell.tag = "span"
                cell.append(Text(" "))
