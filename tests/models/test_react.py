import asyncio
import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outlast.core.events import ReasoningDelta, Retrying, TextDelta
from outlast.core.messages import (
    CallResult,
    Image,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    ToolSpec,
    Usage,
    UserTurn,
)
from outlast.core.model import LanguageModel
from outlast.models.react.model import ReAct
from outlast.models.react.parser import parse_reply
from outlast.testing import ScriptedModel
from tests.models.samples import HYPOTHESIS_SETTINGS, join_deltas
from tests.support.environment import ROOT, find_external_dataset

MORE_EXAMPLES = settings(HYPOTHESIS_SETTINGS, max_examples=150)


def build_tool_spec(name, required=(), optional=()):
    properties = {key: {"type": "string"} for key in (*required, *optional)}
    schema = {"type": "object", "properties": properties, "required": list(required)}
    return ToolSpec(name, f"The {name} tool.", schema)


SPECS = [
    build_tool_spec("now"),
    build_tool_spec("wiki", ["query"], ["language"]),
    build_tool_spec("calc", ["expression"]),
    build_tool_spec("save", ["path", "content"]),
]
TOOLS = {tool.name: tool for tool in SPECS}
FRANCE = [("wiki", {"query": "France"})]
WIKI = '{"function_name": "wiki", "function_parms": {"query": "France"}}'


class StreamingModel(LanguageModel):
    """A model that streams a fixed text in chunks of `step` characters."""

    spec = "writer"

    def __init__(self, text="", step=1, initial_events=()):
        self.text, self.step, self.initial_events = text, step, initial_events

    async def complete(self, request, emit=None):
        self.request = request
        chunks = [self.text[i : i + self.step] for i in range(0, len(self.text), self.step)]
        for event in [*self.initial_events, *map(TextDelta, chunks)] if emit else ():
            emit(event)
        return Reply(self.text, usage=Usage(3, 4), model=self.spec, opaque={"raw": self.text})


def parse_calls(text, **options):
    calls = parse_reply(text, TOOLS, **options).calls
    return [(call.name, call.arguments if call.unreadable is None else None) for call in calls]


@pytest.mark.parametrize(
    "text",
    [
        f"Thought: look it up\nAction: {WIKI}\nPAUSE",
        f"Thought: look it up\r\nAction:\r\n\r\n{WIKI}\r\n\r\nPAUSE\r\n",
        f"Action:\n```json\n{WIKI}\n```",
        f"```\nThought: hm\nAction: {WIKI}\n```",
        f"**Thought:** hm\n**Action:** `{WIKI}`",
        f"Thought: I will look. Action: {WIKI} PAUSE",
        f"Action: I will call this:\n{WIKI}",
        f"Action 1: [{WIKI}]\nNow I wait.",
        f"Final Answer: {WIKI}",
        f"<tool_call>[{WIKI}]</tool_call>",
        WIKI,
        'Action: {"name": "wiki", "arguments": {"query": "France"}}',
        'Action: {"name": "wiki", "arguments": "{\\"query\\": \\"France\\"}"}',
        "Action: {'name': 'wiki', 'arguments': {'query': 'France',}}",
        "Action: wiki: France\nPAUSE",
        "action: wiki: France PAUSE",
        'Action: wiki: "France"',
        "Action: wiki: France\nLet me see what it says.",
        "Action: wiki[France]",
        'Action: wiki(query="France")',
        'Action: wiki: {"query": "France"}',
        "Action: wiki\nAction Input: France",
        "```\nAction: wiki: France\n```",
        "Action: wiki: France\nPAUSE\nObservation: made up\nAction: calc: 1\nAnswer: no",
        f"Action: {WIKI}\nPAUSE\n\nAction_Response: made up\n\nAnswer: no",
        f"Action: {WIKI}\nAnswer: no",
    ],
)
def test_action_syntax_variants_are_parsed(text):
    assert parse_calls(text) == FRANCE
    assert parse_reply(text, TOOLS).text == ""


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("now", ("now", {})),
        ("now: none", ("now", {})),
        ("now()", ("now", {})),
        ('{"function_name": "now", "function_parms": null}', ("now", {})),
        ("calc: (1 + 2) * (3 + 4)", ("calc", {"expression": "(1 + 2) * (3 + 4)"})),
        ("calc: 1,000", ("calc", {"expression": "1,000"})),
        ("calc: 1 +\n2\nPAUSE", ("calc", {"expression": "1 +\n2"})),
        ("wiki: Paris, Texas: a film", ("wiki", {"query": "Paris, Texas: a film"})),
        ('wiki: "New York" "Times"', ("wiki", {"query": '"New York" "Times"'})),
        ("wiki: 'a' 'b'", ("wiki", {"query": "'a' 'b'"})),
        ('{"name": "calc", "arguments": {"expression": NaN}}', ("calc", None)),
        ('{"name": "calc", "arguments": "{\\"expression\\": NaN}"}', ("calc", None)),
        ('save("a", 1e999)', ("save", None)),
        ("save: a.txt, hello", ("save", {"path": "a.txt", "content": "hello"})),
        ('save("a", content="b. Answer: c")', ("save", {"path": "a", "content": "b. Answer: c"})),
        ('save: {"path": "a",\n"content": "b\nc"}', ("save", {"path": "a", "content": "b\nc"})),
        ("save: just one", ("save", None)),
        ('wiki: {"query": "Fra', ("wiki", None)),
        ('{"name": "wiki", "arguments": {"query": $2}}', ("wiki", None)),
        ('{"name": "wiki", "arguments": [1]}', ("wiki", None)),
        ("???", ("action", None)),
        ("teleport: Mars", ("teleport", {})),
    ],
)
def test_action_inputs_are_parsed(action, expected):
    assert parse_calls(f"Action: {action}") == [expected]


