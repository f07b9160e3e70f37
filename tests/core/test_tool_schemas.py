from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field

from outlast import Agent, Context, Tool, UsageError, tool
from outlast.core.messages import ToolSpec
from outlast.core.tool import coerce_to_tool_result

if TYPE_CHECKING:
    from sqlite3 import Connection


class Unit(enum.Enum):
    METRIC = "metric"
    IMPERIAL = "imperial"


@dataclass
class Point:
    x: float
    tags: list[str] = field(default_factory=list)


class Filter(TypedDict):
    title: str
    year: NotRequired[int]


class Order(BaseModel):
    item: str = Field(description="What to buy")
    count: int = Field(1, gt=0)
    where: Point | None = None


@dataclass
class Tree:
    children: list[Tree]


def create_tool(annotation):
    def function(value): ...

    function.__annotations__["value"] = annotation
    return tool(function, name="function")


@pytest.mark.parametrize(
    ("annotation", "json_value", "value", "invalid_value"),
    [
        (int, 3, 3, "three"),
        (float, 2, 2.0, []),
        (bool, True, True, "maybe"),
        (str | None, None, None, {}),
        (int | str, "x", "x", []),
        (Literal["a", "b"], "b", "b", "c"),
        (Unit, "metric", Unit.METRIC, "nautical"),
        (list[int], [1, 2], [1, 2], ["a"]),
        (tuple[int, str], [1, "a"], (1, "a"), [1]),
        (dict[str, Point], {"p": {"x": 1}}, {"p": Point(1.0)}, {"p": {}}),
        (Filter, {"title": "T"}, {"title": "T"}, {"year": 1}),
        (
            Order,
            {"item": "tea", "where": {"x": 1}},
            Order(item="tea", where=Point(1)),
            {"item": "tea", "count": 0},
        ),
        (list[Order | Point], [{"type": "Point", "x": 1}], [Point(1)], [{}]),
        (Tree, {"children": [{"children": []}]}, Tree([Tree([])]), {"children": [1]}),
        (date, "2027-01-02", date(2027, 1, 2), 1.5),
        (Path, "a/b", Path("a/b"), []),
        (Annotated[int, Field(ge=1)], 1, 1, 0),
    ],
)
def test_schema_and_validation_agree(annotation, json_value, value, invalid_value):
    tested_tool = create_tool(annotation)
    jsonschema.validate({"value": json_value}, tested_tool.spec.parameters)
    assert tested_tool.signature.convert_arguments({"value": json_value}) == {"value": value}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"value": invalid_value}, tested_tool.spec.parameters)
    with pytest.raises(ValueError, match=r"^value: "):
        tested_tool.signature.convert_arguments({"value": invalid_value})
    assert ("$ref" in str(tested_tool.spec.parameters)) == (annotation is Tree)


@pytest.mark.parametrize(
    ("annotation", "json_value", "value"),
    [
        (int, "3", 3),
        (str, 90210, "90210"),
        (str, "[1]", "[1]"),
        (list[int] | None, "[1, 2]", [1, 2]),
        (Point, {"x": 1, "tags": '["a"]'}, Point(1, ["a"])),
        (Order, '{"item": "tea"}', Order(item="tea")),
    ],
)
def test_unambiguous_type_errors_are_coerced(annotation, json_value, value):
    assert create_tool(annotation).signature.convert_arguments({"value": json_value}) == {
        "value": value
    }


@pytest.mark.parametrize(
    "docstring",
    [
        "Find a city.\n\nArgs:\n    name: Its name,\n        in English.\n\nReturns:\n    It.",
        "Find a city.\n\n:param name: Its name, in English.\n:return: The city.",
        "Find a city.\n\nParameters\n----------\nname : str\n    Its name, in English.\n",
    ],
)
def test_descriptions_come_from_the_docstring(docstring):
    def find(name: str): ...

    find.__doc__ = docstring
    spec = tool(find).spec
    assert spec.description == "Find a city."
    assert spec.parameters["properties"]["name"]["description"] == "Its name, in English."


def test_defaults_annotated_descriptions_and_context():
    @tool
    def find(
        title: Annotated[str, "A title"],
        context: Context,
        unit: Unit = Unit.METRIC,
        limit: int = Field(5, description="How many", le=10),
    ) -> Connection: ...

    assert find.spec.parameters == {
        "type": "object",
        "properties": {
            "title": {"type": "string", "description": "A title"},
            "unit": {"type": "string", "enum": ["imperial", "metric"], "default": "metric"},
            "limit": {"type": "integer", "description": "How many", "maximum": 10, "default": 5},
        },
        "required": ["title"],
    }
    assert find.signature.convert_arguments({"title": "T", "unit": None}) == {
        "title": "T",
        "limit": 5,
    }
    with pytest.raises(ValueError, match="context: no such parameter"):
        find.signature.convert_arguments({"title": "T", "context": {}})


def test_methods_closures_partials_and_local_types():
    @dataclass
    class Local:
        size: int

    class Shop:
        price = 2

        @tool(on_crash="retry")
        def total(self, order: Local) -> int:
            return self.price * order.size

        def plain(self, name: str, /, key: str = ""): ...

    shop = Shop()
    assert shop.total(Local(3)) == 6 and shop.total.on_crash == "retry"
    agent = Agent("agent", tools=[shop.total, functools.partial(shop.plain, key="fixed")])
    total, plain = agent.tools
    assert total.signature.convert_arguments({"order": {"size": 3}}) == {"order": Local(3)}
    assert (plain.spec.name, list(plain.spec.parameters["properties"])) == ("plain", ["name"])
    assert plain.signature.split_arguments({"name": "x"}) == (["x"], {})


