"""In a module of its own, so that the workflow sandbox does not make it anew for each run."""

import os

from common import echo
from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

provider = OpenAIProvider(base_url=os.environ["BENCH_MODEL"], api_key="none")
model = OpenAIChatModel("scripted", provider=provider)
agent = Agent(model, name="bench", tools=[echo], capabilities=[TemporalDurability()])
