"""What confinement adds to a command, and the assistant's prompt: python benchmarks/workspace.py

The prompt is counted with a small model's tokenizer, which needs the `local` extra and a download.
"""

import asyncio
import json
import os
import statistics
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

from outlast import Model
from outlast.assistant import assistant
from outlast.testing import ScriptedModel
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.sandbox.self_test import get_sandbox_status
from outlast.tools.workspaces.shell import environment
from outlast.tools.workspaces.shell.client import Shell, ShellConfig

ROUNDS = 25
TOKENIZER = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = {
    "true": "true",
    "import asyncio": "python -c 'import asyncio'",
    "make and remove 200 files": "mkdir a; for n in {1..200}; do echo > a/$n; done; rm -r a",
}


async def measure_ms(work):
    start = time.perf_counter()
    await work
    return (time.perf_counter() - start) * 1000


async def run_command(shell, command):
    report = await shell.run_command(command, "", 60, False, lambda text: None)
    assert report.exit_code == 0, report.output


async def measure_commands(root):
    (root / ".env").touch()
    system_rules = environment.grant_system_access(AccessRules({str(root): Access.WRITE}))
    modes = {
        "unconfined": None,
        "confined": system_rules.rules,
        "confined, hiding a .env": system_rules.restrict_access(Access.NONE, [root / ".env"]).rules,
    }
    print(
        f"self-test, once a process: "
        f"{await measure_ms(asyncio.to_thread(get_sandbox_status)):.0f} ms"
    )
    assert get_sandbox_status().is_enabled, get_sandbox_status().summary
    async with AsyncExitStack() as stack:
        shells = {mode: Shell() for mode in modes}
        for mode, shell in shells.items():
            stack.push_async_callback(shell.aclose)
            elapsed_ms = await measure_ms(
                shell.ensure_started(ShellConfig(root, root / ".venv", modes[mode]))
            )
            elapsed_ms += await measure_ms(run_command(shell, "true"))
            print(f"first command of a conversation, {mode}: {elapsed_ms:.0f} ms")
        for label, command in COMMANDS.items():
            times = {mode: [] for mode in modes}
            for _ in range(ROUNDS):  # interleaved, so that load affects every mode equally
                for mode, shell in shells.items():
                    times[mode].append(await measure_ms(run_command(shell, command)))
            base, *others = map(statistics.median, times.values())
            added = (f"{m} {t - base:+.1f}" for m, t in zip([*modes][1:], others, strict=True))
            print(f"{label}: {base:.1f} ms unconfined; {'; '.join(added)}")


async def count_prompt_tokens():
    scripted = ScriptedModel("Hello.")
    await assistant(model=scripted).arun("Hello?")
    (request,) = scripted.requests
    definitions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        for tool in request.tools
    ]
    model = Model(TOKENIZER, max_output_tokens=1)
    texts = ".", request.instructions, json.dumps(definitions, separators=(",", ":"))
    framing, instructions, tools = [(await model.ask(text)).usage.input_tokens for text in texts]
    instructions, tools = instructions - framing + 1, tools - framing + 1
    print(f"tokens: {instructions} of instructions + {tools} of {len(definitions)} tools", end=" ")
    print(f"= {instructions + tools}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as home:
        os.environ["OUTLAST_JOURNAL"] = str(Path(home, "journal.db"))
        asyncio.run(measure_commands(Path(directory).resolve()))
        asyncio.run(count_prompt_tokens())
