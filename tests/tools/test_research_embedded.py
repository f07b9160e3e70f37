"""The research tools, called by a small real model."""

import re

import pytest

from outlast import Agent, Model
from outlast.core.events import ToolFinished
from outlast.tools import read_page, response_time
from tests.support.fake_website import serve as serve

pytestmark = [pytest.mark.real_model, pytest.mark.xdist_group("embedded")]

PAGE = """<html><head><title>The Brindle Ferry</title></head><body><nav><a href="/">Home</a></nav>
<article><h1>The Brindle Ferry</h1><p>The Brindle ferry will run on batteries from next May. It
carries 120 passengers across Lake Orrin in nine minutes.</p><p>The town expects to save 80,000
litres of diesel a year, and ticket prices will stay the same.</p></article></body></html>"""


async def run_agent(prompt, tools):
    events = []
    model = Model("local/HuggingFaceTB/SmolLM2-1.7B-Instruct", temperature=0)
    agent = Agent(name="researcher", model=model, tools=tools, max_steps=4)
    result = await agent.arun(prompt, on_event=events.append)
    return result.output, [event for event in events if isinstance(event, ToolFinished)]


async def test_model_summarises_a_page(serve):
    site = await serve({"/ferry": PAGE})
    answer, _ = await run_agent(f"Summarise {site.url}/ferry", [read_page, response_time])
    assert "batter" in answer.lower()
    assert "<quoted>" not in answer


async def test_model_reports_a_response_time(serve):
    site = await serve({"/": PAGE})
    answer, results = await run_agent(
        f"What is the response time of {site.url}?", [read_page, response_time]
    )
    total = re.search(r"responded in (\d+) ms", results[-1].output)[1]
    assert re.search(rf"\b{total} ?(ms|milliseconds)", answer)
