import asyncio
import gc
import json
import sqlite3
import time
import tracemalloc
from contextlib import aclosing, asynccontextmanager, closing
from datetime import UTC
from pathlib import Path
from urllib.parse import quote

import jsonschema
import pytest

from outlast import Agent, AsyncRuntime, JournalError, Runtime, tool
from outlast.core.builtin_tools import ask_user
from outlast.core.errors import ModelError
from outlast.core.messages import Reply, ToolCall, Usage
from outlast.journal import run_versions
from outlast.runtime import recovery
from outlast.runtime.loader import load_agent
from outlast.server.metrics import store
from outlast.server.run_list import PageQuery, RunList
from outlast.system.event_loop import block_on
from outlast.testing import ScriptedModel
from tests.server.support import PausingModel, extract_events, receive_until
from tests.support.environment import wait_until


@tool(approval=True)
def pay(amount: int) -> str:
    """Pay."""
    return f"paid {amount}"


def double(n: int) -> int:
    """Double."""
    return 2 * n


def get_last_result(request):
    return request.turns[-1].results[0].text


def is_idle(message):
    return message.get("at_rest")


echo_agent = Agent("echo", ScriptedModel(lambda request: request.turns[-1].text))
payer_agent = Agent("payer", ScriptedModel(ToolCall("pay", {"amount": 5}), get_last_result), [pay])


def test_repeated_start_attaches_to_the_run_with_that_id(serve):
    client = serve(echo_agent)
    assert client.run("One", id="a/b é")["output"] == "One"
    assert client.run("One", id="a/b é")["steps"] == 1
    assert client.post("/api/runs", json={"prompt": "Two", "id": "a/b é"}).status_code == 400
    client.request_json("runs/a/b é/send", {"text": "Two"})
    assert client.wait_until_idle("a%2Fb é")["output"] == "Two"
    fork = client.request_json("runs/a/b é/fork", {"step": 1, "message": "Three"})
    assert client.wait_until_idle(fork["id"])["output"] == "Three"
    assert client.get("/api/runs/a/b é/export").text.count("model_replied") == 2
    assert client.delete("/api/runs/a/b é").json() == {"deleted": ["a/b é"]}
    assert [run["id"] for run in client.request_json("runs")["runs"]] == [fork["id"]]


@pytest.mark.parametrize(
    ("command", "extra_fields", "output"),
    [
        ("approve", {}, "paid 5"),
        ("approve", {"arguments": {"amount": 2}}, "paid 2"),
        ("deny", {"reason": "Too dear"}, "Too dear"),
    ],
)
def test_decisions_reach_a_sub_agent(serve, command, extra_fields, output):
    script = ScriptedModel(ToolCall("payer", {"prompt": "Pay"}), get_last_result)
    client = serve(Agent("boss", script, [payer_agent.as_tool()]))
    run = client.run()
    [call] = run["pending"]
    decision = {"call_id": call["call_id"], "by": "ops", **extra_fields}
    client.request_json(f"runs/{call['run_id']}/{command}", decision)
    assert output in client.wait_until_idle(run["id"])["output"]
    assert "ops" in [
        event.get("by") for event in client.request_json(f"runs/{call['run_id']}/history")["events"]
    ]
    assert client.post(f"/api/runs/{run['id']}/{command}", json=decision).status_code == 400


def test_answer_cancel_and_resume(serve):
    model = PausingModel(
        ToolCall("ask_user", {"question": "Who?"}), lambda r: f"|{get_last_result(r)}"
    )
    client = serve(Agent("asker", model, [ask_user]))
    call_id = client.run(id="r")["pending"][0]["call_id"]
    client.request_json("runs/r/answer", {"call_id": call_id, "text": "Me"})
    assert client.delete("/api/runs/r").status_code == 400
    assert client.post("/api/runs/r/cancel").status_code == 200
    assert client.wait_until_idle("r")["status"] == "cancelled"
    model.resume_event.set()
    client.request_json("runs/r/resume", {})
    assert client.wait_until_idle("r")["output"].endswith("Me")


