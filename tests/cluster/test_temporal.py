"""A client and its workers, which communicate only through PostgreSQL and Temporal."""

import asyncio
import ssl
import sys
import time
from contextlib import asynccontextmanager, closing, suppress

import pytest
import trustme
from temporalio.client import WorkflowExecutionStatus

from outlast import (
    Agent,
    AsyncRuntime,
    Context,
    OutlastError,
    RunError,
    ToolCall,
    UsageError,
    ask_user,
    tool,
)
from outlast.core import events as e
from outlast.core.errors import OwnershipLostError
from outlast.journal import open_journal
from outlast.runtime.run_config import RunConfig
from outlast.runtime.temporal import client_engine, heartbeat
from outlast.runtime.temporal import worker as worker_module
from outlast.runtime.temporal import workflow as workflow_module
from outlast.runtime.temporal.worker_engine import WorkerEngine
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.cluster.support import (
    AsyncBlockingTool,
    async_wait_until,
    create_counter_agent,
    read_events_of_type,
    read_outcomes,
)
from tests.support.services import find_free_port

pytestmark = pytest.mark.xdist_group("cluster")


async def get_workflow_handle(client, run):
    cluster = (await client.engine()).cluster
    return cluster.client.get_workflow_handle(cluster.get_workflow_id(await run.info()))


async def test_a_run_continues_after_its_client_closes(
    postgres_url, temporal, client, start_worker
):
    blocker = AsyncBlockingTool()
    await start_worker(agent := create_counter_agent(blocker.tool))
    async with AsyncRuntime(postgres_url, temporal.address) as caller:
        await caller.start(agent, "Count", id="left")
    await blocker.entered.wait()
    run = await client.get("left")
    assert await run.status == "running"
    blocker.released.set()
    assert (await run.result()).output == "done"
    assert (await client.run(agent, "Count", id="left")).output == "done"
    assert blocker.calls == [0, 1, 2]


async def test_deltas_and_tool_output_reach_the_client(client, start_worker, fake_provider):
    watching = asyncio.Event()

    async def shout(context: Context) -> str:
        await watching.wait()
        context.emit("hey")
        await output_received.wait()
        return "shouted"

    output_received, answer = asyncio.Event(), "An answer that comes in several chunks."
    fake_provider.script = [ToolCall("shout", {}), answer]
    await start_worker(agent := Agent("streamer", fake_provider.model(), [shout]))
    events = []
    async for event in (await client.start(agent, "Go")).events():
        events.append(event)
        watching.set()
        if event.type == "tool_output":
            output_received.set()
    deltas = [event.text for event in events if event.type == "text_delta"]
    assert deltas and answer.startswith("".join(deltas))
    stored = [event.seq for event in events if not isinstance(event, e.LiveEvent)]
    assert stored == list(range(1, len(stored) + 1)) and events[-1].status == "completed"


async def test_a_waiting_run_occupies_no_worker(client, start_worker):
    blocker = AsyncBlockingTool(is_released=True)
    await start_worker(
        agent := create_counter_agent(tool(blocker.tool, approval=True), 2), concurrency=1
    )
    first, second = [await client.start(agent, "Count") for _ in range(2)]
    for run in (first, second):
        assert (await run.result()).status == "waiting"
        await (await get_workflow_handle(client, run)).result()
    run = await client.get(first.id)  # a handle with no agent
    await run.approve((await run.result()).pending[0].call_id)
    await run.deny((await run.result()).pending[0].call_id, "No")
    assert (await run.result()).output == "done"
    assert blocker.calls == [0] and await second.status == "waiting"


@pytest.mark.exhaustive
async def test_a_message_sent_as_the_activity_ends_is_not_lost(client, start_worker, monkeypatch):
    monkeypatch.setattr(worker_module, "RECOVERY_INTERVAL_SECONDS", 1000)
    closing, decided = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def open_slow_closing_resource():
        yield
        closing.set()
        await decided.wait()

    async def hold(context: Context) -> None:
        await context.scope.keep("held", open_slow_closing_resource)

    model = ScriptedModel(ToolCall("hold", {}), ToolCall("ask_user", {"question": "So?"}), "done")
    await start_worker(agent := Agent("asker", model, [hold, ask_user]))
    run = await client.start(agent, "Go")
    await closing.wait()
    await run.send("Yes")
    decided.set()
    assert (await run.result()).output == "done"


