"""Behaviour that is specific to PostgreSQL. The runtime's tests run on both journals."""

import asyncio
import traceback
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
import pytest

from outlast import (
    Agent,
    AsyncRuntime,
    JournalError,
    OutlastError,
    Runtime,
    ToolCall,
    UsageError,
    tool,
)
from outlast.core import events as e
from outlast.journal import open_journal
from outlast.journal.postgres import connection, schema
from outlast.journal.postgres import journal as postgres_module
from outlast.runtime.run_log import RunLog
from outlast.system import redaction
from outlast.testing import ScriptedModel
from tests.cluster.support import (
    AsyncBlockingTool,
    async_wait_until,
    create_counter_agent,
    read_events_of_type,
    read_outcomes,
)
from tests.support.services import PASSWORD, PgBouncer, Postgres, find_free_port

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.fixture
async def connect_journal():
    async with AsyncExitStack() as stack:

        async def connect(url):
            journal = await open_journal(url)
            stack.push_async_callback(journal.close)
            return journal

        yield connect


async def create_run(journal, id="run"):
    log = RunLog(journal, id)
    await log.append(e.RunStarted("agent", "Hello"))
    return log


async def test_many_processes_migrate_concurrently(postgres_url, connect_journal, monkeypatch):
    first = await asyncio.gather(*(connect_journal(postgres_url) for _ in range(6)))
    migrations = [*schema.MIGRATIONS, "ALTER TABLE runs ADD COLUMN extra text"]
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", migrations)
        second = await asyncio.gather(*(connect_journal(postgres_url) for _ in range(6)))
    assert len({journal.id for journal in first + second}) == 1
    with pytest.raises(JournalError, match=f"format {len(migrations)}, from a newer version"):
        await connect_journal(postgres_url)


async def test_another_programs_table_is_not_modified(postgres, postgres_url, connect_journal):
    postgres.sql("CREATE TABLE runs (miles int); CREATE SCHEMA a; CREATE SCHEMA b", postgres_url)
    with pytest.raises(JournalError, match=r"another program's table 'runs'.*search_path"):
        await connect_journal(postgres_url)
    a, b = [await connect_journal(f"{postgres_url}?search_path={name}") for name in "ab"]
    await create_run(a)
    assert await b.get_run_info("run") is None
    assert await a.try_acquire_lock("run") and await b.try_acquire_lock("run")


async def test_unsupported_databases_are_rejected(postgres, postgres_url, connect_journal):
    with pytest.raises(JournalError, match="encoding LATIN1"):
        await connect_journal(postgres.new_database("ENCODING 'LATIN1' TEMPLATE template0"))
    with pytest.raises(JournalError, match="read-only"):
        await connect_journal(f"{postgres_url}?default_transaction_read_only=on")


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    ("url", "hint"),
    [
        ("outlast:tunafish@127.0.0.1:{port}/postgres", "Check the user and the password"),
        ("127.0.0.1:{port}/postgres?user=outlast&password=tuna@fish", "Check the user"),
        ("outlast:{password}@127.0.0.1:{port}/missing", "Create the database"),
        ("outlast:tunafish@127.0.0.1:{closed}/postgres", "that the server is running"),
        ("outlast:tunafish@127.0.0.1:port/postgres", "Write it as"),
        ("outlast:tunafish@127.0.0.1:{port}/postgres?sslmode=maybe", "sslmode must be one of"),
        ("outlast:tunafish127.0.0.1:{port}/postgres", "Write it as"),
        ("outlast:tuna/fish@127.0.0.1:{port}/postgres", "Percent-encode"),
        ("outlast:tuna@fish@127.0.0.1:{port}/postgres", "Percent-encode"),
        ("outlast:tuna#fish@127.0.0.1:{port}/postgres", "Check the user and the password"),
    ],
)
async def test_an_invalid_url_is_reported_without_its_password(postgres, url, hint):
    url = url.format(port=postgres.port, closed=find_free_port(), password=PASSWORD)
    with pytest.raises(OutlastError, match=hint) as raised:
        await open_journal(f"postgresql://{url}")
    traceback_text = "".join(traceback.format_exception(raised.value))
    assert not any(part in traceback_text for part in ("fish", "tuna", PASSWORD))