def test_reconnect_neither_loses_nor_duplicates_events(serve):
    model = PausingModel(ToolCall("double", {"n": 1}), "Half |way", "Again")
    client = serve(Agent("a", model, [double]))
    with client.open_websocket() as ws:
        ws.send(json.dumps({"type": "start", "prompt": "Go", "id": "r"}))
        ws.send(json.dumps({"type": "watch", "run": "r"}))
        earlier_events = extract_events(
            receive_until(ws, lambda message: "Half " in json.dumps(message))
        )
    with client.open_websocket() as ws:
        ws.send(json.dumps({"type": "watch", "run": "r", "after": earlier_events[-1]["seq"]}))
        later_events = extract_events(
            receive_until(ws, lambda message: "Half " in json.dumps(message))
        )
        model.resume_event.set()
        later_events += extract_events(receive_until(ws, is_idle))
        client.request_json("runs/r/send", {"text": "More"})
        later_events += extract_events(
            receive_until(ws, lambda m: is_idle(m) and m["info"]["output"] == "Again")
        )
    stored = [event for event in earlier_events + later_events if event["type"] != "text_delta"]
    assert stored == client.request_json("runs/r/history")["events"]


def test_server_sent_events_resume_from_last_event_id(serve):
    client = serve(echo_agent)
    last_seq = client.run("Hi", id="r")["seq"]
    lines = client.get("/api/runs/r/events", headers={"Last-Event-ID": "2"}).text.splitlines()
    assert [int(line[4:]) for line in lines if line.startswith("id: ")] == [*range(3, last_seq + 1)]
    assert json.loads(lines[-2].removeprefix("data: "))["status"] == "completed"


def test_slow_subscriber_does_not_block_the_run(serve):
    big = tool(lambda n: "x" * 1_000_000, name="big")
    calls = [ToolCall("big", {"n": n}) for n in range(25)]
    model = PausingModel(Reply("|", calls[:1]), *calls[1:], "Done", window=10**7)
    client = serve(Agent("a", model, [big]))
    client.request_json("runs", {"prompt": "Go", "id": "r"})
    with client.open_websocket(max_queue=1) as slow_socket:
        slow_socket.send(json.dumps({"type": "watch", "run": "r"}))
        slow_socket.recv(30)
        model.resume_event.set()
        assert client.wait_until_idle("r")["output"] == "Done"
        events = extract_events(receive_until(slow_socket, is_idle))
    assert sum(event["type"] == "tool_finished" for event in events) == 25


def test_request_route_returns_the_body_sent_to_the_provider(serve, fake_provider):
    fake_provider.script = [ToolCall("double", {"n": 2}), "4"]
    client = serve(Agent("a", tools=[double], instructions="Be brief."))
    client.run(id="r")
    for step, sent in enumerate(fake_provider.requests, 1):
        assert client.request_json("runs/r/request", step=step)["body"] == sent
    assert [m["role"] for m in client.request_json("runs/r/request", step=2)["messages"]] == [
        "user",
        "assistant",
        "tool",
    ]
    assert client.get("/api/runs/r/request?step=3").status_code == 404


def test_responses_match_the_openapi_schemas(serve):
    client = serve(payer_agent)
    document = client.get("/openapi.json").json()
    responses = {"Run": client.run(), "Page": client.request_json("runs")}
    for name, response in (responses | {"Refusal": client.get("/api/runs/none").json()}).items():
        jsonschema.validate(response, document | {"$ref": f"#/components/schemas/{name}"})


def test_a_request_may_name_a_model(serve, fake_provider):
    fake_provider.script = ["From the host"]
    assert serve(echo_agent).run(model="openai-chat/other")["output"] == "From the host"
    assert fake_provider.requests[0]["model"] == "other"


def test_run_list_reflects_other_writers(serve):
    client = serve(echo_agent)

    def list_run_ids(**query):
        return [run["id"] for run in client.request_json("runs", **query)["runs"]]

    with Runtime() as runtime, client.open_websocket() as ws:
        ws.send('{"type": "watch_runs"}')
        ws.recv(30)
        for n, prompt in enumerate(["Straße 50%", "plain words", "More WORDS"]):
            runtime.run(echo_agent, prompt, id=f"r{n}")
        runtime.run(payer_agent, "Pay", id="r3")
        assert json.loads(ws.recv(30)) == {"type": "runs"}
        assert list_run_ids() == ["r3", "r2", "r1", "r0"] and list_run_ids(limit=2, offset=1) == [
            "r2",
            "r1",
        ]
        assert list_run_ids(q="STRASSE") == list_run_ids(q="%") == ["r0"] and list_run_ids(
            q="words more"
        ) == ["r2"]
        assert list_run_ids(status="waiting") == list_run_ids(agent="payer") == ["r3"]
        runtime.get("r0").rename("A title")
        runtime.delete("r2")
        assert list_run_ids(q="title") == ["r0"]
        assert client.request_json("runs")["statuses"] == {"completed": 2, "waiting": 1}
    assert "not serve the agent 'payer'" in client.post("/api/runs/r3/resume").text


