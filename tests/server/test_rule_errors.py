"""An approval rule that raises makes the call wait, and every interface shows the exception."""

import asyncio
import sys

import openai
import pytest
from playwright.sync_api import expect

from outlast import Runtime, tool
from outlast.core.formatting import format_pending_call
from tests.server.support import TOKEN
from tests.support.agents import create_scripted_agent, create_tool_call


def look_up_limit(dollars):
    return dollars > {}["<b>limit</b>"]


async def leak_cancellation(dollars):
    raise asyncio.CancelledError


def create_shop_agent(rule, refunds):
    refund = tool(lambda dollars: refunds.append(dollars), name="refund", approval=rule)
    return create_scripted_agent(
        create_tool_call("refund", dollars=5), "Refunded.", name="shop", tools=[refund]
    )


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (look_up_limit, "KeyError: '<b>limit</b>'"),
        (lambda dollars: sys.exit(2), "SystemExit: 2"),
        (leak_cancellation, "CancelledError"),
        (lambda dollars: True, ""),
    ],
)
def test_pending_call_has_the_exception(rule, expected):
    refunds = []
    agent = create_shop_agent(rule, refunds)
    run_id = agent.run("Refund it").id
    with Runtime() as runtime:
        run = runtime.get(run_id, agent)
        (pending,) = run.result().pending
        assert (pending.reason, pending.rule_error, refunds) == ("approval", expected, [])
        assert (f"rule raised {expected}" in format_pending_call(pending)) == bool(expected)
        run.approve(pending.call_id)
        assert (run.result().output, refunds) == ("Refunded.", [5])


@pytest.mark.exhaustive
def test_chat_and_openai_client_show_the_exception(serve, page):
    client = serve(create_shop_agent(look_up_limit, []))
    expected = "approval rule raised KeyError: '<b>limit</b>'"
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key=TOKEN) as openai_client:
        messages = [{"role": "user", "content": "Refund it"}]
        completion = openai_client.chat.completions.create(model="shop", messages=messages)
    assert expected in completion.choices[0].message.content
    page.goto(client.link)
    page.get_by_role("textbox", name="Message", exact=True).fill("Refund it")
    page.keyboard.press("Enter")
    expect(page.locator(".approval")).to_contain_text(expected)