async def test_the_password_is_redacted_in_the_journal(postgres_url, monkeypatch):
    monkeypatch.setattr(redaction, "_secrets", frozenset())
    async with AsyncRuntime(postgres_url) as runtime:
        result = await runtime.run(Agent("leaky", ScriptedModel(f"It is {postgres_url}")), "Hi")
    assert "127.0.0.1" in result.output and PASSWORD not in result.output


async def test_concurrent_runs_share_commits(postgres_url, connect_journal):
    journal = await connect_journal(postgres_url)
    await asyncio.gather(*(create_run(journal, f"run-{number}") for number in range(50)))
    assert await journal._query("SELECT count(*), count(DISTINCT xmin::text) FROM events") == [
        (50, 1)
    ]


async def test_one_rejected_append_does_not_fail_its_batch(postgres, postgres_url, connect_journal):
    journal = await connect_journal(postgres_url)
    postgres.sql("ALTER TABLE runs ADD CHECK (id <> 'bad')", postgres_url)
    bad, good = await asyncio.gather(
        create_run(journal, "bad"), create_run(journal, "good"), return_exceptions=True
    )
    assert isinstance(bad, JournalError) and good.state.seq == 1


async def test_commits_are_synchronous_regardless_of_the_server_setting(
    postgres, postgres_url, connect_journal
):
    journal = await connect_journal(f"{postgres_url}?synchronous_commit=off")
    column = "ADD mode text DEFAULT current_setting('synchronous_commit')"
    postgres.sql(f"ALTER TABLE events {column}", postgres_url)
    await create_run(journal)
    assert await journal._query("SELECT mode FROM events") == [("on",)]


async def test_live_events_of_any_size_reach_other_processes_in_order(
    postgres_url, connect_journal
):
    writer, reader = await connect_journal(postgres_url), await connect_journal(postgres_url)
    log, notifications = await create_run(writer), []
    texts = ["a" * 40_000, "same", "same", "🙂" * 9_000, *map(str, range(3000))]
    with reader.watch("run", notifications.append):
        await reader.read("run")
        notifications.clear()
        for text in texts:
            log.emit(e.TextDelta(text))
        await log.append(e.Renamed("After the deltas"))
        await async_wait_until(lambda: 2 in notifications)
    assert [event.text for event in notifications[:-1]] == texts


class DroppingProxy:
    """A TCP proxy between a journal and the server, which can drop the response to an append."""

    def __init__(self, port):
        self.port = port
        self.drop_trigger = None
        self.drop_count = 0
        self.sent = self.received = b""

    async def serve(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.port)
        should_drop = False

        async def forward_to_server():
            nonlocal should_drop
            while data := await client_reader.read(65536):
                if self.drop_trigger and self.drop_trigger in data:
                    should_drop, self.drop_trigger = True, None
                self.sent += data
                server_writer.write(data)
            server_writer.close()

        task = asyncio.create_task(forward_to_server())
        while (data := await server_reader.read(65536)) and not should_drop:
            self.received += data
            client_writer.write(data)
        self.drop_count += should_drop
        task.cancel()
        client_writer.close()
        server_writer.close()


