"""The server and the CLI preserve a run's deps and model, and use a corrected base URL."""

from pathlib import Path

import pytest

from outlast import Agent, Context, Runtime, tool
from outlast.cli.resolution import create_models
from outlast.runtime.loader import LoadedAgent
from outlast.testing import ScriptedModel
from tests.server.support import build_upload
from tests.support.agents import BlockingTool, create_scripted_agent, create_tool_call
from tests.support.environment import wait_until
from tests.support.fake_provider import FakeProvider
from tests.support.processes import run_cli


@pytest.fixture
def received_deps():
    return []


@pytest.fixture
def refund(received_deps):
    @tool(approval=True)
    def refund(context: Context) -> None:
        received_deps.append(context.deps)

    return refund


def test_server_without_the_deps_rejects_every_command(serve, refund, received_deps):
    agent = create_scripted_agent(create_tool_call("refund"), "done", tools=[refund])
    call_id = agent.run("go", id="r", deps="tenant-a").pending[0].call_id
    client = serve(agent)
    history = client.request_json("runs/r/history")
    for command, body in {
        "approve": {"call_id": call_id},
        "deny": {"call_id": call_id},
        "send": {"text": "more", "files": [build_upload("a.txt", b"a")]},
        "resume": {},
        "fork": {"step": 0},
    }.items():
        response = client.post(f"/api/runs/r/{command}", json=body)
        assert response.status_code == 400 and "deps=..." in response.text
    assert (client.request_json("runs/r/history"), client.request_json("runs")["total"]) == (
        history,
        1,
    )
    client = serve(LoadedAgent(agent, "tenant-a"))
    client.request_json("runs/r/approve", {"call_id": call_id})
    assert (client.wait_until_idle("r")["output"], received_deps) == ("done", ["tenant-a"])


def test_recovery_skips_a_run_whose_deps_are_missing(serve, refund, received_deps, caplog):
    agent = create_scripted_agent(create_tool_call("refund"), "done", tools=[refund])
    with Runtime() as runtime:
        run = runtime.get(runtime.run(agent, "go", deps="tenant-a").id)
        run.note("host", "server")
        run.approve(run.result().pending[0].call_id)
        history = run.history()
        serve(agent)
        wait_until(lambda: "started with `deps`" in caplog.text)
        assert (run.history(), received_deps) == (history, [])


def test_a_server_passes_a_decision_to_the_process_that_has_the_deps(serve, refund, received_deps):
    gate = BlockingTool()
    agent = create_scripted_agent(
        [create_tool_call("refund"), create_tool_call("hold")], "done", tools=[refund, gate.tool]
    )
    client = serve(agent)
    with Runtime() as runtime:
        run = runtime.start(agent, "go", id="r", deps="tenant-a")
        gate.wait()
        client.request_json(
            "runs/r/approve", {"call_id": client.request_json("runs/r")["pending"][0]["call_id"]}
        )
        gate.opened.set()
        assert (run.result().output, received_deps) == ("done", ["tenant-a"])


def test_a_servers_model_instance_serves_later_turns_and_a_restart(serve):
    agent = create_scripted_agent(lambda request: "the agent's")

    def start_server():
        return serve(agent, model=ScriptedModel(lambda request: "the server's"))

    client = start_server()
    client.run(id="r")
    for each_client in (client, start_server()):
        each_client.request_json("runs/r/send", {"text": "more"})
        assert each_client.wait_until_idle("r")["output"] == "the server's"
    response = serve(agent).post("/api/runs/r/send", json={"text": "more"})
    assert response.status_code == 400 and "--model" in response.text


@pytest.fixture
def set_base_url(fake_provider, home, monkeypatch):
    """Write the variable to the `.env` file, which a running process reads again."""
    monkeypatch.delenv("OUTLAST_BASE_URL")
    return lambda url: (home / ".env").write_text(f"OUTLAST_BASE_URL={url}\n")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("selection", ["default", "option", "picker"])
def test_chat_uses_a_corrected_base_url(serve, fake_provider, set_base_url, selection, restarts):
    def start_server():
        models = create_models(["groq/m"]) if selection == "option" else None
        return serve(Agent("agent"), model=models)

    fake_provider.script = [404]
    set_base_url(fake_provider.url)
    client = start_server()
    picked_spec = "openai-chat/picked" if selection == "picker" else None
    assert client.run(id="r", model=picked_spec)["status"] == "failed"
    with FakeProvider(lambda request: "corrected") as corrected:
        set_base_url(f"{corrected.url}/")
        client = start_server() if restarts else client
        client.request_json("runs/r/send", {"text": "more"})
        assert (
            client.wait_until_idle("r")["output"]
            == client.run(model=picked_spec)["output"]
            == "corrected"
        )
        assert corrected.requests[0]["model"] == fake_provider.requests[0]["model"]


@pytest.mark.exhaustive
@pytest.mark.parametrize("spec", ["groq/m", "openai-chat/m"])
def test_cli_uses_a_corrected_base_url_without_the_model_option(fake_provider, monkeypatch, spec):
    monkeypatch.delenv("OUTLAST_MODEL")
    Path("a.py").write_text("from outlast import Agent\nagent = Agent('agent')")
    fake_provider.script = [404]
    run_cli("run", "go", "--id", "r", "--agent", "a.py", "--model", spec, code=1)
    with FakeProvider("corrected") as corrected:
        assert (
            run_cli("resume", "r", env={"OUTLAST_BASE_URL": corrected.url}).stdout == "corrected\n"
        )


@pytest.mark.parametrize("change", ["default", "option", "nothing else", "code"])
def test_base_url_of_another_model_receives_no_request(serve, fake_provider, monkeypatch, change):
    monkeypatch.setenv("GROQ_API_KEY", "gsk-0123456789abcdef0123")
    monkeypatch.delenv("OUTLAST_MODEL")
    agent = Agent("agent")
    fake_provider.script = ["one", lambda request: "two" if change == "nothing else" else 404]
    model = fake_provider.model() if change == "code" else create_models(["groq/m"])
    serve(agent, model=model).run(id="r")
    with FakeProvider("leaked") as unrelated:
        monkeypatch.setenv("OUTLAST_BASE_URL", unrelated.url)
        if change in ("default", "code"):
            monkeypatch.setenv("OUTLAST_MODEL", "openai-chat/scripted")
        client = serve(agent, model=create_models(["ollama/m"]) if change == "option" else None)
        # The second message finds the run failed, unless the provider replied.
        for _ in range(2):
            client.request_json("runs/r/send", {"text": "more"})
            client.wait_until_idle("r")
        assert (len(fake_provider.requests), unrelated.requests) == (3, [])
