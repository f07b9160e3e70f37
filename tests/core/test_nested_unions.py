"""In a random graph of types with equal fields, each value becomes the member that it names."""

import random
from dataclasses import make_dataclass
from typing import Annotated, TypeAliasType

import jsonschema
import pytest
from msgspec import json
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, create_model

from outlast.core.output_schema import OutputSchema

UNION_WRAPPERS = [
    lambda union, name: union,
    lambda union, name: union | str,
    lambda union, name: Annotated[union, BeforeValidator(lambda value: value)],
    lambda union, name: TypeAliasType(name, union),
    lambda union, name: TypeAliasType(name, union) | None,
    lambda union, name: Annotated[TypeAliasType(name, union), Field(description="A union")],
    lambda union, name: Annotated[TypeAliasType(name, union), AfterValidator(lambda value: value)],
]


def build_record(generator, name, samples):
    """Return a sample: a type, a JSON value, and the instance that the value stands for."""
    left, right = generator.choice(samples), generator.choice(samples)
    if generator.random() < 0.5:
        record = create_model(name, left=(left[0], ...), right=(right[0], ...))
    else:
        record = make_dataclass(name, [("left", left[0]), ("right", right[0])])
    construct = record.model_construct if issubclass(record, BaseModel) else record
    return record, {"left": left[1], "right": right[1]}, construct(left=left[2], right=right[2])


@pytest.mark.parametrize("seed", range(25))
def test_value_becomes_the_named_member(seed):
    generator = random.Random(seed)
    samples = [(int, 1, 1)]
    records = [build_record(generator, "First", samples)]
    for index in range(7):
        records.append(build_record(generator, f"Record{index}", samples))
        members = generator.sample(records, 2)
        union = generator.choice(UNION_WRAPPERS)(members[0][0] | members[1][0], f"Union{index}")
        record, value, instance = generator.choice(members)
        value = {"type": record.__name__} | value
        samples += [records[-1], (union, value, instance), (list[union], [value], [instance])]
    annotations, values, instances = zip(*samples, strict=True)
    output = OutputSchema(tuple[*annotations[::-1]])
    jsonschema.Draft202012Validator(output.spec.parameters).validate({"answer": [*values[::-1]]})
    assert repr(output.parse_answer(json.encode(values[::-1]).decode())) == repr(instances[::-1])