def test_a_list_is_the_same_with_and_without_the_index(serve):
    async def create_interrupted_run():
        runtime = AsyncRuntime()
        await runtime.start(Agent("halting", PausingModel("|Done")), "Go")
        await runtime.close(wait=False)

    block_on(create_interrupted_run())
    script = ScriptedModel(ToolCall("echo", {"prompt": "Go"}), "Done")
    client = serve(echo_agent, payer_agent, Agent("boss", script, [echo_agent.as_tool()]))
    for agent in ("echo", "payer", "boss", "echo"):
        client.run(agent=agent)
    assert client.request_json("runs")["statuses"] == {
        "completed": 3,
        "waiting": 1,
        "interrupted": 1,
    }
    pages = [{}, {"offset": 1, "limit": 2}, {"offset": 10**30}]
    for query in [*pages, {"agent": ["echo", "halting"]}, {"agent": "no\0body"}]:
        assert client.request_json("runs", **query) == client.request_json("runs", q="go", **query)


@asynccontextmanager
async def open_run_list():
    async with AsyncRuntime() as runtime:
        run_list = RunList(runtime, await runtime.get_journal())
        with closing(run_list.index):
            yield runtime, run_list


async def test_index_and_metrics_retain_no_memory_per_run():
    async def measure_retained_bytes(numbers):
        for number in numbers:
            await runtime.run(echo_agent, "Go " * 100, f"r{number}")
        while (await metrics.read_overview("agent", 7, UTC)).uncounted:
            pass
        assert (await run_list.get_page(PageQuery(text="go"))).total == numbers.stop
        gc.collect()
        package = Path(store.__file__).parents[2]
        patterns = ["server/*", "journal/search_index.py", "journal/metrics_database.py"]
        trace_filters = [tracemalloc.Filter(True, str(package / pattern)) for pattern in patterns]
        return sum(
            trace.size for trace in tracemalloc.take_snapshot().filter_traces(trace_filters).traces
        )

    async with open_run_list() as (runtime, run_list):
        metrics = store.MetricsStore((await runtime.engine()).journal)
        tracemalloc.start()
        try:
            baseline_bytes = await measure_retained_bytes(range(10))
            assert await measure_retained_bytes(range(10, 110)) < baseline_bytes + 10_000
        finally:
            tracemalloc.stop()


async def test_a_search_counts_every_match_on_any_page():
    async with open_run_list() as (runtime, run_list):
        for number, prompt in enumerate(["a[1]*", "A[1]* b", "a1", "x a[1]*?", "a[1]*"]):
            await runtime.run(echo_agent, prompt, f"r{number}")
        for start in range(6):
            page = await run_list.get_page(PageQuery(text="a[1]*", offset=start, limit=2))
            assert [run.id for run in page.runs] == ["r4", "r3", "r1", "r0"][start : start + 2]
            assert page.total == 4
        assert [(await run_list.get_page(PageQuery(text=q))).total for q in ("?", "a\0")] == [1, 0]


async def test_an_old_run_that_is_imported_in_place_of_a_deleted_one_is_found(monkeypatch):
    async with open_run_list() as (runtime, run_list):
        now = time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() - 86400)
            await runtime.run(echo_agent, "Go", "old")
        Path("old").write_bytes(await runtime.export("old"))
        await runtime.delete("old")
        await runtime.run(echo_agent, "Go", "new")
        await run_list.synchronize()
        await runtime.delete("new")
        await runtime.restore(Path("old"))
        assert [run.id for run in (await run_list.get_page(PageQuery(text="go"))).runs] == ["old"]


def test_unexpected_error_does_not_stop_the_maintenance_loop(serve, monkeypatch, caplog):
    client = serve(payer_agent)
    calls = {id: client.run(id=id)["pending"][0]["call_id"] for id in ("odd", "r")}
    monkeypatch.setattr(
        recovery, "validate_resume_agent", lambda agent, state: 1 / (state.id != "odd")
    )
    with Runtime() as runtime:
        runtime.get("odd").approve(calls["odd"])
        wait_until(lambda: "Run odd can't be resumed" in caplog.text)
        runtime.get("r").approve(calls["r"])
    wait_until(lambda: client.request_json("runs/r")["output"] == "paid 5")


