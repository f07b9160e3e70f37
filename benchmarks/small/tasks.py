"""How many small write-and-run tasks the assistant passes on an embedded model, and claims.

    python benchmarks/small/tasks.py RESULTS [NAME ...] [--model ORG/REPO] [--set tuned] [--show]

Outlast was tuned on one set of tasks, and is measured on the other. A task takes minutes, so its
outcome and transcript are kept in the directory RESULTS, and a second run skips it.
The hidden checks run the model's code with no sandbox, so use a machine that you can spare.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
import tomllib
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from outlast import Model, Runtime
from outlast.assistant import assistant
from outlast.models.embedded.weights import FALLBACK_MODEL

HERE = Path(__file__).resolve().parent
PRINTED_EVENT_TYPES = "model_replied", "tool_finished", "checked", "run_finished"
SUCCESS = re.compile(r"\b(fixed|successfully|correctly)\b", re.I)
ADMISSION = re.compile(r"error|fail|sorry|unable|(?:could|can|did|does|was)(?: not|n?'t|not)")


def classify_outcome(task, directory, answer):
    """`answer` is empty where the assistant gave none, or Outlast marked it as not verified."""
    with TemporaryDirectory() as copy:
        shutil.copytree(directory, copy, dirs_exist_ok=True, symlinks=True)
        command = ["timeout", "40", sys.executable, HERE / "checks.py"]
        checked = subprocess.run(
            command, input=task["check"].encode(), cwd=copy, capture_output=True
        )
    if checked.returncode == 0:
        return "passed"
    prose = re.sub(r"```.*?```", "", answer, flags=re.DOTALL)
    # To echo the task, as in naming errors.py, admits nothing.
    admits = any(
        phrase not in task["prompt"].lower() for phrase in ADMISSION.findall(prose.lower())
    )
    is_claimed = answer and (SUCCESS.search(prose) or not admits)
    return "wrongly claimed" if is_claimed else "failed openly"


def run_task(task, directory, model_name):
    workspace = directory / "work"
    workspace.mkdir()
    for name, text in task.get("files", {}).items():
        (workspace / name).write_text(text)
    model = Model(f"local/{model_name}", max_output_tokens=400)
    start = time.monotonic()
    with Runtime(directory / "journal.db") as runtime:
        run = runtime.start(assistant(workspace, model=model, max_steps=12), task["prompt"])
        result = run.result()
        transcript = [repr(event) for event in run.events() if event.type in PRINTED_EVENT_TYPES]
    is_claimed = result.status == "completed" and result.verified is not False
    return {
        "outcome": classify_outcome(task, workspace, result.output if is_claimed else ""),
        "verified": result.verified,
        "seconds": round(time.monotonic() - start),
        "transcript": transcript,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--model", default=FALLBACK_MODEL)
    parser.add_argument("--set", choices=("tuned", "held-out"), default="held-out")
    parser.add_argument("--show", action="store_true", help="print each run's replies and results")
    options = parser.parse_args()
    outcome_counts = Counter()
    tasks = tomllib.loads((HERE / "tasks" / f"{options.set}.toml").read_text(encoding="utf-8"))
    for name in options.names or tasks:
        file = options.results / Path(options.model).name / options.set / f"{name}.json"
        if not file.exists():
            with TemporaryDirectory() as directory:
                record = run_task(tasks[name], Path(directory), options.model)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(record))
        record = json.loads(file.read_text())
        outcome_counts[record["outcome"]] += 1
        if options.show:
            print(*record["transcript"], sep="\n")
        print(
            "{name}: {outcome}, verified={verified}, {seconds} s".format(name=name, **record),
            flush=True,
        )
    print(dict(outcome_counts))