@asynccontextmanager
async def start_proxy(postgres, url):
    proxy = DroppingProxy(postgres.port)
    server = await asyncio.start_server(proxy.serve, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    try:
        yield proxy, url.replace(f":{postgres.port}/", f":{port}/")
    finally:
        server.close()


@pytest.mark.parametrize(
    "event_type", ["run_started", "run_resumed", "tool_started", "tool_finished"]
)
async def test_an_append_whose_response_is_lost_is_stored_once(postgres, postgres_url, event_type):
    async with start_proxy(postgres, postgres_url) as (proxy, url), AsyncRuntime(url) as runtime:
        proxy.drop_trigger = event_type.encode()
        model = ScriptedModel("Hi", ToolCall("step", {"number": 1}), "done")
        agent = Agent("a", model, [AsyncBlockingTool(is_released=True).tool])
        run = await runtime.start(agent, "Hello")
        await run.result()
        await run.send("Count")
        assert (await run.result()).output == "done"
        assert proxy.drop_count == len(await read_events_of_type(run, event_type)) == 1
        assert await read_outcomes(run) == ["ok"]


async def test_a_run_opens_no_transaction_that_a_freeze_could_stall(postgres, postgres_url):
    async with start_proxy(postgres, postgres_url) as (proxy, url), AsyncRuntime(url) as runtime:
        assert b"BEGIN" in proxy.sent  # the migration's transaction, which has a timeout
        proxy.sent = b""
        await runtime.run(create_counter_agent(AsyncBlockingTool(is_released=True).tool), "Count")
        assert b"tool_finished" in proxy.sent and b"BEGIN" not in proxy.sent


async def test_a_watcher_does_not_read_back_what_its_process_has_just_written(
    postgres, postgres_url
):
    blocker = AsyncBlockingTool()
    async with start_proxy(postgres, postgres_url) as (proxy, url), AsyncRuntime(url) as runtime:
        run = await runtime.start(create_counter_agent(blocker.tool, 1), "Count")
        await blocker.entered.wait()
        seq = (await run.state()).seq
        events = run.events(seq - 1)
        await anext(events)
        await run.rename("Written here")
        proxy.received = b""
        assert (await anext(events)).title == "Written here"
        assert b"Written here" not in proxy.received
        async with AsyncRuntime(postgres_url) as other:
            await (await other.get(run.id)).rename("Written elsewhere")
        await run.rename("And here again")
        blocker.released.set()
        stored = [event async for event in events if not isinstance(event, e.LiveEvent)]
        assert stored == await run.history(seq + 1)


async def test_the_server_is_configured_to_drop_a_dead_machines_locks(
    postgres_url, connect_journal
):
    session = (await connect_journal(postgres_url))._session
    await session.synchronize()
    rows = await session._db.fetch("SELECT name, setting::int FROM pg_settings WHERE name ~ '^tcp'")
    tcp = {name.removeprefix("tcp_").removeprefix("keepalives_"): value for name, value in rows}
    assert 0 < tcp["idle"] + tcp["interval"] * tcp["count"] < 30
    assert 0 < tcp["user_timeout"] < 30_000


@pytest.mark.exhaustive
async def test_runs_survive_a_database_crash(connect_journal, monkeypatch):
    blocker = AsyncBlockingTool()
    with Postgres() as server:
        async with AsyncRuntime(server.url()) as driver, AsyncRuntime(server.url()) as follower:
            run = await driver.start(agent := create_counter_agent(blocker.tool), "Count")
            await blocker.entered.wait()
            followed = asyncio.create_task((await follower.resume(agent, run.id)).result())
            watched = asyncio.create_task((await follower.get(run.id)).result())
            await asyncio.to_thread(server.stop)
            blocker.released.set()
            await asyncio.to_thread(server.start)
            for result in await asyncio.gather(run.result(), followed, watched):
                assert result.output == "done"
            assert blocker.calls == [0, 1, 2]
            assert not await read_events_of_type(run, "run_resumed")

            monkeypatch.setattr(connection, "OUTAGE_TIMEOUT_SECONDS", 0.3)
            server.stop()
            for operation in (driver.list(), driver.run(agent, "Count")):
                with pytest.raises(JournalError, match="that the server is running"):
                    await operation


@pytest.mark.exhaustive
async def test_locks_and_notifications_are_restored_after_reconnecting(
    postgres_url, connect_journal
):
    holder, other = await connect_journal(postgres_url), await connect_journal(postgres_url)
    log, notifications = await create_run(holder), []
    assert await holder.try_acquire_lock("run")
    db = await asyncpg.connect(postgres_url)
    with other.watch("run", notifications.append):
        await db.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity"
            " WHERE application_name = 'outlast session' AND datname = current_database()"
        )
        await log.append(e.Renamed("Written while disconnected"))
        await async_wait_until(lambda: 2 in notifications)
    await db.close()
    assert await other.is_locked("run") and not await other.try_acquire_lock("run")


@pytest.mark.exhaustive
async def test_closing_during_an_outage_fails_pending_appends(connect_journal, monkeypatch):
    monkeypatch.setattr(postgres_module, "_CLOSE_TIMEOUT_SECONDS", 0.01)
    with Postgres() as server:
        journal = await connect_journal(server.url())
    sent = asyncio.create_task(create_run(journal, "sent"))
    await async_wait_until(lambda: journal._writer.reconnect_count)
    queued = asyncio.create_task(create_run(journal, "queued"))
    await journal.close()
    for append in (sent, queued):
        with pytest.raises(JournalError, match="is closed"):
            await asyncio.wait_for(append, 10)


