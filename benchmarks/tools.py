"""Each tool on a usual input, and on one ten times as large: python benchmarks/tools.py [WORD]

Each value is the CPU time of a whole step, journal and snapshots included, in this process and in
the helpers that ended meanwhile. WORD picks the group: files, folder or pages.
"""

import asyncio
import os
import random
import resource
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path

from aiohttp import web
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from outlast import Agent, AsyncRuntime, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import read_page, workspace
from outlast.tools.workspaces import undo

SCALES = (1, 10)
times = defaultdict(dict)


def get_cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


@contextmanager
def measure_cpu(label, scale):
    start = get_cpu_seconds()
    yield
    times[label][scale] = get_cpu_seconds() - start


def create_tool_call(name, **arguments):
    return ToolCall(name, arguments)


async def run_steps(runtime, tools, calls, scale):
    """Run one call a step. Only those whose label says "miss" may fail."""
    labels, timestamps = list(calls), []

    def reply(request):
        timestamps.append(get_cpu_seconds())
        step_count = len(timestamps) - 1
        if 0 < step_count <= len(labels):
            result = request.turns[-1].results[0].text
            assert result.startswith("Error") == ("miss" in labels[step_count - 1]), result
            times[labels[step_count - 1]][scale] = timestamps[-1] - timestamps[-2]
        return calls[labels[step_count]] if step_count < len(labels) else "Done."

    run = await runtime.start(Agent("timed", ScriptedModel(reply, window=10**7), tools), "Go")
    await run.result()
    return run


def generate_words(count):
    return " ".join(f"w{random.randrange(5000)}" for _ in range(count))


