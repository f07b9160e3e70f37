"""Agents: with a sub-agent and a workspace, in code mode, and with middleware and memory."""

import json
from collections import Counter
from copy import replace

from outlast import Agent, Middleware, Reply, ToolCall
from outlast import events as e
from outlast.journal.memories import MemoryFilter, compute_memory_id
from outlast.tools import code_mode, memory, workspace

from ..effects import collect_receipts
from ..tools import OPERATION_NAMES, OPERATIONS, charge, fetch, find_receipt, refund, transfer
from .base import Comparison, CompletedRun, Scenario, create_model

ROUND_COUNT = 4
RECORD_COUNT = 12
AUDIT_MARK = " (audited)"


def build_operation_calls(prefix: str) -> list[ToolCall]:
    operations = (charge, fetch, transfer, refund)
    return [ToolCall(item.name, {"key": f"{prefix}/{item.name}"}) for item in operations]


def list_results(run: CompletedRun) -> list[tuple[ToolCall, e.ToolFinished]]:
    """Return each call of the root run's model, with its result."""
    results = {event.call_id: event for event in run.snapshot.select_events(e.ToolFinished)}
    replies = run.snapshot.select_events(e.ModelReplied, run.id)
    return [(call, results[call.call_id]) for event in replies for call in event.reply.tool_calls]


def build_lead_reply(request):
    step = request.step
    if step == ROUND_COUNT:
        return "Done."
    prefix = f"{request.run_id}/{step}"
    calls = [
        *build_operation_calls(prefix),
        ToolCall("helper", {"prompt": f"{prefix}/helper"}),
        ToolCall("write_file", {"path": f"{step}.txt", "content": "written"}),
        ToolCall("run_command", {"command": f"echo {step}.txt >> log; sleep 0.02"}),
    ]
    return Reply("word " * 600, calls)  # long enough to need compaction


def build_helper_reply(request):
    return "Done." if request.step else ToolCall(charge.name, {"key": request.turns[0].text})


def create_lead() -> Agent:
    helper = Agent("helper", create_model(build_helper_reply), [charge])
    tools = [*OPERATIONS, helper.as_tool(), workspace("project")]
    return Agent("lead", create_model(build_lead_reply, window=3500), tools)


def compare_workspace(run: CompletedRun):
    yield Comparison("output", run.output, "Done.")
    results = list_results(run)
    yield Comparison("call count", len(results), 7 * ROUND_COUNT)
    project = run.directory / "project"
    command_counts = Counter("".join(path.read_text() for path in project.glob("log")).split())
    yield Comparison("repeated commands", command_counts.total() - len(command_counts), 0)
    for call, result in results:
        if result.outcome == "unknown":
            continue
        yield Comparison(f"outcome of {call}", result.outcome, "ok")
        if call.name == "write_file":
            contents = [path.read_text().strip() for path in project.glob(call.arguments["path"])]
            yield Comparison(f"file of {call}", contents, ["written"])
        elif call.name == "run_command":
            line = call.arguments["command"].split()[1]
            yield Comparison(f"executions of {call}", command_counts[line], 1)


class QualifyKeys(Middleware):
    """Rewrites each call that has a key, which the model gives without the run's id."""

    async def wrap_tool_call(self, call, context, call_next):
        key = call.arguments.get("key")
        if key is None or key.startswith(f"{context.run_id}/"):
            return await call_next(call)
        return await call_next(replace(call, arguments={"key": f"{context.run_id}/{key}"}))


PROGRAM_CODE = f"""
import asyncio, json, random
receipts = {{}}

async def run_operation(operation, key):
    try:
        receipts[key] = await operation(key)
    except RuntimeError:
        receipts[key] = await find_receipt(key)

await asyncio.gather(*[run_operation(fetch, f"fetch-{{n}}") for n in range({RECORD_COUNT})])
for n in range({RECORD_COUNT}):
    await run_operation(charge, f"charge-{{n}}-{{random.randint(0, 10**9)}}")
    if n == {RECORD_COUNT // 2}:
        await run_operation(refund, "refund")
        await asyncio.sleep(0.05)
print(json.dumps(receipts))
"""