@pytest.mark.exhaustive
async def test_a_full_lock_table_rejects_only_new_locks(connect_journal):
    server = Postgres()
    server.settings += ["max_connections=20", "max_locks_per_transaction=10"]
    with server:
        journal = await connect_journal(server.url())
        assert await journal.try_acquire_lock("first")
        holder = journal._session._db.get_server_pid()
        async with asyncio.timeout(20):
            burst = (journal.try_acquire_lock(f"run-{number}") for number in range(5000))
            errors = await asyncio.gather(*burst, return_exceptions=True)
        assert all("max_locks_per_transaction" in str(error) for error in errors)
        assert await journal.try_acquire_lock("later")
        locks = await journal._query("SELECT pid FROM pg_locks WHERE locktype = 'advisory'")
        assert locks == [(holder,), (holder,)]
        await journal.close()


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize("mode", ["session", "transaction"])
async def test_behind_pgbouncer(postgres, postgres_url, mode, monkeypatch):
    with PgBouncer(postgres, mode) as bouncer:
        url = bouncer.url(postgres_url)
        if mode == "transaction":
            with pytest.raises(UsageError, match=r"transaction mode.*OUTLAST_JOURNAL_DIRECT"):
                await open_journal(url)
            monkeypatch.setenv("OUTLAST_JOURNAL_DIRECT", postgres.url())
            with pytest.raises(UsageError, match="is not the journal"):
                await open_journal(url)
            monkeypatch.setenv("OUTLAST_JOURNAL_DIRECT", postgres_url)
        async with AsyncRuntime(url) as one, AsyncRuntime(url) as two:
            agent = create_counter_agent(AsyncBlockingTool(is_released=True).tool)
            runs = [runtime.run(agent, "Count") for runtime in (one, two) * 10]
            assert {result.output for result in await asyncio.gather(*runs)} == {"done"}
            assert await (await one.engine()).journal.try_acquire_lock("run")
            assert not await (await two.engine()).journal.try_acquire_lock("run")


def test_closing_the_event_loop_releases_its_locks(postgres_url):
    async def start_without_closing():
        blocker = AsyncBlockingTool()
        await AsyncRuntime(postgres_url).start(
            create_counter_agent(blocker.tool), "Count", id="left"
        )
        await blocker.entered.wait()

    asyncio.run(start_without_closing())
    with Runtime(postgres_url) as runtime:
        run = runtime.get("left")
        assert run.result().status == "interrupted"
    assert run.status == "interrupted"


async def test_runs_move_between_the_two_journals(postgres_url, tmp_path):
    child = create_counter_agent(tool(AsyncBlockingTool(is_released=True).tool, approval=True), 1)
    model = ScriptedModel(ToolCall("counter", {"prompt": "Count"}), "all done")
    agent, file = Agent("parent", model, [child.as_tool()]), tmp_path / "run.jsonl"
    async with AsyncRuntime(tmp_path / "a.db") as laptop, AsyncRuntime(postgres_url) as cluster:
        waiting = await laptop.run(agent, "Delegate \0 🙂")
        file.write_bytes(await laptop.export(waiting.id))
        run = await cluster.get(await cluster.restore(file), agent)
        assert await cluster.export(run.id) == file.read_bytes()
        assert await cluster.list() == await laptop.list()
        await run.approve(waiting.pending[0].call_id)
        assert (await run.result()).output == "all done"
        file.write_bytes(await cluster.export(run.id))
        await laptop.delete(run.id)
        assert await laptop.export(await laptop.restore(file)) == file.read_bytes()


async def test_missing_write_privileges_are_reported(postgres, postgres_url, connect_journal):
    await (await connect_journal(postgres_url)).verify_writable()
    user = postgres_url.rpartition("/")[2]
    postgres.sql(f"CREATE USER {user} PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    journal = await connect_journal(postgres_url.replace("outlast:", f"{user}:"))
    for operation in (journal.verify_writable(), create_run(journal)):
        with pytest.raises(JournalError, match="Grant"):
            await operation


async def test_outlast_files_sets_the_files_directory(
    postgres_url, connect_journal, tmp_path, home, monkeypatch
):
    assert (await connect_journal(postgres_url)).get_run_directory("run").is_relative_to(home)
    monkeypatch.setenv("OUTLAST_FILES", str(tmp_path))
    journal = await connect_journal(postgres_url)
    assert journal.get_run_directory("run").parent == tmp_path and tmp_path in journal.private_paths
