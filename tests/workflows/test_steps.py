"""A workflow's steps: their results, types, errors and options."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

import pytest
from pydantic import BaseModel, SecretStr

from outlast import (
    Context,
    RunError,
    Runtime,
    StepError,
    UsageError,
    WorkflowContext,
    tool,
    workflow,
)
from tests.support.agents import add, create_scripted_agent, filter_events


@dataclass
class Order:
    number: int
    due: date


class Customer(BaseModel):
    name: str
    tags: set[str] = set()


class Account(BaseModel):
    password: SecretStr


@dataclass
class Approved:
    reason: str


@dataclass
class Rejected:
    reason: str


def test_steps_run_once_across_a_signal():
    executed = []

    async def double(number: int) -> int:
        executed.append(number)
        return number * 2

    @workflow
    async def pipeline(context: WorkflowContext, numbers: list[int]) -> int:
        doubled = await context.map(lambda number: context.run_step(double, number), numbers)
        await context.sleep(0.001)
        return await context.run_step(add, sum(doubled), await context.wait_for_signal("extra"))

    assert pipeline.run([1, 2, 3], id="one").status == "waiting"
    with Runtime() as runtime:
        run = runtime.get("one", pipeline)
        run.signal("extra", 100)
        assert run.result().output == 112
        assert runtime.get("one").result().output == 112
        assert run.info().steps == 6
    assert pipeline.run([1, 2, 3], id="one").output == 112
    assert executed == [1, 2, 3]
    with pytest.raises(UsageError, match="another input"):
        pipeline.run([4], id="one")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Order, Order(7, date(2027, 1, 9))),
        (list[Order], [Order(7, date(2027, 1, 9))]),
        (dict[int, Customer], {1: Customer(name="Ana", tags={"a", "b"})}),
        (Customer | None, None),
        (Approved | Rejected, Rejected("late")),
        (Order | Customer, Customer(name="Ana")),
        (str | bytes, b"ab"),
        (str | date, date(2027, 1, 9)),
        (list[int] | tuple[int, ...], (1,)),
        (dict, {"$class": "date", "$value": "2027-01-09"}),
        (tuple[int, bytes], (2**70, b"\xff\x00")),
        (set[str], {"a", "b"}),
        (Path, Path("a/b")),
        (float, math.inf),
        (str, "nul \0, surrogate \ud800, [masked:PATH#0]"),
        (None, None),
    ],
)
def test_values_keep_their_types_on_every_execution(runtime, annotation, value):
    received = []

    def echo(item: annotation) -> annotation:
        return item

    @workflow
    async def typed(context, item: annotation) -> annotation:
        received.append(await context.run_step(echo, item))
        await context.wait_for_signal("go")
        return received[-1]

    run = runtime.start(typed, value)
    run.result()
    run.signal("go")
    assert [run.result().output, *received] == [value] * 3


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (object, object(), "type object has no JSON form"),
        (int, "seven", "Expected `int`"),
        (list[Approved | Rejected], [Rejected("x")], "would come back as a Approved"),
        (Account, Account(password="hunter2"), "SecretStr"),
    ],
)
def test_a_result_that_cannot_be_journaled_names_its_step(runtime, annotation, value, cause):
    attempts = []

    @tool(retries=2)
    def produce() -> annotation:
        attempts.append(1)
        return value

    @workflow
    async def broken(context):
        await context.run_step(produce)

    with pytest.raises(RunError, match=f"The result of step 'produce'.*{cause}"):
        runtime.run(broken)
    assert attempts == [1]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda context: context.run_step(add, object(), 1), "Argument 'a' of step 'add'"),
        (lambda context: context.run_step(3), "run_step takes a function"),
        (lambda context: context.run_step(add, 1, 2, key=3), "must be a non-empty str"),
        (lambda context: context.run_step(create_scripted_agent()), "run_agent"),
        (lambda context: context.run_agent(add, "hi"), "run_agent takes an Agent"),
        (lambda context: context.run_workflow(add), "run_workflow takes a @workflow"),
        (lambda context: context.sleep("1h"), "duration must be a timedelta"),
        (lambda context: context.sleep(math.inf), "duration must be a timedelta"),
        (lambda context: context.wait_for_signal(""), "name must be"),
        (lambda context: context.map(str, [1]), "map takes a function that awaits"),
        (lambda context: context.map(context.sleep, [1], 0), "max_concurrency must be"),
        (lambda context: create_scripted_agent("hi").run("hi"), "run_agent"),
        (lambda context: create_scripted_agent("hi").arun("hi"), "run_agent"),
        (lambda context: asyncio.open_connection("127.0.0.1", 1), "run_step"),
        (lambda context: context.run_step(lambda: context.sleep(1)), "outside its workflow"),
        (
            lambda context: context.map(lambda n: context.run_step(add, n, 1, key="k"), [1, 2]),
            "'add' has key='k', which this run has already used",
        ),
    ],
)
def test_misuse_names_the_cause(runtime, operation, message):
    @workflow
    async def broken(context):
        await operation(context)

    with pytest.raises(RunError, match=message):
        runtime.run(broken)


def test_invalid_definitions_and_inputs_write_nothing(runtime):
    with pytest.raises(UsageError, match="async def"):
        workflow(add)

    @workflow(name="ship")
    async def ship_order(context, order: Order) -> int:
        return order.number

    with pytest.raises(UsageError, match="The input of workflow 'ship'"):
        runtime.run(ship_order, {"number": "x"})
    with pytest.raises(UsageError, match="takes no `model`"):
        runtime.run(ship_order, None, model="openai/gpt")
    with pytest.raises(UsageError, match="receives no messages"):
        runtime.send(ship_order, "hello")
    assert runtime.list() == []
    assert runtime.run(ship_order, '{"number": 7, "due": "2027-01-09"}').output == 7


def test_an_error_is_the_same_on_replay(runtime):
    errors = []

    def look_up(name):
        raise KeyError(name)

    @workflow
    async def careful(context):
        try:
            await context.run_step(look_up, "x")
        except StepError as error:
            errors.append((error.step, error.type_name, error.message, str(error)))
        await context.wait_for_signal("go")

    run = runtime.start(careful)
    run.result()
    run.signal("go")
    assert run.result().status == "completed"
    assert (
        errors == [("look_up", "KeyError", "'x'", "Step 'look_up' failed with KeyError: 'x'")] * 2
    )


def test_retries_share_an_idempotency_key_and_get_fresh_arguments(runtime):
    attempts = []

    @tool(retries=1)
    def charge(context: Context, items: list[int], *, currency: str) -> str:
        attempts.append((context.call_id, context.deps, items.pop(), currency))
        if len(attempts) == 1:
            raise ConnectionError
        return "paid"

    @workflow
    async def pay(context):
        items = [5]
        return [await context.run_step(partial(charge, currency="EUR"), items), items, context.deps]

    assert runtime.run(pay, deps="bank").output == ["paid", [5], "bank"]
    assert attempts == [(attempts[0][0], "bank", 5, "EUR")] * 2


def test_a_disabled_tool_does_not_run(runtime):
    staff_add = tool(add, enabled=lambda context: context.metadata["is_staff"])

    @workflow
    async def flow(context):
        return await context.run_step(staff_add, 1, 2)

    assert runtime.run(flow, metadata={"is_staff": True}).output == 3
    with pytest.raises(RunError, match="not enabled"):
        runtime.run(flow, metadata={"is_staff": False})


def test_a_generator_gives_a_list(runtime):
    def list_dates() -> Iterator[date]:
        yield date(2027, 1, 9)

    @workflow
    async def flow(context):
        return await context.run_step(list_dates) == [date(2027, 1, 9)]

    assert runtime.run(flow).output is True


def test_a_timeout_is_a_step_error(runtime):
    @tool(timeout=0.01)
    async def hang():
        await asyncio.Event().wait()

    @workflow
    async def slow(context):
        with pytest.raises(StepError) as raised:
            await context.run_step(hang)
        return [raised.value.type_name, raised.value.outcome]

    assert runtime.run(slow).output == ["TimeoutError", "timeout"]


def test_approvals_rules_edits_and_denials(runtime):
    @tool(approval=lambda amount: amount > 10)
    def refund(amount: int) -> int:
        return amount

    @workflow
    async def refunds(context):
        steps = (context.run_step(refund, amount) for amount in (5, 20, 30, 40, 50))
        results = await asyncio.gather(*steps, return_exceptions=True)
        return [item.outcome if isinstance(item, StepError) else item for item in results]

    run = runtime.start(refunds)
    call_ids = {item.arguments["amount"]: item.call_id for item in run.result().pending}
    assert sorted(call_ids) == [20, 30, 40, 50]
    with pytest.raises(UsageError, match="don't fit refund"):
        run.approve(call_ids[20], {"amount": "lots"})
    run.approve(call_ids[20], {"amount": 15})
    run.deny(call_ids[30], "too much")
    assert len(run.result().pending) == 2
    run.approve(call_ids[40], always=True)
    assert run.result().output == [5, 15, "denied", 40, 50]


def test_map_limits_concurrency_and_labels_its_steps(runtime):
    active, peaks = set(), []

    async def square(number: int) -> int:
        active.add(number)
        peaks.append(len(active))
        while len(peaks) < 3:
            await asyncio.sleep(0)
        active.remove(number)
        return number**2

    @workflow
    async def squares(context):
        assert await context.map(context.sleep, []) == []
        return await context.map(lambda n: context.run_step(square, n), range(9), 3)

    run = runtime.start(squares)
    assert run.result().output == [number**2 for number in range(9)]
    assert max(peaks) == 3
    labels = [event.maps[0] for event in filter_events(run, "step_scheduled")]
    assert [(item.index, item.size) for item in labels] == [(index, 9) for index in range(9)]


def test_an_in_order_tool_runs_alone(runtime):
    calls = []

    async def read(name: str) -> None:
        calls.append(f"+{name}")
        await asyncio.sleep(0)
        calls.append(f"-{name}")

    write = tool(read, name="write", in_order=True)

    @workflow
    async def ordered(context):
        steps = (read, "a"), (write, "b"), (read, "c")
        await asyncio.gather(*(context.run_step(*step) for step in steps))

    runtime.run(ordered)
    assert calls == ["+a", "-a", "+b", "-b", "+c", "-c"]


def test_a_secret_survives_replay_and_is_never_stored(runtime, monkeypatch):
    secret = "sk-live-4f9a8b7c6d5e4f3a2b1c"
    monkeypatch.setenv("PAYMENT_API_KEY", secret)
    received = []

    def get_header() -> str:
        return f"Bearer {secret}"

    @workflow
    async def call_service(context):
        header = await context.run_step(get_header)
        await context.run_step(received.append, header)
        await context.wait_for_signal("go")
        await context.run_step(received.append, header)
        return header

    run = runtime.start(call_service)
    run.result()
    monkeypatch.delenv("PAYMENT_API_KEY")
    run.signal("go")
    with pytest.raises(RunError, match="PAYMENT_API_KEY, which this process lacks"):
        run.result()
    monkeypatch.setenv("PAYMENT_API_KEY", secret)
    assert runtime.resume(call_service, run.id).result().output == "Bearer [masked]"
    assert received == [f"Bearer {secret}"] * 2
    assert secret not in repr(run.history())