def build_programmer_reply(request):
    if request.step == 0:
        return ToolCall("run_code", {"code": PROGRAM_CODE})
    return request.turns[-1].results[0].text


def create_programmer() -> Agent:
    tools = [code_mode([*OPERATIONS, find_receipt])]
    model = create_model(build_programmer_reply)
    return Agent("programmer", model, tools, middleware=[QualifyKeys()])


def compare_program_output(run: CompletedRun):
    receipts = collect_receipts(run.effects, run.id)
    expected = {key.removeprefix(f"{run.id}/"): receipt for key, receipt in receipts.items()}
    output = json.loads(run.output) if run.output.startswith("{") else run.output
    yield Comparison("output", output, expected)
    yield Comparison("operation count", len(receipts), 2 * RECORD_COUNT + 1)


class MarkAudited(Middleware):
    """Changes each request, reply and result, in a way that shows if it is applied twice."""

    async def wrap_model_request(self, request, context, call_next):
        reply = await call_next(replace(request, instructions=request.instructions + AUDIT_MARK))
        return replace(reply, text=reply.text + AUDIT_MARK)

    async def wrap_tool_call(self, call, context, call_next):
        result = await call_next(call)
        return replace(result, text=result.text + AUDIT_MARK)


def build_concierge_reply(request):
    run_id, step = request.run_id, request.step
    if step > ROUND_COUNT:
        return f"Marks: {request.instructions.count(AUDIT_MARK)}"
    if step == ROUND_COUNT:
        return ToolCall("search_memory", {"query": ""})
    retained_text, deleted_text = (f"{run_id} {word} {step}" for word in ("retained", "deleted"))
    return [
        ToolCall("save_memory", {"text": deleted_text}),
        ToolCall("save_memory", {"text": retained_text}),
        *build_operation_calls(str(step)),
        ToolCall("delete_memory", {"id": compute_memory_id(MemoryFilter(run_id), deleted_text)}),
    ]


def create_concierge() -> Agent:
    tools = [*OPERATIONS, memory(lambda context: context.run_id)]
    model = create_model(build_concierge_reply)
    return Agent("concierge", model, tools, middleware=[MarkAudited(), QualifyKeys()])


def compare_memories(run: CompletedRun):
    yield Comparison("output", run.output, f"Marks: 1{AUDIT_MARK}")
    results = list_results(run)
    yield Comparison("call count", len(results), 7 * ROUND_COUNT + 1)
    stored_ids = {id for id, text in run.snapshot.memories.items() if text.startswith(run.id)}
    saved_ids, uncertain_ids, deleted_ids = set(), set(), set()
    for call, result in results:
        text = call.arguments.get("text", "")
        memory_id = call.arguments.get("id") or compute_memory_id(MemoryFilter(run.id), text)
        # A memory tool is reported in doubt after three crashes.
        if result.outcome == "unknown" or memory_id in uncertain_ids:
            if call.name not in {*OPERATION_NAMES, "search_memory"}:
                uncertain_ids.add(memory_id)
            continue
        yield Comparison(f"outcome of {call}", result.outcome, "ok")
        yield Comparison(f"marks of {call}", result.output.count(AUDIT_MARK), 1)
        match call.name:
            case "save_memory":
                saved_ids.add(memory_id)
            case "delete_memory":
                deleted_ids.add(memory_id)
            case "search_memory":
                matches = {id for id in saved_ids | uncertain_ids if id in result.output}
                yield Comparison("search result", matches, stored_ids)
    expected_ids = saved_ids - deleted_ids - uncertain_ids
    yield Comparison("memories", stored_ids - uncertain_ids, expected_ids)


AGENT = Scenario("agent", create_lead, compare_workspace, is_script=True)
PROGRAM = Scenario("program", create_programmer, compare_program_output)
MEMORY = Scenario("memory", create_concierge, compare_memories)
