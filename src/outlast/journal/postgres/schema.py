"""The tables in PostgreSQL, and their migrations."""

from outlast.core.errors import JournalError
from outlast.journal.base import Journal
from outlast.journal.postgres.connection import Connection

MIGRATIONS = [
    """
    CREATE TABLE outlast_journal (id text NOT NULL, version integer NOT NULL);
    INSERT INTO outlast_journal VALUES (left(gen_random_uuid()::text, 8), 0);

    CREATE TABLE runs (
        number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE,
        seq integer NOT NULL, agent text NOT NULL, status text NOT NULL, model text NOT NULL,
        steps integer NOT NULL, input_tokens bigint NOT NULL, output_tokens bigint NOT NULL,
        cost float8, created float8 NOT NULL, updated float8 NOT NULL, parent text,
        host text NOT NULL, title text NOT NULL, prompt text NOT NULL
    ) WITH (fillfactor = 80);
    CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX unfinished_runs ON runs (status) WHERE status <> 'completed';

    -- The body is JSON as text, since jsonb would not give it back byte for byte.
    CREATE TABLE events (
        run bigint REFERENCES runs ON DELETE CASCADE, seq integer, body text NOT NULL,
        PRIMARY KEY (run, seq)
    );

    -- Tells of each append whether it was stored. Each takes its `count` of the bodies in turn.
    CREATE FUNCTION outlast_append(
        appends jsonb, bodies text[], channel text, sender text, channels text[], messages text[]
    ) RETURNS SETOF boolean LANGUAGE plpgsql AS $$
    DECLARE
        append jsonb; r runs; after integer; count integer; taken integer := 0;
    BEGIN
        IF current_setting('synchronous_commit') = 'off' THEN
            SET LOCAL synchronous_commit = on;
        END IF;
        PERFORM pg_notify(c, m) FROM unnest(channels, messages) AS live (c, m);
        FOR append IN SELECT jsonb_array_elements(appends) LOOP
            r := jsonb_populate_record(NULL::runs, append -> 0);
            after := append -> 1;
            count := append -> 2;
            IF after = 0 THEN
                INSERT INTO runs VALUES (
                    DEFAULT, r.id, count, r.agent, r.status, r.model, r.steps, r.input_tokens,
                    r.output_tokens, r.cost, r.created, r.updated, r.parent, r.host, r.title,
                    r.prompt
                ) ON CONFLICT (id) DO NOTHING RETURNING number INTO r.number;
            ELSE
                -- `created` tells a run from an earlier one of the same id that was deleted.
                UPDATE runs SET seq = after + count, status = r.status, model = r.model,
                    steps = r.steps, input_tokens = r.input_tokens, cost = r.cost,
                    output_tokens = r.output_tokens, updated = r.updated, title = r.title
                WHERE id = r.id AND created = r.created AND seq = after
                RETURNING number INTO r.number;
            END IF;
            RETURN NEXT FOUND;
            IF FOUND THEN
                INSERT INTO events SELECT r.number, after + n, body
                FROM unnest(bodies[taken + 1 : taken + count]) WITH ORDINALITY AS new (body, n);
                PERFORM pg_notify(channel, concat_ws(' ', sender, after + count, r.status, r.id));
            END IF;
            taken := taken + count;
        END LOOP;
    END $$;
    """,
    # Format 2 also adds event fields, which `format_1` fills in on reading.
    """
    ALTER TABLE runs ADD COLUMN metadata text NOT NULL DEFAULT '{}';
    -- One row for each key of a run's metadata. See `compute_digests`.
    CREATE TABLE run_metadata (
        run bigint REFERENCES runs ON DELETE CASCADE, digest text COLLATE "C",
        PRIMARY KEY (run, digest)
    );
    CREATE INDEX runs_by_metadata ON run_metadata (digest, run);

    ALTER TABLE runs ADD COLUMN wake_at float8;
    CREATE INDEX runs_by_wake_at ON runs (agent, wake_at)
        WHERE wake_at IS NOT NULL AND parent IS NULL;
    ALTER TABLE runs ADD COLUMN is_sleeping boolean NOT NULL DEFAULT false,
        ADD COLUMN is_workflow boolean NOT NULL DEFAULT false;
    CREATE TABLE schedules (name text COLLATE "C" PRIMARY KEY, body text NOT NULL);

    CREATE TABLE memories (
        id text COLLATE "C" PRIMARY KEY, namespace text COLLATE "C" NOT NULL, text text NOT NULL,
        created float8 NOT NULL, run_id text NOT NULL,
        eval_run_id text REFERENCES runs (id) ON DELETE CASCADE
    );
    CREATE INDEX memories_by_namespace ON memories (namespace, eval_run_id, created);
    CREATE INDEX eval_memories ON memories (eval_run_id) WHERE eval_run_id IS NOT NULL;

    -- An append is [summary, last stored seq, body count, metadata digests].
    CREATE OR REPLACE FUNCTION outlast_append(
        appends jsonb, bodies text[], channel text, sender text, channels text[], messages text[]
    ) RETURNS SETOF boolean LANGUAGE plpgsql AS $$
    DECLARE
        append jsonb; r runs; after integer; count integer; taken integer := 0;
    BEGIN
        IF current_setting('synchronous_commit') = 'off' THEN
            SET LOCAL synchronous_commit = on;
        END IF;
        PERFORM pg_notify(c, m) FROM unnest(channels, messages) AS live (c, m);
        FOR append IN SELECT jsonb_array_elements(appends) LOOP
            r := jsonb_populate_record(NULL::runs, append -> 0);
            after := append -> 1;
            count := append -> 2;
            IF after = 0 THEN
                INSERT INTO runs VALUES (
                    DEFAULT, r.id, count, r.agent, r.status, r.model, r.steps, r.input_tokens,
                    r.output_tokens, r.cost, r.created, r.updated, r.parent, r.host, r.title,
                    r.prompt, coalesce(r.metadata, '{}'), r.wake_at,
                    coalesce(r.is_sleeping, false), coalesce(r.is_workflow, false)
                ) ON CONFLICT (id) DO NOTHING RETURNING number INTO r.number;
            ELSE
                -- `created` tells a run from an earlier one of the same id that was deleted.
                UPDATE runs SET seq = after + count, status = r.status, model = r.model,
                    steps = r.steps, input_tokens = r.input_tokens, cost = r.cost,
                    output_tokens = r.output_tokens, updated = r.updated, title = r.title,
                    wake_at = r.wake_at, is_sleeping = coalesce(r.is_sleeping, false)
                WHERE id = r.id AND created = r.created AND seq = after
                RETURNING number INTO r.number;
            END IF;
            RETURN NEXT FOUND;
            IF FOUND THEN
                INSERT INTO events SELECT r.number, after + n, body
                FROM unnest(bodies[taken + 1 : taken + count]) WITH ORDINALITY AS new (body, n);
                IF append -> 3 <> '[]' THEN
                    INSERT INTO run_metadata
                    SELECT r.number, jsonb_array_elements_text(append -> 3);
                END IF;
                PERFORM pg_notify(channel, concat_ws(' ', sender, after + count, r.status, r.id));
            END IF;
            taken := taken + count;
        END LOOP;
    END $$;
    """,
    """
    -- A cache for searches. See `RunWordCache`.
    CREATE TABLE run_words (
        run bigint PRIMARY KEY REFERENCES runs ON DELETE CASCADE, id text NOT NULL,
        updated float8 NOT NULL, words text NOT NULL
    );
    """,
]
"""The format version is the number of applied migrations. Append only; never edit one."""

