"""Runs a scenario in a process that kills itself at a chosen journal write.

    python killable.py JOURNAL SCENARIO WRITE before|after

Each request and call is appended to the file `effects` in the working directory, independently of
the journal.
"""

import asyncio
import os
import signal
import sys
import time
from itertools import count

from outlast import Agent, AsyncRuntime, Context, ToolCall, tool
from outlast.testing import ScriptedModel


def record_effect(line):
    with open("effects", "a") as effects:  # noqa: PTH123
        effects.write(f"{line}\n")


def work(label: str, context: Context, seconds: float = 0.0) -> str:
    record_effect(f"call {label} {context.call_id}")
    time.sleep(seconds)
    return label


TOOLS = [
    tool(work, name="report"),
    tool(work, name="retry", on_crash="retry"),
    tool(work, name="ask", on_crash="ask"),
    tool(work, name="gated", approval=True),
]


def create_agent(name, *script, tools=()):
    def create_reply(step, reply):
        return lambda request: record_effect(f"request {request.run_id} {step}") or reply

    return Agent(name, ScriptedModel(*map(create_reply, count(), script)), [*TOOLS, *tools])


def create_calls(*labels):
    """Return a call for each label, which starts with the tool's name.

    The calls finish in order, so the order of the journal writes is deterministic.
    """
    return [
        ToolCall(label.partition("-")[0], {"label": label, "seconds": 0.004 * index})
        for index, label in enumerate(labels)
    ]


def create_parallel_agent():
    first = create_calls("report-1", "retry-1", "ask-1", "gated-1")
    return create_agent("parallel", first, create_calls("report-2", "retry-2"), "done")


def create_multi_step_agent():
    return create_agent(
        "steps",
        *(create_calls(f"report-a{index}", f"report-b{index}") for index in range(30)),
        "done",
    )


def create_blocking_agent():
    return create_agent("stuck", ToolCall("report", {"label": "report-1", "seconds": 100}), "done")


def create_nested_agent():
    worker = create_agent("worker", create_calls("report-w", "gated-w"), "worked")
    worker_call = ToolCall("worker", {"prompt": "work"})
    lead = create_agent(
        "lead", [worker_call, *create_calls("retry-l")], "led", tools=[worker.as_tool()]
    )
    lead_call = ToolCall("lead", {"prompt": "lead"})
    return create_agent(
        "team", [lead_call, *create_calls("report-t")], "done", tools=[lead.as_tool()]
    )


SCENARIOS = {
    "parallel": create_parallel_agent,
    "steps": create_multi_step_agent,
    "stuck": create_blocking_agent,
    "team": create_nested_agent,
}


async def run_scenario(runtime, scenario):
    """Start the run or continue it. A call in doubt is denied, and any other is approved."""
    agent = SCENARIOS[scenario]()
    run = await runtime.start(agent, "go", id="run")
    while (result := await run.result()).status == "waiting":
        pending = result.pending[0]
        await (run.deny if pending.reason == "in_doubt" else run.approve)(pending.call_id)
    return result


async def main(journal, scenario, fatal_write_index, kill_timing):
    async with AsyncRuntime(journal) as runtime:
        store = (await runtime.engine()).journal
        append, write_indexes = store.append, count(1)

        async def append_or_kill(*arguments):
            is_fatal = next(write_indexes) == int(fatal_write_index)
            if is_fatal and kill_timing == "before":
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            is_stored = await append(*arguments)
            if is_fatal:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            return is_stored

        store.append = append_or_kill
        print((await run_scenario(runtime, scenario)).output)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
