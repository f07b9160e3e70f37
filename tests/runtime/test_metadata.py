"""A run's metadata is journaled, indexed, inherited and read-only."""

import copy
import enum
import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from outlast import AsyncRuntime, Context, Runtime, UnknownRunError, UsageError
from outlast.core.metadata import compute_digests
from outlast.core.run_info import RunInfo
from outlast.journal.queries import RunFilter, count_runs, count_runs_by_status, list_run_ids
from outlast.journal.search_index import SearchIndex
from outlast.journal.sqlite.readonly import ReadOnlyDatabase
from tests.runtime.test_stored_journals import extract_journal
from tests.support.agents import create_scripted_agent, create_tool_call

ANA = {"user": "ana", "roles": ["staff", {"level": 2}]}
SECRET = "sk-metadata-0123456789abcdefghijklmn"


def start_runs(runtime, metadata_by_id):
    agent = create_scripted_agent("Done.")
    for id, metadata in metadata_by_id.items():
        runtime.run(agent, "Go", id, metadata=metadata)


def list_ids(runtime, *args, **options):
    return [info.id for info in runtime.list(*args, **options)]


def test_tools_children_forks_and_imports_have_the_metadata(runtime, second_runtime):
    received = []

    def identify(context: Context) -> str:
        received.extend([context.metadata, context.scope.metadata])
        return json.dumps(context.metadata)

    child = create_scripted_agent(
        create_tool_call("identify"), "Done.", name="child", tools=[identify]
    )
    agent = create_scripted_agent(
        create_tool_call("child", prompt="Go"), "Done.", tools=[child.as_tool()]
    )
    runtime.run(agent, "Go", "run", metadata=ANA)
    second_runtime.get("run", agent).fork(0, id="fork").result()
    assert received == [ANA] * 4
    assert list_ids(second_runtime, metadata={"user": "ana"}) == ["fork", "run"]
    assert [info.metadata for info in runtime.list(parent="run", metadata=ANA)] == [ANA]
    assert runtime.list(parent="run", metadata={"user": "ben"}) == []

    Path("export.jsonl").write_bytes(runtime.export("run"))
    runtime.delete("run")
    runtime.delete("fork")
    start_runs(runtime, {f"later-{index}": None for index in range(4)})  # may reuse their numbers
    assert runtime.list(metadata=ANA) == []
    runtime.restore("export.jsonl")
    assert [(info.id, info.metadata) for info in runtime.list(metadata=ANA)] == [("run", ANA)]
    assert len(set(runtime.list())) == 5


def test_values_match_by_json_type_and_value(runtime):
    values = [1, "1", True, None, "", 0, False, 1.5, 2**70, 2**70 + 1, [1, 2], [2, 1], [True, 2]]
    values += [{"a": 1, "b": [2]}, {"a": 1}, {}, [], "É", "é", "%", "\\u0000", 1e300]
    start_runs(runtime, {str(index): {"key": value} for index, value in enumerate(values)})
    start_runs(runtime, {"none": None})
    for index, value in enumerate(values):
        (info,) = runtime.list(metadata={"key": value})
        assert (info.id, json.dumps(info.metadata["key"])) == (str(index), json.dumps(value))
    assert list_ids(runtime, metadata={"key": 1.0}) == ["0"]
    assert list_ids(runtime, metadata={"key": {"b": (2.0,), "a": 1}}) == ["13"]
    assert runtime.list(metadata={"other": None}) == []
    assert runtime.list(metadata={}) == runtime.list()


def test_stored_digests_do_not_change():
    assert compute_digests({"user": {"é": [1.0, True], "a": None}}) == [
        "089f357caff9ffb8057858ef89498fc4"
    ]