def test_multiple_actions_are_parsed():
    text = f"Action: {WIKI}\n{WIKI}\nPAUSE\nThought: also\nAction: now\nPAUSE"
    assert parse_calls(text) == [*FRANCE, *FRANCE, ("now", {})]


def test_a_line_that_was_truncated_never_runs():
    assert parse_calls("Action: now\nAction: wiki: Fra", is_truncated=True) == [
        ("now", {}),
        ("wiki", None),
    ]


@pytest.mark.parametrize("finish", ["length", "refused"])
async def test_a_limit_or_a_filter_may_have_truncated_the_line(finish):
    model = ReAct(ScriptedModel(Reply("Action: wiki: Fra", finish=finish)), "react-line")
    [call] = (await model.complete(Request([UserTurn("?")], tools=SPECS))).tool_calls
    assert call.unreadable == "Fra"


@pytest.mark.parametrize("label", ["", "Action: "])
def test_a_label_inside_a_calls_text_is_not_parsed(label):
    arguments = {"path": "quiz", "content": "Two and two? Answer: four"}
    text = label + json.dumps({"name": "save", "arguments": arguments})
    assert parse_calls(text) == [("save", arguments)]


ANSWERS = [
    ("Thought: easy\nAnswer: Paris", "Paris"),
    ("Thought: It is easy. Final Answer: Paris", "Paris"),
    ("Thought: easy\nAction: None\n**Answer:** Paris", "Paris"),
    ("Well, now.\nAnswer: **Paris**", "**Paris**"),
    ("Paris.", "Paris."),
    ("```\nThought: easy\nAnswer: Paris\n```", "Paris"),
    ("Answer: Paris\n\nThought: again\nAnswer: Paris", "Paris"),
    ("Answer: Notes\nAction: call Bo\nObservation: ok", "Notes\nAction: call Bo\nObservation: ok"),
    ("Answer: So:\n```\nThought: x\n```\nDone", "So:\n```\nThought: x\n```\nDone"),
    ('Answer: {"name": "Bo", "age": 3}', '{"name": "Bo", "age": 3}'),
    ("Thought: hm\nObservation: made up\nAnswer: no", ""),
    ("Long. " * 50 + "\nAnswer: Paris", "Long. " * 49 + "Long.\n\nParis"),
    (f"Thought: look\nAction: {WIKI}\nPAUSE\nObservation: made up\nAnswer: no", ""),
    (f"Final Answer: {WIKI}", ""),
    (WIKI.replace("France", "Where? Answer: here"), ""),
]


