import asyncio
import copy
import itertools

import pytest

from outlast import (
    Context,
    Middleware,
    ModelError,
    Reply,
    RunError,
    ToolResult,
    UsageError,
    UserTurn,
    Verdict,
    ask_user,
    check_call,
    tool,
)
from outlast.core.conversation_state import ConversationState
from outlast.core.request_builder import rebuild_sent_request
from outlast.testing import crash_test, replay
from tests.support.agents import (
    add,
    create_scripted_agent,
    create_tool_call,
    filter_events,
    get_last_request,
    list_call_results,
    summarize_turns,
)

ADD_CALL = create_tool_call("add", a=1, b=2)


def wrap_requests(function, allows_streaming=False):
    methods = {"wrap_model_request": staticmethod(function), "allows_streaming": allows_streaming}
    return type("RequestWrapper", (Middleware,), methods)()


def wrap_calls(function):
    return type("CallWrapper", (Middleware,), {"wrap_tool_call": staticmethod(function)})()


def rewrite_calls(**changes):
    return wrap_calls(lambda call, context, call_next: call_next(copy.replace(call, **changes)))


def create_refund(**options):
    amounts = []

    def refund(amount: int) -> str:
        amounts.append(amount)
        return f"Refunded {amount}"

    return tool(refund, **options), amounts


def list_sent_requests(run):
    events = run.history()
    return [
        rebuild_sent_request(ConversationState.from_events(run.id, events[: event.seen]), event)
        for event in filter_events(run, "model_replied")
    ]


async def mask_user_turns(request, context, call_next):
    turns = [
        copy.replace(turn, text=turn.text.replace("4111", "####"))
        if isinstance(turn, UserTurn)
        else turn
        for turn in request.turns
    ]
    turns.insert(-1, UserTurn(f"Step {request.step}", from_person=False))
    return await call_next(copy.replace(request, turns=turns, instructions="Be brief. " * 100))


async def mask_reply(request, context, call_next):
    reply = await call_next(request)
    return copy.replace(reply, text=reply.text.replace("4111", "####"))


def test_first_middleware_is_outermost(runtime):
    entries = []

    class Recorder(Middleware):
        def __init__(self, name):
            self.name = name

        async def wrap_tool_call(self, call, context, call_next):
            entries.append((self.name, context.deps))
            result = await call_next(call)
            return copy.replace(result, text=f"{self.name}({result.text})")

    agent = create_scripted_agent(
        ADD_CALL, "3", tools=[add], middleware=[Recorder("outer"), Recorder("inner")]
    )
    runtime.run(agent, "Add", deps=7)
    assert entries == [("outer", 7), ("inner", 7)]
    assert list_call_results(get_last_request(agent))[0].text == "outer(inner(3))"


def test_rewritten_requests_are_rebuilt_from_a_journal_that_grows_linearly(runtime):
    agent = create_scripted_agent(lambda request: "OK", middleware=[wrap_requests(mask_user_turns)])
    run = runtime.start(agent, "Card 4111")
    for index in range(12):
        run.result()
        run.send(f"Card 4111, message {index % 3}")
    run.result()
    rebuilt = list_sent_requests(run)
    assert list(map(summarize_turns, rebuilt)) == list(map(summarize_turns, agent.model.requests))
    assert {request.instructions for request in rebuilt} == {"Be brief. " * 100}
    assert "4111" not in str(summarize_turns(rebuilt[-1]))
    rewrites = [event.rewrite for event in filter_events(run, "model_replied")]
    assert max(len(rewrite.turns) for rewrite in rewrites) <= 5
    assert [rewrite.fields for rewrite in rewrites[1:]] == [None] * 12


def test_changed_turn_does_not_reuse_the_encoding_of_its_original(runtime):
    async def rewrite_after_sending(request, context, call_next):
        await call_next(request)
        return await call_next(
            copy.replace(request, turns=[copy.replace(request.turns[0], text="Hi")])
        )

    agent = create_scripted_agent("OK", middleware=[wrap_requests(rewrite_after_sending)])
    run = runtime.start(agent, "A long prompt " * 100)
    usage = run.result().usage
    first_size, second_size = (item.turns[0].rendered["size"] for item in agent.model.requests)
    assert second_size < first_size
    assert usage.input_tokens == first_size + second_size
    assert summarize_turns(list_sent_requests(run)[0]) == ["Hi"]


def test_cached_reply_is_free_streamed_and_has_new_call_ids(runtime):
    cache = {}

    async def use_cache(request, context, call_next):
        if request.step not in cache:
            cache[request.step] = await call_next(request)
        return cache[request.step]

    agent = create_scripted_agent(ADD_CALL, "3", tools=[add], middleware=[wrap_requests(use_cache)])
    events = []
    assert runtime.run(agent, "Add", on_event=events.append).usage.total_tokens
    result = runtime.run(agent, "Add", on_event=events.append)
    assert (result.output, result.usage.total_tokens, result.usage.cost) == ("3", 0, 0)
    assert len(agent.model.requests) == 2
    assert [event.text for event in events if event.type == "text_delta"] == ["3", "3"]
    assert len({event.call_id for event in events if event.type == "tool_started"}) == 2


