"""`Run.stream_output`: valid partial outputs, then the final one."""

import asyncio
import json
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from outlast import Agent, AsyncRuntime, RunError, ToolCall, Verdict, check_answer, tool, workflow
from outlast.core.events import Retrying, TextDelta, ToolCallDelta
from outlast.core.messages import Reply
from outlast.core.model import LanguageModel
from outlast.core.output_schema import OutputSchema
from outlast.runtime.output_stream import _AnswerBuffer
from tests.models.samples import HYPOTHESIS_SETTINGS
from tests.support.agents import add, create_scripted_agent, create_tool_call


@dataclass
class City:
    name: str
    population: int


class Section(TypedDict):
    title: str
    cities: list[City]


class Report(BaseModel):
    title: str
    tone: Literal["re", "red"] | None = None
    day: date | None = None
    price: Decimal | None = None
    body: str = Field(max_length=500)
    sections: list[Section]


OSLO, ROME = City("Oslo", 709_000), City("Rome", 2_750_000)
CITIES = json.dumps({"answer": [vars(OSLO), vars(ROME)]})


class PacedModel(LanguageModel):
    """Emits each reply's deltas, and waits for `proceed` at a None among them."""

    spec = "paced"

    def __init__(self, *replies):
        self.replies = replies
        self.proceed = threading.Semaphore(0)

    async def complete(self, request, emit=None):
        *deltas, reply = self.replies[request.step]
        for delta in deltas:
            if delta is None:
                assert await asyncio.to_thread(self.proceed.acquire, timeout=60)
            else:
                emit(delta)
        return reply


def build_answer_deltas(text, call_id="a"):
    return [ToolCallDelta(call_id, "final_answer", character) for character in text]


def build_answer(text):
    return Reply(tool_calls=[ToolCall("final_answer", json.loads(text))])


def collect_outputs(runtime, agent, release_at=None):
    """Return every output. The model proceeds when `release_at` has been received."""
    outputs = []
    for output in runtime.start(agent, "Go").stream_output():
        outputs.append(output)
        if output == release_at:
            agent.model.proceed.release()
    return outputs


def list_partials(output_type, text):
    schema = OutputSchema(output_type)
    partials = (schema.parse_partial_answer(text[:end]) for end in range(len(text) + 1))
    return [partial for partial in partials if partial is not None]


def test_partial_values_are_prefixes_of_the_answer():
    section = {"title": 'a "[b\\', "cities": [vars(OSLO)]}
    fields = {"title": "Q3 é😀", "tone": "red", "day": "2027-01-19", "price": "12.50", "body": "Up"}
    text = json.dumps(fields | {"sections": [section]})
    final = Report.model_validate_json(text)
    partials = list_partials(Report, text)
    assert Report(title="Q", body="", sections=[]) in partials and partials[-1] == final
    for partial in partials:
        assert final.title.startswith(partial.title) and final.body.startswith(partial.body)
        assert partial.tone in (None, "red") and partial.day in (None, final.day)
        assert partial.price in (None, final.price)
        assert all(item["cities"] in ([], [OSLO]) for item in partial.sections)


@pytest.mark.parametrize(
    ("output_type", "text", "expected"),
    [
        (list[City], CITIES, [[OSLO], [OSLO, ROME]]),
        (list[str], '```json\n["ab", "c"]', [["ab"], ["ab", "c"]]),
        (list[int], '{"answer": [10, 25]}', [[10], [10, 25]]),
        (dict[str, int], '{"answer": {"ab": 10, "c": 2}}', [{"ab": 10}, {"ab": 10, "c": 2}]),
        (int, '{"answer": 123}', [123]),
        (City | str, '{"answer": "no"}', ["n", "no"]),
        (City, '{"name": [1], "x": 1, "name": {"', []),
        (City, "I will look it up.", []),
    ],
)
def test_distinct_partial_values(output_type, text, expected):
    partials = list_partials(output_type, text)
    assert [item for n, item in enumerate(partials) if item not in partials[:n]] == expected


@HYPOTHESIS_SETTINGS
@given(st.lists(st.sampled_from(['{"title":', '{"sections":[', '"', "\\", *"{}[],:1a"])))
def test_malformed_json_raises_nothing(tokens):
    assert all(isinstance(item, Report) for item in list_partials(Report, "".join(tokens)))


def test_an_item_arrives_while_the_model_is_still_writing(runtime):
    head, tail = CITIES[:60], CITIES[60:]
    deltas = [*build_answer_deltas(head), None, *build_answer_deltas(tail)]
    agent = Agent("a", PacedModel([*deltas, build_answer(CITIES)]), output_type=list[City])
    assert collect_outputs(runtime, agent, [OSLO]) == [[OSLO], [OSLO, ROME]]


async def test_text_restarts_after_a_call_and_after_a_retry():
    call = Reply("Wait", [create_tool_call("add", a=1, b=2)])
    retry = [TextDelta("Thr"), Retrying("reset", 1, 0), TextDelta("It"), TextDelta(" is 3")]
    model = PacedModel([TextDelta("Wait"), None, call], [*retry, None, Reply("It is 3.")])
    outputs = []
    async with AsyncRuntime() as runtime:
        run = await runtime.start(Agent("a", model, tools=[add]), "Go")
        async for output in run.stream_output():
            outputs.append(output)
            if output in ("Wait", "It is 3"):
                model.proceed.release()
    assert outputs == ["Wait", "Thr", "It", "It is 3", "It is 3."]