_MIGRATION_LOCK_KEY = int.from_bytes(b"OUTL")
_SELECT_DATABASE_INFO = """SELECT
    current_setting('server_encoding'), current_setting('transaction_read_only'),
    ARRAY(SELECT tablename::text FROM pg_tables WHERE schemaname = current_schema()
        AND tablename IN ('outlast_journal', 'runs', 'events'))"""


async def apply_migrations(db: Connection, journal: Journal) -> str:
    """Create or migrate the tables if necessary, and return the journal's id."""
    if await _read_version(db, journal) < len(MIGRATIONS):
        async with db.transaction(isolation="read_committed"):
            # The timeout keeps a process that freezes in this transaction from blocking others.
            await db.execute(
                "SET LOCAL idle_in_transaction_session_timeout = '20s';"
                f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK_KEY})"
            )
            version = await _read_version(db, journal)  # another process may have migrated first
            for migration in MIGRATIONS[version:]:
                await db.execute(migration)
            await db.execute(f"UPDATE outlast_journal SET version = {len(MIGRATIONS)}")
    return await read_journal_id(db)


async def read_journal_id(db: Connection) -> str:
    exists = await db.fetchval("SELECT to_regclass('outlast_journal') IS NOT NULL")
    return str(await db.fetchval("SELECT id FROM outlast_journal")) if exists else ""


async def _read_version(db: Connection, journal: Journal) -> int:
    encoding, read_only, tables = await db.fetchrow(_SELECT_DATABASE_INFO)
    if encoding not in ("UTF8", "SQL_ASCII"):
        problem = f"has the encoding {encoding}. Create the database with ENCODING 'UTF8'"
    elif read_only == "on":
        problem = "is read-only. Use the URL of the primary server"
    elif not tables:
        return 0
    elif "outlast_journal" not in tables:
        problem = (
            f"has another program's table '{tables[0]}'. Use a separate database for the journal, "
            "or a separate schema: add ?search_path=NAME to the URL"
        )
    elif (version := await db.fetchval("SELECT version FROM outlast_journal")) > len(MIGRATIONS):
        raise journal.build_version_error(version, len(MIGRATIONS))
    else:
        return int(version)
    raise JournalError(f"The journal {journal.name} {problem}.")
