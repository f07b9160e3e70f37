"""The model names the member of a union of `RootModel` classes."""

import enum
import json
from dataclasses import dataclass

import jsonschema
import pytest
from pydantic import RootModel, model_validator

from outlast import Agent, ToolCall
from outlast.testing import ScriptedModel


class Color(enum.Enum):
    RED = "red"


@dataclass
class Item:
    name: str


def create_root_models(root_type):
    class Keep(RootModel[root_type]): ...

    class Delete(RootModel[root_type]): ...

    return Keep, Delete


def run_with_answers(output_type, *answers):
    """Return the output and the step count of a run whose model sends `answers` in order."""
    model = ScriptedModel(*(ToolCall("final_answer", {"answer": answer}) for answer in answers))
    output = Agent("agent", model, output_type=output_type).run("Decide").output
    schema = model.requests[0].tools[0].parameters
    jsonschema.validate({"answer": answers[-1]}, schema)
    assert "x-outlast" not in json.dumps(schema)
    return output, len(model.requests)


@pytest.mark.parametrize(
    ("root_type", "value"),
    [
        (list[str], ["a"]),
        (list[str], []),
        (dict[str, int], {"a": 1}),
        (dict[str, int], {}),
        (str, "a"),
        (int, 1),
        (float, 1.5),
        (bool, True),
        (str | None, None),
        (int | str, "a"),
        (Color, "red"),
        (list[Item], []),
    ],
)
def test_untagged_value_is_rejected_and_tag_selects_the_member(root_type, value):
    keep, delete = create_root_models(root_type)
    answer = {"type": "Delete", "value": value}
    assert run_with_answers(keep | delete, value, answer) == (delete(value), 2)


def test_tag_selects_a_root_model_of_a_record():
    keep, delete = create_root_models(Item)
    answers = {"name": "a"}, {"type": "Delete", "name": "a"}
    assert run_with_answers(keep | delete, *answers) == (delete(Item("a")), 2)


def test_tag_selects_a_list_of_root_models():
    keep, delete = create_root_models(str)
    answers = ["a"], {"type": "list[Delete]", "value": ["a"]}
    assert run_with_answers(list[keep] | list[delete], *answers) == ([delete("a")], 2)


def test_tag_distinguishes_a_validated_root_model_from_its_root_type():
    class Name(RootModel[str]):
        @model_validator(mode="after")
        def validate_name(self):
            return self

    assert run_with_answers(str | Name, "a", {"type": "Name", "value": "a"}) == (Name("a"), 2)


def test_members_of_different_json_types_need_no_tag():
    keep, _ = create_root_models(str)
    _, delete = create_root_models(list[str])
    assert run_with_answers(keep | delete | None, ["a"]) == (delete(["a"]), 1)
