"""Built-in tools. Each is imported on first use, so using one does not load the others."""

lazy from outlast.tools.agent_skills.toolset import skills
lazy from outlast.tools.calculator import calculate
lazy from outlast.tools.deferred_search import tool_search
lazy from outlast.tools.extraction import page_markdown
lazy from outlast.tools.long_term_memory import memory
lazy from outlast.tools.loop_detection import stop_repeats
lazy from outlast.tools.mcp_client.toolset import mcp
lazy from outlast.tools.programs.toolset import code_mode
lazy from outlast.tools.reference.datasette import datasette
lazy from outlast.tools.reference.stocks import stock_price
lazy from outlast.tools.reference.weather import weather
lazy from outlast.tools.reference.wikipedia import wikipedia
lazy from outlast.tools.web.read_page import read_page
lazy from outlast.tools.web.response_time import response_time
lazy from outlast.tools.web.search import search
lazy from outlast.tools.workspaces.toolset import workspace

__all__ = [
    "calculate",
    "code_mode",
    "datasette",
    "mcp",
    "memory",
    "page_markdown",
    "read_page",
    "response_time",
    "search",
    "skills",
    "stock_price",
    "stop_repeats",
    "tool_search",
    "weather",
    "wikipedia",
    "workspace",
]
