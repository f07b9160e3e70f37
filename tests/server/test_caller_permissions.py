"""What an application's user may do with their own runs, and how others' runs stay separate."""

import json
from contextlib import suppress
from threading import Event

import pytest

from outlast import Agent, Runtime, ToolCall, tool
from outlast.core.errors import JournalError, ModelError
from outlast.server import Caller
from outlast.server.event_filter import FAILURE_REASON
from outlast.server.run_list import RunList
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.server.support import authenticate_by_header, build_upload, log_in
from tests.support.environment import wait_until
from tests.support.services import DATABASES, postgres, postgres_url  # noqa: F401

echo_agent = Agent("echo", ScriptedModel(lambda request: request.turns[-1].text))


@tool(approval=True)
def refund(dollars: int) -> str:
    """Refund an amount."""
    return f"Refunded {dollars}."


refund_agent = Agent(
    "refunds", ScriptedModel(ToolCall("refund", {"dollars": 80}), "Done."), [refund]
)


@pytest.fixture
def connect(serve, exit_stack):
    """Return a function that serves agents, and gives clients for the operator, u1 and u2."""

    def start_server(*agents, **permissions):
        def authenticate(request):
            metadata = authenticate_by_header(request)
            return metadata and Caller(metadata, **permissions)

        operator = serve(*agents, authenticate=authenticate)
        users = [exit_stack.enter_context(log_in(operator, user=name)) for name in ("u1", "u2")]
        return operator, *users

    return start_server


def list_ids(client, **query):
    return [run["id"] for run in client.request_json("runs", **query)["runs"]]


def test_metadata_cannot_be_forged(connect):
    operator, user, _ = connect(echo_agent, writable_keys=["topic", "user"])
    for metadata in ({"user": "u2"}, {"role": "staff"}, {"tenant": "t2"}, {"user": None}):
        response = user.post("/api/runs", json={"prompt": "Hi", "metadata": metadata})
        assert response.status_code == 403 and "writable_keys" in response.text
    assert list_ids(operator) == []
    run = user.run(metadata={"user": "u1", "topic": "billing"})
    assert run["metadata"] == {"user": "u1", "topic": "billing"}
    assert user.run("More", id=run["id"], message_id="m2")["output"] == "More"
    fork = user.request_json(f"runs/{run['id']}/fork", {"step": 1})
    assert fork["metadata"] == run["metadata"]
    assert operator.run(metadata={"role": "staff"})["metadata"] == {"role": "staff"}
    response = operator.post("/api/runs", json={"prompt": "Hi", "metadata": {"a": "x" * 70_000}})
    assert response.status_code == 400 and "65,536" in response.text


def test_a_run_without_the_exact_values_is_unreachable(connect):
    operator, _, _ = connect(echo_agent)
    operator.run(id="bare")
    operator.run(id="boolean", metadata={"user": True})
    operator.run(id="text", metadata={"user": "1"})
    operator.run(id="number", metadata={"user": 1, "topic": "billing"})
    with log_in(operator, user=1) as user:
        assert list_ids(user) == ["number"]
        statuses = [user.get(f"/api/runs/{id}").status_code for id in list_ids(operator)]
    assert statuses == [200, 404, 404, 404]


@pytest.mark.parametrize("database", DATABASES)
def test_the_list_is_filtered_counted_and_paged_for_each_caller(request, monkeypatch, database):
    if database == "postgres":
        monkeypatch.setenv("OUTLAST_JOURNAL", request.getfixturevalue("postgres_url"))
    connect = request.getfixturevalue("connect")
    operator, user, other_user = connect(echo_agent, refund_agent, writable_keys=["topic"])
    for number in range(5):
        user.run(f"Apple {number}", id=f"r{number}", metadata={"topic": number % 2})
        other_user.run("Apple pear", id=f"other{number}", agent="refunds")
    for query in ({}, {"q": "apple"}, {"status": "completed"}):
        page = user.request_json("runs", limit=2, **query)
        assert [run["id"] for run in page.pop("runs")] == ["r4", "r3"]
        assert page == {
            "total": 5,
            "statuses": {"completed": 5},
            "sleeping_count": 0,
            "agents": ["echo"],
            "forks": {},
            "working_times": {},
        }
        assert list_ids(user, limit=2, before="r3", **query) == ["r2", "r1"]
        assert user.request_json("runs", before="r3", **query)["total"] == 3
        assert list_ids(user, offset=4, **query) == ["r0"]
        assert list_ids(user, metadata='{"topic": 1}', **query) == ["r3", "r1"]
        assert list_ids(operator, metadata='{"user": "u1"}', before="r2", **query) == ["r1", "r0"]
    for query in ({"q": "pear"}, {"status": "waiting"}, {"agent": "refunds"}):
        assert user.request_json("runs", **query)["total"] == 0
        assert operator.request_json("runs", **query)["total"] == 5
    assert list_ids(user, metadata='{"user": "u2"}') == []
    assert list_ids(operator, before="r1") == ["other0", "r0"]
    for id in ("other3", "missing"):
        assert user.get("/api/runs", params={"before": id}).status_code == 404
    for metadata in ("user=u1", "[]", "[" * 5000):
        response = user.get("/api/runs", params={"metadata": metadata})
        assert response.status_code == 400 and "JSON object" in response.text


