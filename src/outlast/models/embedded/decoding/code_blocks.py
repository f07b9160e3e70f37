"""File content as a fenced block after its call: small models write poor code in JSON strings."""

from msgspec.structs import replace

from outlast.core.code_fences import format_code_block, format_opening_fence, select_fence
from outlast.core.messages import FINAL_ANSWER, Json, ToolCall, ToolSpec
from outlast.models.embedded.decoding.backend import Completion, CompletionBackend

CONTENT_PARAMETER = "content"
_MAX_NESTED_BLOCKS = 20


def takes_code_block(tool: ToolSpec) -> bool:
    fields = tool.parameters.get("properties", {})
    return (
        tool.name != FINAL_ANSWER
        and {"path", CONTENT_PARAMETER} <= set(tool.parameters.get("required", ())) & set(fields)
        and isinstance(fields[CONTENT_PARAMETER], dict)
        and fields[CONTENT_PARAMETER].get("type") == "string"
    )


def remove_content_parameter(tool: ToolSpec) -> ToolSpec:
    """Return `tool` without its `content` parameter, if it takes that as a code block."""
    if not takes_code_block(tool):
        return tool
    fields = {
        key: field
        for key, field in tool.parameters["properties"].items()
        if key != CONTENT_PARAMETER
    }
    required = [key for key in tool.parameters["required"] if key != CONTENT_PARAMETER]
    parameters = tool.parameters | {"properties": fields, "required": required}
    return ToolSpec(tool.name, f"{tool.description} Its code block follows.", parameters)


def split_content(call: ToolCall) -> tuple[ToolCall, str]:
    """Return `call` without its `content` argument, and that content as a fenced block."""
    arguments = dict(call.arguments)
    content = str(arguments.pop(CONTENT_PARAMETER, ""))
    block = format_code_block(str(arguments.get("path")), content)
    return replace(call, arguments=arguments), f"\n{block}"


def end_last_line(arguments: Json) -> Json:
    """Return `arguments` with a line ending after the content, which a delimiter has consumed."""
    content = arguments[CONTENT_PARAMETER]
    is_open_line = content and not content.endswith("\n")
    return arguments | {CONTENT_PARAMETER: f"{content}\n"} if is_open_line else arguments


async def generate_block(
    backend: CompletionBackend, prompt: str, path: str, options: Json, start: str = ""
) -> Completion:
    """Return the content of the code block for `path` after `prompt`. It begins with `start`."""
    fence = select_fence(path)
    closing_fence = f"\n{fence}\n"
    prompt += format_opening_fence(path, fence)
    block = start
    for _ in range(_MAX_NESTED_BLOCKS):
        completion = await backend.generate_text(
            prompt + block, options | {"stop": [closing_fence]}
        )
        block += completion.text
        if completion.is_truncated:
            break
        block += closing_fence
        if (content := _extract_content(block, fence)) is not None:
            return Completion(content)
    return Completion(block, is_truncated=True)


def _extract_content(block: str, fence: str) -> str | None:
    """Return `block` up to its closing fence, or None if it is still open."""
    lines: list[str] = []
    depth = 0
    for line in block.splitlines(keepends=True):
        if line.startswith(fence):
            depth += 1 if line.strip().strip("`") else -1
        if depth < 0:
            fence_count = sum(line.startswith("```") for line in lines)
            if fence_count % 2 and lines[-1] == "```\n":
                lines.pop()  # the model closed a long fence with a short one
            return "".join(lines)
        lines.append(line)
    return None
