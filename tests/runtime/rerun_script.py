"""A script that starts a run by id, and kills its own process at a chosen journal write.

    python rerun_script.py JOURNAL

For each write index on standard input it forks, to save the imports, and the child executes the
script. It prints one line each time: "killed", or the script's outputs as JSON. Each request and
call is appended to the file `effects`.
"""

import asyncio
import json
import os
import signal
import sys
from importlib import import_module
from itertools import count

from outlast import Agent, AsyncRuntime, ToolCall, ask_user, tool
from outlast.core.messages import ResultsTurn
from outlast.testing import ScriptedModel
from tests.runtime.killable import record_effect


@tool(approval=True, on_crash="retry")
def pay(amount: int) -> str:
    record_effect(f"call {amount}")
    return f"paid {amount}"


CALLS = {
    "pay": ToolCall("pay", {"amount": 5}),
    "ask": ToolCall("ask_user", {"question": "Which?"}),
    "delegate": ToolCall("clerk", {"prompt": "pay"}),
}


def create_model(label):
    def reply(request):
        record_effect(f"request {request.run_id} {request.step}")
        turn = request.turns[-1]
        if isinstance(turn, ResultsTurn):
            return f"{label} {request.step}: {turn.results[0].text}"
        return CALLS.get(turn.text) or f"{label} {request.step}: {turn.text}"

    return ScriptedModel(reply)


async def run_script(runtime):
    clerk = Agent("clerk", create_model("clerk"), [pay])
    agent = Agent("shop", create_model("shop"), [pay, ask_user, clerk.as_tool()])
    outputs = []

    async def observe(run):
        result = await run.result()
        outputs.append([result.status, result.output, [item.name for item in result.pending]])
        return result

    run = await runtime.start(agent, "one", id="run", deps="tenant")
    outputs.append([event.text async for event in run.events() if event.type == "text_delta"])
    await run.send("again")
    await observe(run)
    await run.send("again", model=create_model("other"))
    await observe(run)
    await run.send("pay")
    await run.approve((await observe(run)).pending[0].call_id, {"amount": 4})
    await observe(run)
    await run.send("ask")
    await observe(run)
    await run.send("The blue one")
    await observe(run)
    await observe(fork := await run.fork(1, "forked"))
    await fork.send("more")
    await observe(fork)
    await run.send("delegate")
    await run.approve((await observe(run)).pending[0].call_id)
    await observe(run)
    await run.send("pay")
    await observe(run)
    await run.cancel()
    await observe(run)
    await run.send("last")
    await observe(run)
    return outputs


async def run_until_killed(journal, write_index):
    async with AsyncRuntime(journal) as runtime:
        store = (await runtime.engine()).journal
        append, write_indexes = store.append, count(1)

        async def append_or_kill(*arguments):
            is_fatal = next(write_indexes) == write_index
            is_stored = await append(*arguments)
            if is_fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return is_stored

        store.append = append_or_kill
        print(json.dumps(await run_script(runtime)), flush=True)


def main(journal):
    for module in (
        "jsonschema",
        "outlast.journal.postgres.journal",
        "outlast.journal.sqlite.journal",
    ):
        import_module(module)
    for line in sys.stdin:
        if not (process_id := os.fork()):
            asyncio.run(run_until_killed(journal, int(line)))
            os._exit(0)
        if exit_code := os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]):
            print("killed" if exit_code == -signal.SIGKILL else "failed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
