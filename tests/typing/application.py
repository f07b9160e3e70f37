"""Type-checked, and never executed. Exactly the lines marked `# error` must be reported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, assert_type

from outlast import (
    Agent,
    AsyncRun,
    AsyncRuntime,
    Context,
    Middleware,
    Result,
    Run,
    Runtime,
    WorkflowContext,
    events,
    tool,
    workflow,
)
from outlast.events import ModelReplied, TextDelta, ToolFinished


@dataclass
class Deps:
    user_name: str
    is_staff: bool = False


@dataclass
class Ticket:
    name: str


@dataclass
class Refusal:
    reason: str


def load_deps(metadata: Mapping[str, Any]) -> Deps:
    return Deps(metadata["user"])


async def fetch_deps(metadata: Mapping[str, Any]) -> Deps:
    return Deps(metadata["user"])


def refund(context: Context[Deps], order: int) -> str:
    print(context.deps.user_nmae)  # error
    return context.deps.user_name


def build_instructions(context: Context[Deps]) -> str:
    return context.deps.user_name


agent = Agent(
    "support",
    instructions=lambda context: f"You serve {context.deps.user_name}.",
    tools=[tool(refund, enabled=lambda context: context.deps.is_staff)],
    output_type=Ticket,
    deps_factory=load_deps,
    middleware=[Middleware()],
)
assert_type(agent, Agent[Deps, Ticket])
assert_type(Agent("a", output_type=Ticket, deps_factory=fetch_deps), Agent[Deps, Ticket])
assert_type(Agent("a", output_type=Ticket, instructions=build_instructions), Agent[Deps, Ticket])
assert_type(Agent[Deps, Ticket]("a", output_type=Ticket), Agent[Deps, Ticket])
assert_type(Agent("a", output_type=list[Ticket]).run("").output, list[Ticket])
assert_type(Agent("a", output_type=Ticket | Refusal).run("").output, Ticket | Refusal)
assert_type(Agent("a", output_type=Ticket | None).run("").output, Ticket | None)
assert_type(Agent("a", output_type=Literal["yes", "no"]).run("").output, Literal["yes", "no"])
assert_type(Agent("a").run("", deps=7).output, str)
assert_type(Agent("a", output_type=None, deps_factory=fetch_deps), Agent[Deps, str])
assert_type(Agent("a", instructions=build_instructions), Agent[Deps, str])
Agent("a", max_cots=1)  # error
print(Agent("a").run("").output.nmae)  # error
Agent[Deps, Ticket]("a", output_type=Refusal)  # error
Agent[Deps]("a").run("", deps="ana")  # error
agent.run("", deps=Deps("ana"), metadata={"user": "ana"}, history=[])
agent.run("", deps="ana")  # error
agent.run("", metdata={})  # error
print(agent.run("").output.nmae)  # error


@workflow
async def triage(context: WorkflowContext, text: str) -> Ticket:
    result = await context.run_agent(agent, text)
    assert_type(result, Result[Ticket])
    return result.output


async def delegate(context: Context[Deps]) -> None:
    assert_type(await context.run_agent(agent, ""), Result[Ticket])


def use_runtime(runtime: Runtime) -> None:
    run = runtime.send(agent, "", id="chat", message_id="m1", deps=Deps("ana"))
    assert_type(run, Run[Ticket])
    assert_type(run.result(), Result[Ticket])
    assert_type(run.outcome().output, Ticket)
    assert_type(run.fork(1), Run[Ticket])
    assert_type(runtime.run(agent, "").output, Ticket)
    assert_type(runtime.start(agent, ""), Run[Ticket])
    assert_type(runtime.start(triage, ""), Run[Ticket])
    assert_type(runtime.resume(agent, "chat"), Run[Ticket])
    assert_type(runtime.get("chat", agent), Run[Ticket])
    assert_type(runtime.get("chat").result().output, Any)
    print(run.result().output.nmae)  # error
    runtime.run(agent, "", deps="ana")  # error
    runtime.start(agent, "", deps="ana")  # error
    runtime.send(agent, "", deps="ana")  # error
    runtime.resume(agent, "chat", deps="ana")  # error
    runtime.get("chat", agent, deps="ana")  # error
    for event in run.events():
        print(event.text)  # error
        if isinstance(event, TextDelta | events.ReasoningDelta):
            assert_type(event.text, str)
        match event:
            case ToolFinished(output=output):
                assert_type(output, str)
            case ModelReplied():
                print(event.reply.txet)  # error


async def use_async_runtime(runtime: AsyncRuntime) -> None:
    run = await runtime.send(agent, "", id="chat")
    assert_type(run, AsyncRun[Ticket])
    assert_type(await run.result(), Result[Ticket])
    assert_type(await run.outcome(), Result[Ticket])
    assert_type(await run.fork(1), AsyncRun[Ticket])
    assert_type(await agent.arun(""), Result[Ticket])
    assert_type((await (await runtime.get("chat")).result()).output, Any)
    await runtime.start(agent, "", deps="ana")  # error
    await agent.arun("", deps="ana")  # error


def use_no_type_arguments(context: Context, runtime: Runtime) -> tuple[Agent, Run, Result]:
    plain_agent = Agent("a", tools=[agent.as_tool()])
    print(plain_agent.run("", deps=context.deps.anything).output.upper())
    print(Agent("a", handoffs=[agent, plain_agent]).run("", deps=7).output.name)
    return agent, runtime.start(agent, ""), agent.run("")
