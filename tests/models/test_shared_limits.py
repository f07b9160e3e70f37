"""The shared back-off and the limits of `Model`, against real servers."""

import asyncio
import os
import threading
import time

import pytest

from outlast import Agent, AsyncRuntime, Model, Runtime, tool
from outlast.core.errors import UsageError
from outlast.models.remote import exchange
from outlast.testing import ScriptedModel
from tests.models.limited_providers import TokenBucket
from tests.models.samples import build_question, build_response
from tests.models.server import build_error_response
from tests.support.agents import add, create_tool_call
from tests.support.environment import wait_until
from tests.support.fake_provider import FakeProvider


@pytest.mark.exhaustive
async def test_models_on_several_event_loops_share_one_back_off(server):
    bucket, statuses = TokenBucket(40, 5), []

    def respond(request):
        statuses.append(200 if bucket.admit(time.monotonic(), 1) is None else 429)
        return build_response("chat") if statuses[-1] == 200 else build_error_response(429, "Wait.")

    async def ask_many():
        return await asyncio.gather(*(server.create_model().ask("Hi") for _ in range(40)))

    server.set_responses(respond)
    batches = await asyncio.gather(*(asyncio.to_thread(asyncio.run, ask_many()) for _ in range(3)))
    assert [reply.text for batch in batches for reply in batch] == ["Sunny."] * 120
    assert 0 < statuses.count(429) < 2 * 120


async def test_an_account_that_must_wait_does_not_delay_another(server):
    refusal = build_error_response(429, "Please retry in 100s.")
    server.set_responses(refusal, build_response("chat"))
    refused = asyncio.Event()
    model = server.create_model(api_key="first-account-key")
    waiting = asyncio.create_task(model.complete(build_question(), lambda event: refused.set()))
    await refused.wait()
    same_account = asyncio.create_task(server.create_model(api_key="first-account-key").ask("Hi"))
    assert (await server.create_model(api_key="second-account-key").ask("Hi")).text == "Sunny."
    assert len(server.requests) == 2
    for task in (waiting, same_account):
        task.cancel()


async def test_a_model_that_is_set_during_the_first_wait_gets_the_request(server, monkeypatch):
    monkeypatch.setattr(exchange, "_QUEUE_NOTICE_DELAY_SECONDS", 0)
    server.set_responses(build_response("chat"))
    model = server.create_model("openai-chat/once-a-day", requests_per_minute=1 / 1440)
    await model.ask("Hi")
    async with AsyncRuntime() as runtime:
        run = await runtime.start(Agent("a", model), "Go")
        async for event in run.events():
            if event.type == "notice" and event.kind == "queued":
                await run.set_model(ScriptedModel("From the other model"))
        assert (await run.result()).output == "From the other model"
    assert len(server.requests) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_max_concurrency_spans_instances_and_threads_but_not_a_fork():
    released, active, peaks = threading.Event(), [], []

    def reply_when_released(request):
        if request["messages"][-1]["content"] == "child":
            return "Done."
        active.append(request)
        peaks.append(len(active))
        released.wait(60)
        active.pop()
        return "Done."

    with FakeProvider(reply_when_released) as provider:

        def ask(prompt):
            return asyncio.run(provider.model(max_concurrency=2).ask(prompt)).text

        threads = [threading.Thread(target=ask, args=["parent"]) for _ in range(6)]
        for thread in threads:
            thread.start()
        wait_until(lambda: len(active) == 2)
        if not (pid := os.fork()):
            try:
                os._exit(ask("child") != "Done.")
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        released.set()
        for thread in threads:
            thread.join()
    assert (len(peaks), max(peaks)) == (6, 2)


def test_the_limits_are_journaled_with_the_run():
    @tool(approval=True)
    def refund() -> str:
        """Refund the order."""
        return "Refunded."

    with FakeProvider(create_tool_call("refund"), "Done.") as provider, Runtime() as runtime:
        model = provider.model(max_concurrency=3, requests_per_minute=6000)
        runtime.run(Agent("shop", tools=[refund]), "Go.", id="limited", model=model)
        (override,) = [e for e in runtime.get("limited").history() if e.type == "overridden"]
    assert Model(**override.models[0]).settings() == model.settings()
    assert model.settings().items() >= {"max_concurrency": 3, "requests_per_minute": 6000}.items()


def test_max_concurrency_applies_after_a_resume_from_the_journal():
    active, peaks = [], []

    def count_active(request):
        active.append(request)
        peaks.append(len(active))
        time.sleep(0.01)  # so that unlimited requests would overlap
        active.pop()
        return "Done."

    agent = Agent("shop", tools=[tool(add, approval=True)])
    with FakeProvider(create_tool_call("add", a=1, b=2), count_active) as provider:
        with Runtime() as runtime:
            model = provider.model(max_concurrency=1)
            results = [runtime.run(agent, "Go.", model=model) for _ in range(5)]
            for result in results:
                runtime.get(result.id).approve(result.pending[0].call_id)
        with Runtime() as runtime:
            runs = [runtime.resume(agent, result.id) for result in results]
            assert [run.result().output for run in runs] == ["Done."] * 5
    assert peaks == [1] * 5


@pytest.mark.parametrize("retries", [0, 1])
async def test_runs_in_a_shared_back_off_move_to_their_fallback(server, retries):
    def respond(request):
        is_refused = request.json["model"] == "m"
        return build_error_response(429, "Wait.") if is_refused else build_response("chat")

    server.set_responses(respond)
    models = [server.create_model(retries=retries), server.create_model("openai-chat/fallback")]
    agent = Agent("a", models)
    results = await asyncio.gather(*(agent.arun("Hi") for _ in range(20)))
    assert [result.output for result in results] == ["Sunny."] * 20
    assert len(server.requests) <= 20 * (retries + 2)


@pytest.mark.parametrize("name", ["max_concurrency", "requests_per_minute"])
@pytest.mark.parametrize("value", [0, -1, True, "5", float("inf"), float("nan")])
def test_an_invalid_limit_is_rejected_by_name(name, value):
    with pytest.raises(UsageError, match=name):
        Model("openai/gpt", **{name: value})


def test_the_embedded_model_rejects_limits():
    with pytest.raises(UsageError, match="max_concurrency"):
        Model("local", max_concurrency=2)
