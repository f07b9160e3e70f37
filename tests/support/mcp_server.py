"""An MCP server on the official SDK: over stdio, or `mcp_server.py TRANSPORT PORT`."""

import os
import sys
import threading
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

server = MCPServer("test", instructions="Add with care.", log_level="CRITICAL")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    if Path("crash-once").exists():
        Path("crash-once").unlink()
        os._exit(1)
    return a + b


@server.tool(name="about.process")
def about(context: str = "") -> dict:
    return {"pid": os.getpid(), "env": dict(os.environ), "argv": sys.argv[1:], "context": context}


@server.tool()
def callers_port(context: Context) -> int:
    return context.request_context.request.client.port


@server.tool()
def pay_and_crash() -> None:
    with Path("payments").open("a") as payments:
        payments.write("paid\n")
    os._exit(1)


@server.tool()
def refuse() -> None:
    raise ToolError("Not today.")


@server.tool()
def picture() -> Image:
    return Image(data=b"\x89PNG", format="png")


def repeat_text(count: int) -> str:
    return "a" * count


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def announce_tool(context: Context) -> None:
    server.add_tool(repeat_text)
    await context.notify_tools_changed()  # to subscribers
    await context.session.send_tool_list_changed()  # to clients of older protocol versions


if sys.argv[1:2] in (["streamable-http"], ["sse"]):
    server.run(sys.argv[1], port=int(sys.argv[2]))
else:
    server.run()
    if "stubborn" in sys.argv:
        threading.Event().wait(100)