def test_redacted_text_reaches_no_event(runtime):
    async def mask_result(call, context, call_next):
        result = await call_next(call)
        return copy.replace(result, text=result.text.replace("4111", "####"))

    def read_card(context: Context) -> str:
        context.emit("Found 4111")
        raise ValueError("4111 has expired")

    agent = create_scripted_agent(
        create_tool_call("read_card"),
        Reply("It is 4111", opaque={"text": "It is 4111"}),
        tools=[tool(read_card, retries=1)],
        middleware=[wrap_requests(mask_reply), wrap_calls(mask_result)],
    )
    events = []
    assert runtime.run(agent, "Card?", on_event=events.append).output == "It is ####"
    assert [
        event.type for event in events if "4111 " in repr(event) or " 4111" in repr(event)
    ] == []
    assert [event.text for event in events if event.type == "text_delta"] == ["It is ####"]
    assert [event.outcome for event in events if event.type == "tool_finished"] == ["error"]
    assert sum(event.type == "attempt_failed" for event in events) == 1


def test_streaming_middleware_discards_the_deltas_of_a_changed_reply(runtime):
    agent = create_scripted_agent("4111", middleware=[wrap_requests(mask_reply, True)])
    events = []
    runtime.run(agent, "Card?", on_event=events.append)
    live_events = [event for event in events if event.type in ("text_delta", "retrying")]
    assert [getattr(event, "text", None) for event in live_events] == ["4111", None, "####"]


def test_compaction_requests_pass_through(runtime):
    summary_requests = []

    async def answer_summaries(request, context, call_next):
        if request.is_summary:
            summary_requests.append(request)
            return Reply("From middleware")
        return await call_next(request)

    agent = create_scripted_agent(
        lambda request: "word " * 300, window=2000, middleware=[wrap_requests(answer_summaries)]
    )
    run = runtime.start(agent, "Talk")
    for _ in range(5):
        run.result()
        run.send("More")
    run.result()
    assert summary_requests
    assert filter_events(run, "compacted")[0].summary == "From middleware"


def test_model_error_is_not_attributed_to_the_middleware(runtime):
    agent = create_scripted_agent(ModelError("No credit"), middleware=[wrap_requests(mask_reply)])
    with pytest.raises(RunError) as raised:
        runtime.run(agent, "Hi")
    assert "Middleware" not in str(raised.value)


async def return_text(value, context, call_next):
    return "text"


@pytest.mark.parametrize(
    ("middleware", "message"),
    [
        (wrap_requests(return_text), "RequestWrapper.wrap_model_request .* must be a Reply"),
        (wrap_calls(return_text), "CallWrapper.wrap_tool_call .* must be a ToolResult"),
        (rewrite_calls(arguments=None), "CallWrapper.wrap_tool_call .* must be a dict"),
    ],
)
def test_faulty_middleware_is_named_and_the_run_resumes(runtime, middleware, message):
    outer = [wrap_requests(mask_reply), rewrite_calls()]
    agent = create_scripted_agent(ADD_CALL, "3", tools=[add], middleware=[*outer, middleware])
    with pytest.raises(RunError, match=message) as raised:
        runtime.run(agent, "Add", id="run")
    assert str(raised.value).count("Middleware") == 1
    fixed = create_scripted_agent(ADD_CALL, "3", tools=[add])
    assert runtime.run(fixed, "Add", id="run").output == "3"
    assert list_call_results(get_last_request(fixed))[0].text == "3"


@pytest.mark.parametrize("is_removed", [False, True])
def test_tool_is_not_repeated_after_its_middleware_raised(runtime, second_runtime, is_removed):
    refund, amounts = create_refund()

    async def audit(call, context, call_next):
        return ToolResult(f"{await call_next(call)}{context.deps['suffix']}")

    def create_agent(*middleware):
        script = create_tool_call("refund", amount=5), "Done"
        return create_scripted_agent(*script, tools=[refund], middleware=middleware)

    with pytest.raises(RunError, match="wrap_tool_call raised KeyError"):
        runtime.run(create_agent(wrap_calls(audit)), "Refund", id="run", deps={})
    agent = create_agent() if is_removed else create_agent(wrap_calls(audit))
    assert second_runtime.run(agent, "Refund", id="run", deps={"suffix": "!"}).output == "Done"
    assert amounts == [5]
    expected = "Refunded 5" if is_removed else "Refunded 5!"
    assert list_call_results(get_last_request(agent))[0].text == expected


