"""The model names the member of a union, and its value is validated against that member alone."""

import enum
import json
import subprocess
import sys
from dataclasses import dataclass, make_dataclass
from datetime import date
from typing import Annotated, Literal, NamedTuple, TypedDict

import jsonschema
import msgspec
import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from outlast import UsageError, tool
from outlast.core.output_schema import OutputSchema
from tests.support.agents import (
    create_scripted_agent,
    create_tool_call,
    get_last_request,
    list_call_results,
    summarize_turns,
)


class Approved(BaseModel):
    model_config = ConfigDict(extra="forbid")
    reason: str


class Rejected(BaseModel):
    model_config = ConfigDict(extra="allow")
    reason: str


class Flight(BaseModel):
    model_config = ConfigDict(strict=True)
    number: str
    day: date


class NoFlight(BaseModel):
    pass


@dataclass
class Buy:
    type: str


@dataclass
class Sell:
    type: str


class Dated(TypedDict):
    day: date


class Undated(TypedDict):
    day: str


class Cat(BaseModel):
    species: Literal["cat"] = "cat"


class Dog(BaseModel):
    species: Literal["dog"] = "dog"


@dataclass
class Box[T]:
    item: T


class Billing:
    class Outcome(BaseModel):
        code: int


class Shipping:
    class Outcome(BaseModel):
        code: int


class Fruit(enum.Enum):
    ORANGE = "orange"


class Color(enum.Enum):
    ORANGE = "orange"


class Point(NamedTuple):
    x: int


class Size(NamedTuple):
    x: int


type Decision = Approved | Rejected


class Review(BaseModel):
    decisions: dict[str, Decision | None]

    @model_validator(mode="before")
    @classmethod
    def keep_input(cls, value):
        return value


class Add(BaseModel):
    operands: list[Add | Multiply | int]


class Multiply(BaseModel):
    operands: list[Add | Multiply | int]


class Trivia(BaseModel):
    answer: str


class Options(BaseModel):
    limit: int = 10


REJECTED = {"type": "Rejected", "reason": "late"}
FLIGHT = {"number": "AK1", "day": "2031-01-10"}
BAD_FLIGHT = {"number": "AK1", "day": "10 January"}
DAY = date(2031, 1, 10)
FirstTwin, SecondTwin = (make_dataclass("Twin", [("x", int)]) for _ in range(2))

TAGGED_CASES = [
    (Approved | Rejected, REJECTED, Rejected(reason="late")),
    (Rejected | Approved, {"type": "Approved", "reason": "ok"}, Approved(reason="ok")),
    (Decision | Flight | str | None, REJECTED, Rejected(reason="late")),
    (Decision | Flight | str | None, None, None),
    (Decision | Flight | str | None, "Rejected", "Rejected"),
    (Annotated[Decision, Field(description="Verdict")], REJECTED, Rejected(reason="late")),
    (list[Decision], [REJECTED], [Rejected(reason="late")]),
    (NoFlight | Flight, {"type": "Flight"} | FLIGHT, Flight(number="AK1", day=DAY)),
    (Flight | NoFlight, {"type": "NoFlight"}, NoFlight()),
    (Buy | Sell, {"kind": "Sell", "type": "bond"}, Sell("bond")),
    (Undated | Dated, {"type": "Dated", "day": "2031-01-10"}, {"day": DAY}),
    (Cat | Dog, {"species": "dog"}, Dog()),
    (Annotated[Cat | Dog, Field(discriminator="species")], {"species": "dog"}, Dog()),
    (Box[str] | Box[date], {"type": "Box[date]", "item": "2031-01-10"}, Box(DAY)),
    (
        Billing.Outcome | Shipping.Outcome,
        {"type": "Shipping.Outcome", "code": 1},
        Shipping.Outcome(code=1),
    ),
    (FirstTwin | SecondTwin, {"type": "Twin 2", "x": 1}, SecondTwin(1)),
    (
        list[Approved] | list[Rejected],
        {"type": "list[Rejected]", "value": [{"reason": "late"}]},
        [Rejected(reason="late")],
    ),
    (Flight | dict[str, str], {"type": "dict[string]", "value": FLIGHT}, FLIGHT),
    (Fruit | Color, {"type": "Color", "value": "orange"}, Color.ORANGE),
    (Point | Size, {"type": "Size", "value": [1]}, Size(1)),
    (
        Review,
        {"decisions": {"a": REJECTED, "b": None}},
        Review(decisions={"a": Rejected(reason="late"), "b": None}),
    ),
    (
        Add | Multiply,
        {"type": "Multiply", "operands": [2, {"type": "Multiply", "operands": [3]}]},
        Multiply(operands=[2, Multiply(operands=[3])]),
    ),
    (Trivia | str, {"answer": "Lima"}, Trivia(answer="Lima")),
]


