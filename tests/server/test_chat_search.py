"""Searching the messages of chats, and listing them by their latest activity."""

from contextlib import closing

import pytest

from outlast import Agent, AsyncRuntime, Verdict, check_answer
from outlast.journal import run_words, search_index
from outlast.testing import ScriptedModel
from tests.server.support import authenticate_by_header, log_in
from tests.support.services import DATABASES, postgres, postgres_url  # noqa: F401


@pytest.mark.parametrize("database", DATABASES)
def test_a_search_matches_every_visible_message_of_the_caller(
    serve, database, request, monkeypatch
):
    if database == "postgres":
        monkeypatch.setenv("OUTLAST_JOURNAL", request.getfixturevalue("postgres_url"))
    censor = check_answer(lambda answer: Verdict("replace", "Vetted") if "Leak" in answer else None)
    model = ScriptedModel("Über", "Leak", lambda request: "Fine")
    operator = serve(Agent("a", model, guardrails=[censor]), authenticate=authenticate_by_header)
    with log_in(operator, user="ann") as ann, log_in(operator, user="bob") as bob:

        def search(client, text, **query):
            page = client.request_json("runs", q=text, **query)
            return [run["id"] for run in page["runs"]], page["total"]

        for client, run_id in [(ann, "old"), (ann, "new"), (bob, "other")]:
            client.run("Hello", id=run_id)
        assert search(ann, "zebra") == ([], 0)
        ann.request_json("runs/old/send", {"text": "Zebra crossing"})
        ann.wait_until_idle("old")
        assert search(ann, "hello ZEBR vetted") == search(operator, "zebra") == (["old"], 1)
        assert search(ann, "leak") == search(bob, "zebra") == ([], 0)
        assert search(ann, "über") == (["new", "old"], 2)
        for text in ("", "über"):
            assert search(ann, text, order="updated", limit=1) == (["old"], 2)
            assert search(operator, text, order="updated", limit=2) == (["old", "other"], 3)
        ann.request_json("runs/old/fork", {"step": 1, "message": "Giraffe", "id": "fork"})
        expected_forks = {"fork": {"source": "old", "step": 1, "message": "Giraffe"}}
        assert ann.request_json("runs", forks=True)["forks"] == expected_forks
        assert search(ann, "giraffe") == (["fork"], 1)


async def test_a_users_search_reads_no_other_users_messages(monkeypatch):
    read_ids = []

    async def record_ids(journal, run_ids, read=run_words.read_chat_texts):
        read_ids.extend(run_ids)
        return await read(journal, run_ids)

    monkeypatch.setattr(run_words, "read_chat_texts", record_ids)
    async with AsyncRuntime() as runtime:
        for user in ("ann", "bob"):
            agent = Agent("a", ScriptedModel("Zebra"))
            await runtime.run(agent, "Hello", id=user, metadata={"user": user})
        with closing(search_index.SearchIndex((await runtime.engine()).journal)) as index:
            await index.synchronize(0)
            query = "zebra", ["completed"], ["a"], 0, 10
            assert (await index.search_runs(*query, {"user": "ann"})).run_ids == ["ann"]
            assert read_ids == ["ann"]
            assert (await index.search_runs(*query)).run_ids == ["bob", "ann"]
            assert read_ids == ["ann", "bob"]
