"""Typed queries on the journal's `schedules` table, for SQLite and PostgreSQL."""

from collections.abc import Awaitable, Callable

import msgspec

from outlast.core.schedule_info import ScheduleInfo
from outlast.journal.base import Journal
from outlast.journal.codec import sanitize_value

_INSERT = "INSERT INTO schedules VALUES ($1, $2) ON CONFLICT (name) DO NOTHING RETURNING name"
_UPDATE = "UPDATE schedules SET body = $2 WHERE name = $1 AND body = $3 RETURNING name"

_decode = msgspec.json.Decoder(ScheduleInfo).decode


async def list_schedules(journal: Journal) -> list[ScheduleInfo]:
    rows = await journal._poll("SELECT body FROM schedules ORDER BY name")
    return [_decode(body) for (body,) in rows]


async def update_schedule(
    journal: Journal,
    name: str,
    update: Callable[[ScheduleInfo | None], Awaitable[ScheduleInfo | None]],
) -> ScheduleInfo | None:
    """Store and return what `update` returns for the stored schedule. None changes nothing.

    If another process writes first, `update` is called again with the newer state.
    """
    name = sanitize_value(name)
    while True:
        rows = await journal._query("SELECT body FROM schedules WHERE name = $1", name)
        stored = _decode(rows[0][0]) if rows else None
        info = await update(stored)
        if info is None or info is stored:
            return info
        body = msgspec.json.encode(info).decode()
        statement = (_UPDATE, name, body, rows[0][0]) if rows else (_INSERT, name, body)
        if await journal._write(*statement):
            return info


async def delete_schedule(journal: Journal, name: str) -> None:
    await journal._write("DELETE FROM schedules WHERE name = $1", sanitize_value(name))