def build_answer(output_type, value):
    arguments = value if output_type is Review else {"answer": value}
    return create_tool_call("final_answer", **arguments)


@pytest.mark.parametrize(("output_type", "value", "expected"), TAGGED_CASES)
def test_output_is_the_chosen_member(output_type, value, expected):
    answer = build_answer(output_type, value)
    agent = create_scripted_agent(answer, output_type=output_type)
    result = agent.run("go")
    jsonschema.validate(answer.arguments, get_last_request(agent).tools[0].parameters)
    reloaded = create_scripted_agent(output_type=output_type).run("go", id=result.id)
    for output in (
        result.output,
        reloaded.output,
        agent.output.parse_answer(json.dumps(answer.arguments)),
    ):
        assert (type(output), output) == (type(expected), expected)


@pytest.mark.parametrize(("annotation", "value", "expected"), TAGGED_CASES)
def test_tool_parameter_is_the_chosen_member(annotation, value, expected):
    def record(value): ...

    record.__annotations__["value"] = annotation
    jsonschema.validate({"value": value}, tool(record).spec.parameters)
    converted = tool(record).signature.convert_arguments({"value": value})["value"]
    assert (type(converted), converted) == (type(expected), expected)


@pytest.mark.parametrize(
    ("output_type", "value", "expected"),
    [
        (NoFlight | Flight, FLIGHT, Flight(number="AK1", day=DAY)),
        (NoFlight | Flight, FLIGHT | {"seat": "1A"}, Flight(number="AK1", day=DAY)),
        (Flight | NoFlight, {}, NoFlight()),
        (Box[int] | Box[str], {"item": "a"}, Box("a")),
        (list[Flight] | list[Buy], [{"type": "bond"}], [Buy("bond")]),
        (list[Flight] | list[Buy], [], []),
        (Flight | dict[str, int], {"a": 1}, {"a": 1}),
        (int | str, "3", "3"),
    ],
)
def test_untagged_value_is_accepted_if_unambiguous(output_type, value, expected):
    agent = create_scripted_agent(build_answer(output_type, value), output_type=output_type)
    assert agent.run("go").output == expected


@pytest.mark.parametrize(
    ("output_type", "value", "message"),
    [
        (Flight | NoFlight, BAD_FLIGHT, "Flight.day: Input should be a valid date"),
        (Flight | NoFlight, {"type": "Flight"}, "Flight.number: Field required"),
        (Flight | NoFlight, {"type": "Train"}, "set 'type' to one of 'Flight', 'NoFlight'"),
        (Flight | NoFlight, {"flight": FLIGHT}, "set 'type'"),
        (Dated | Undated, {"type": "Dated", "day": "soon"}, "Dated.day"),
        (Flight | dict[str, str], BAD_FLIGHT, "set 'type'"),
        (list[Flight] | list[NoFlight], [BAD_FLIGHT], "valid date"),
        (Approved | Rejected, {"reason": "late"}, "set 'type' to one of 'Approved', 'Rejected'"),
        (Cat | Dog, {}, "set 'species' to one of 'cat', 'dog'"),
        (Fruit | Color, "orange", "set 'type'"),
        (Fruit | Color, {"type": "Color"}, "requires the property 'value'"),
        (Options | None, {"limit": "many"}, "limit: Input should be a valid integer"),
        (Options | Cat, {"type": "Options", "fields": {"limit": 1}}, "unknown field 'fields'"),
    ],
)
def test_invalid_or_ambiguous_member_is_refused(output_type, value, message):
    for text in (json.dumps(value), json.dumps({"answer": value})):
        with pytest.raises(ValueError, match=message):
            OutputSchema(output_type).parse_answer(text)


def test_malformed_json_is_not_the_string_member():
    with pytest.raises(ValueError, match="not valid JSON"):
        OutputSchema(Flight | str).parse_answer('{"number": "AK1", ')
    assert OutputSchema(Flight | str).parse_answer("No flight {today}") == "No flight {today}"


