"""The pages name the agent that reads the next message, and only agents that have usage."""

import pytest
from playwright.sync_api import expect

from outlast import workflow
from tests.server.test_metric_pages import expect_fact
from tests.server.test_pages import navigate_to, open_page
from tests.support.agents import create_scripted_agent, create_tool_call


@pytest.mark.exhaustive
def test_labels_after_a_handoff_and_in_a_workflow(serve, page):
    billing = create_scripted_agent("Hello", "Refunded", name="billing")
    handoff_call = create_tool_call("transfer_to_billing")

    @workflow
    async def ask_billing(context) -> None:
        await context.run_agent(billing, "Go")

    client = serve(create_scripted_agent(handoff_call, handoffs=[billing]), ask_billing)
    client.run(id="chat")
    run = client.run("", id="workflow", agent="ask_billing")
    open_page(page, client, "chat/chat")
    expect(page.get_by_placeholder("Message billing")).to_be_visible()
    navigate_to(page, "runs/workflow")
    expect_fact(page, "Tokens", str(run["input_tokens"] + run["output_tokens"]))
    expect(page.locator(".run-usage")).to_have_count(0)
