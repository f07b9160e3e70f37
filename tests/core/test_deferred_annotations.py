"""Python evaluates an annotation only when it is read, so it may name what does not exist."""

from typing import TYPE_CHECKING, Annotated

import pytest

from outlast import Agent, Context, Tool, ToolCall, UsageError, check_answer, tool
from outlast.testing import ScriptedModel

if TYPE_CHECKING:
    from outlast import Verdict
    from outlast.core.messages import Json

type City = Annotated[str, "Its English name."]


def test_tools_rules_and_guardrails_accept_type_checking_only_annotations():
    def is_risky(arguments: Json) -> bool:
        return arguments["a"] > 10

    @tool(approval=is_risky)
    def double(a: int) -> Json:
        return {"twice": 2 * a}

    @check_answer
    def passes(answer: str) -> Verdict | None:
        return None

    model = ScriptedModel(ToolCall("double", {"a": 2}), lambda r: r.turns[-1].results[0].text)
    assert "4" in Agent("doubler", model, [double], guardrails=[passes]).run("Go").output


def test_schema_tool_receives_the_context():
    def run(rest: Json, context: Context) -> Json:
        return rest

    schema_tool = Tool.from_schema("run", "", {"type": "object", "properties": {"rest": {}}}, run)
    assert schema_tool.signature.context_parameter == "context"


def test_undefined_type_error_names_the_parameter():
    def store(rows: list[Json]) -> None: ...

    with pytest.raises(UsageError, match=r"Parameter 'rows' of tool 'store'.*'Json'"):
        Agent("storer", tools=[store])


def test_a_type_may_be_defined_after_its_tool():
    @tool
    def visit(city: City, stay: Stay) -> None: ...

    type Stay = list[int]
    assert visit.spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Its English name."},
        "stay": {"type": "array", "items": {"type": "integer"}},
    }
