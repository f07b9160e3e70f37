"""PostgreSQL connections that reconnect after an outage, and the translation of their errors."""

import asyncio
import logging
import os
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

from outlast.core.errors import JournalError, UsageError
from outlast.journal.postgres import handshake
from outlast.journal.postgres.auth import AuthPolicyError
from outlast.journal.postgres.url import parse_url
from outlast.system import redaction
from outlast.system.extras import require_extra

with require_extra("cluster"):
    import asyncpg

logger = logging.getLogger(__name__)

Connection = Any
DATABASE_ERRORS = (
    OSError,
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)
LOCK_TABLE_FULL_ERROR = asyncpg.OutOfMemoryError
OUTAGE_TIMEOUT_SECONDS = 300.0
RETRY_DELAY_SECONDS = 0.25

# Lost connections, deadlocks, shutdowns, too many clients, and a primary that became a standby.
_TRANSIENT_SQLSTATES = ("08", "40", "57", "53300", "25006")
_HINTS_BY_SQLSTATE = {
    "28": "Check the user and the password",
    "3D": "Create the database, or correct its name",
    "42501": "Grant this user the right to create and use tables there",
    "42704": "Correct or remove that parameter in the URL",
    "53200": "Run fewer at once, or give the server more memory or max_locks_per_transaction",
    "53": "Give the server more disk space, memory or connections",
}
_PASSWORD_OPTION = re.compile(r"(?<=[?&])(?:ssl)?password=([^&]*)")


class Database:
    def __init__(self, url: str) -> None:
        self._parameters = parse_url(url)
        encoded_passwords = [self._parameters.encoded_password, *_PASSWORD_OPTION.findall(url)]
        redaction.register_credentials(
            *encoded_passwords, *map(unquote, encoded_passwords), os.environ.get("PGPASSWORD")
        )
        self.name = self._parameters.display_url
        self.is_pooled = self._parameters.values.get("pgbouncer") == "true"
        self.is_closed = False

    async def connect(self, timeout_seconds: float = 60) -> Connection:
        """Open a connection that counts as lost if a statement exceeds `timeout_seconds`."""
        if self.is_closed:
            raise self.build_closed_error()
        try:
            db = await handshake.connect(
                self._parameters,
                command_timeout=timeout_seconds,
                # A pooler may send each statement to a server that has not seen it prepared.
                statement_cache_size=0 if self.is_pooled else 100,
            )
        except OSError, UsageError:  # a certificate error is a ValueError too
            raise
        except ValueError:  # its message may contain the password
            raise UsageError(
                f"The URL of the journal {self.name} can't be read. Write it as "
                "postgresql://user:password@host:5432/database, and check any options after the ?."
            ) from None
        # Decode sums as int or float, as SQLite returns them.
        await db.set_type_codec("numeric", schema="pg_catalog", encoder=str, decoder=_parse_number)
        return db

    def build_closed_error(self) -> JournalError:
        return JournalError(f"The journal {self.name} is closed. Use it inside its `with` block.")

    async def connect_and_detect_pooler(self) -> Connection:
        """Open a connection, and set `is_pooled` if it goes through a pooler."""
        db = await self.connect()
        if self.is_pooled:
            return db
        # A pooler reports a fake process id at startup. This statement is not prepared.
        command_tag = await db.execute(f"SELECT WHERE pg_backend_pid() = {db.get_server_pid()}")
        if command_tag == "SELECT 1":
            return db
        self.is_pooled = True
        await db.close()
        return await self.connect()

    def translate_error(self, error: BaseException) -> JournalError:
        """Return a JournalError that describes `error` and how to fix it."""
        code = getattr(error, "sqlstate", None) or ""
        hints = (hint for prefix, hint in _HINTS_BY_SQLSTATE.items() if code.startswith(prefix))
        hint = next(hints, "Check the URL, and that the server is running")
        if isinstance(error, ssl.SSLCertVerificationError):
            hint = "Check the host's name, and set sslrootcert to the file of the server's CA"
        elif isinstance(error, AuthPolicyError):
            hint = "Check that this is the right server, and configure it or the URL to match"
        cause = redaction.redact_secrets(str(error).partition("\n")[0]) or "it did not answer"
        return JournalError(
            f"The journal {self.name} can't be used ({cause}). {hint}, then try again. "
            "No stored data was lost."
        )


def _parse_number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


class ReconnectingConnection:
    """A connection for one task at a time. It connects on first use, and after a failure."""

    def __init__(self, database: Database, db: Connection = None) -> None:
        self._database = database
        self._db = db
        self.reconnect_count = 0

    async def execute_with_retry[T](self, operation: Callable[[Connection], Awaitable[T]]) -> T:
        """Run `operation`, reconnecting after transient errors for up to OUTAGE_TIMEOUT_SECONDS.

        `operation` must be idempotent: it is retried even if it has already committed.
        """
        deadline = None
        while True:
            try:
                self._db = self._db or await self._database.connect()
                return await operation(self._db)
            except DATABASE_ERRORS as error:
                is_expired = deadline is not None and time.monotonic() > deadline
                if is_expired or not self._is_transient(error):
                    raise self._database.translate_error(error) from None
                if not deadline:
                    logger.warning("Waiting for %s: %r", self._database.name, error)
            self.reconnect_count += 1
            self.close()
            await asyncio.sleep(RETRY_DELAY_SECONDS if deadline else 0)
            deadline = deadline or time.monotonic() + OUTAGE_TIMEOUT_SECONDS

    def _is_transient(self, error: Exception) -> bool:
        if isinstance(error, asyncpg.PostgresError) and error.sqlstate:
            return bool(error.sqlstate.startswith(_TRANSIENT_SQLSTATES))
        return not isinstance(error, ValueError)  # a parameter of the wrong type

    def close(self) -> None:
        if self._db:
            self._db.terminate()
            self._db = None