def test_pages_are_stable_while_runs_are_added(runtime):
    start_runs(runtime, {str(n): {"app": "shop", "user": n % 2, "even": n % 4} for n in range(10)})
    for metadata in ({"user": 1}, {"app": "shop", "user": 1}, {"user": 1, "app": "shop"}):
        assert list_ids(runtime, 2, metadata=metadata) == ["9", "7"]
    start_runs(runtime, {"new": {"app": "shop", "user": 1}})
    for metadata in ({"user": 1}, {"app": "shop", "user": 1}):
        assert list_ids(runtime, 2, metadata=metadata, before="7") == ["5", "3"]
        assert list_ids(runtime, 2, metadata=metadata, before="3") == ["1"]
        assert list_ids(runtime, metadata=metadata, before="4", status="completed") == ["3", "1"]
        assert runtime.list(2, metadata=metadata, status="failed") == []
        assert runtime.list(2, metadata=metadata, agent="other") == []
        assert runtime.list(0, metadata=metadata) == []
    assert list_ids(runtime, 2, before="7") == ["6", "5"]
    assert runtime.list(metadata={"user": 1, "even": 2}) == []
    with pytest.raises(UnknownRunError, match="missing"):
        runtime.list(2, before="missing")


async def test_counts_and_searches_can_be_limited_to_a_caller(async_runtime):
    agent = create_scripted_agent("Done.")
    for id, user, prompt in ("a", "ana", "tea"), ("b", "ben", "tea"), ("c", "ana", "milk"):
        await async_runtime.run(agent, prompt, id, metadata={"user": user})
    journal = await async_runtime.get_journal()
    metadata = {"user": "ana"}
    assert await count_runs(journal, RunFilter(metadata=metadata)) == 2
    assert await count_runs_by_status(journal, RunFilter(metadata=metadata)) == {"completed": 2}
    assert await list_run_ids(journal, RunFilter(metadata=metadata, ids=["a", "b"])) == ["a"]
    index = SearchIndex(journal)
    await index.synchronize(0)
    arguments = ["completed"], ["agent"], 0, 1, metadata
    assert await index.search_runs("tea", *arguments) == (["a"], 1, Counter(completed=1))
    assert await index.search_runs("", *arguments) == (["c"], 2, Counter(completed=2))
    index.close()


@pytest.mark.parametrize("other", [{"user": True}, {"user": 2}, {"user": 1, "role": "staff"}, {}])
def test_a_run_cannot_be_continued_with_other_metadata(other):
    agent = create_scripted_agent("One.", "Two.")
    with Runtime() as runtime:
        runtime.run(agent, "A private prompt", "run", metadata={"user": 1})
        for start in runtime.run, runtime.start, runtime.send:
            with pytest.raises(UsageError, match="other metadata") as error:
                start(agent, "Go", "run", metadata=other)
            assert "private" not in str(error.value)
        assert runtime.run(agent, "A private prompt", "run").output == "One."
        assert runtime.send(agent, "More", "run", metadata={"user": 1}).result().output == "Two."


def test_invalid_metadata_is_rejected_before_anything_is_written():
    cycle = []
    cycle.append(cycle)
    exponential = ["text"]
    for _ in range(25):
        exponential = [exponential] * 10
    cases = [
        ("ana", "must be a JSON object"),
        ([], "must be a JSON object"),
        ({1: "a"}, "has the key 1"),
        ({"a": [{None: 1}]}, r"metadata\['a'\]\[0\] has the key None"),
        ({"a": float("nan")}, r"metadata\['a'\] is NaN"),
        ({"a": 10**5000}, "too large"),
        ({"a": b"bytes"}, "type bytes"),
        ({"a": {1}}, "type set"),
        ({"a": "\0"}, "NUL"),
        ({"\ud800": 1}, "lone surrogate"),
        ({"a": cycle}, "contains itself"),
        ({"a": "é" * 40_000}, "65,536 bytes"),
        ({"a": exponential}, "65,536 bytes"),
        (dict.fromkeys(map(str, range(101))), "at most 100 keys"),
    ]
    agent = create_scripted_agent("Done.")
    with Runtime() as runtime:
        for metadata, message in cases:
            with pytest.raises(UsageError, match=message):
                agent.run("Go", metadata=metadata)
            with pytest.raises(UsageError, match=message):
                runtime.list(metadata=metadata)
        assert runtime.list() == []


