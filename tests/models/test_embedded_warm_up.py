"""Loading the model and the prompt prefix before the first message, and reporting progress."""
# ruff: noqa: F811 (imported fixtures)

import asyncio
import os
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from outlast import Agent, AsyncRuntime, Model
from outlast.assistant import assistant
from outlast.cli.output import format_progress
from outlast.core.events import Notice
from outlast.core.messages import Request, UserTurn
from outlast.core.toolset import Kit, Toolset
from outlast.models.embedded import progress
from outlast.models.embedded.model import EmbeddedModel
from outlast.runtime.warm_up import preview_request, warm_up_agent
from outlast.testing import ScriptedModel
from outlast.tools import calculate
from tests.models.test_embedded_conversion import assets_directory, hub  # noqa: F401
from tests.support.environment import wait_until
from tests.support.processes import OUTLAST, kill_process, start_process
from tests.support.repositories import write_files
from tests.support.tiny_qwen import model_path  # noqa: F401

pytestmark = [pytest.mark.xdist_group("embedded"), pytest.mark.timeout(900)]

INSTRUCTIONS = "Be brief. " * 100


@pytest.mark.parametrize("has_workspace", [False, True])
async def test_preview_equals_the_assistants_first_request(has_workspace, tmp_path):
    skill = "---\nname: release\ndescription: Publish a version.\n---\nTag it."
    files = {"AGENTS.md": "Use tabs.", ".agents/skills/release/SKILL.md": skill}
    write_files(tmp_path / "project", files)
    model = ScriptedModel("Hello.")
    model.spec = "local"
    agent = assistant(tmp_path / "project" if has_workspace else None, model=model)
    async with AsyncRuntime() as runtime:
        journal = await runtime.get_journal()
        preview = await preview_request(journal, agent, [model])
        assert not await runtime.list()
        assert not list(journal.files_directory.glob("*"))
        await runtime.run(agent, "Hello")
    first_request = model.requests[0]
    assert (preview.instructions, preview.tools) == (
        first_request.instructions,
        first_request.tools,
    )
    for text in ("Use tabs.", "Publish a version."):
        assert (text in preview.instructions) == has_workspace


@pytest.mark.parametrize("protocol", ["native", "react"])
async def test_first_message_does_not_evaluate_the_prefix_again(model_path, protocol):
    model = Model(f"local/{model_path}", max_output_tokens=1, protocol=protocol)
    agent = Agent("sums", model, [calculate], instructions=INSTRUCTIONS, max_steps=1)
    notices = []
    async with AsyncRuntime() as runtime:
        await warm_up_agent(runtime, agent, None, notices.append)
        assert not await runtime.list()
        events = []
        await runtime.run(agent, "Hello", on_event=events.append)
    assert notices[0].done == 0
    assert notices[-1].done == notices[-1].total
    assert not [event for event in events if event.type == "notice" and "tools" in event.text]
    reply = next(event.reply for event in events if event.type == "model_replied")
    assert reply.usage.cached_tokens > len(INSTRUCTIONS)


async def test_request_during_a_warm_up_shows_its_progress_and_reuses_its_work(model_path):
    model = EmbeddedModel(str(model_path), max_output_tokens=1)
    await model.warm_up(None)
    server = model._loaded[1]
    warm_up_events, request_events, tasks = [], [], []
    async with server.acquire_slot():
        for coroutine in (
            model.warm_up(Request([], INSTRUCTIONS), warm_up_events.append),
            model.complete(Request([UserTurn("Hi")], INSTRUCTIONS), request_events.append),
        ):
            tasks.append(asyncio.create_task(coroutine))
            while len(server._queue) <= len(tasks):
                await asyncio.sleep(0.01)
    _, reply = await asyncio.gather(*tasks)
    assert warm_up_events
    assert [event for event in request_events if isinstance(event, Notice)] == warm_up_events
    assert reply.usage.cached_tokens > len(INSTRUCTIONS)


async def test_warm_up_runs_no_user_code_and_contacts_no_service(model_path, hub, fake_provider):
    calls = []

    class Connection(Toolset):
        @asynccontextmanager
        async def open(self, scope):
            calls.append("open")
            yield Kit([])

    spec = f"local/{model_path}"
    agents = [
        Agent("toolset", spec, [Connection()], instructions=INSTRUCTIONS),
        Agent("function", spec, instructions=lambda context: calls.append("instructions")),
        Agent("hosted", instructions=INSTRUCTIONS),
        Agent("not_downloaded", "local/tiny/model", instructions=INSTRUCTIONS),
        Agent("missing", "local/missing.gguf", instructions=INSTRUCTIONS),
    ]
    async with AsyncRuntime() as runtime:
        for agent in agents:
            await warm_up_agent(runtime, agent, None, calls.append)
    assert (calls, fake_provider.requests, hub.requested_paths) == ([], [], [])


@pytest.mark.exhaustive
def test_terminal_chat_saves_the_prefix_before_any_input(model_path, tmp_path):
    controller, terminal = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = start_process(*OUTLAST, "chat", "--model", f"local/{model_path}", **streams)
    try:
        wait_until(lambda: list(tmp_path.glob("assets/outlast/prompts/*/*.[0-9]*")), 300)
    finally:
        kill_process(process)
        for descriptor in controller, terminal:
            os.close(descriptor)


async def test_estimate_extrapolates_the_rate_of_the_current_operation(monkeypatch):
    clock = iter([0, 0.5, 10, 20, 30, 90])
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    notices = []
    report_progress = progress.ProgressReporter(notices.append)
    for done in (100, 101, 200, 600):
        report_progress("Reading", done, 600, unit="tokens")
    for done in (0, 10**9):  # another operation
        report_progress("Downloading", done, 4 * 10**9)
    assert list(map(format_progress, notices)) == [
        "100 of 600 tokens",
        "101 of 600 tokens",
        "200 of 600 tokens, about 40 s left",
        "600 of 600 tokens",
        "0 of 4,000 MB",
        "1,000 of 4,000 MB, about 3 min left",
    ]