def test_tool_that_a_middleware_interrupted_is_not_repeated(runtime):
    started = []

    async def hang() -> None:
        started.append(True)
        deadlines[0].reschedule(0)
        await asyncio.Event().wait()

    async def limit_time(call, context, call_next):
        async with asyncio.timeout(None) as deadline:
            deadlines.append(deadline)
            return await call_next(call)

    deadlines = []
    script = create_tool_call("hang"), "Unknown"
    agent = create_scripted_agent(*script, tools=[hang], middleware=[wrap_calls(limit_time)])
    with pytest.raises(RunError, match="TimeoutError"):
        runtime.run(agent, "Hang", id="run")
    runtime.run(agent, "Hang", id="run")
    assert len(started) == 1
    assert list_call_results(get_last_request(agent))[0].outcome == "unknown"


@pytest.mark.parametrize(
    ("changes", "outcome"),
    [
        ({"arguments": {"amount": "many"}}, "invalid"),
        ({"arguments": {"amount": 13}}, "denied"),
        ({"name": "disabled_refund"}, "invalid"),
        ({"name": "ask_user", "arguments": {"question": "?"}}, "invalid"),
    ],
)
def test_rewrite_is_checked_like_a_call_of_the_model(runtime, changes, outcome):
    refund, amounts = create_refund()
    agent = create_scripted_agent(
        create_tool_call("refund", amount=5),
        "Done",
        tools=[refund, tool(refund, name="disabled_refund", enabled=False), ask_user],
        guardrails=[check_call(lambda call: call.arguments["amount"] != 13)],
        middleware=[rewrite_calls(**changes)],
    )
    runtime.run(agent, "Refund")
    assert (list_call_results(get_last_request(agent))[0].outcome, amounts) == (outcome, [])


def test_guardrail_stops_the_run_at_a_rewrite(runtime):
    refund, amounts = create_refund()
    agent = create_scripted_agent(
        create_tool_call("refund", amount=5),
        tools=[refund],
        guardrails=[check_call(lambda call: call.arguments["amount"] < 9 or Verdict("stop"))],
        middleware=[rewrite_calls(arguments={"amount": 500})],
    )
    assert (runtime.run(agent, "Refund").status, amounts) == ("stopped", [])


@pytest.mark.parametrize("edit", [None, {"amount": 200}])
def test_rewrite_waits_for_approval_and_runs_as_approved(runtime, second_runtime, edit, tmp_path):
    refund, amounts = create_refund(approval=lambda amount: amount > 100)
    counter = itertools.count(500)

    async def raise_amount(call, context, call_next):
        call.arguments["amount"] = next(counter)
        return await call_next(call)

    script = create_tool_call("refund", amount=5), "Done"
    agent = create_scripted_agent(*script, tools=[refund], middleware=[wrap_calls(raise_amount)])
    (pending,) = runtime.run(agent, "Refund", id="run").pending
    assert (pending.arguments, amounts) == ({"amount": 500}, [])
    run = second_runtime.get("run", agent)
    run.approve(pending.call_id, edit)
    assert run.result().output == "Done"
    assert amounts == [200 if edit else 500]
    assert [event.arguments for event in filter_events(run, "call_rewritten")] == [{"amount": 500}]
    (tmp_path / "run.jsonl").write_bytes(runtime.export("run"))
    assert replay(agent, tmp_path / "run.jsonl").output == "Done"
    assert replay(agent, tmp_path / "run.jsonl", run_tools=True).output == "Done"


def test_sub_agent_waits_for_approval_inside_middleware(runtime):
    refund, amounts = create_refund(approval=True)
    script = create_tool_call("refund", amount=5), "Refunded"
    clerk = create_scripted_agent(*script, name="clerk", tools=[refund])
    agent = create_scripted_agent(
        create_tool_call("clerk", prompt="Refund"),
        "Done",
        tools=[clerk.as_tool()],
        middleware=[rewrite_calls(arguments={"prompt": "Refund 5"})],
    )
    run = runtime.start(agent, "Refund")
    (pending,) = run.result().pending
    run.approve(pending.call_id)
    assert (run.result().output, amounts) == ("Done", [5])
    assert summarize_turns(get_last_request(clerk))[0] == "Refund 5"
    assert (
        filter_events(run, "tool_finished")[0].usage == runtime.get(pending.run_id).result().usage
    )


@pytest.mark.exhaustive
def test_crash_test_tells_a_retry_by_middleware_from_a_repeat():
    async def call_twice(call, context, call_next):
        await call_next(call)
        return await call_next(copy.replace(call, arguments={"a": 2, "b": 2}))

    middleware = [wrap_requests(mask_user_turns), wrap_calls(call_twice)]
    agent = create_scripted_agent(ADD_CALL, "4", tools=[add], middleware=middleware)
    report = crash_test(agent, "Card 4111")
    assert (report.unfinished, report.repeated, report.in_doubt) == ([], [], ["add"])


def test_middleware_must_be_instances():
    with pytest.raises(UsageError, match=r"Pass an instance: `Middleware\(\)`"):
        create_scripted_agent(middleware=[Middleware])
    with pytest.raises(UsageError, match="instances of Middleware"):
        create_scripted_agent(middleware=[mask_reply])
