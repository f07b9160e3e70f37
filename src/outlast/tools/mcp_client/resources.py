"""The tools through which a model lists and reads an MCP server's resources."""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
lazy import mcp_types as types

from outlast.core.messages import Json, ToolSpec
from outlast.core.text import truncate_to_line
from outlast.core.tool import ToolResult
from outlast.tools.mcp_client.results import convert_resources
lazy from outlast.tools.mcp_client.connection import ReconnectingClient

_MAX_DESCRIPTION_LENGTH = 300

type _Executor = Callable[
    [ReconnectingClient, Json], Awaitable[ToolResult]
]  # lazy: Link imports the SDK


class ResourceTool(Struct, frozen=True):
    spec: ToolSpec
    """Its description has the placeholder `{server}`."""
    execute: _Executor


async def _list_resources(client: ReconnectingClient, arguments: Json) -> ToolResult:
    cursor = arguments.get("cursor") or None
    page = await client.list_resources(cursor)
    templates = [] if cursor else await client.list_resource_templates()
    lines = [_format_entry(resource.uri, resource) for resource in page.resources]
    if templates:
        lines.append("URI templates (fill in each {variable}):")
        lines += [_format_entry(template.uri_template, template) for template in templates]
    if page.next_cursor:
        lines.append(f"For more resources, call again with the cursor: {page.next_cursor}")
    return ToolResult("\n".join(lines) or "The server lists no resources.")


def _format_entry(uri: str, entry: types.Resource | types.ResourceTemplate) -> str:
    description = truncate_to_line(entry.description or "", _MAX_DESCRIPTION_LENGTH)
    return " | ".join(filter(None, [uri, entry.title or entry.name, entry.mime_type, description]))


async def _read_resource(client: ReconnectingClient, arguments: Json) -> ToolResult:
    return convert_resources((await client.read_resource(arguments["uri"])).contents)


def _build_schema(name: str, description: str, **keywords: Any) -> Json:
    properties = {name: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, **keywords}


RESOURCE_TOOLS = (
    ResourceTool(
        ToolSpec(
            "list_resources",
            "List the resources (documents and data) of the MCP server '{server}', with URIs.",
            _build_schema("cursor", "From the previous page. Omit it for the first."),
        ),
        _list_resources,
    ),
    ResourceTool(
        ToolSpec(
            "read_resource",
            "Read a resource of the MCP server '{server}'.",
            _build_schema("uri", "From its list, a template or a tool's result.", required=["uri"]),
        ),
        _read_resource,
    ),
)
