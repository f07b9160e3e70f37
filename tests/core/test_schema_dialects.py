"""JSON Schemas from Zod, older drafts and JavaScript accept their valid values only."""

import jsonschema
import pytest

from outlast import Tool

ZOD_OPTIONAL_NUMBER = {"anyOf": [{"not": {}}, {"type": "number"}]}
DRAFT_4_POSITIVE = {"type": "number", "minimum": 0, "exclusiveMinimum": True}


def create_tool(value_schema):
    return Tool.from_schema("check", "", {"properties": {"value": value_schema}}, dict)


def validate_value(value_schema, value):
    return create_tool(value_schema).signature.convert_arguments({"value": value})


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (ZOD_OPTIONAL_NUMBER, None, {}),
        (ZOD_OPTIONAL_NUMBER, "2", {"value": 2}),
        ({"anyOf": [ZOD_OPTIONAL_NUMBER, {"type": "null"}]}, "2", {"value": 2}),
        ({"anyOf": [ZOD_OPTIONAL_NUMBER, {"type": "null"}]}, None, {"value": None}),
        ({"anyOf": [False, {"type": "string"}]}, 2, {"value": "2"}),
    ],
)
def test_unsatisfiable_option_does_not_prevent_coercion(schema, value, expected):
    assert validate_value(schema, value) == expected


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"items": [{"type": "number"}, {"const": "a"}]}, [1, "a", None], [1, "b"]),
        ({"items": [{"type": "number"}], "additionalItems": False}, [1], [1, 2]),
        ({"items": [{"const": 1}, {"$ref": "#/properties/value/items/0"}]}, [1, 1], [1, 2]),
        (DRAFT_4_POSITIVE, 0.5, 0),
        ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"items": [DRAFT_4_POSITIVE, {"exclusiveMaximum": 2}]}, [1, 1], [1, 2]),
    ],
)
def test_legacy_keywords_are_enforced_without_a_declared_dialect(schema, valid, invalid):
    jsonschema.Draft202012Validator.check_schema(create_tool(schema).spec.parameters)
    assert validate_value(schema, valid) == {"value": valid}
    with pytest.raises(ValueError, match=r"^value"):
        validate_value(schema, invalid)


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^(?:[\uD800-\uDBFF][\uDC00-\uDFFF]|[a-z])+$", "a😀", "A😀"),
        (r"^\uD83D\uDE00$", "😀", "😁"),
        (r"^[😀-😎]$", "😁", "a"),
        (r"^.$", "😀", "ab"),
        (r"^\W+$", "é", "e"),
        (r"^\W\s[\s]$", "é\xa0\xa0", "éab"),
        (r"^\w+$", "é", "-"),
        (r"^\p{Lu}\W$", "Éé", "Ée"),
        (r"^[^][a-z]+$", "Xab", "aB"),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^(?<year>\d{4})-\k<year>$", "2020-2020", "2020-2021"),
        (r"^(?!a)[\u{1F600}-\u{1F60E}]$", "😁", "b"),
    ],
)
def test_pattern_accepts_values_that_javascript_or_python_accepts(pattern, valid, invalid):
    schema = {"type": "string", "pattern": pattern}
    assert validate_value(schema, valid) == {"value": valid}
    with pytest.raises(ValueError, match="does not match"):
        validate_value(schema, invalid)
