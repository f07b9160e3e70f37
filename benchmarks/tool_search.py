"""Measure `tool_search` with 200 tools: the size of the first request, and the search's recall.

    python benchmarks/tool_search.py BFCL_DIRECTORY [--split test] [--tools 200] [--limit N]

BFCL_DIRECTORY has JSON Lines files of Berkeley Function Calling Leaderboard cases, each joined with
its `ground_truth`. The MCP servers and the tokenizer are installed with npm in the user's cache
directory on first use. The servers only list their tools, with placeholder credentials.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
import zlib
from collections.abc import Iterator
from itertools import chain, zip_longest
from pathlib import Path
from statistics import median

import msgspec
from npm_packages import NPM_DIRECTORY, count_tokens, install_packages

from outlast import Agent, Model, Runtime, Tool, ToolCall
from outlast.core.messages import Json, ToolSpec
from outlast.testing import ScriptedModel
from outlast.tools import mcp, tool_search
from outlast.tools.deferred_search import find_tools

SERVER_COMMANDS = {
    "@modelcontextprotocol/server-filesystem": ["mcp-server-filesystem", "."],
    "@modelcontextprotocol/server-github": ["mcp-server-github"],
    "@modelcontextprotocol/server-gitlab": ["mcp-server-gitlab"],
    "@modelcontextprotocol/server-google-maps": ["mcp-server-google-maps"],
    "@modelcontextprotocol/server-memory": ["mcp-server-memory"],
    "@modelcontextprotocol/server-slack": ["mcp-server-slack"],
    "@notionhq/notion-mcp-server": ["notion-mcp-server"],
    "@playwright/mcp": ["playwright-mcp"],
    "@hubspot/mcp-server": ["mcp-hubspot"],
    "chrome-devtools-mcp": ["chrome-devtools-mcp", "--no-usage-statistics"],
    "mcp-server-kubernetes": ["mcp-server-kubernetes"],
}
SERVER_ENVIRONMENT = dict.fromkeys(
    [
        "GITLAB_PERSONAL_ACCESS_TOKEN",
        "GOOGLE_MAPS_API_KEY",
        "PRIVATE_APP_ACCESS_TOKEN",
        "SLACK_BOT_TOKEN",
        "SLACK_TEAM_ID",
        "CHROME_DEVTOOLS_MCP_NO_UPDATE_CHECKS",
    ],
    "placeholder",
)


class Listing(msgspec.Struct):
    specs: list[ToolSpec]
    instructions: str


async def fetch_listing(command: list[str], directory: str) -> Listing:
    executable = str(NPM_DIRECTORY / "node_modules/.bin" / command[0])
    environment = SERVER_ENVIRONMENT | {"HOME": directory}
    prefix = "gitlab_" if "gitlab" in command[0] else ""  # its names are those of GitHub's
    server = mcp(executable, command[1:], env=environment, cwd=directory, prefix=prefix)
    async with server.open() as kit:
        return Listing([item.spec for item in kit.tools], kit.instructions)


def load_listing(tool_count: int) -> Listing:
    """Return the servers' instructions, and `tool_count` of their tools, taken in rotation."""
    path = NPM_DIRECTORY / "listings.json"
    if not path.exists():
        install_packages(SERVER_COMMANDS)
        with tempfile.TemporaryDirectory() as directory:
            commands = SERVER_COMMANDS.values()
            listings = [asyncio.run(fetch_listing(command, directory)) for command in commands]
        path.write_bytes(msgspec.json.encode(listings))
    listings = msgspec.json.decode(path.read_bytes(), type=list[Listing])
    rotation = chain(*zip_longest(*(listing.specs for listing in listings)))
    specs = list({spec.name: spec for spec in rotation if spec}.values())
    assert len(specs) >= tool_count, f"the servers have only {len(specs)} tools"
    instructions = "\n\n".join(filter(None, (listing.instructions for listing in listings)))
    return Listing(specs[:tool_count], instructions)


def count_request_tokens(tools: list, instructions: str, *calls: ToolCall) -> int:
    """Return the token count of the Chat Completions body that follows `calls`."""
    model = ScriptedModel(*calls, "Done.", window=1_000_000)
    with tempfile.TemporaryDirectory() as directory, Runtime(f"{directory}/journal.db") as runtime:
        runtime.run(
            Agent("bench", model, tools, instructions), "Open an issue about the login page."
        )
    body = Model("openai-chat/bench", api_key="none").render(model.requests[-1])
    return count_tokens([body.decode()])[0]


def read_cases(directory: Path) -> Iterator[Json]:
    for path in sorted(directory.glob("*.jsonl")):
        yield from map(json.loads, path.read_text(encoding="utf-8").splitlines())


def get_split(case: Json) -> str:
    return "tune" if zlib.crc32(case["id"].encode()) % 2 else "test"


def list_case_tools(case: Json) -> list[ToolSpec]:
    return [ToolSpec(**function) for function in case["function"]]


def build_catalog(case: Json, distractors: list[ToolSpec], tool_count: int) -> list[ToolSpec]:
    """Return the tools of `case` and a sample of `distractors`, in a seeded random order."""
    generator = random.Random(case["id"])
    specs = list_case_tools(case)
    names = {spec.name for spec in specs}
    candidates = [spec for spec in distractors if spec.name not in names]
    specs += generator.sample(candidates, tool_count - len(specs))
    generator.shuffle(specs)
    return specs


def report_recall(label: str, cases: list[Json], distractors: list[ToolSpec], count: int) -> None:
    """Search for each question as it stands, and print how often all its tools are returned."""
    hit_count = first_count = 0
    durations = []
    for case in cases:
        question = case["question"][0][-1]["content"]
        expected_names = {name for call in case["ground_truth"] for name in call}
        catalog = build_catalog(case, distractors, count)
        started_at = time.process_time()
        names = [spec.name for spec in find_tools(question, catalog)]
        durations.append(time.process_time() - started_at)
        hit_count += expected_names <= set(names)
        first_count += not expected_names.isdisjoint(names[:1])
    print(
        f"{label}: all in the top five {hit_count}/{len(cases)} ({hit_count / len(cases):.1%}), "
        f"one is first {first_count / len(cases):.1%}, {median(durations) * 1000:.0f} ms of CPU"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", choices=["tune", "test"], default="test")
    parser.add_argument("--tools", type=int, default=200)
    parser.add_argument("--limit", type=int, help="the number of cases")
    args = parser.parse_args()
    listing = load_listing(args.tools)
    tools = [Tool.from_schema(s.name, s.description, s.parameters, dict) for s in listing.specs]
    search = ToolCall("search_tools", {"query": "create an issue"})
    for label, agent_tools, calls in [
        ("all tools listed", tools, []),
        ("tool_search", [tool_search(tools)], []),
        ("tool_search, after one search", [tool_search(tools)], [search]),
    ]:
        print(f"{label}: {count_request_tokens(agent_tools, listing.instructions, *calls)} tokens")

    all_cases = list(read_cases(args.directory))
    bfcl_specs = {spec.name: spec for case in all_cases for spec in list_case_tools(case)}
    cases = [case for case in all_cases if case["ground_truth"] and get_split(case) == args.split]
    cases = cases[: args.limit]
    report_recall("among MCP tools", cases, listing.specs, args.tools)
    report_recall("among BFCL tools", cases, list(bfcl_specs.values()), args.tools)


if __name__ == "__main__":
    main()
