"""Ranked full-text search of a table in any Datasette, 0.x or 1.0."""

import re
from collections.abc import Sequence
from string import Formatter
from typing import Any
from urllib.parse import quote

from msgspec import Struct
from yarl import URL

from outlast.core.errors import ToolError, UsageError
from outlast.core.messages import Json
from outlast.core.text import truncate_to_line
from outlast.core.tool import Context, Tool, ToolResult
from outlast.system import redaction
from outlast.tools.web.json_api import ServiceError, parse_endpoint, request_json
from outlast.tools.web.untrusted_text import Hit, format_search_results

_MAX_VALUE_LENGTH = 300
_MAX_LIMIT = 100


class _Table(Struct):
    name: str
    columns: list[str] = []
    fts_table: str | None = None
    hidden: bool = False


class _Database(Struct):
    tables: list[_Table] = []


class _Rows(Struct):
    rows: list[Json]


def _build_json_url(url: URL) -> URL:
    return url.with_path(url.raw_path.rstrip("/") + ".json", encoded=True)


def _encode_path_segment(name: str) -> str:
    """Escape `name` for a URL path, with Datasette's tilde encoding."""
    return re.sub(
        r"[^\w-]",
        lambda match: "".join(f"~{byte:02X}" for byte in match[0].encode()),
        name,
        flags=re.A,
    )


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _format_snippet(value: object, search_terms: Sequence[str]) -> str:
    """Truncate `value`. A long one starts shortly before its first match of `search_terms`."""
    text = str(value)
    match = re.search("|".join(map(re.escape, search_terms)), text, re.I)
    start = (
        match.start() - _MAX_VALUE_LENGTH // 4 if match and match.end() > _MAX_VALUE_LENGTH else 0
    )
    return truncate_to_line(f"…{text[start:]}" if start > 0 else text, _MAX_VALUE_LENGTH)


class Datasette(Tool):
    on_crash = "retry"

    def __init__(
        self,
        url: str,
        table: str,
        *,
        name: str = "",
        description: str = "",
        columns: Sequence[str] = (),
        link: str = "",
        limit: int = 5,
        token: str | None = None,
    ) -> None:
        """Create a tool that searches one table. The table needs a full-text index.

        Args:
            url: The database's page, or the site's front page.
            columns: The columns to show, starting with the title. The default is all.
            link: A row's URL, with columns in braces: "https://example.com/{slug}".
            limit: The maximum number of rows in a result, up to 100.
            token: An API token, for a private site.
        """
        if not 1 <= limit <= _MAX_LIMIT:
            raise UsageError(f"datasette(): limit must be from 1 to {_MAX_LIMIT}, got {limit}.")
        self.url = (
            parse_endpoint(url, "The url of datasette()").with_query(None).with_fragment(None)
        )
        self.table = table
        self.columns = columns
        self.link = link
        self.limit = limit
        self.name = name or re.sub(r"\W", "_", f"search_{table}", flags=re.A)[:64]
        self.description = description or f"Search {table} at {self.url.host} by keywords."
        redaction.register_credentials(token)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._cached_table: tuple[URL, _Table] | None = None

    async def run(self, query: str, context: Context | None = None) -> str | ToolResult:
        if not (search_terms := re.findall(r"\w+", query)[:30]):
            raise ToolError("The query is empty. Give some words to search for.")
        self._cached_table = self._cached_table or await self._find_table()
        quoted_terms = [f'"{term}"' for term in search_terms]
        rows = await self._search_rows(*self._cached_table, " ".join(quoted_terms), search_terms)
        source = f"{self.table} at {self.url.host}"
        if not rows and len(quoted_terms) > 1:  # Models often pass a complete question.
            rows = await self._search_rows(
                *self._cached_table, " OR ".join(quoted_terms), search_terms
            )
            source += ", where no row has all the words" if rows else ""
        return format_search_results(
            [self._build_hit(row, search_terms) for row in rows], source, context
        )

    async def _request_json[T](self, url: URL, response_type: type[T]) -> T:
        return await request_json("Datasette", url, response_type, self._headers)

    async def _find_table(self) -> tuple[URL, _Table]:
        searchable = []
        for database in await self._list_databases():
            for table in (await self._request_json(_build_json_url(database), _Database)).tables:
                # Without an index, Datasette would ignore the search and return every row.
                if table.fts_table and table.name == self.table:
                    self._check_columns(table)
                    return database, table
                if table.fts_table and not table.hidden:
                    searchable.append(table.name)
        raise ToolError(
            f"{self.url.host} has no table '{self.table}' with a full-text index. "
            f"Tables with one: {truncate_to_line(', '.join(searchable), 300) or 'none'}."
        )

    async def _list_databases(self) -> list[URL]:
        if path := self.url.path.strip("/").removesuffix(".json"):
            return [self.url.with_path(path.removesuffix(f"/{_encode_path_segment(self.table)}"))]
        response: Any = await self._request_json(self.url / "-/databases.json", object)
        databases = response.get("databases", []) if isinstance(response, dict) else response
        return [
            self.url / _encode_path_segment(item.get("route") or item["name"]) for item in databases
        ]

    def _check_columns(self, table: _Table) -> None:
        link_columns = [name for _, name, _, _ in Formatter().parse(self.link) if name is not None]
        if unknown := {*self.columns, *link_columns} - {*table.columns}:
            raise ToolError(
                f"Table '{self.table}' has no column '{min(unknown)}'. "
                f"It has: {truncate_to_line(', '.join(table.columns), 300)}."
            )

    async def _search_rows(
        self, base: URL, table: _Table, match: str, search_terms: list[str]
    ) -> list[Json]:
        index = _quote_identifier(table.fts_table or "")
        sql = (
            f"select t.* from {_quote_identifier(table.name)} t "
            f"join {index} on t.rowid = {index}.rowid "
            f"where {index} match :match order by {index}.rank limit {self.limit}"
        )
        try:
            url = _build_json_url(base) % {"sql": sql, "match": match, "_shape": "objects"}
            rows = (await self._request_json(url, _Rows)).rows
        except ServiceError as error:
            if error.status not in (400, 403):  # an FTS4 index has no rank; a site may forbid SQL
                raise
            url = _build_json_url(base / _encode_path_segment(table.name)) % {
                "_search": match,
                "_searchmode": "raw",
            }
            rows = (
                await self._request_json(url % {"_shape": "objects", "_size": "max"}, _Rows)
            ).rows
            rows.sort(key=lambda row: _score_row(row, search_terms), reverse=True)
        return rows[: self.limit]

    def _build_hit(self, row: Json, search_terms: Sequence[str]) -> Hit:
        names = self.columns or sorted(row, key=lambda name: name not in ("title", "name"))
        title, *details = [
            f"{name}: {_format_snippet(row[name], search_terms)}"
            for name in names
            if row.get(name) not in (None, "") and not isinstance(row[name], dict)  # a blob
        ] or [""]
        link = self.link.format_map(
            {name: quote(str(value), ":/?=&%#") for name, value in row.items()}
        )
        return Hit(title, link, "\n".join(details))


def _score_row(row: Json, search_terms: Sequence[str]) -> float:
    """Score `row` as BM25 does: repeated matches saturate, and long values count for less."""
    values = [value.casefold() for value in row.values() if isinstance(value, str)]
    counts = [
        (value.count(term.casefold()), len(value)) for value in values for term in search_terms
    ]
    return sum(count / (count + 0.5 + length / 1000) for count, length in counts)


datasette = Datasette
