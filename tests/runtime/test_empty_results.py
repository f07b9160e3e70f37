"""None reads "Done." only from a tool that never returns a value."""

import functools
from contextlib import nullcontext

import pytest
from mcp_types import CallToolResult

from outlast import Tool, tool
from outlast.tools.mcp_client.results import convert_tool_result
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
)


def find_annotated(key: str) -> str | None:
    return None


def find_unannotated(key):  # noqa: RET503
    if key == "known":
        return "value"


async def find_asynchronously(key):
    return {}.get(key)


def find_conditionally(key):
    return key == "known" or None


def read_empty_file(key) -> str:
    return ""


def save_annotated(key: str) -> None:
    return [].append(key)


async def save_unannotated(key):
    def build_row():
        return [key]

    with nullcontext():
        if not key:
            return
        build_row()


@functools.wraps(save_unannotated)
async def save_decorated(key):
    return await save_unannotated(key)


class Saver(Tool):
    def run(self, key):
        self.key = key


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (find_annotated, "null"),
        (find_unannotated, "null"),
        (find_asynchronously, "null"),
        (find_conditionally, "null"),
        (lambda key: {}.get(key), "null"),
        (read_empty_file, ""),
        (save_annotated, "Done."),
        (save_unannotated, "Done."),
        (save_decorated, "Done."),
        (functools.partial(save_unannotated), "Done."),
        (Saver(), "Done."),
    ],
)
def test_empty_result_text(runtime, function, expected):
    agent = create_scripted_agent(
        create_tool_call("act", key="missing"), "ok", tools=[tool(function, name="act")]
    )
    runtime.run(agent, "go")
    assert [result.text for result in list_call_results(get_last_request(agent))] == [expected]


@pytest.mark.parametrize("content", [[], [{"type": "text", "text": ""}]])
def test_empty_mcp_result_stays_empty(content):
    assert convert_tool_result(CallToolResult.model_validate({"content": content})).text == ""
