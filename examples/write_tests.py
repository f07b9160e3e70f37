"""An agent that survives `kill -9`: it saves one test for each function of a module.

    python examples/write_tests.py

Kill it once a test or two have been saved (it prints the command), and run it again. The same id
continues the run: the model is not asked again for what it has said, finished calls don't run
again, and each test appears once in ./generated_tests. To start over: outlast delete write-tests
"""

import ast
import os
import time
from pathlib import Path

import price_calculator

from outlast import Agent, ToolError, tool

SOURCE = Path(price_calculator.__file__).read_text(encoding="utf-8")
FUNCTIONS = [node.name for node in ast.parse(SOURCE).body if isinstance(node, ast.FunctionDef)]
FOLDER = Path("generated_tests")


@tool(on_crash="retry")
def read_module() -> str:
    """Read the source of the price calculator."""
    return SOURCE


# Safe to run twice, since each function has a file of its own, which is written whole.
@tool(on_crash="retry")
def save_test(function: str, code: str) -> str:
    """Save the pytest test of one function.

    Args:
        function: The name of the function under test.
        code: One test function, with no imports.
    """
    if function not in FUNCTIONS:
        raise ToolError(f"There is no such function. There are: {', '.join(FUNCTIONS)}.")
    ast.parse(code)  # a syntax error goes back to the model
    time.sleep(1 + FUNCTIONS.index(function))  # time for you to kill it
    FOLDER.mkdir(exist_ok=True)
    file = FOLDER / f"test_{function}.py"
    imports = f"import pytest\nfrom price_calculator import {function}"
    file.write_text(f"{imports}\n\n\n{code.strip()}\n", encoding="utf-8")
    return f"Saved {file}"


agent = Agent(
    name="test-writer",
    tools=[read_module, save_test],
    instructions="Read the module. Then save one test for each function, all calls in one reply.",
)

if __name__ == "__main__":
    print(f"To kill this: kill -9 {os.getpid()}")
    agent.run("Write tests for the price calculator.", id="write-tests", on_event=print)