def generate_code(lines):
    return "".join(
        f"def f{n}(x):\n    y = '{generate_words(5)}'\n    return y\n\n" for n in range(lines // 4)
    )


async def files(runtime, root, scale):
    lines = 5_000 * scale
    last = lines // 4 - 1
    (root / "big.py").write_text(generate_code(lines))
    (root / "same.txt").write_text("0, 0\n" * lines)
    calls = {
        "the first command": create_tool_call("run_command", command="true"),
        "write_file, 500 lines": create_tool_call(
            "write_file", path="new.py", content=generate_code(lines // 10)
        ),
        "write_file over it": create_tool_call(
            "write_file", path="new.py", content=generate_code(lines // 10)
        ),
        "read_file, the end of 5,000 lines": create_tool_call(
            "read_file", path="big.py", start=lines - 99
        ),
        "edit_file": create_tool_call("edit_file", path="big.py", old=f"f{last}(x)", new="g(x)"),
        "edit_file, respaced": create_tool_call(
            "edit_file", path="big.py", old="def  g(x):", new="def h(x):"
        ),
        "edit_file, a miss": create_tool_call(
            "edit_file", path="big.py", old="def h(x, z):", new=""
        ),
        "edit_file, a miss among equal lines": create_tool_call(
            "edit_file", path="same.txt", old="0,  0\n" * (lines // 50) + "1", new=""
        ),
        "run_command, 10 MB of output": create_tool_call(
            "run_command", command=f"head -c {scale}0000000 <(yes a line of output)"
        ),
        "run_command that edits each fourth line": create_tool_call(
            "run_command", command="sed -i s/return/yield/ big.py"
        ),
    }
    run = await run_steps(runtime, [workspace(root)], calls, scale)
    with measure_cpu("the diff of that", scale):
        assert "+    yield y" in await undo.diff(run)


async def folder(runtime, root, scale):
    text = generate_code(100)
    for n in range(1_000 * scale):
        path = root / f"{n // 1000}/{n // 100 % 10}/{n // 10 % 10}/{n}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"# {n}\n{text}")
    await asyncio.sleep(0.1)  # a snapshot reads files again that have only just changed
    calls = {
        "list_files, the first call among 1,000 files": create_tool_call("list_files"),
        "list_files by a glob": create_tool_call("list_files", glob="*.md"),
        "search_files": create_tool_call("search_files", text="needle"),
        "write_file, with the first snapshot": create_tool_call(
            "write_file", path="a.txt", content="a"
        ),
        "write_file, the next": create_tool_call("write_file", path="b.txt", content="b"),
        "run_command that changes them all": create_tool_call(
            "run_command", command="for f in */*/*/*.py; do echo >> $f; done"
        ),
    }
    run = await run_steps(runtime, [workspace(root)], calls, scale)
    with measure_cpu("the diff of them all", scale):
        assert (await undo.diff(run)).count("\n+++ ") == 1_000 * scale + 2
    with measure_cpu("a fork", scale):
        await (await run.fork(len(calls), message="Again")).result()
    with measure_cpu("the undo", scale):
        assert len((await undo.undo(run)).restored) == 1_000 * scale


def generate_pdf(pages):
    def create_dictionary(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer = PdfWriter()
    font = create_dictionary(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for _ in range(pages):
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        page[NameObject("/Resources")] = create_dictionary(Font=create_dictionary(F=font))
        rows = "".join(f"({generate_words(12)}) Tj 0 -12 Td " for _ in range(50))
        stream.set_data(f"BT /F 9 Tf 10 780 Td {rows} ET".encode())
        page.replace_contents(stream)
    writer.write(file := BytesIO())
    return file.getvalue()


async def pages(runtime, root, scale):
    (root / "page.html").write_text(
        "<script src=a.js></script><main>"
        + "".join(
            f"<section><h2>{generate_words(3)}</h2><p>{generate_words(120)} "
            f"<a href=/{n}>{generate_words(2)}</a></p><ul>"
            + f"<li class=item>{generate_words(6)}</li>" * 4
            + "</ul></section>"
            for n in range(200 * scale)
        )
    )
    (root / "paper.pdf").write_bytes(generate_pdf(15 * scale))
    app = web.Application()
    app.router.add_static("/", root)
    await (server := web.AppRunner(app)).setup()
    await web.TCPSite(server, "127.0.0.1", 0).start()
    host = os.environ["OUTLAST_ALLOW_HOSTS"] = f"127.0.0.1:{server.addresses[0][1]}"
    url = f"http://{host}/page.html"
    await read_page(url, selector="h1")  # imports and certificates are not counted
    calls = {
        "read_page, 200 kB": create_tool_call("read_page", url=url),
        "read_page, part 2": create_tool_call("read_page", url=url, part=2),
        "read_page, a question": create_tool_call("read_page", url=url, question=generate_words(6)),
        "read_page, another": create_tool_call("read_page", url=url, question=generate_words(6)),
        "read_page, HTML mode": create_tool_call("read_page", url=url, html=True),
        "read_page, a selector": create_tool_call("read_page", url=url, selector="section li.item"),
        "read_page, a PDF of 15 pages": create_tool_call(
            "read_page", url=f"http://{host}/paper.pdf"
        ),
    }
    await run_steps(runtime, [read_page], calls, scale)
    await server.cleanup()


async def main(base_directory, groups):
    random.seed(0)
    async with AsyncRuntime() as runtime:
        await run_steps(
            runtime, [workspace()], {"": create_tool_call("run_command", command="true")}, 0
        )
        del times[""]  # the sandbox's self-test, once a process
        for group in groups:
            for scale in SCALES:
                (root := base_directory / f"{group.__name__}-{scale}").mkdir()
                await group(runtime, root, scale)
    print(f"{'Milliseconds of CPU':<46}{'usual':>7}{'10×':>7}")
    for label, seconds_by_scale in times.items():
        print(
            f"{label:<46}" + "".join(f"{seconds_by_scale[scale] * 1000:>7.0f}" for scale in SCALES)
        )


if __name__ == "__main__":
    selected_groups = [g for g in (files, folder, pages) if sys.argv[1:] in ([], [g.__name__])]
    if not selected_groups:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as base_directory:
        os.environ["OUTLAST_HOME"] = f"{base_directory}/home"
        os.environ.pop("OUTLAST_JOURNAL", None)
        asyncio.run(main(Path(base_directory).resolve(), selected_groups))
