"""The smaller set of tool definitions that an embedded model gets."""

from outlast.core.messages import ToolSpec
from outlast.core.tool import Tool
from outlast.core.toolset import Scope
from outlast.models.model import is_embedded_spec


def has_embedded_model(scope: Scope) -> bool:
    """Return True if the primary model or a fallback is embedded. All get the same request."""
    return any(map(is_embedded_spec, scope.model_specs))


def simplify_tool(tool: Tool, description: str, *hidden_parameters: str) -> None:
    """Change what the model sees of `tool`. A call from an earlier model stays valid."""
    parameters = tool.spec.parameters
    properties = {
        name: schema
        for name, schema in parameters["properties"].items()
        if name not in hidden_parameters
    }
    tool.spec = ToolSpec(tool.spec.name, description, parameters | {"properties": properties})
