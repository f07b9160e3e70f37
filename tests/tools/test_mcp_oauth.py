"""`outlast mcp login` and `logout`, and runs that use the stored tokens."""

import asyncio
import os
import re
import shlex

import pytest

from outlast.core.errors import RunError, ToolError
from outlast.system import redaction
from outlast.tools import mcp
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)
from tests.support.environment import require_executable
from tests.support.fake_website import find_free_port
from tests.support.fake_website import serve as serve
from tests.support.oauth_server import OAuthServer
from tests.support.processes import run_cli, run_python
from tests.tools.test_mcp import load_tools


@pytest.fixture
async def server(serve, monkeypatch):
    monkeypatch.setenv("BROWSER", f"{require_executable('curl')} --silent --location %s")
    server = OAuthServer()
    server.origin = (await serve(server.pages)).url
    return server


async def run_cli_async(*arguments, **options):
    return (await asyncio.to_thread(run_cli, *arguments, **options)).stderr


async def run_suggested_command(error):
    [command] = re.findall(r"`(outlast mcp login .*?)`", str(error))
    assert "Signed in" in await run_cli_async(*shlex.split(command)[1:])


async def test_sign_in_refresh_step_up_and_sign_out(server, home):
    agent = create_scripted_agent(create_tool_call("echo_token"), "Done.", tools=[mcp(server.url)])
    with pytest.raises(RunError, match="needs a sign-in") as raised:
        await agent.arun("Go.", id="first")
    assert not (home / "mcp").exists()
    await run_suggested_command(raised.value)
    if os.name == "posix":
        paths = [home / "mcp", *(home / "mcp").iterdir()]
        assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o600]
    assert (await agent.arun("Go.", id="first")).output == "Done."
    assert list_call_results(get_last_request(agent))[0].text == "Token: [masked]"

    echo_token = (await load_tools(mcp(server.url)))["echo_token"]
    server.access_tokens.clear()
    await echo_token()
    assert (server.refresh_count, server.call_count) == (1, 2)
    new_tokens = [*server.access_tokens, *server.refresh_tokens]
    assert [redaction.redact_secrets(token) for token in new_tokens] == ["[masked]"] * 2

    server.required_scope = "write"
    with pytest.raises(ToolError, match="more scopes") as raised:
        await echo_token()
    await run_suggested_command(raised.value)
    await echo_token()
    assert [*server.access_tokens.values()][-1] == "read write"

    assert "Signed out" in await run_cli_async("mcp", "logout", server.url)
    assert server.access_tokens == {}
    with pytest.raises(ToolError, match="needs a sign-in"):
        await echo_token()


@pytest.mark.exhaustive
async def test_processes_share_one_refresh_of_an_expired_token(server):
    server.expires_in = 1
    await run_cli_async("mcp", "login", server.url)
    server.expires_in, server.refresh_delay_seconds = 3600, 1
    await asyncio.sleep(1)
    code = f"""if True:
        import asyncio, os, time
        from outlast.tools import mcp
        import outlast.tools.mcp_client.connection

        async def main():
            async with mcp({server.url!r}).open() as kit:
                print(await kit.tools[0]())

        open(str(os.getpid()), "w").close()
        while len(os.listdir()) < 2:  # a barrier, so that both find the token expired
            time.sleep(0.01)
        asyncio.run(main())"""
    first, second = await asyncio.gather(
        *(asyncio.to_thread(run_python, "-c", code) for _ in range(2))
    )
    assert first.stdout == second.stdout == f"Token: {[*server.access_tokens][-1]}\n"
    assert server.refresh_count == 1

    server.access_tokens.clear()
    server.refresh_tokens.clear()
    with pytest.raises(ToolError, match=f"new sign-in.*outlast mcp login {server.url}"):
        await load_tools(mcp(server.url))


@pytest.mark.exhaustive
async def test_a_pre_registered_client(server):
    server.has_registration = False
    server.client_secrets["my-app"] = "client-secret-12345"
    assert "--client-id ID" in await run_cli_async("mcp", "login", server.url, code=2)
    options = [
        "--client-id=my-app",
        "--client-secret-env=APP_SECRET",
        f"--redirect-uri=http://127.0.0.1:{find_free_port()}/callback",
    ]
    await run_cli_async(
        "mcp", "login", server.url, *options, env={"APP_SECRET": "client-secret-12345"}
    )
    server.access_tokens.clear()
    assert list(await load_tools(mcp(server.url))) == ["echo_token"]
    assert server.refresh_count == 1


@pytest.mark.exhaustive
async def test_a_denied_sign_in_stores_no_tokens(server):
    server.denies_access = True
    assert "access_denied" in await run_cli_async("mcp", "login", server.url, code=1)
    assert "No tokens are stored" in await run_cli_async("mcp", "logout", server.url)


async def test_an_authorization_header_is_sent_unchanged(server):
    server.access_tokens["static-token-12345"] = "read"
    toolset = mcp(server.url, headers={"authorization": "Bearer static-token-12345"})
    assert (await (await load_tools(toolset))["echo_token"]()).text == "Token: static-token-12345"