@pytest.mark.exhaustive
async def test_driving_a_finished_run_does_nothing(client, start_worker):
    await start_worker(agent := create_counter_agent(AsyncBlockingTool(is_released=True).tool))
    run = await client.start(agent, "Count")
    await run.result()
    before = await run.history()
    await (await client.engine()).cluster.start_workflow(await run.info())
    await (await get_workflow_handle(client, run)).result()
    assert await run.history() == before


async def test_messages_cancellation_and_forks(client, start_worker):
    blocker = AsyncBlockingTool()
    model = ScriptedModel(ToolCall("step", {"number": 0}), lambda request: request.turns[-1].text)
    await start_worker(agent := Agent("echo", model, [blocker.tool]))
    run = await client.start(agent, "Go")
    await blocker.entered.wait()
    await run.cancel()
    assert (await run.result()).status == "cancelled"
    await run.send("Again")
    assert (await run.result()).output == "Again"
    fork = await (await client.get(run.id)).fork(1, "Otherwise")
    assert (await fork.result()).output == "Otherwise"
    assert blocker.calls == [0]


async def test_a_sub_agent_runs_in_its_parents_activity(client, start_worker):
    blocker = AsyncBlockingTool(is_released=True)
    child = create_counter_agent(tool(blocker.tool, approval=True), 1, name="child")
    model = ScriptedModel(ToolCall("child", {"prompt": "Count"}), "all done")
    await start_worker(parent := Agent("parent", model, [child.as_tool()]))
    run = await client.start(parent, "Delegate")
    (pending,) = (await run.result()).pending
    child_run = await client.get(pending.run_id)
    await child_run.approve(pending.call_id)
    assert (await child_run.result()).output == "done"
    assert (await run.result()).output == "all done"
    assert all(event.ticket for event in await read_events_of_type(child_run, "run_resumed"))


@pytest.mark.exhaustive
async def test_each_agent_has_its_queue_and_its_limit(client, start_worker):
    blocker = AsyncBlockingTool()
    slow = create_counter_agent(blocker.tool, 1, name="slow")
    quick = Agent("q" * 300, ScriptedModel("quick"))
    await start_worker(slow, quick, concurrency=2)
    runs = [await client.start(slow, "Count") for _ in range(3)]
    await async_wait_until(lambda: len(blocker.calls) == 2)
    assert (await client.run(quick, "Go")).output == "quick"
    assert sorted([await run.status for run in runs]) == ["queued", "running", "running"]
    blocker.released.set()
    assert [(await run.result()).output for run in runs] == ["done"] * 3


@pytest.mark.exhaustive
async def test_tools_get_the_workers_deps_and_failures_reach_the_client(client, start_worker):
    def look(context: Context) -> str:
        return context.deps

    await start_worker(
        agent := Agent("a", ScriptedModel(ToolCall("look", {})), [look]), deps="there"
    )
    with pytest.raises(UsageError, match="deps stay in their process"):
        await client.start(agent, "Go", deps="here")
    assert not await client.list()
    run = await client.start(agent, "Go")
    with pytest.raises(RunError, match="needs one more"):
        await run.result()
    assert (await read_events_of_type(run, "tool_finished"))[0].output == "there"


@pytest.mark.exhaustive
async def test_a_run_without_a_worker_is_reported(client, start_worker, monkeypatch):
    agent = Agent("lonely", ScriptedModel("At last"))
    run = await client.start(agent, "Hello?")
    async for event in run.events():
        if event.type == "notice":
            break
    assert "No worker serves agent 'lonely'" in event.text
    with monkeypatch.context() as patch:
        patch.setattr(client_engine, "NO_WORKER_TIMEOUT_SECONDS", 0)
        with pytest.raises(OutlastError, match=r"stays queued.*outlast worker --agent"):
            await (await client.get(run.id)).result()
    assert await run.status == "queued"
    await start_worker(agent)
    assert (await run.result()).output == "At last"


