"""Replaying a recording whose JSON results have a space after each separator, as version 0.1's."""

from pathlib import Path

import pytest

from outlast import Runtime, tool
from outlast.testing import replay
from tests.support.agents import create_scripted_agent, create_tool_call


def create_agent(result):
    def get_order() -> object:
        return result

    return create_scripted_agent(create_tool_call("get_order"), "Done.", tools=[tool(get_order)])


def test_only_the_spaces_between_json_values_are_ignored():
    with Runtime() as runtime:
        runtime.run(create_agent('{"item": "tea, green", "counts": [1, 2]}'), "Go", id="r")
        (recording := Path("r.jsonl")).write_bytes(runtime.export("r"))
    order = {"item": "tea, green", "counts": [1, 2]}
    assert replay(create_agent(order), recording, run_tools=True).output == "Done."
    with pytest.raises(AssertionError, match="the result of get_order"):
        replay(create_agent(order | {"item": "tea,green"}), recording, run_tools=True)