def test_model_corrects_an_ambiguous_answer_and_argument(runtime):
    def record(decision: Decision) -> str:
        return type(decision).__name__

    script = [
        create_tool_call("record", decision={"reason": "late"}),
        create_tool_call("record", decision=json.dumps(REJECTED)),
        '{"reason": "late"}',
        f"```json\n{json.dumps(REJECTED)}\n```",
    ]
    agent = create_scripted_agent(*script, tools=[record], output_type=Decision)
    result = runtime.run(agent, "go")
    assert result.output == Rejected(reason="late")
    assert runtime.get(result.id).result().output == REJECTED
    refused, accepted = list_call_results(get_last_request(agent))
    assert (refused.outcome, accepted.text) == ("invalid", "Rejected")
    assert "set 'type'" in summarize_turns(get_last_request(agent))[-1]


def test_members_that_need_no_tag_keep_their_names():
    class Start(msgspec.Struct, tag=True): ...

    class Stop(msgspec.Struct, tag=True): ...

    discriminated = Annotated[Cat | Dog, Field(discriminator="species")]
    for output_type, name in [
        (Flight | str, "Flight"),
        (discriminated, "Dog"),
        (Start | Stop, "Stop"),
    ]:
        assert f"'title': '{name}'" in str(OutputSchema(output_type).spec.parameters)


def test_validator_may_replace_the_input_with_an_instance():
    class Case(BaseModel):
        decision: Decision

        @field_validator("decision", mode="before")
        @classmethod
        def parse_shorthand(cls, value):
            return Rejected(reason="no") if value == "no" else value

    assert OutputSchema(Case).parse_answer('{"decision": "no"}').decision == Rejected(reason="no")


def test_model_with_a_custom_init_gets_the_chosen_member():
    class Case(BaseModel):
        decision: Decision | None = Field(None, alias="verdict")
        reviews: list[Review] = []
        number: int

        def __init__(self, **fields):
            super().__init__(**fields | {"number": fields["number"] + 1})

    value = {"verdict": REJECTED, "reviews": [{"decisions": {"a": REJECTED}}], "number": 1}
    (case,) = OutputSchema(list[Case]).parse_answer(json.dumps([value]))
    assert case.decision == case.reviews[0].decisions["a"] == Rejected(reason="late")
    assert case.number == 2


def test_type_that_several_models_embed_is_tagged_in_each():
    @dataclass
    class Vote:
        decision: Approved | Rejected

    class Ballot(BaseModel):
        vote: Vote

    class Case(BaseModel):
        decision: Decision
        review: Review
        vote: Vote
        ballot: Ballot

    vote, review = {"decision": REJECTED}, {"decisions": {"a": REJECTED}}
    value = {"decision": REJECTED, "review": review, "vote": vote, "ballot": {"vote": vote}}
    case = OutputSchema(Case).parse_answer(json.dumps(value))
    decisions = case.review.decisions["a"], case.vote.decision, case.ballot.vote.decision
    assert [case.decision, *decisions] == [Rejected(reason="late")] * 4


def test_stored_untagged_answer_is_read_unless_ambiguous(runtime):
    def store_answer(value):
        return runtime.run(create_scripted_agent(json.dumps(value)), "go").id

    def load_output(run_id, output_type):
        return runtime.get(run_id, create_scripted_agent(output_type=output_type)).result().output

    assert load_output(store_answer(FLIGHT), NoFlight | Flight) == Flight(number="AK1", day=DAY)
    assert load_output(store_answer({"limit": True}), Options) == Options(limit=1)
    with pytest.raises(UsageError, match=r"runtime\.get\(id\)"):
        load_output(store_answer({"reason": "late"}), Decision)


def test_member_names_are_equal_when_a_script_is_run_and_imported(tmp_path):
    definition = "from dataclasses import dataclass\n@dataclass\nclass Outcome: code: int\n"
    (tmp_path / "billing.py").write_text(definition)
    (tmp_path / "shop.py").write_text(
        f"{definition}import billing\nfrom outlast.core.output_schema import OutputSchema\n"
        "output = OutputSchema(billing.Outcome | Outcome)\n"
        """assert output.parse_answer('{"type": "shop.Outcome", "code": 1}') == Outcome(1)\n"""
    )
    for arguments in (["shop.py"], ["-c", "import shop"]):
        subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