async def test_only_ids_pass_through_temporal(client, start_worker):
    big = "word " * 600_000
    await start_worker(agent := Agent("big", ScriptedModel(big, window=10_000_000)))
    run = await client.start(agent, big)
    assert (await run.result()).output == big
    await (workflow := await get_workflow_handle(client, run)).result()
    assert len((await workflow.fetch_history()).to_json()) < 20_000


@pytest.mark.exhaustive
async def test_a_workflow_does_not_reimport_modules(client, start_worker):
    await start_worker(agent := Agent("plain", ScriptedModel("done")))
    await client.run(agent, "Warm up")
    executed, listening = [], [True]

    def audit(event, arguments):
        if listening and event == "exec" and "outlast" in arguments[0].co_filename:
            executed.append(arguments[0].co_filename)

    sys.addaudithook(audit)
    await client.run(agent, "Again")
    listening.clear()
    assert not executed


@pytest.mark.exhaustive
async def test_the_sweep_finds_a_run_whose_client_died_before_its_workflow(
    postgres_url, client, start_worker, monkeypatch
):
    monkeypatch.setattr(worker_module, "RECOVERY_INTERVAL_SECONDS", 0.05)
    agent = create_counter_agent((blocker := AsyncBlockingTool()).tool, 1)
    script = AsyncRuntime(postgres_url)
    abandoned_run = await script.start(agent, "A script's own")
    await blocker.entered.wait()
    await script.close(wait=False)
    blocker.released.set()
    log = (await client.engine()).get_log("forgotten")
    await log.create(e.RunStarted("counter", "Count"), e.RunQueued())
    await start_worker(agent)
    assert (await (await client.get("forgotten")).result()).output == "done"
    assert (await (await client.get(abandoned_run.id)).result()).status == "interrupted"
    assert (await (await client.resume(agent, abandoned_run.id)).result()).output == "done"


@pytest.mark.exhaustive
async def test_the_sweep_skips_a_corrupt_run(
    postgres, postgres_url, client, start_worker, monkeypatch
):
    monkeypatch.setattr(worker_module, "RECOVERY_INTERVAL_SECONDS", 0.05)
    engine = await client.engine()
    await engine.get_log("damaged").create(e.RunStarted("plain", "Go"))
    postgres.sql("UPDATE events SET body = 'noise'", postgres_url)
    await engine.get_log("forgotten").create(e.RunStarted("plain", "Go"), e.RunQueued())
    await start_worker(Agent("plain", ScriptedModel("done")))
    async with asyncio.timeout(10):
        assert (await (await client.get("forgotten")).result()).output == "done"


@pytest.mark.exhaustive
async def test_an_older_fencing_token_cannot_reacquire_a_run(postgres_url, client):
    agent = create_counter_agent((blocker := AsyncBlockingTool(is_released=True)).tool)
    log = (await client.engine()).get_log("run")
    await log.create(e.RunStarted("counter", "Count"), e.RunResumed(ticket=(100.0, 3)))
    engine = WorkerEngine(await open_journal(postgres_url))
    for stale in [(100.0, 2), (99.0, 7)]:
        with pytest.raises(OwnershipLostError):
            await engine.serve_run("run", RunConfig(agent, fencing_token=stale))
    assert not blocker.calls
    assert await engine.serve_run("run", RunConfig(agent, fencing_token=(100.0, 4)))
    await engine.close(wait=True)
    assert blocker.calls == [0, 1, 2]


@pytest.mark.exhaustive
async def test_cancelling_the_workflow_cancels_the_run(client, start_worker):
    await start_worker(agent := create_counter_agent((blocker := AsyncBlockingTool()).tool))
    run = await client.start(agent, "Count")
    await blocker.entered.wait()
    await (workflow := await get_workflow_handle(client, run)).cancel()
    assert (await run.result()).status == "cancelled"

    async def is_cancelled():
        return (await workflow.describe()).status == WorkflowExecutionStatus.CANCELED

    await async_wait_until(is_cancelled)


