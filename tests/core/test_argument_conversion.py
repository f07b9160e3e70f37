"""Arguments reach a tool as the values that the model meant, or the call is refused."""

import enum
import functools
import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass, make_dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated, NotRequired, ReadOnly, Required, TypedDict, Unpack
from uuid import UUID

import jsonschema
import numpy
import pytest
from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

from outlast import Context, Tool, UsageError, tool
from outlast.core.json_schema import normalize_schema
from outlast.core.output_schema import OutputSchema
from outlast.core.tool import coerce_to_tool_result


def create_tool(annotation):
    def function(value): ...

    function.__annotations__["value"] = annotation
    return tool(function)


def convert_value(annotation, value):
    return create_tool(annotation).signature.convert_arguments({"value": value})["value"]


def create_schema_tool(properties, **keywords):
    schema = {"type": "object", "properties": properties} | keywords
    return Tool.from_schema("check", "", schema, lambda **arguments: arguments)


class Urgency(enum.Enum):
    HIGH = "high"


class Repair(BaseModel):
    model_config = ConfigDict(strict=True)
    urgency: Urgency
    due: date
    duration: timedelta
    id: UUID
    position: tuple[int, int]
    labels: set[str]
    price: Decimal
    count: int


class ValidatedRepair(Repair):
    @model_validator(mode="before")
    @classmethod
    def keep_input(cls, value):
        return value

    @field_validator("due", mode="wrap")
    @classmethod
    def delegate(cls, value, handler):
        return handler(value)


REPAIR = {
    "urgency": "high",
    "due": "2031-03-09",
    "duration": "PT1H",
    "id": str(UUID(int=7)),
    "position": [1, 2],
    "labels": ["roof"],
    "price": 19.99,
    "count": 3,
}


@pytest.mark.parametrize("model", [Repair, ValidatedRepair])
def test_strict_model_accepts_its_json_and_stays_strict(model):
    expected = dict(Repair.model_validate_json(json.dumps(REPAIR)))
    assert expected["price"] == Decimal("19.99")
    assert dict(convert_value(list[model], [REPAIR])[0]) == expected
    assert dict(OutputSchema(model).parse_answer(json.dumps(REPAIR | {"count": 3.0}))) == expected
    with pytest.raises(ValueError, match="value: count: Input should be a valid integer"):
        convert_value(model, REPAIR | {"count": "3"})


@dataclass
class Query:
    text: str = ""
    max_price: float = 0


class Booking(BaseModel):
    seats: int = 1
    day: date | None = None


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (datetime, 2027, "RFC3339"),
        (datetime | None, "20270109", "RFC3339"),
        (Booking, {"day": 0}, "day: expected a date"),
        (Booking, {"seats": True}, "seats: expected a number, got True"),
        (float, "NaN", "expected a number"),
        (list[Query], [{"max_price": "inf"}], "0.max_price: expected a number"),
        (Query, {"text": "tea", "maxPrice": 5}, "unknown field 'maxPrice'"),
        (Booking, {"booking": {"seats": 4}}, "unknown field 'booking'. The fields are: seats, day"),
    ],
)
def test_lossy_conversion_is_refused(annotation, value, message):
    with pytest.raises(ValueError, match=message):
        convert_value(annotation, value)


def test_model_may_accept_more_than_its_schema_shows():
    class Offer(BaseModel):
        model_config = ConfigDict(validate_by_name=True)
        max_price: int = Field(0, alias="maxPrice")
        count: int = 1

        @field_validator("count", mode="before")
        @classmethod
        def replace_null(cls, value):
            return 0 if value is None else value

    assert convert_value(Offer, {"max_price": 5, "count": None}) == Offer(maxPrice=5, count=0)
    assert convert_value(Query, {"text": "tea", "note": "", "max_price": None}) == Query("tea")


class Parcel[T](TypedDict, total=False):
    grams: Required[Annotated[int, "The weight."]]
    day: ReadOnly[date]
    contents: NotRequired[list[T]]


def test_unpacked_typed_dict_is_shown_and_converted():
    @tool(approval=lambda day: day is not None)
    def ship(country: str, **parcel: Unpack[Parcel[Urgency]]): ...

    parameters = ship.spec.parameters
    assert list(parameters["properties"]) == ["country", "grams", "day", "contents"]
    assert parameters["properties"]["grams"] == {"type": "integer", "description": "The weight."}
    assert parameters["required"] == ["country", "grams"]
    values = ship.signature.convert_arguments(
        {"country": "PT", "grams": "4", "day": None, "contents": ["high"]}
    )
    assert values == {"country": "PT", "grams": 4, "contents": [Urgency.HIGH]}
    assert ship.needs_approval(values, Context("run", "call")) is False
    with pytest.raises(ValueError, match="grams: missing; weight: no such parameter"):
        ship.signature.convert_arguments({"country": "PT", "weight": 4})
    bound = tool(functools.partial(ship.run, grams=1))
    assert "grams" not in bound.spec.parameters["properties"]


def test_typed_keywords_are_shown_and_converted():
    def schedule(**days: date): ...

    def forward(**options: sqlite3.Connection): ...

    def unpack(**options: Unpack[Query]): ...

    assert tool(schedule).spec.parameters["additionalProperties"]["format"] == "date"
    assert tool(schedule).signature.convert_arguments({"a": "2031-03-09"}) == {
        "a": date(2031, 3, 9)
    }
    assert tool(forward).signature.convert_arguments({"a": 1}) == {"a": 1}
    with pytest.raises(UsageError, match="Unpack requires a TypedDict"):
        _ = tool(unpack).spec


