"""`/v1/chat/completions` streams no text that a guardrail may yet block."""

import openai
import pytest

from outlast import Agent, Verdict, check_answer
from tests.server.support import TOKEN
from tests.support.agents import create_scripted_agent, create_tool_call


def self_check(answer):
    return Verdict("stop", "Blocked.")


def stream_answer(client, agent):
    messages = [{"role": "user", "content": "Hi"}]
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key=TOKEN) as openai_client:
        chunks = openai_client.chat.completions.create(
            model=agent.name, messages=messages, stream=True
        )
        return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.mark.parametrize("allows_streaming", [False, True])
def test_streaming_depends_on_the_option_and_not_on_the_name(serve, allows_streaming):
    guardrail = check_answer(self_check, allows_streaming=allows_streaming)
    agent = create_scripted_agent("Confidential", guardrails=[guardrail])
    text = stream_answer(serve(agent), agent)
    assert "Blocked." in text
    assert ("Confidential" in text) == allows_streaming


def test_a_guardrail_after_a_handoff_prevents_streaming(serve):
    target = Agent("target", guardrails=[check_answer(self_check)])
    agent = create_scripted_agent(
        create_tool_call("transfer_to_target"), "Confidential", handoffs=[target]
    )
    text = stream_answer(serve(agent), agent)
    assert "Blocked." in text and "Confidential" not in text