@pytest.mark.parametrize("step", [1, 3, 1000])
@pytest.mark.parametrize(("text", "answer"), ANSWERS)
async def test_listeners_and_the_reply_get_the_answer_alone(text, answer, step):
    events = []
    model = ReAct(StreamingModel(text, step), "react")
    reply = await model.complete(Request([UserTurn("?")], tools=SPECS), events.append)
    assert reply.text == join_deltas(events, TextDelta) == answer
    assert reply.reasoning == join_deltas(events, ReasoningDelta)
    assert (reply.usage, reply.model, reply.opaque) == (Usage(3, 4), "writer", None)


async def test_the_answer_streams_and_starts_again_after_a_retry():
    events = []
    failed = [TextDelta("Answer: Lyon is"), Retrying("cut", 1, 0)]
    model = ReAct(StreamingModel("Answer: Paris it is", initial_events=failed), "react")
    await model.complete(Request([UserTurn("?")], tools=SPECS), events.append)
    assert events[:2] == [TextDelta("Lyon is"), failed[1]]
    assert len(events) > 6
    assert join_deltas(events[2:], TextDelta) == "Paris it is"


def test_repeating_a_real_observation_is_not_a_hallucination():
    assert (
        parse_reply("Observation: 4\nAnswer: It is 4.", TOOLS, follows_result=True).text
        == "It is 4."
    )


@pytest.mark.parametrize(
    "text", ["Question: 1 + 1\nAnswer: 2", "Action: call Bo", "Observation: it is late"]
)
async def test_without_tools_text_passes_as_it_is(text):
    inner = StreamingModel(text)
    reply = await ReAct(inner, "react").complete(Request([UserTurn("A quiz")], "Be brief."))
    assert (reply.text, inner.request.instructions) == (inner.text, "Be brief.")


async def test_no_call_where_none_is_allowed():
    request = Request([UserTurn("?")], tools=SPECS, may_call=False)
    assert not (
        await ReAct(StreamingModel("Action: now"), "react-line").complete(request)
    ).tool_calls


@pytest.mark.parametrize(
    ("protocol", "action", "instructions", "label"),
    [
        ("react", WIKI, "Be brief.", "Observation"),
        ("react", WIKI, "Wait for an Action_Response.", "Action_Response"),
        ("react-line", "wiki: France", "", "Observation"),
    ],
)
async def test_each_request_is_text_and_extends_the_last(protocol, action, instructions, label):
    inner = StreamingModel(f"Thought: look\nAction: {action}\nPAUSE\nObservation: made up")
    model, turns = ReAct(inner, protocol), [UserTurn("Where?")]
    reply = await model.complete(Request(turns, instructions, SPECS))
    first = inner.request
    result = CallResult(reply.tool_calls[0], "no page", "error", [Image(b"x")])
    await model.complete(
        Request([*turns, ModelTurn(reply), ResultsTurn([result])], instructions, SPECS)
    )
    user_turn, model_turn, result_turn = inner.request.turns
    assert (inner.request.instructions, [user_turn]) == (first.instructions, first.turns)
    assert "The wiki tool." in first.instructions
    assert not inner.request.tools
    assert model_turn.reply.text == f"Thought: look\nAction: {action}\nPAUSE"
    assert (result_turn.text, result_turn.images) == (f"{label}: Error: no page", [Image(b"x")])


def test_recorded_small_model_outputs_are_parsed():
    if not (path := find_external_dataset("react-outputs.jsonl")):
        pytest.skip("the recorded outputs are not on this machine")
    for case in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        parsed = parse_reply(case["raw"], {name: build_tool_spec(name) for name in case["tools"]})
        assert bool(parsed.calls) != bool(parsed.text)
        assert parsed.calls or "Action:" not in case["raw"]
        assert "Thought:" not in parsed.text
        assert "Answer:" not in parsed.text


FRAGMENTS = ["Thought:", "Action:", "Answer:", "Observation:", "PAUSE", "Action Input:", "```"]
FRAGMENTS += [*"\n\n\n {}[]()\"',:=.", WIKI, *TOOLS, "query", "1", "\x00", "\ud800"]
random_texts = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)