def create_mutual_models(count):
    names = [f"Node{index}" for index in range(count)]
    fields = {name.lower(): (f"list[{name}]", []) for name in names}
    models = {name: create_model(name, size=(int, 0), **fields) for name in names}
    models["Node0"].model_rebuild(_types_namespace=models)
    return models["Node0"], {"node1": [{"node0": [{"size": 1}]}]}


def create_diamond_models(count):
    model = create_model("Leaf", size=(int, 0))
    for index in range(count):
        model = create_model(f"Level{index}", left=(model | None, None), right=(model | None, None))
    return model, {"left": {"right": None}}


def create_union_diamond_models(count):
    members = int
    for index in range(count):
        first, second = (create_model(f"{name}{index}", child=(members, 0)) for name in "AB")
        members = first | second
    return first, {"child": {"type": f"B{count - 2}"}}


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    "create_models", [create_mutual_models, create_diamond_models, create_union_diamond_models]
)
@pytest.mark.parametrize("count", [3, 14])
def test_schema_size_is_proportional_to_pydantics(create_models, count):
    model, value = create_models(count)
    limit = 3 * len(json.dumps(model.model_json_schema()))
    for schema, instance in [
        (create_tool(model).spec.parameters, {"value": value}),
        (OutputSchema(model).spec.parameters, value),
    ]:
        for normalized_schema in (
            schema,
            normalize_schema(schema),
        ):  # a wire format normalizes it again
            assert len(json.dumps(normalized_schema)) < limit
            jsonschema.validate(instance, normalized_schema)
    assert isinstance(convert_value(model, value), model)


def test_parameters_may_have_different_classes_of_one_name():
    first = make_dataclass("Node", [("size", int)])
    second = make_dataclass("Node", [("label", str)])

    def link(source: list[first], target: list[second]): ...

    properties = tool(link).spec.parameters["properties"]
    assert [properties[name]["items"]["required"] for name in properties] == [["size"], ["label"]]


def test_any_local_reference_stays_resolvable():
    node = {"type": "object", "properties": {"size": {"$ref": "#/definitions/Size"}}}
    properties = {"a": node, "b": {"$ref": "#/properties/a"}, "child": {"$ref": "#"}}
    schema_tool = create_schema_tool(properties, definitions={"Size": {"type": "integer"}})
    jsonschema.validate({"child": {"child": {"b": {"size": 1}}}}, schema_tool.spec.parameters)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"child": {"child": {"b": {"size": "x"}}}}, schema_tool.spec.parameters)
    assert schema_tool.signature.convert_arguments({"child": {"b": {"size": "1"}}}) == {
        "child": {"b": {"size": 1}}
    }


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^[\p{L}\p{N} ]+$", "Küche 2", "a-b"),
        (r"^(?<year>\d{4})\u{2013}$", "2027\u2013", "27"),
        (r"^(?!admin)\w+$", "ana", "admin"),
        (r"^(?=\p{Lu})[^]+$", "Ana", None),
    ],
)
def test_javascript_pattern_is_supported(pattern, valid, invalid):
    labels = {"patternProperties": {pattern: {"type": "integer"}}, "additionalProperties": False}
    schema_tool = create_schema_tool(
        {"name": {"type": "string", "pattern": pattern}, "labels": labels}
    )
    arguments = {"name": valid, "labels": {valid: 1}}
    assert schema_tool.signature.convert_arguments(arguments) == arguments
    for refused in ({"name": invalid}, {"labels": {invalid: 1}}, {"labels": {valid: "x"}}):
        if invalid:
            with pytest.raises(ValueError, match=f"^{next(iter(refused))}"):
                schema_tool.signature.convert_arguments(refused)


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "integer"}, "2", 2),
        ({"type": "integer"}, "2.0", 2),
        ({"type": "integer"}, "12345678901234567890123", 12345678901234567890123),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": ["boolean", "null"]}, "false", False),
        ({"type": ["string", "number"]}, "2", "2"),
        ({"type": ["string", "null"]}, None, None),
        ({}, "2", "2"),
        ({"allOf": [{"type": "number"}, {"minimum": 1}]}, "2", 2),
        ({"oneOf": [{"type": "number"}, {"type": "array"}]}, "2", 2),
        (
            {"type": "array", "prefixItems": [{"type": "string"}, {"type": "number"}]},
            [1, "2"],
            ["1", 2],
        ),
        ({"type": "object", "additionalProperties": {"type": "number"}}, {"a": "2"}, {"a": 2}),
        (
            {"type": "array", "items": {"properties": {"a": {"type": "string"}}}},
            [{"a": None}],
            [{}],
        ),
    ],
)
def test_schema_tool_coerces_unambiguous_values(schema, value, expected):
    schema_tool = create_schema_tool(
        {"value": schema, "limit": {"type": "integer"}}, required=["value"]
    )
    assert repr(schema_tool.signature.convert_arguments({"value": value, "limit": None})) == repr(
        {"value": expected}
    )


@pytest.mark.parametrize("value", [None, "2.5", "007", "NaN", "true", "1,000", True])
def test_schema_tool_refuses_other_values(value):
    schema_tool = create_schema_tool({"value": {"type": "integer"}}, required=["value"])
    with pytest.raises(ValueError, match="is not of type 'integer'"):
        schema_tool.signature.convert_arguments({"value": value})


def test_result_keeps_column_names_and_times():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        rows = connection.execute("SELECT 1 AS id, 'tea' AS item").fetchall()
        assert coerce_to_tool_result(rows).text == '[{"id":1,"item":"tea"}]'
        row = connection.execute("SELECT 1 AS id, 2 AS id").fetchone()
        assert coerce_to_tool_result(row).text == '[["id",1],["id",2]]'
    times = numpy.array(["2027-01-02"], dtype="datetime64[ns]")
    assert coerce_to_tool_result(times).text == '["2027-01-02T00:00:00.000000000"]'
