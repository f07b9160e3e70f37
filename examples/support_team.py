"""A team: a sub-agent, a handoff, a guardrail, and a refund that waits for approval.

python examples/support_team.py "Order 7 arrived broken. Refund it."
"""

import sys

from outlast import Agent, Context, Runtime, ToolCall, check_call, tool

ORDERS = {7: {"item": "teapot", "dollars": 80}}


def look_up(order: int) -> dict[str, object]:
    """The item and price of an order."""
    return ORDERS[order]


@tool(approval=lambda dollars: dollars > 50, on_crash="ask")
def refund(order: int, dollars: int, context: Context) -> str:
    """Pay money back."""
    return f"Refunded ${dollars} for order {order}, with reference {context.call_id}."


@check_call
def no_more_than_was_paid(call: ToolCall) -> str | None:
    if call.name == "refund":
        paid = ORDERS.get(int(call.arguments["order"]), {}).get("dollars", 0)
        if int(call.arguments["dollars"]) > paid:
            return f"Only ${paid} was paid for that order."
    return None


clerk = Agent("clerk", tools=[look_up], description="Finds out about orders.")
billing = Agent(
    "billing", tools=[refund], guardrails=[no_more_than_was_paid], description="Makes refunds."
)
support = Agent("support", tools=[clerk.as_tool()], handoffs=[billing])

if __name__ == "__main__":
    with Runtime() as runtime:
        run = runtime.start(support, " ".join(sys.argv[1:]) or "Order 7 arrived broken. Refund it.")
        while pending := run.result().pending:
            if input(f"{pending[0].name}({pending[0].arguments})? [y/n] ") == "y":
                run.approve(pending[0].call_id)
            else:
                run.deny(pending[0].call_id, "Offer a replacement instead.")
        print(run.result().output)