@pytest.mark.exhaustive
async def test_terminating_the_workflow_neither_cancels_nor_fences_the_run(client, start_worker):
    agent = create_counter_agent((blocker := AsyncBlockingTool()).tool)
    await start_worker(agent, concurrency=1)
    run = await client.start(agent, "Count")
    await blocker.entered.wait()
    await (await get_workflow_handle(client, run)).terminate()
    await client.start(agent, "This one starts once the lost activity has ended")
    await async_wait_until(lambda: blocker.calls == [0, 0])
    await start_worker(agent)
    await run.send("This starts another workflow")
    workflow = await get_workflow_handle(client, run)

    async def has_started():
        pending = (await workflow.describe()).raw_description.pending_activities
        return pending and pending[0].HasField("last_heartbeat_time")

    await async_wait_until(has_started)
    blocker.released.set()
    assert (await run.result()).output == "done"
    assert (
        await read_outcomes(run) == ["ok"] * 3
        and len(await read_events_of_type(run, "run_resumed")) == 1
    )


async def test_a_drain_lets_calls_finish_and_starts_no_more(client, start_worker):
    first_blocker, second_blocker = AsyncBlockingTool(), AsyncBlockingTool(is_released=True)

    def create_parent_agent(blocker):
        model = ScriptedModel(ToolCall("counter", {"prompt": "Count"}), "all done")
        return Agent("parent", model, [create_counter_agent(blocker.tool).as_tool()])

    draining_worker = await start_worker(create_parent_agent(first_blocker), grace=60)
    run = await client.start(create_parent_agent(first_blocker), "Delegate")
    await first_blocker.entered.wait()
    await start_worker(create_parent_agent(second_blocker))
    draining_worker.stop()
    first_blocker.released.set()
    assert (await run.result()).output == "all done"
    assert (first_blocker.calls, second_blocker.calls) == ([0], [1, 2])
    (child,) = await client.list(parent=run.id)
    assert await read_outcomes(await client.get(child.id)) == ["ok"] * 3


@pytest.mark.exhaustive
async def test_a_draining_worker_records_a_reply_and_leaves_its_call_unstarted(postgres_url):
    agent = create_counter_agent((blocker := AsyncBlockingTool()).tool)
    engine = WorkerEngine(await open_journal(postgres_url))
    await (log := engine.get_log("run")).create(e.RunStarted("counter", "Count"), e.RunQueued())
    serving = asyncio.create_task(engine.serve_run("run", RunConfig(agent)))
    await blocker.entered.wait()
    engine.is_draining = True  # as at the signal, some time before the handover
    blocker.released.set()
    await async_wait_until(lambda: log.state.step > 1)
    await engine.drain(60)
    is_idle = await serving
    await engine.close(wait=True)
    assert not is_idle and blocker.calls == [0]
    assert [call.attempts for call in log.state.open_calls] == [0]


