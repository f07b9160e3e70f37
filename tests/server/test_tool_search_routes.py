"""A served agent whose MCP server and workspace are inside `tool_search`."""

from outlast import Agent, ToolCall
from outlast.tools import mcp, tool_search, workspace
from tests.support.environment import ROOT, wait_until
from tests.support.fake_provider import list_tool_results


def test_the_routes_show_the_real_call_and_the_body_that_was_sent(serve, fake_provider):
    fake_provider.script = [
        ToolCall("search_tools", {"query": "add two numbers"}),
        ToolCall("call_tool", {"name": "add", "arguments": {"a": 2, "b": 3}}),
        "5",
    ]
    tools = tool_search([mcp(str(ROOT / "tests/support/mcp_server.py")), workspace()])
    client = serve(Agent("a", tools=[tools]))
    client.run(id="r")
    wait_until(lambda: client.wait_until_idle("r")["status"] == "completed", timeout_seconds=200)
    definitions, result = list_tool_results(fake_provider.requests[-1])
    assert definitions.startswith('{"name":"add"') and result == "5"
    for step, sent_body in enumerate(fake_provider.requests, 1):
        assert client.request_json("runs/r/request", step=step)["body"] == sent_body
    events = client.request_json("runs/r/history")["events"]
    started_names = [event["name"] for event in events if event["type"] == "tool_started"]
    assert started_names == ["search_tools", "add"]
    assert client.request_json("config")["agents"][0]["has_workspace"]