def test_a_list_watcher_is_notified_only_of_its_own_runs(connect, monkeypatch):
    summaries = []
    summarize_runs = RunList._summarize_runs

    async def record_summary(self, metadata):
        summaries.append(await summarize_runs(self, metadata))
        return summaries[-1]

    monkeypatch.setattr(RunList, "_summarize_runs", record_summary)
    _, user, other_user = connect(echo_agent)
    with user.open_websocket() as socket:
        socket.send('{"type": "watch_runs"}')
        assert json.loads(socket.recv(50)) == {"type": "runs"}
        other_user.run()
        wait_until(lambda: len(summaries) > 1)
        socket.send('{"type": "unknown"}')
        assert json.loads(socket.recv(50))["type"] == "error"
        user.run()
        assert json.loads(socket.recv(50)) == {"type": "runs"}


def test_an_id_of_another_user_or_of_the_server_cannot_be_taken(connect):
    lead = Agent(
        "lead", ScriptedModel(ToolCall("echo", {"prompt": "Hi"}), "Done."), [echo_agent.as_tool()]
    )
    operator, user, other_user = connect(lead)
    run = user.run("Hi", id="mine")
    assert user.run("Hi", id="mine") == run
    source_id = other_user.run()["id"]
    [child_id] = [
        event["child"]
        for event in user.request_json("runs/mine/history")["events"]
        if "child" in event
    ]
    assert [client.get(f"/api/runs/{child_id}").status_code for client in (user, other_user)] == [
        200,
        404,
    ]

    def try_id(id):
        start = other_user.post("/api/runs", json={"prompt": "Hi", "id": id})
        fork = other_user.post(f"/api/runs/{source_id}/fork", json={"step": 0, "id": id})
        assert start.text == fork.text and "u1" not in start.text
        return start.status_code

    assert try_id("mine") == 409
    for id in (child_id, "sub_0123", "chat0123456789abcdef", "nightly@2031-01-01T02:00:00Z"):
        assert try_id(id) == 400
    # The fork retains the sub-agent's run, which still names "mine" as its parent.
    user.wait_until_idle(user.request_json("runs/mine/fork", {"step": 2})["id"])
    assert user.delete("/api/runs/mine").json() == {"deleted": ["mine"]}
    assert try_id("mine") == 409
    operator.run(id="mine", metadata={"user": "u2"})
    assert user.post(f"/api/runs/{child_id}/resume").status_code == 404


def test_chat_sessions_of_two_users_are_separate(connect):
    _, user, other_user = connect(echo_agent)
    messages = [{"role": "user", "content": "Hi"}]

    def complete(client, messages, **headers):
        body = {"model": "echo", "messages": messages}
        return client.post("/v1/chat/completions", json=body, headers=headers)

    key = {"Idempotency-Key": "1"}
    run_id = complete(user, messages, **key).headers["Outlast-Run"]
    follow_up = [*messages, {"role": "assistant", "content": "Hi"}, *messages]
    other_ids = [
        complete(other_user, follow_up).headers["Outlast-Run"],
        complete(other_user, messages, **{"X-Stainless-Retry-Count": "1"}).headers["Outlast-Run"],
        complete(other_user, messages, **key).headers["Outlast-Run"],
    ]
    assert set(other_ids) == set(list_ids(other_user)) and run_id not in other_ids
    assert complete(user, messages, **key).headers["Outlast-Run"] == run_id
    assert complete(user, follow_up).headers["Outlast-Run"] == run_id
    assert complete(user, messages, **{"Outlast-Task": "title"}).status_code == 403


@pytest.mark.parametrize("is_granted", [False, True])
def test_restricted_fields_need_a_permission(connect, is_granted):
    permissions = dict.fromkeys(["can_choose_model", "can_override", "can_inspect"], True)
    operator, user, _ = connect(refund_agent, **(permissions if is_granted else {}))
    expected_status = 200 if is_granted else 403
    for command, fields in [
        ("send", {"text": "Hi", "model": "scripted"}),
        ("resume", {"model": "scripted"}),
        ("fork", {"step": 0, "model": "scripted"}),
        ("fork", {"step": 0, "instructions": ""}),
        ("approve", {"arguments": {"dollars": 800}}),
        ("approve", {"always": True}),
    ]:
        run = user.run()
        fields |= {"call_id": run["pending"][0]["call_id"]} if command == "approve" else {}
        response = user.post(f"/api/runs/{run['id']}/{command}", json=fields)
        assert response.status_code == expected_status, (fields, response.text)
    response = user.post("/api/runs", json={"prompt": "Hi", "model": "scripted"})
    assert response.status_code == expected_status
    run = user.run()
    assert user.get(f"/api/runs/{run['id']}/request?step=1").status_code == expected_status
    decision = {"call_id": run["pending"][0]["call_id"]}
    response = user.post(f"/api/runs/{run['id']}/deny", json=decision | {"by": "staff"})
    assert response.status_code == 403
    user.request_json(f"runs/{run['id']}/deny", decision)
    events = operator.request_json(f"runs/{run['id']}/history")["events"]
    assert [event["by"] for event in events if "by" in event] == ['{"user":"u1"}']