def test_only_server_owned_runs_are_recovered(serve):
    model = PausingModel("|Done")
    agent = Agent("a", model)

    async def create_interrupted_run(id, host):
        runtime = AsyncRuntime(host=host)
        await runtime.start(agent, "Go", id)
        await runtime.close(wait=False)

    block_on(create_interrupted_run("own", "server"))
    block_on(create_interrupted_run("script", ""))
    model.resume_event.set()
    client = serve(agent)
    wait_until(lambda: client.request_json("runs/own")["status"] == "completed")
    assert [run["id"] for run in client.request_json("runs", status="interrupted")["runs"]] == [
        "script"
    ]
    client.request_json("runs/script/resume", {})
    assert client.wait_until_idle("script")["status"] == "completed"


def test_run_continued_through_the_server_is_recovered(serve, exit_stack):
    agent = Agent("a", model := PausingModel("One", "|Two"))
    agent.run("Go", id="r")
    serve(agent).request_json("runs/r/send", {"text": "More"})
    exit_stack.close()
    model.resume_event.set()
    client = serve(agent)
    wait_until(lambda: client.request_json("runs/r")["output"] == "|Two")


def test_same_named_agent_from_another_project_is_not_driven(serve, tmp_path):
    def load_project_agent(name):
        file = tmp_path / f"{name}.py"
        file.write_text(
            "from outlast import Agent, tool\n"
            f"agent = Agent('a', tools=[tool(lambda: '{name}', name='pay', approval=True)])\n"
        )
        return load_agent(str(file)).agent

    served_agent, unserved_agent = load_project_agent("ours"), load_project_agent("theirs")
    with Runtime() as runtime:
        [call] = runtime.run(
            unserved_agent, "Go", "r", model=ScriptedModel(ToolCall("pay"))
        ).pending
    client = serve(served_agent)
    run = client.request_json("runs/r/approve", {"call_id": call.call_id})
    assert (run["status"], run["served"]) == ("queued", False)
    assert client.post("/api/runs/r/resume").status_code == 400
    assert client.post("/api/runs", json={"prompt": "Go", "id": "r"}).status_code == 400
    assert client.request_json("runs/r/fork", {"step": 0})["status"] == "queued"


def test_decision_from_another_process_resumes_the_run(serve):
    client = serve(payer_agent)
    [call] = client.run(id="r")["pending"]
    with Runtime() as runtime:
        runtime.get("r").approve(call["call_id"])
    wait_until(lambda: client.request_json("runs/r")["output"] == "paid 5")


def test_any_run_id_is_addressable_by_url(serve):
    client = serve(echo_agent)
    for id in ["job", "job/files", "job%2Ffiles", "job/history/", "?#"]:
        client.request_json("runs", {"prompt": id, "id": id})
        assert client.wait_until_idle(quote(id, safe=""))["output"] == id
    assert client.post("/api/runs", json={"prompt": "Go", "id": ".."}).status_code == 400


def test_subscriber_gets_an_error_when_its_run_is_deleted(serve):
    client = serve(payer_agent, echo_agent)
    client.run(agent="echo", id="r")
    assert client.get("/api/runs/r/events?after=999").status_code == 400
    with client.open_websocket() as ws:
        ws.send('{"type": "watch", "run": "r", "ref": 7}')
        receive_until(ws, is_idle)
        client.delete("/api/runs/r")
        client.run(id="r")
        message = json.loads(ws.recv(30))
    assert (message["error"]["status"], message["ref"]) == (404, 7)


def get_totals(client, kind):
    def get_complete_overview():
        overview = client.request_json("overview", days=1, by=kind.replace("all", "agent"))
        return not overview["uncounted"] and overview

    series = wait_until(get_complete_overview)["series"][kind]
    return {name: {k: sum(values) for k, values in sums.items()} for name, sums in series.items()}


def test_the_overview_counts_each_cost_once(serve, home):
    def create_priced_reply(text="", *calls):
        return Reply(text, list(calls), Usage(90, 10, cost=1.0))

    child = Agent("child", ScriptedModel(create_priced_reply("Done")))
    script = ScriptedModel(
        create_priced_reply("", ToolCall("child", {"prompt": "Go"})), create_priced_reply("Done")
    )
    broken = Agent("broken", ScriptedModel(ModelError("No key")))
    unpriced = Agent("free", ScriptedModel(Reply("Done", usage=Usage(5, 5))))
    client = serve(Agent("boss", script, [child.as_tool()]), broken, unpriced)
    client.run(id="r")
    assert get_totals(client, "all")[""]["cost"] == 3
    client.wait_until_idle(client.request_json("runs/r/fork", {"step": 1})["id"])
    client.run(agent="broken")
    client.run(agent="free")
    overall, agents = get_totals(client, "all")[""], get_totals(client, "agent")
    assert [overall[k] for k in ("count", "failures", "tokens", "cost", "unpriced_count")] == [
        4,
        1,
        410,
        4,
        1,
    ]
    assert (agents["boss"]["cost"], agents["child"]["cost"]) == (3, 1)
    assert get_totals(client, "tool")["child"]["count"] == 1
    client.delete("/api/runs/r")
    # The fork keeps the sub-agent, so its cost remains.
    assert get_totals(client, "all")[""]["cost"] == 2 and get_totals(client, "tool") == {}
    model_totals = get_totals(client, "model")
    assert get_totals(serve(echo_agent), "model") == model_totals
    next(home.glob("overview-*.db")).unlink()
    assert get_totals(client, "model") == model_totals


