"""A server with users, for tests that start several. As a script, it prints its port and serves."""

from pathlib import Path

from outlast import Agent, ToolCall, tool, workflow
from outlast.testing import ScriptedModel


@tool(approval=True)
def pay(user: str) -> None:
    """Pay the user."""
    with Path("payments").open("a") as payments:
        print(user, file=payments)


@workflow
async def refund(context, order: int) -> str:
    await context.run_step(pay, context.deps)
    await context.sleep(0.3)
    receipt = await context.wait_for_signal("receipt")
    await context.sleep(0.3)
    return f"Receipt {receipt}."


agent = Agent(
    "shop",
    ScriptedModel(
        ToolCall("refund", {"order": 7}), lambda request: request.turns[-1].results[0].text
    ),
    [refund.as_tool()],
    deps_factory=lambda metadata: metadata["user"],
)

if __name__ == "__main__":
    import uvicorn

    from outlast.server import create_app, launch

    app = create_app([agent], authenticate=lambda request: {"user": request.headers["X-User"]})
    listener = launch.create_listener("127.0.0.1", 0)
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(launch.build_uvicorn_config(app)).run([listener])
