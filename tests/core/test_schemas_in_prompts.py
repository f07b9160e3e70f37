"""Unions and shared definitions, for models that read their tools in a text prompt."""

import json

import pytest

from outlast import Agent
from outlast.core.messages import Request, UserTurn
from outlast.core.output_schema import OutputSchema
from outlast.models.embedded.decoding.grammar import build_value_grammar
from outlast.models.embedded.decoding.prompt import build_request_chat
from outlast.models.embedded.decoding.syntax import JSON_LIST
from outlast.models.react.model import ReAct
from outlast.testing import ScriptedModel
from tests.core.test_argument_conversion import create_mutual_models
from tests.runtime.test_union_output import REJECTED, Add, Decision, Multiply, Rejected

ACTION = {"function_name": "final_answer", "function_parms": {"answer": REJECTED}}


@pytest.mark.parametrize(
    ("protocol", "reply"),
    [
        ("react", f"Action: {json.dumps(ACTION)}\nPAUSE"),
        ("react-line", f"Action: final_answer: {json.dumps(REJECTED)}\nPAUSE"),
        ("react-line", f"Answer: {json.dumps(REJECTED)}"),
    ],
)
def test_react_model_chooses_a_member(protocol, reply):
    agent = Agent("reviewer", ReAct(ScriptedModel(reply), protocol), output_type=Decision | str)
    assert agent.run("Decide").output == Rejected(reason="late")


def test_react_line_prompt_defines_its_references():
    model = ScriptedModel('Answer: {"type": "Add", "operands": []}')
    Agent("parser", ReAct(model, "react-line"), output_type=Add | Multiply).run("Parse")
    assert '"$defs": {"Add.tagged"' in model.requests[0].instructions


def test_embedded_prompt_and_grammar_define_each_model_once():
    model, _ = create_mutual_models(12)
    spec = OutputSchema(model).spec
    request = Request([UserTurn("Go")], tools=[spec])
    prompt = build_request_chat(request, JSON_LIST, "")["messages"][-1]["content"]
    assert prompt.count("\n  Node7 = {size?: integer, node0?: [Node0]") == 1
    assert len(build_value_grammar(spec.parameters, [])) < 3 * len(
        json.dumps(model.model_json_schema())
    )
