from pathlib import Path

import pytest

SHOP_AGENT_SOURCE = """
import os, time
from pathlib import Path
from outlast import Agent, Context, ask_user, tool

def add(a: int, b: int) -> int:
    print("a tool prints this")
    os.system("echo and its child this")
    return a + b

@tool(approval=True)
def pay(amount: int) -> str:
    with open("paid", "a") as file:
        print(amount, file=file)
    return f"paid {amount}"

@tool(on_crash="retry")
def hold(context: Context) -> str:
    Path("holding").touch()
    while not Path("released").exists():
        time.sleep(0.01)
    return f"held for {context.deps}"

agent = Agent(name="shop", tools=[add, pay, hold, ask_user])
"""


@pytest.fixture
def shop_arguments(fake_provider):
    """Write an agent to shop.py in the current directory, and return the arguments to select it."""
    Path("shop.py").write_text(SHOP_AGENT_SOURCE)
    return ["--agent", "shop.py:agent"]