def test_only_the_staff_of_the_tenant_can_approve_a_refund(serve, exit_stack):
    async def is_small(pending):
        return pending.arguments["dollars"] < 50

    def authenticate(request):
        metadata = authenticate_by_header(request)
        if metadata["role"] == "customer":
            return Caller(metadata, can_approve=is_small, can_delete=False)
        return Caller(metadata, scope=["tenant"], name="staff-1")

    lead = Agent(
        "lead",
        ScriptedModel(ToolCall("refunds", {"prompt": "Go"}), "Done."),
        [refund_agent.as_tool()],
    )
    operator = serve(lead, authenticate=authenticate)
    customer, staff, other_staff = [
        exit_stack.enter_context(log_in(operator, tenant=tenant, role=role))
        for tenant, role in [("t1", "customer"), ("t1", "staff"), ("t2", "staff")]
    ]
    [pending] = customer.run(id="r")["pending"]
    decision = {"call_id": pending["call_id"]}
    for id in ("r", pending["run_id"]):
        assert customer.post(f"/api/runs/{id}/approve", json=decision).status_code == 403
        assert other_staff.post(f"/api/runs/{id}/approve", json=decision).status_code == 404
        answer = customer.post(f"/api/runs/{id}/answer", json=decision | {"text": "Yes"})
        assert answer.status_code == 400
    assert customer.delete("/api/runs/r").status_code == 403
    assert list_ids(staff, status="waiting") == ["r"]
    staff.request_json("runs/r/approve", decision)
    assert customer.wait_until_idle("r")["output"] == "Done."
    assert '"by":"staff-1"' in operator.get(f"/api/runs/{pending['run_id']}/history").text
    assert customer.post("/api/runs/r/approve", json=decision).status_code == 400


def test_a_user_cannot_repeat_a_call_that_is_in_doubt(connect):
    started, released = Event(), Event()

    @tool(on_crash="ask")
    def pay() -> None:
        """Pay."""
        started.set()
        released.wait()

    agent = Agent("agent", ScriptedModel(ToolCall("pay"), "Done."), [pay])
    with suppress(KeyboardInterrupt), Runtime() as runtime:
        runtime.start(agent, "Go.", id="r", metadata={"user": "u1"})
        started.wait()
        raise KeyboardInterrupt
    released.set()
    operator, user, _ = connect(agent)
    user.request_json("runs/r/resume", {})
    [pending] = user.wait_until_idle("r")["pending"]
    assert pending["reason"] == "in_doubt"
    decision = {"call_id": pending["call_id"]}
    statuses = [
        client.post("/api/runs/r/approve", json=decision).status_code for client in (user, operator)
    ]
    assert statuses == [403, 200]


def test_the_causes_of_errors_are_hidden_from_users(connect, monkeypatch):
    def fail(*arguments, **keywords):
        raise OSError("internal-detail")

    def look_up() -> str:
        """Look the order up."""
        fail()

    script = [ToolCall("look_up"), ToolCall("guarded"), ModelError("internal-detail")]
    tools = [look_up, tool(look_up, name="guarded", approval=fail)]
    operator, user, _ = connect(Agent("agent", ScriptedModel(*script), tools))
    run = user.run(id="r")
    assert "internal-detail" not in json.dumps(run)
    user.request_json("runs/r/deny", {"call_id": run["pending"][0]["call_id"]})
    assert user.wait_until_idle("r")["reason"] == FAILURE_REASON
    for part in ("", "/history", "/events", "/export"):
        assert "internal-detail" not in user.get(f"/api/runs/r{part}").text
        assert "internal-detail" in operator.get(f"/api/runs/r{part}").text

    async def raise_journal_error(self, query):
        raise JournalError("internal-detail")

    monkeypatch.setattr(RunList, "get_page", raise_journal_error)
    assert user.get("/api/runs").json() == {"error": {"status": 503, "message": FAILURE_REASON}}
    assert "internal-detail" in operator.get("/api/runs").text


def test_a_shared_workspace_is_closed_to_users(connect, tmp_path):
    write_note = ToolCall("write_file", {"path": "note.txt", "content": "A note."})
    agent = Agent("agent", ScriptedModel(write_note, "Done."), [workspace(tmp_path)])
    operator, user, other_user = connect(agent)
    other_user.run(files=[build_upload("private.txt", b"Private.")])
    user.run(id="r")
    user.wait_until_idle(user.request_json("runs/r/fork", {"step": 1, "id": "fork"})["id"])
    for id in ("r", "fork"):
        assert operator.get(f"/api/runs/{id}/file?path=private.txt").text == "Private."
        for part in ("files", "file?path=private.txt", "zip", "diff"):
            assert user.get(f"/api/runs/{id}/{part}").status_code == 403
        assert user.post(f"/api/runs/{id}/undo").status_code == 403
