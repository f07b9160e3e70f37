"""`runtime.send` from a Temporal client, whose workers drive the run."""

import pytest

from outlast import Context, File, Middleware, ToolResult, Verdict, check_answer, tool
from tests.support.agents import add, create_scripted_agent, create_tool_call, echo_last_turn

pytestmark = pytest.mark.xdist_group("cluster")


@pytest.mark.exhaustive
async def test_a_client_converses_through_a_worker(client, start_worker):
    call = create_tool_call("add", a=1, b=2)
    agent = create_scripted_agent("hello", call, echo_last_turn, tools=[tool(add, approval=True)])
    await start_worker(agent)
    history = [{"role": "user", "content": "Earlier."}, {"role": "assistant", "content": "Yes."}]

    def send(text):
        return client.send(agent, text, id="chat", message_id=text, history=history)

    assert (await (await send("a")).result()).output == "hello"
    (pending,) = (await (await send("b")).result()).pending
    run = await send("c")
    event_types = [event.type async for event in run.events()]
    assert event_types == ["message_sent", "approval_requested", "run_waiting"]
    await run.approve(pending.call_id)
    assert (await run.result()).output == "re: c"
    assert (await (await send("a")).result()).output == "hello"
    messages = await run.get_messages()
    user_texts = [item["content"] for item in messages if item["role"] == "user"]
    assert user_texts == ["Earlier.", "a", "b", "c"]


async def test_a_worker_combines_deps_middleware_files_and_a_final_child_run(client, start_worker):
    class AppendUser(Middleware):
        async def wrap_tool_call(self, call, context, call_next):
            return ToolResult(f"{await call_next(call)} for {context.deps}")

    reader = create_scripted_agent(echo_last_turn, name="reader")

    @tool(final=True, enabled=lambda context: context.deps == "ana")
    async def read(context: Context) -> str:
        return (await context.run_agent(reader, context.history[0].text)).output

    agent = create_scripted_agent(
        create_tool_call("read"),
        tools=[read],
        tool_choice="read",
        deps_factory=lambda metadata: metadata["user"],
        middleware=[AppendUser()],
        guardrails=[check_answer(lambda answer: Verdict("replace", answer.replace("41", "##")))],
    )
    await start_worker(agent)
    options = {"metadata": {"user": "ana"}, "files": [File(b"4111", "text/plain", "a.txt")]}
    for _ in range(2):
        run = await client.send(agent, "Read", id="chat", message_id="m", **options)
        assert [output async for output in run.stream_output()] == [
            're: Read\n\n<file name="a.txt">\n##11\n</file> for ana'
        ]
    assert len(reader.model.requests) == 1
