"""How often SmolLM2-1.7B makes the right calls under Outlast, its own prompt and smolagents.

    python benchmarks/small/calls.py DATA RESULTS [--each 20] [--half tuned] [--ways outlast]

DATA holds five files of the Berkeley Function Calling Leaderboard, with each case's `ground_truth`
joined to it. A hash of the id splits the cases, and Outlast was tuned on the first half only.
A case is judged on the first reply, and takes each way 20 to 60 seconds of one core. So replies are
kept in the directory RESULTS, and a second run asks only for those that are missing.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

from bfcl import HALVES, KINDS, convert_schema, is_correct, load_cases
from huggingface_hub import hf_hub_download

from outlast import Model
from outlast.core.messages import Reply, Request, ToolSpec, UserTurn
from outlast.models.embedded.model import resolve_gguf_path
from outlast.models.embedded.server import get_shared_server
from outlast.models.embedded.weights import FALLBACK_MODEL

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent))
from loop import get_driver_python  # noqa: E402

MAX_OUTPUT_TOKENS = 400


def get_llama_server():
    return get_shared_server(resolve_gguf_path(FALLBACK_MODEL), 8192)


async def ask_outlast(question, functions):
    def cancel_on_text(event):
        if event.type == "text_delta":  # this model's reply has either words or calls
            request_task.cancel()

    model = Model(
        f"local/{FALLBACK_MODEL}", context_window=8192, max_output_tokens=MAX_OUTPUT_TOKENS
    )
    request = Request([UserTurn(question)], tools=[ToolSpec(**function) for function in functions])
    request_task = asyncio.create_task(model.complete(request, cancel_on_text))
    await asyncio.wait([request_task])
    reply = Reply() if request_task.cancelled() else request_task.result()
    return [(call.name, call.arguments) for call in reply.tool_calls]


async def ask_with_model_card(question, functions):
    """With the prompt and the parsing that the model's makers publish."""
    card = Path(hf_hub_download(FALLBACK_MODEL, "README.md")).read_text(encoding="utf-8")
    template = re.search(r'Template\("""(.*?)"""', card, re.DOTALL)[1]
    definitions = json.dumps([{"type": "function", "function": function} for function in functions])
    messages = [
        {"role": "system", "content": template.replace("{{ tools }}", definitions)},
        {"role": "user", "content": question},
    ]
    body = {"messages": messages, "temperature": 0, "max_tokens": MAX_OUTPUT_TOKENS}
    async with get_llama_server().acquire_slot() as client:
        response = await client.request_json("/v1/chat/completions", body)
    text = response["choices"][0]["message"]["content"]
    try:
        calls = json.loads(re.search(r"<tool_call>(.*?)</tool_call>", text, re.DOTALL)[1])
        return [(call["name"], call["arguments"]) for call in calls]
    except TypeError, ValueError, KeyError:
        return []


async def ask_smolagents(question, functions):
    server = get_llama_server()
    command = [get_driver_python("smolagents"), HERE / "under_smolagents.py", server.address]
    case = json.dumps([question, functions, MAX_OUTPUT_TOKENS])
    environment = os.environ | {"OPENAI_API_KEY": server.api_key}
    return json.loads(subprocess.check_output(command, input=case.encode(), env=environment))


METHODS = {"outlast": ask_outlast, "model-card": ask_with_model_card, "smolagents": ask_smolagents}


async def reply(method, case, results):
    file = results / method / f"{case['id']}.json"
    if not file.exists():
        question = "\n".join(message["content"] for message in case["question"][0])
        functions = [f | {"parameters": convert_schema(f["parameters"])} for f in case["function"]]
        calls = await METHODS[method](question, functions)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(calls))
    return json.loads(file.read_text())


async def measure(method, options):
    correct_counts = Counter()
    selected_cases = [
        load_cases(options.data, kind, options.half)[: options.each] for kind in KINDS
    ]
    for case_count, row in enumerate(zip(*selected_cases, strict=False), 1):
        for kind, case in zip(KINDS, row, strict=True):
            correct_counts[kind] += is_correct(
                await reply(method, case, options.results), case["ground_truth"]
            )
        kinds = ", ".join(f"{kind} {count}/{case_count}" for kind, count in correct_counts.items())
        print(
            f"{method}: {correct_counts.total() / case_count / len(KINDS):.0%} ({kinds})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--each", type=int, default=20, help="cases of each kind")
    parser.add_argument("--half", choices=HALVES, default=HALVES[1])
    parser.add_argument("--ways", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    for method in options.ways:
        asyncio.run(measure(method, options))