def test_metadata_at_the_limits_can_be_stored_and_matched(runtime):
    metadata = {f"key-{index}": "x" * 640 for index in range(99)}
    metadata["role"] = enum.StrEnum("Role", ["staff"]).staff
    start_runs(runtime, {"run": metadata})
    assert list_ids(runtime, 5, metadata=metadata | {"role": "staff"}) == ["run"]


def test_neither_a_tool_nor_the_caller_can_modify_the_metadata():
    mutations = [
        lambda metadata: metadata.update(user="ben"),
        lambda metadata: metadata.__setitem__("user", "ben"),
        lambda metadata: metadata["roles"].append("admin"),
        lambda metadata: metadata["roles"][1].clear(),
    ]
    source = copy.deepcopy(ANA)

    def mutate(context: Context) -> str:
        for mutation in mutations:
            with pytest.raises(TypeError, match="read-only"):
                mutation(context.metadata)
            mutation(copy.deepcopy(context.metadata))
            mutation(source)
        return json.dumps(context.metadata)

    agent = create_scripted_agent(
        create_tool_call("mutate"),
        lambda request: request.turns[-1].results[0].text,
        tools=[mutate],
    )
    assert json.loads(agent.run("Go", metadata=source).output) == ANA


def test_redaction_never_merges_two_callers(monkeypatch):
    agent = create_scripted_agent("Done.")
    users = [f"{SECRET}-a", f"{SECRET}-b"]
    with Runtime() as runtime:
        start_runs(runtime, {"a": {"user": users[0]}, "b": {"user": users[1]}})
        monkeypatch.setenv("FIRST_API_KEY", users[0])
        monkeypatch.setenv("SECOND_API_KEY", users[1])
        with pytest.raises(UsageError, match=r"metadata\['user'\] contains a secret") as error:
            runtime.run(agent, "Go", metadata={"user": users[0]})
        assert SECRET not in str(error.value)
        for id in "ab":
            runtime.get(id, agent).fork(0, id=f"fork-{id}").result()
        assert list_ids(runtime, metadata={"user": users[0]}) == ["fork-a", "a"]
        exports = [runtime.export(id) for id in "ab"]
    assert SECRET.encode() not in b"".join(exports)
    first, second = (json.loads(export.splitlines()[1])["metadata"] for export in exports)
    assert first != second


def test_a_read_only_format_1_journal_has_no_metadata_until_it_is_migrated():
    path = extract_journal(1).resolve()
    sql = "SELECT metadata, (SELECT count(*) FROM run_metadata) FROM runs ORDER BY number DESC"
    with closing(sqlite3.connect(path)) as writer, closing(ReadOnlyDatabase(path)) as reader:
        writer.execute("SELECT count(*) FROM runs").fetchall()  # creates the WAL files
        assert reader.fetch(sql)[0] == ("{}", 0)
        with Runtime(path) as runtime:
            start_runs(runtime, {"new": {"user": "ana"}})
        assert reader.fetch(sql)[0] == ('{"user":"ana"}', 1)


async def test_the_cost_of_a_page_does_not_grow_with_other_users_runs():
    async def count_operations(metadata):
        operations = []
        journal._background_connection.set_progress_handler(lambda: operations.append(1), 10)
        assert len(await runtime.list(5, metadata=metadata)) == 5
        return len(operations)

    async def add_runs(user, indexes):
        for index in indexes:
            info = RunInfo(f"run-{index}", metadata={"app": "shop", "user": user})
            await journal.append(None, replace(info, status="completed"), 1, [b""])

    filters = [{"user": "ana"}, {"app": "shop", "user": "ana"}, {"app": "shop"}]
    async with AsyncRuntime() as runtime:
        journal = await runtime.get_journal()
        await add_runs("ana", range(10))
        await add_runs("ben", range(10, 300))
        await runtime.list(1)
        before = [await count_operations(metadata) for metadata in filters]
        await add_runs("ben", range(300, 1500))
        after = [await count_operations(metadata) for metadata in filters]
    assert all(0 < new < 1.5 * old for old, new in zip(before, after, strict=True))
