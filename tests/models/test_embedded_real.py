"""End-to-end tasks that the real 1.7B model must complete."""

from dataclasses import dataclass

import pytest

from outlast import Agent
from outlast.assistant import assistant
from outlast.models.embedded.weights import FALLBACK_MODEL
from outlast.tools import calculate, read_page, response_time
from tests.support.fake_website import serve  # noqa: F401

pytestmark = [pytest.mark.real_model, pytest.mark.xdist_group("embedded")]

MODEL = f"local/{FALLBACK_MODEL}"
PAGE = """<title>Harbour news</title><main><h1>The Skarvik lighthouse reopens</h1>
<p>After three years of repairs, the Skarvik lighthouse opens to visitors again on 9 May. The town
paid for a new lantern and a staircase of 214 steps. Entry is free for children.</p></main>"""


def filter_tool_results(events):
    return [event for event in events if event.type == "tool_finished"]


def run_prompt(agent, prompt):
    events = []
    result = agent.run(prompt, on_event=events.append)
    assert result.status == "completed"
    return result.output, [event.name for event in filter_tool_results(events)]


@pytest.fixture(params=["one tool", "assistant"])
def agent(request, tmp_path):
    if request.param == "assistant":
        return assistant(tmp_path, model=MODEL, max_steps=4)
    return Agent("sums", MODEL, [calculate], max_steps=4)


def test_model_calls_only_where_a_tool_is_needed(agent):
    output, calls = run_prompt(agent, "What is 1234 * 5678?")
    assert ("7006652" in output, calls) == (True, ["calculate"]), output
    output, calls = run_prompt(agent, "What is the capital of France?")
    assert ("Paris" in output, calls) == (True, []), output
    assert run_prompt(agent, "Hello")[1] == []


@pytest.mark.parametrize(
    "prompt",
    [
        "Write a Python script that prints the sum of the squares from 1 to 37, and run it.",
        "Escribe un script que imprima la suma de los cuadrados del 1 al 37, y ejecútalo.",
    ],
)
def test_model_writes_a_script_and_runs_it(tmp_path, prompt):
    output, calls = run_prompt(assistant(tmp_path, model=MODEL, max_steps=6), prompt)
    assert (calls[0], calls[-1]) == ("write_file", "run_command")
    assert "17575" in output


async def test_model_summarises_a_page_and_times_a_site(serve):  # noqa: F811
    site = await serve({"/": PAGE})
    agent, events = Agent("reader", MODEL, [read_page, response_time], max_steps=4), []
    result = await agent.arun(f"Summarise {site.url}/", on_event=events.append)
    assert "lighthouse" in result.output.lower()
    await agent.arun(f"How fast does {site.url}/ respond?", on_event=events.append)
    assert [(event.name, event.outcome) for event in filter_tool_results(events)] == [
        ("read_page", "ok"),
        ("response_time", "ok"),
    ]


@dataclass
class Product:
    value: int


def test_typed_answer_follows_a_tool_call():
    agent = Agent("sums", MODEL, [calculate], output_type=Product, max_steps=4)
    assert run_prompt(agent, "What is 4321 * 8765?") == (Product(37873565), ["calculate"])
