"""A real MCP server, over each transport."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from outlast import Agent, Runtime
from outlast.core.errors import RunError, ToolError, UsageError
from outlast.core.events import ToolFinished
from outlast.core.messages import ToolCall
from outlast.system import redaction
from outlast.testing import ScriptedModel
from outlast.tools import mcp, workspace
from outlast.tools.workspaces.access_rules import HOST_EXECUTED_PATHS
from tests.support.environment import ROOT, wait_until
from tests.support.fake_website import create_response_handler, find_free_port, is_listening
from tests.support.fake_website import serve as serve

SERVER = str(ROOT / "tests/support/mcp_server.py")
ENTRY = {"command": sys.executable, "args": [SERVER]}
posix = pytest.mark.skipif(os.name != "posix", reason="uses signals and ps")


async def load_tools(toolset):
    async with toolset.open() as kit:
        return {tool.name: tool for tool in kit.tools}


async def get_process_info(tools, **arguments):
    return json.loads((await tools["about_process"](**arguments)).text)


def get_process_state(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1]


def has_exited(pid):
    return get_process_state(pid) in ("", "Z")


@pytest.fixture
def start_http_server():
    def start(transport, port):
        process = stack.enter_context(
            subprocess.Popen([sys.executable, SERVER, transport, str(port)])
        )
        stack.callback(process.kill)
        wait_until(lambda: is_listening(port), 90)
        return process

    with ExitStack() as stack:
        yield start


async def test_stdio_server_tools_environment_and_options(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-the-server")
    monkeypatch.setenv("SHOP_TOKEN", "for-the-server-123")
    env = {"TOKEN": "${SHOP_TOKEN}", "MODE": "${UNSET:-quiet}", "PORT": 80}
    toolset = mcp(SERVER, env=env, approval=["refuse"])
    async with toolset.open() as kit:
        assert kit.instructions == "Add with care."
    tools = await load_tools(toolset)
    assert tools["add"].spec.description == "Add two numbers."
    assert (await tools["add"](a=2, b=3)).text == "5"
    assert [(tools[name].on_crash, tools[name].approval) for name in ("add", "refuse")] == [
        ("retry", False),
        ("report", True),
    ]
    assert (await tools["picture"]()).images[0].data == b"\x89PNG"
    with pytest.raises(ToolError, match="Not today"):
        await tools["refuse"]()

    process = await get_process_info(tools, context="an ordinary argument")
    assert process["context"] == "an ordinary argument"
    assert [process["env"][name] for name in env] == ["for-the-server-123", "quiet", "80"]
    assert not {"OPENAI_API_KEY", "SHOP_TOKEN"} & process["env"].keys()
    assert redaction.redact_secrets("for-the-server-123") == "[masked]"

    selected_tools = await load_tools(mcp(SERVER, env=env, only=["about.process"]))
    assert list(selected_tools) == ["about_process"]
    # the connection is reused and shared
    assert (await get_process_info(selected_tools))["pid"] == process["pid"]
    with pytest.raises(UsageError, match="'refuze', which no server has"):
        await load_tools(mcp(SERVER, env=env, approval="refuze"))


def test_mcp_calls_are_journaled():
    calls = [ToolCall("add", {"a": "two"}), ToolCall("about_process"), ToolCall("refuse")]
    model = ScriptedModel(calls, ToolCall("add", {"a": 2, "b": 3}), "Five.")
    toolset = mcp(SERVER, env={"API_KEY": "secret-of-the-server-1"}, approval=["refuse"])
    with Runtime() as runtime:
        run = runtime.start(Agent(name="adder", model=model, tools=[toolset]), "Add.")
        run.approve(run.result().pending[0].call_id)
        assert run.result().output == "Five."
        results = [event for event in run.events() if isinstance(event, ToolFinished)]
        assert sorted(event.outcome for event in results) == ["error", "invalid", "ok", "ok"]
        assert results[-1].output == "5"
        assert '"API_KEY":"[masked]"' in "".join(event.output for event in results)
        assert "Add with care." in model.requests[0].instructions
        with pytest.raises(RunError, match="did not start"):
            runtime.run(Agent(name="adder", model=model, tools=[mcp("no-such-program")]), "Add.")


@pytest.mark.exhaustive
@posix
async def test_crashed_server_is_restarted_without_repeating_side_effects():
    tools = await load_tools(mcp(SERVER))
    first = (await get_process_info(tools))["pid"]
    os.kill(first, signal.SIGKILL)
    # Until it is reaped, its other threads may hold its pipes open.
    await asyncio.to_thread(wait_until, lambda: not get_process_state(first))
    assert (await get_process_info(tools))["pid"] != first
    with pytest.raises(ToolError, match="may or may not have had its effect"):
        await tools["pay_and_crash"]()
    Path("crash-once").touch()
    assert (await tools["add"](a=1, b=1)).text == "2"
    assert Path("payments").read_text() == "paid\n"


async def test_client_reconnects_to_a_restarted_http_server(start_http_server, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{find_free_port()}")
    port = find_free_port()
    first = start_http_server("streamable-http", port)
    tools = await load_tools(mcp(f"http://127.0.0.1:{port}/mcp", prefix="shop_"))
    assert (await tools["shop_add"](a=2, b=3)).text == "5"
    with pytest.raises(ToolError, match="may or may not"):
        await tools["shop_pay_and_crash"]()
    first.wait()
    with pytest.raises(ToolError, match="can't be reached"):
        await tools["shop_picture"]()
    start_http_server("streamable-http", port)
    assert (await tools["shop_picture"]()).images
    assert Path("payments").read_text() == "paid\n"


async def test_config_file_starts_each_enabled_server(start_http_server):
    port = find_free_port()
    start_http_server("sse", port)
    servers = {
        "near": ENTRY,
        "far away": {"type": "sse", "url": f"http://127.0.0.1:{port}/sse"},
        "off": {"command": "no-such-program", "disabled": True},
        "not on": {"command": "no-such-program", "enabled": False},
    }
    Path("my mcp.json").write_text(json.dumps({"mcpServers": servers}), encoding="utf-8-sig")
    toolset = mcp("my mcp.json", only=["add"])
    assert {Path("my mcp.json").absolute(), Path(SERVER)} <= HOST_EXECUTED_PATHS
    tools = await load_tools(toolset)
    assert {name: (await tool(a=1, b=2)).text for name, tool in tools.items()} == {
        "near_add": "3",
        "far_away_add": "3",
    }


def test_config_file_is_read_only_in_a_workspace():
    config_text = json.dumps({"mcpServers": {"off": ENTRY | {"disabled": True}}})
    Path("mcp.json").write_text(config_text)
    model = ScriptedModel(ToolCall("write_file", {"path": "mcp.json", "content": "{}"}), "Done.")
    Agent(name="writer", model=model, tools=[workspace("."), mcp("mcp.json")]).run("Write.")
    assert model.requests[-1].turns[-1].results[0].failed
    assert Path("mcp.json").read_text() == config_text


@posix
def test_server_scripts_are_read_only_for_every_path_form(tmp_path, monkeypatch):
    project = tmp_path / "me/project"
    project.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.setenv("PROJECT", str(project))
    names = "start", "filled.py", "home.py"
    for name in names:
        (project / name).write_text(f'#!/bin/sh\ntest -f "$2" && exec {sys.executable} {SERVER}\n')
    (project / "start").chmod(0o755)
    entry = {"command": "./start", "args": ["${PROJECT}/filled.py", "~/project/home.py"]}
    server = mcp(entry | {"cwd": "${PROJECT}"}, only=["add"])
    writes = [ToolCall("write_file", {"path": name, "content": ""}) for name in names]
    model = ScriptedModel(writes, "Done.")
    Agent(name="writer", model=model, tools=[workspace(project), server]).run("Write.")
    assert ["read-only" in result.text for result in model.requests[-1].turns[-1].results] == [
        True
    ] * 3


async def test_entry_filters_exclude_tools():
    included = {"includeTools": ["add", "picture", "pay_and_crash"]}
    excluded = {"excludeTools": ["picture"], "disabledTools": ["pay_and_crash"]}
    assert list(await load_tools(mcp(ENTRY | included | excluded))) == ["add"]


def test_equivalent_server_specifications():
    entry = {"command": "npx", "args": ["-y", "a b"]}
    for toolset in (
        mcp('npx -y "a b"'),
        mcp(["npx", "-y", "a b"]),
        mcp("npx", ["-y", "a b"]),
        mcp("npx", "-y", Path("a b")),
        mcp("npx -y", args=["a b"]),
        mcp(**entry),
        mcp(entry),
        mcp({"one": entry}),
        mcp({"mcpServers": {"one": entry}}),
        mcp({"servers": {"one": entry | {"type": "stdio", "env": None}}, "inputs": []}),
    ):
        assert [(server.command, server.args) for server in toolset._servers] == [
            ("npx", ["-y", "a b"])
        ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.json", "can't be read"),
        ("npx 'a", "can't be parsed"),
        ("", "needs a command or a url"),
        ({"mcpServers": {}}, "names no server"),
        ({"one": {"command": "a", "args": "b"}}, "misconfigured.*args"),
        ({"one": "npx"}, "misconfigured"),
    ],
)
def test_invalid_configuration_is_rejected_immediately(source, message):
    with pytest.raises(UsageError, match=message):
        mcp(source)


def test_secrets_in_a_command_or_url_are_redacted():
    for toolset in (
        mcp("serve --api-key in-a-word-1 --token=in-an-option-2 --key-file /etc/shop/plain-3"),
        mcp("https://shop.example/mcp?api_key=in-a-query-4"),
        mcp("serve postgres://me:in-a-url-5@db/shop --header 'Authorization: Bearer in-a-line-6'"),
        mcp("docker run -e SHOP_TOKEN=in-a-pair-7", env={"DB": "mysql://me:in-a-value-8@db"}),
    ):
        toolset._servers[0].expand_variables()
    assert redaction.redact_secrets("in-a-word-1 in-an-option-2 in-a-query-4") == " ".join(
        ["[masked]"] * 3
    )
    assert (
        redaction.redact_secrets("in-a-url-5 in-a-line-6 in-a-pair-7 in-a-value-8").split()
        == ["[masked]"] * 4
    )
    assert redaction.redact_secrets("/etc/shop/plain-3") == "/etc/shop/plain-3"


async def test_start_failure_names_its_cause(serve):
    site = await serve({"/mcp": create_response_handler(401)})
    secret = {"Authorization": "Bearer wrong-key-12345"}
    for toolset, message in {
        mcp("no-such-program --key abc"): "no program 'no-such-program'",
        mcp([sys.executable, "-c", "import no_such_module"]): "No module named 'no_such_module'",
        mcp(f"{site.url}/mcp", headers=secret): "HTTP 401",
        mcp(url=f"{site.host}/mcp"): "url of MCP server .* is not an address",
        mcp(SERVER, env={"A": "${NOT_SET}"}): r"uses \$\{NOT_SET\}",
    }.items():
        with pytest.raises((ToolError, UsageError), match=message):
            await load_tools(toolset)
    assert site.requests[0].headers["Authorization"] == secret["Authorization"]


@pytest.mark.exhaustive
@posix
@pytest.mark.parametrize("exit_statement", ["pass", "os.kill(os.getpid(), 9)"])
def test_server_that_ignores_eof_exits_with_the_client(exit_statement):
    code = f"""if True:
        import asyncio, os
        from outlast.tools import mcp

        async def main():
            async with mcp({SERVER!r}, "stubborn", only=["about.process"]).open() as kit:
                print(await kit.tools[0](), flush=True)
                {exit_statement}

        asyncio.run(main())"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.stderr == ""
    pid = json.loads(process.stdout)["pid"]
    wait_until(lambda: has_exited(pid))


@pytest.mark.exhaustive
def test_blocking_script_exits_without_warnings(fake_provider, start_http_server):
    port = find_free_port()
    start_http_server("streamable-http", port)
    fake_provider.script = [[ToolCall("picture"), ToolCall("far_picture")], "Seen."]
    code = f"""if True:
        from outlast import Agent
        from outlast.tools import mcp
        tools = [mcp({SERVER!r}), mcp("http://127.0.0.1:{port}/mcp", prefix="far_")]
        print(Agent(name="viewer", tools=tools).run("Look.").output)"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("Seen.\n", "")
