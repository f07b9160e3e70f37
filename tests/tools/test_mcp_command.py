"""`outlast mcp`, tested with the official client."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

from outlast import Agent, AsyncRuntime
from outlast.core.messages import ToolCall
from tests.support.environment import wait_until

OUTLAST = [sys.executable, "-m", "outlast"]
AGENT = """
import asyncio
from pathlib import Path
from outlast import Agent, tool

@tool(approval=True)
def pay(amount: int):
    with open("payments", "a") as payments:
        payments.write(f"{amount}\\n")

@tool
async def wait():
    print("a tool may print", flush=True)
    Path("waiting").touch()
    await asyncio.sleep(100)

agent = Agent(name="clerk", description="Pays bills.", tools=[pay, wait])
"""


def create_client(*options):
    Path("clerk.py").write_text(AGENT)
    args = [*OUTLAST[1:], "mcp", *options]
    return Client(StdioServerParameters(command=sys.executable, args=args, env=dict(os.environ)))


async def call_agent(client, name="clerk", **arguments):
    result = await client.call_tool(name, arguments)
    return ("error: " if result.is_error else "") + "\n".join(part.text for part in result.content)


async def test_run_continues_after_approval_on_the_command_line(fake_provider):
    fake_provider.script = [ToolCall("pay", {"amount": 5}), "Paid.", "You are welcome.", 401]
    async with create_client("--agent", "clerk.py:agent") as client:
        [tool] = (await client.list_tools()).tools
        assert (tool.name, tool.description) == ("clerk", "Pays bills.")
        waiting_reply = await call_agent(client, prompt="Pay five.")
        assert 'pay({"amount": 5}) needs approval' in waiting_reply
        command = re.search(r"`outlast (approve \S+ \S+)`", waiting_reply)[1].split()
        run_id = command[1]
        assert await call_agent(client, prompt="", run_id=run_id) == waiting_reply
        assert not Path("payments").exists()

        await asyncio.to_thread(subprocess.run, [*OUTLAST, *command], check=True)
        assert (
            await call_agent(client, prompt="", run_id=run_id)
            == f"Paid.\nRun {run_id} status: completed."
        )
        assert Path("payments").read_text() == "5\n"
        assert (await call_agent(client, prompt="Thanks.", run_id=run_id)).startswith(
            "You are welcome."
        )
        failed_reply = await call_agent(client, prompt="More.", run_id=run_id)
        assert failed_reply.startswith(f"error: Run {run_id} status: failed.")

        fake_provider.script = ["Private."]
        await Agent(name="clerk").arun("A private chat.", id="mine")
        for arguments, message in [
            ({"prompt": "", "run_id": "mine"}, "not started over MCP"),
            ({"prompt": "", "run_id": "none"}, "no run 'none'"),
            ({"prompt": ""}, "message is empty"),
            ({}, "'prompt' is a required"),
            ({"name": "other"}, "no tool 'other'"),
        ]:
            assert re.match(f"error: .*{message}", await call_agent(client, **arguments))


async def test_cancelled_call_interrupts_its_run_which_can_resume(fake_provider):
    async def record_progress(progress, total, message):
        notifications.append(message)

    fake_provider.script, notifications = [ToolCall("wait"), "Done waiting."], []
    async with create_client("--agent", "clerk.py") as client, AsyncRuntime() as runtime:
        call = asyncio.create_task(
            client.call_tool("clerk", {"prompt": "Go"}, None, record_progress)
        )
        await asyncio.to_thread(wait_until, lambda: Path("waiting").exists() and notifications)
        call.cancel()
        run_id = re.match(r"run (\w+): ", notifications[0])[1]
        assert (await (await runtime.get(run_id)).result()).status == "interrupted"
        assert (await call_agent(client, prompt="", run_id=run_id)).startswith("Done waiting.")


async def test_the_assistant_is_the_default(fake_provider):
    fake_provider.script = ["Hello."]
    async with create_client() as client:
        assert (await call_agent(client, "assistant", prompt="Hi")).startswith("Hello.\n")