@pytest.mark.exhaustive
async def test_a_call_that_exceeds_the_grace_period_is_in_doubt(client, start_worker):
    first_blocker, second_blocker = AsyncBlockingTool(), AsyncBlockingTool(is_released=True)
    draining_worker = await start_worker(create_counter_agent(first_blocker.tool), grace=0.1)
    run = await client.start(create_counter_agent(first_blocker.tool), "Count")
    await first_blocker.entered.wait()
    draining_worker.stop()
    await draining_worker.running
    assert await run.status == "running"  # neither cancelled nor interrupted
    await start_worker(create_counter_agent(second_blocker.tool))
    assert (await run.result()).output == "done"
    assert second_blocker.calls == [1, 2] and await read_outcomes(run) == ["unknown", "ok", "ok"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_hung", [False, True])
async def test_a_blocked_event_loop_fails_over_only_after_the_hang_timeout(
    client, start_worker, monkeypatch, is_hung
):
    if is_hung:
        monkeypatch.setattr(worker_module, "BLOCKED_LOOP_TIMEOUT_SECONDS", 1.1)
        monkeypatch.setattr(heartbeat, "LATENCY_SECONDS", 0.5)
        monkeypatch.setenv("OUTLAST_HEARTBEAT_SECONDS", "0.25")

    async def step(number: int) -> int:
        time.sleep(workflow_module.RunWorkflow.heartbeat_timeout.total_seconds() + 3)
        return number

    await start_worker(agent := create_counter_agent(step, 1))
    run = await client.start(agent, "Count")
    await run.result()
    await (workflow := await get_workflow_handle(client, run)).result()
    events = (await workflow.fetch_history()).events
    attempts = max(event.activity_task_started_event_attributes.attempt for event in events)
    assert (attempts > 1) == is_hung and await read_outcomes(run) == ["ok"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("directory_state", ["shared", "gone", "empty"])
async def test_a_run_fails_if_its_workspace_is_missing_on_the_next_worker(
    client, start_worker, tmp_path, monkeypatch, directory_state
):
    write = ToolCall("write_file", {"path": "note.txt", "content": "kept"})
    read = ToolCall("read_file", {"path": "note.txt"})
    agent = Agent("writer", ScriptedModel(write, "written", read, "read"), [workspace()])
    monkeypatch.setenv("OUTLAST_PROJECTS", str(volume := tmp_path / "volume"))
    first = await start_worker(agent)
    run = await client.start(agent, "Write")
    assert (await run.result()).output == "written"
    first.stop()
    await first.running
    (root,) = volume.iterdir()
    if directory_state != "shared":
        root.rename(tmp_path / "on another machine")
    if directory_state == "empty":
        root.mkdir()
    await start_worker(agent)
    await run.send("Read")
    if directory_state == "shared":
        await run.result()
        assert "kept" in (await read_events_of_type(run, "tool_finished"))[-1].output
    else:
        with pytest.raises(RunError, match=f"{directory_state} on this machine"):
            await run.result()


@pytest.mark.exhaustive
async def test_temporal_environment_settings_are_applied(
    postgres_url, temporal, start_worker, monkeypatch, home
):
    (home / ".env").write_text("TEMPORAL_NAMESPACE=other")
    await start_worker(agent := Agent("elsewhere", ScriptedModel("done")))
    monkeypatch.setenv("OUTLAST_TEMPORAL", temporal.address)
    async with AsyncRuntime(postgres_url) as runtime:
        assert (await runtime.run(agent, "Go")).output == "done"
        assert (await runtime.engine()).cluster.client.namespace == "other"
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "missing")
    with pytest.raises(OutlastError, match=r"missing.*not found.*TEMPORAL_NAMESPACE"):
        await AsyncRuntime(postgres_url).engine()


@pytest.mark.exhaustive
async def test_tls_and_the_api_key(postgres_url, temporal, monkeypatch, tmp_path):
    async def pipe(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)

    async def terminate_tls(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", temporal.port)
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    context.set_alpn_protocols(["h2"])
    server = await asyncio.start_server(
        terminate_tls, "127.0.0.1", port := find_free_port(), ssl=context
    )
    monkeypatch.setenv("TEMPORAL_API_KEY", key := "temporal-key-0123456789")
    with closing(server):
        with pytest.raises(OutlastError, match=r"(?i)certificate.*TEMPORAL_TLS"):
            await AsyncRuntime(postgres_url, f"127.0.0.1:{port}").engine()
        monkeypatch.setenv("TEMPORAL_TLS_SERVER_CA_CERT_PATH", str(tmp_path / "ca.pem"))
        with pytest.raises(OutlastError, match=r"ca\.pem"):
            await AsyncRuntime(postgres_url, f"127.0.0.1:{port}").engine()
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        async with AsyncRuntime(postgres_url, f"127.0.0.1:{port}") as runtime:
            run = await runtime.start(Agent("secure"), f"The key is {key}")
            assert (
                await (await get_workflow_handle(runtime, run)).describe()
            ).status.name == "RUNNING"
            assert (await runtime.engine()).cluster.client.api_key == key
            assert key not in (await run.info()).prompt


@pytest.mark.exhaustive
async def test_invalid_addresses_are_reported(postgres_url, temporal, tmp_path):
    for journal, address, error_type, message in [
        (postgres_url, f"127.0.0.1:{find_free_port()}", OutlastError, "Connection refused"),
        (postgres_url, "http://user:tunafish@127.0.0.1:1", UsageError, "HOST:PORT"),
        (tmp_path / "journal.db", temporal.address, UsageError, "postgresql:// URL"),
    ]:
        with pytest.raises(error_type, match=message) as raised:
            await AsyncRuntime(journal, address).engine()
        assert "tunafish" not in str(raised.value)