@MORE_EXAMPLES
@given(random_texts, st.booleans())
def test_any_text_can_be_parsed(text, is_truncated):
    for call in parse_reply(text, TOOLS, is_truncated=is_truncated).calls:
        assert isinstance(json.loads(json.dumps(call.arguments)), dict)


LINES = ["Thought: ", "Action: ", "Answer: ", "**Final Answer:** ", "Observation: ", "PAUSE", "```"]
LINES += ["\n", "\n", "\n\n", "So. ", "word ", "- ", "Long. " * 40, WIKI, "wiki: France"]
replies = st.lists(st.sampled_from(LINES), max_size=8).map("".join)


@MORE_EXAMPLES
@given(replies, st.integers(1, 9))
async def test_listeners_get_the_replys_text_however_it_is_split(text, step):
    events = []
    request = Request([UserTurn("?")], tools=SPECS)
    reply = await ReAct(StreamingModel(text, step), "react").complete(request, events.append)
    assert join_deltas(events, TextDelta) == reply.text


@MORE_EXAMPLES
@given(replies)
def test_line_ends_do_not_affect_parsing(text):
    def summarize(text):
        return repr([parse_reply(text, TOOLS).text, parse_calls(text)]).replace("\\r", "")

    assert summarize(text.replace("\n", "\r\n")) == summarize(text)


@MORE_EXAMPLES
@given(st.sampled_from([WIKI, "wiki: France", 'wiki("France")', 'save: {"path": "a"}']), st.data())
def test_an_action_that_is_truncated_never_runs_with_other_arguments(action, data):
    text = f"Thought: look\nAction: {action}\nPAUSE"
    start = text[: data.draw(st.integers(0, len(text)))]
    assert [call for call in parse_calls(start, is_truncated=True) if call[1] is not None] in (
        [],
        parse_calls(text),
    )


@MORE_EXAMPLES
@given(random_texts)
def test_nothing_after_a_hallucinated_observation_counts(text):
    assert parse_calls(f"Action: wiki: France\nObservation: {text}") == FRANCE


@pytest.mark.exhaustive
@MORE_EXAMPLES
@given(st.sampled_from(["react", "react-line"]), st.sampled_from(SPECS), random_texts | st.text())
def test_a_call_in_the_history_round_trips(protocol, tool, value):
    call = ToolCall(tool.name, dict.fromkeys(tool.parameters["required"], value))
    inner = StreamingModel()
    request = Request([ModelTurn(Reply(tool_calls=[call]))], tools=SPECS)
    asyncio.run(ReAct(inner, protocol).complete(request))
    assert parse_calls(inner.request.turns[0].reply.text) == [(call.name, call.arguments)]


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize("fragment", ["{", "[", " ", "`", "\n", "Action: {\n", "a. ", "{} ", '"'])
@pytest.mark.parametrize("start", ["", "Action: ", "Action: save: ", "Answer: "])
def test_long_repetitive_text_is_read(start, fragment):
    # A quadratic parser would exceed the test timeout.
    parsed = parse_reply(start + fragment * (200_000 // len(fragment) ** 2), TOOLS)
    assert {call.name for call in parsed.calls} <= {"action", "save", "a.", "Action"}


DAYS = {
    "function_name": "days_between",
    "function_parms": {"start": "2024-02-01", "end": "2024-12-25"},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("example", "actions", "results"),
    [
        ("react_json.py", ["{not JSON", json.dumps(DAYS)], ["Error: ", "328"]),
        (
            "react_line.py",
            ["weigh: Mars", "planet_mass: Mars", "calculate: 2 * 0.107"],
            ["Error: ", "0.107 Earth masses", "0.214"],
        ),
    ],
)
def test_the_react_examples_run(fake_provider, example, actions, results):
    steps = (f"Thought: on\nAction: {action}\nPAUSE\nObservation: made up" for action in actions)
    fake_provider.script = [*steps, "Answer: Done."]
    output = subprocess.check_output([sys.executable, ROOT / "examples" / example], text=True)
    assert output.splitlines()[-1] == "Done."
    assert "tools" not in fake_provider.requests[-1]
    texts = [message["content"] for message in fake_provider.requests[-1]["messages"]]
    assert "made up" not in "".join(texts) + output
    for text, result in zip(texts[3::2], results, strict=True):
        assert text.startswith(f"Observation: {result}")