async def test_decorated_function_stays_callable():
    @tool(name="renamed")
    async def double(number: int) -> int:
        """Twice."""
        return number * 2

    assert (await double(2), double.__name__, double.__doc__) == (4, "double", "Twice.")
    assert (double.name, double.description, double.spec.name) == ("renamed", "Twice.", "renamed")


def test_tool_class_supplies_default_name_and_description():
    class WordCounter(Tool):
        """Count words."""

        def __init__(self):
            self.total = 0

        def run(self, text: str) -> int: ...

    spec = WordCounter().spec
    assert (spec.name, spec.description) == ("word_counter", "Count words.")
    assert spec.parameters["required"] == ["text"]


def test_schema_tool_validates_its_arguments():
    schema = {
        "type": "object",
        "properties": {"title": {"$ref": "#/$defs/Title"}, "ids": {"type": "array"}},
        "required": ["title"],
        "$defs": {"Title": {"type": "string", "minLength": 2}},
    }
    tested_tool = Tool.from_schema("a.b", "Does it.", schema, lambda **arguments: arguments)
    assert tested_tool.spec.parameters["properties"]["title"] == {"type": "string", "minLength": 2}
    assert tested_tool.signature.convert_arguments({"title": "ok", "ids": "[1]"}) == {
        "title": "ok",
        "ids": [1],
    }
    assert tested_tool(title="ok") == {"title": "ok"}
    with pytest.raises(ValueError, match="title: 'x' is too short"):
        tested_tool.signature.convert_arguments({"title": "x"})


def test_overriding_options_preserves_schema_class_and_state():
    class Accumulator(Tool):
        """Add to the tally."""

        total = 0

        def run(self, amount: int) -> None:
            self.total += amount

    schema = {"type": "object", "properties": {"text": {"type": "string"}}}
    accumulator = Accumulator()
    for tested_tool in [
        accumulator,
        Tool.from_schema("say", "Say it.", schema, dict),
        Agent("a").as_tool(),
    ]:
        spec, tool_copy = tested_tool.spec, tool(tested_tool, name="other", approval=True)
        assert tool_copy.spec == ToolSpec("other", spec.description, spec.parameters)
        assert type(tool_copy) is type(tested_tool) and tool_copy.approval
        assert tested_tool.spec == spec and not tested_tool.approval
    tool(accumulator, retries=1)(amount=3)
    assert accumulator.total == 3


def needs_database(connection: Connection): ...


class Plain: ...


def needs_object(thing: Plain): ...


@pytest.mark.parametrize(
    ("create_definition", "message"),
    [
        (
            lambda: Agent("a", tools=[create_tool(int), create_tool(str)]),
            "two tools named 'function'",
        ),
        (lambda: Agent("a", tools=[lambda: 1]), "Invalid tool name '<lambda>'"),
        (lambda: Agent("a", tools=[needs_database]), "'connection' of tool 'needs_database'"),
        (lambda: Agent("a", tools=[needs_object]), "'thing' of tool 'needs_object'"),
        (lambda: Agent("a", tools=[tool(len, on_crash="ignore")]), "Use 'report', 'retry' or"),
        (lambda: Agent("a", tools=[Tool]), r"Pass an instance: `Tool\(\)`"),
        (lambda: Agent("a", tools=[Tool()]), "no `run` method"),
        (lambda: Agent("a", tools=["search"]), "tools must contain .* got 'search'"),
        (lambda: Agent("a", tools=[Agent("b")]), "as_tool"),
        (lambda: Agent("a", guardrails=[len]), "check_prompt"),
        (lambda: Agent("a", model="gpt/4"), "openai"),
        (lambda: Agent("a", output_type=Plain), "no JSON form"),
        (lambda: Agent("a", max_steps=0), "max_steps must be a number > 0, got 0"),
        (lambda: Agent(""), "name must be a non-empty str"),
        (lambda: tool(len, timeot=3), "no option 'timeot'"),
        (lambda: Tool.from_schema("a", "", {"type": "thing"}, len), "not a valid JSON Schema"),
    ],
)
def test_invalid_definition_raises_usage_error(create_definition, message):
    with pytest.raises(UsageError, match=message):
        create_definition()


def test_an_agent_is_immutable():
    tools = [create_tool(int)]
    agent = Agent("a", tools=tools)
    tools.clear()
    assert len(agent.tools) == 1
    for name in ("name", "anything"):
        with pytest.raises(AttributeError):
            setattr(agent, name, "b")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "null"),
        (True, "true"),
        (float("nan"), "nan"),
        (Decimal("1.10"), "1.10"),
        (date(2027, 1, 2), "2027-01-02"),
        (Unit.METRIC, "metric"),
        (Path("a"), "a"),
        (b"caf\xc3\xa9", "café"),
        ({1: datetime(2027, 1, 2, 3, 4), "é": None}, '{"1":"2027-01-02T03:04:00","é":null}'),
        ([Point(1.5), {"a": 1}.keys()], '[{"x":1.5,"tags":[]},["a"]]'),
        (Order(item="tea"), '{"item":"tea","count":1,"where":null}'),
        ({(1, 2): 3}, "{(1, 2): 3}"),
        ("", ""),
        (b"caf\xe9", "caf\\xe9"),
        ({"content": b"abc"}, '{"content":"abc"}'),
        ({1: "a", "1": "b"}, '{"1":"a","1":"b"}'),
        ({date(2027, 1, 2): 1, Unit.METRIC: 2}, '{"2027-01-02":1,"metric":2}'),
        (iter([1, {(1, 2): 3}]), "[1, {(1, 2): 3}]"),
    ],
)
def test_return_values_are_serialized_to_text(value, text):
    assert coerce_to_tool_result(value).text == text
