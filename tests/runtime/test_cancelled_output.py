"""What remains of a reply or a call that is cancelled while it streams."""

import asyncio
import json

import pytest

from outlast import Agent, AsyncRuntime, Context, Middleware, Model, check_answer, tool
from outlast.core import events as e
from outlast.core.messages import ToolCall
from outlast.testing import ScriptedModel

SECRET = "sk-test-4f9a8b7c6d5e4f3a2b1c0d9e"


class HangingModel(ScriptedModel):
    """Streams a reply up to its `|`, and never finishes it."""

    def __init__(self, *script):
        super().__init__(*script)
        self.is_hanging = asyncio.Event()

    async def complete(self, request, emit=None):
        reply = await super().complete(request, None)
        head, separator, _ = reply.text.partition("|")
        if separator:
            emit(e.TextDelta("A false start"))
            emit(e.Retrying("Overloaded", 1, 0))
            emit(e.ReasoningDelta("Hmm."))
            emit(e.TextDelta(head))
            self.is_hanging.set()
            await asyncio.Future()
        return reply


async def start_and_cancel(runtime, agent, is_hanging):
    run = await runtime.start(agent, "Go")
    await is_hanging.wait()
    await run.cancel()
    return run


async def list_replies(run):
    return [event.reply for event in await run.history() if isinstance(event, e.ModelReplied)]


async def test_a_cancelled_reply_is_journaled_and_sent_in_every_wire_format(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", SECRET)
    model = HangingModel(f"Once {SECRET} upon {SECRET[:15]}|", "The end.")
    async with AsyncRuntime() as runtime:
        run = await start_and_cancel(runtime, Agent("a", model, max_cost=1), model.is_hanging)
        (reply,) = await list_replies(run)
        assert (reply.text, reply.finish) == ("Once [masked] upon [masked]", "cancelled")
        assert reply.usage.input_tokens and reply.usage.output_tokens
        assert "(stopped before" in "".join(map(str, await run.history()))
        await run.send("Shorter")
        assert (await run.result()).output == "The end."
    request = model.requests[-1]
    assert "stopped your reply" in request.turns[2].text and request.turns[3].text == "Shorter"
    for spec in ("openai/gpt-5", "openai-chat/x", "anthropic/claude-x", "gemini/x", "ollama/x"):
        body = json.dumps(json.loads(Model(spec, base_url="http://127.0.0.1/v1").render(request)))
        assert body.index("Once [masked]") < body.index("stopped your") < body.index("Shorter")
        if spec.startswith("anthropic"):  # it rejects reasoning that has no signature
            assert "Hmm." not in body


async def test_a_resume_after_a_cancelled_reply_requests_a_complete_answer():
    model = HangingModel("Half|", "All of it.")
    agent = Agent("a", model)
    async with AsyncRuntime() as runtime:
        run = await start_and_cancel(runtime, agent, model.is_hanging)
        assert (await (await runtime.resume(agent, run.id)).result()).output == "All of it."
    assert "in full" in model.requests[-1].turns[-1].text


class ReplyCensor(Middleware):
    async def wrap_model_request(self, request, context, call_next):
        return await call_next(request)


@pytest.mark.parametrize(
    "options",
    [{"guardrails": [check_answer(lambda answer: None)]}, {"middleware": [ReplyCensor()]}],
)
async def test_withheld_text_is_not_journaled(options):
    model = HangingModel("Confidential|")
    async with AsyncRuntime() as runtime:
        run = await start_and_cancel(runtime, Agent("a", model, **options), model.is_hanging)
        export = await runtime.export(run.id)
    assert b"Confidential" not in export and b"Hmm" not in export


async def test_sub_agents_retain_their_replies_and_their_calls_output():
    has_emitted = asyncio.Event()

    @tool
    async def build(context: Context) -> str:
        """Build."""
        context.emit("step 1 of 9")
        has_emitted.set()
        return await asyncio.Future()

    model = HangingModel("Half|")
    children = [Agent("writer", model), Agent("builder", ScriptedModel(ToolCall("build")), [build])]
    calls = [ToolCall(child.name, {"prompt": "Go"}) for child in children]
    agent = Agent("boss", ScriptedModel(calls), [child.as_tool() for child in children])
    async with AsyncRuntime() as runtime:
        run = await runtime.start(agent, "Go")
        await asyncio.gather(model.is_hanging.wait(), has_emitted.wait())
        await run.cancel()
        export = await runtime.export(run.id)
    assert b'"text":"Half"' in export and b"step 1 of 9\\n[This call was cancelled" in export