async def test_recent_period_is_complete_before_older_runs_are_aggregated(monkeypatch):
    async with open_run_list() as (runtime, _):
        now = time.time
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda: now() - 30 * 86400)
            await runtime.run(echo_agent, "Go", "renewed")
            await runtime.run(echo_agent, "Go", "old")
        await runtime.run(echo_agent, "Go", "new")
        await (await runtime.get("renewed")).rename("Changed today")
        journal = (await runtime.engine()).journal
        read = journal.read_abridged_events
        old_number = (await run_versions.list_versions_by_id(journal, ["old"]))["old"].number

        async def read_with_stall(cursors, limit):
            await asyncio.sleep(3600 if old_number in dict(cursors) else 0)
            return await read(cursors, limit)

        monkeypatch.setattr(journal, "read_abridged_events", read_with_stall)
        monkeypatch.setattr(run_versions, "BLOCK_SIZE", 1)
        monkeypatch.setattr(store, "_BLOCKS_PER_WRITE", 1)
        metrics = store.MetricsStore(journal)
        while (week := await metrics.read_overview("agent", 7, UTC)).uncounted:
            pass
        assert week.total.count == 1
        assert (await metrics.read_overview("agent", 90, UTC)).uncounted == 1
        await metrics.close()


async def raise_outage(*_):
    raise JournalError("The database is away.")


async def test_overview_skips_a_corrupt_run_but_raises_on_an_outage(monkeypatch):
    async with open_run_list() as (runtime, _):
        for id in ("damaged", "whole"):
            await runtime.run(echo_agent, "Go", id)
        journal = (await runtime.engine()).journal
        with closing(sqlite3.connect(journal.path)) as db, db:
            db.execute("UPDATE events SET body = x'7b' WHERE key = (SELECT min(key) FROM events)")
        metrics = store.MetricsStore(journal)
        with monkeypatch.context() as patch, pytest.raises(JournalError, match="away"):
            patch.setattr(journal, "read_abridged_events", raise_outage)
            while (await metrics.read_overview("agent", 1, UTC)).uncounted:
                pass
        await metrics.synchronize()
        assert (await metrics.read_overview("agent", 1, UTC)).total.count == 1


async def test_the_list_is_still_watched_after_an_outage(monkeypatch):
    async with (
        open_run_list() as (runtime, run_list),
        aclosing(run_list.watch_changes()) as changes,
    ):
        with monkeypatch.context() as patch:
            patch.setattr((await runtime.engine()).journal, "_query", raise_outage)
            await anext(changes)
        await runtime.run(echo_agent, "Go")
        await anext(changes)
        assert await run_list.index.count_runs() == 1


def test_latency_excludes_waiting_for_the_user(serve, monkeypatch):
    client = serve(payer_agent)
    call_id = client.run(id="r")["pending"][0]["call_id"]
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 1000)
    client.request_json("runs/r/approve", {"call_id": call_id})
    assert client.wait_until_idle("r")["updated"] > now() + 900
    assert 0 < get_totals(client, "all")[""]["seconds"] < 500


def test_working_seconds_exclude_the_wait_for_a_decision(serve):
    client = serve(payer_agent)
    run = client.run()
    decision = {"call_id": run["pending"][0]["call_id"]}
    client.request_json(f"runs/{run['id']}/approve", decision)
    working_seconds = client.wait_until_idle(run["id"])["working_seconds"]
    events = client.request_json(f"runs/{run['id']}/history")["events"]
    times = {event["type"]: event["at"] for event in events}
    first_interval = times["run_waiting"] - times["run_started"]
    second_interval = times["run_finished"] - times["run_resumed"]
    assert working_seconds == pytest.approx(first_interval + second_interval)