def test_an_answer_that_is_sent_back_is_followed_by_the_next(runtime):
    invalid = '{"answer": [{"name": "Rome", "population": 2750000}, {"name": 1}]}'
    first = [*build_answer_deltas(invalid), None, build_answer(invalid)]
    model = PacedModel(first, [*build_answer_deltas(CITIES, "b"), build_answer(CITIES)])
    outputs = collect_outputs(runtime, Agent("a", model, output_type=list[City]), [ROME])
    assert outputs == [[ROME], [OSLO], [OSLO, ROME]]


@pytest.mark.parametrize("is_handed_off", [False, True])
async def test_a_guarded_answer_appears_only_once_it_passes(is_handed_off):
    guardrail = check_answer(lambda text: Verdict("revise", "No.") if "Secret" in text else None)
    agent = create_scripted_agent("Secret", "Public", guardrails=[guardrail])
    if is_handed_off:
        script = create_tool_call("transfer_to_target"), "Secret", "Public"
        agent = create_scripted_agent(*script, handoffs=[Agent("target", guardrails=[guardrail])])
    async with AsyncRuntime() as runtime:
        run = await runtime.start(agent, "Go")
        assert [output async for output in run.stream_output()] == ["Public"]


def test_a_finished_run_gives_its_output_once(runtime, second_runtime):
    agent = create_scripted_agent(build_answer(CITIES), output_type=list[City])
    run = runtime.start(agent, "Go", "a")
    run.result()
    for handle in (run, second_runtime.get("a", agent), second_runtime.start(agent, "Go", "a")):
        assert list(handle.stream_output()) == [[OSLO, ROME]]


def test_a_later_message_streams_only_its_own_answer(runtime):
    model = PacedModel([TextDelta("One"), Reply("One")], [TextDelta("Tw"), None, Reply("Two")])
    agent = Agent("a", model)
    runtime.send(agent, "First", id="a").result()
    outputs = runtime.send(agent, "Second", id="a").stream_output()
    assert next(outputs) == "Tw"
    model.proceed.release()
    assert list(outputs) == ["Two"]


def test_a_message_during_a_reply_shows_no_part_of_that_reply(runtime):
    first = [TextDelta("Old "), None, TextDelta("answer"), Reply("Old answer")]
    model = PacedModel(first, [TextDelta("Ne"), None, Reply("New")])
    run = runtime.start(Agent("a", model), "First")
    assert next(run.stream_output()) == "Old "
    run.send("Second", message_id="m2")
    model.proceed.release()
    outputs = run.stream_output()
    assert next(outputs) == "Ne"
    model.proceed.release()
    assert list(outputs) == ["New"]


async def test_a_late_watcher_gets_no_output_without_its_start(journal):
    first = [TextDelta("Start "), None, TextDelta("end"), None]
    call = Reply("Start end", [create_tool_call("add", a=1, b=2)])
    model = PacedModel([*first, call], [TextDelta("Thr"), None, Reply("Three")])
    agent = Agent("a", model, [add])
    async with AsyncRuntime(journal) as driver, AsyncRuntime(journal) as watcher:
        outputs = (await driver.start(agent, "Go", "a")).stream_output()
        assert await anext(outputs) == "Start "
        late_outputs = (await watcher.resume(agent, "a")).stream_output()
        first_late_output = asyncio.ensure_future(anext(late_outputs))
        model.proceed.release()
        assert await anext(outputs) == "Start end"
        model.proceed.release(2)
        # PostgreSQL sends deltas after a delay, so the watcher may have received the first.
        assert await first_late_output in ("Start ", "Start end", "Thr", "Three")
        await asyncio.gather(outputs.aclose(), late_outputs.aclose())


def test_partial_outputs_end_at_a_lost_delta():
    buffer = _AnswerBuffer(Agent("a"), "a")
    for index in (0, 1, 3, 4):
        buffer.add_event(TextDelta(str(index), index))
    assert buffer.read_new_output() == "01"


def test_a_workflow_gives_its_output(runtime):
    @workflow
    async def count(context) -> int:
        return await context.run_step(add, 0, 0)

    assert list(runtime.start(count).stream_output()) == [0]


def test_a_waiting_run_gives_nothing_and_a_failed_one_raises(runtime):
    call = create_tool_call("add", a=1, b=2)
    waiting = create_scripted_agent(call, tools=[tool(add, approval=True)])
    assert collect_outputs(runtime, waiting) == []
    with pytest.raises(RunError):
        collect_outputs(runtime, create_scripted_agent())


def test_parsing_is_linear_in_the_size_of_the_answer(runtime, monkeypatch):
    text = json.dumps({"answer": [vars(OSLO)] * 300})
    lengths = []
    parse = OutputSchema.parse_partial_answer

    def record_length(schema, prefix):
        lengths.append(len(prefix))
        return parse(schema, prefix)

    monkeypatch.setattr(OutputSchema, "parse_partial_answer", record_length)
    model = PacedModel([*build_answer_deltas(text), None, build_answer(text)])
    collect_outputs(runtime, Agent("a", model, output_type=list[City]), [OSLO] * 300)
    assert len(lengths) > 10 and sum(lengths) < 10 * len(text)
