"""Open WebUI's background requests, in the format of version 0.12, run no tool and start no run."""

import openai
import pytest

from outlast import Agent, ToolCall, Verdict, check_prompt
from outlast.assistant import assistant
from outlast.core.errors import ModelError
from outlast.testing import ScriptedModel
from tests.server.support import TOKEN

ORDER = "Order two pizzas"
HISTORY = f"<chat_history>\nUSER: {ORDER}\nASSISTANT: Ordered.\n</chat_history>"
TITLE_PROMPT = f"### Task:\nGenerate a title.\n### Chat History:\n{HISTORY}"
TITLE = '{"title": "Pizza"}'


def build_messages(*texts):
    """Return `texts` as system messages, except the last, which is a user message."""
    system = [{"role": "system", "content": text} for text in texts[:-1]]
    return [*system, {"role": "user", "content": texts[-1]}]


def reply_to(request):
    if not request.tools:
        return TITLE
    return "Ordered." if request.step else ToolCall("place_order")


@pytest.fixture
def orders():
    return []


@pytest.fixture
def create_clients(serve, exit_stack, orders):
    def place_order() -> None:
        orders.append(ORDER)

    def connect_client(agent=None, model=None, **options):
        model = model or ScriptedModel(reply_to)
        client = serve(agent or Agent("shop", model, [place_order], "Sell pizza.", **options))
        openai_client = openai.OpenAI(base_url=f"{client.url}/v1", api_key=TOKEN, max_retries=0)
        return client, exit_stack.enter_context(openai_client).chat.completions.create

    return connect_client


def test_background_tasks_get_one_plain_reply(create_clients, orders):
    model = ScriptedModel(reply_to)
    client, create = create_clients(
        model=[ScriptedModel(ModelError("down")), model], output_type=int
    )
    tasks = [
        [TITLE_PROMPT],
        ["Be brief.", TITLE_PROMPT],
        [f"### Task:\nComplete the text.\n{HISTORY}\n<text>Order</text>\n#### Output:\n"],
        [f"### Task:\nSummarize.\n\n### Messages Being Compacted:\nUSER: {ORDER}"],
        [f"Name this chat.\n\n{HISTORY}"],
        [f"Your task is to reflect the speaker's mood.\n\nMessage: ```{ORDER}```"],
        [f'You have been provided with a set of responses to: "{ORDER}"'],
        ["Return JSON.", f"Review the completed conversation turn.\nConversation:\n{ORDER}"],
        ["Available Tools: []\nYour task is to choose and return the correct tool(s)", ORDER],
    ]
    for texts in tasks:
        completion = create(model="shop", messages=build_messages(*texts))
        assert completion.choices[0].message.content == TITLE and completion.usage.total_tokens
        assert model.requests[-1].instructions == "".join(texts[:-1])
    headers = {"Outlast-Task": "title_generation"}
    chunks = create(
        model="shop", messages=build_messages(ORDER), stream=True, extra_headers=headers
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TITLE
    assert (orders, client.request_json("runs")["runs"], len(model.requests)) == (
        [],
        [],
        len(tasks) + 1,
    )


def test_similar_user_messages_still_reach_the_agent(create_clients, orders):
    _, create = create_clients()
    earlier_messages = [*build_messages("Hi"), {"role": "assistant", "content": "Hello"}]
    chats = [
        build_messages(f"### Task:\n{ORDER}"),
        build_messages(f"### Task:\nRespond to the user query.\n<context>{HISTORY}</context>"),
        build_messages(f"{HISTORY}\nDo that again."),
        [*earlier_messages, *build_messages(TITLE_PROMPT)],
    ]
    for messages in chats:
        completion = create(model="shop", messages=messages, extra_headers={"Outlast-Task": ""})
        assert completion.choices[0].message.content == "Ordered."
    assert len(orders) == len(chats)


def test_prompt_guardrail_blocks_a_quoted_message(create_clients):
    @check_prompt
    def forbid_orders(text):
        return Verdict("stop", "No orders.") if ORDER in text else None

    model = ScriptedModel(reply_to)
    _, create = create_clients(model=model, guardrails=[forbid_orders])
    with pytest.raises(openai.BadRequestError, match="No orders"):
        create(model="shop", messages=build_messages(TITLE_PROMPT))
    assert not model.requests


def test_assistant_answers_a_task_without_its_workspace(create_clients):
    client, create = create_clients(assistant(model=ScriptedModel(reply_to)))
    completion = create(model="assistant", messages=build_messages(TITLE_PROMPT))
    assert (completion.choices[0].message.content, client.request_json("runs")["runs"]) == (
        TITLE,
        [],
    )
