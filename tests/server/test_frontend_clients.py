"""Conversations through the real npm clients, `ai` and `@ag-ui/client`."""

import asyncio
import json
import subprocess
import threading
from pathlib import Path
from uuid import uuid4

import pytest

from outlast import (
    Agent,
    Image,
    ToolCall,
    ToolResult,
    Verdict,
    ask_user,
    check_answer,
    tool,
    workflow,
)
from outlast.core.errors import ModelError
from outlast.core.events import ReasoningDelta, Retrying, TextDelta, ToolCallDelta
from outlast.core.messages import Reply
from outlast.server.openai_sessions import WAITING_NOTICE
from outlast.testing import ScriptedModel
from tests.server.support import PNG, Client, PausingModel, build_upload
from tests.support.environment import require_executable, wait_until
from tests.support.npm import install_npm_packages
from tests.support.processes import kill_process, start_process

pytestmark = [pytest.mark.timeout(300), pytest.mark.xdist_group("frontend_clients")]

APPROVE = {"approved": True}


@pytest.fixture(scope="module")
def node():
    modules = install_npm_packages("ai", "@ag-ui/client", "zod")
    script = Path(__file__).with_name("frontend_clients.mjs")
    process = start_process(require_executable("node"), script, modules, stdin=subprocess.PIPE)
    yield process
    kill_process(process)


class Browser:
    """One client in the Node.js process. Each action returns the items that the client shows."""

    def __init__(self, node, protocol, client):
        self.node, self.protocol, self.client = node, protocol, client
        self.settings = {
            "key": uuid4().hex,
            "protocol": protocol,
            "url": f"{client.url}/api/{protocol}/shop",
            "headers": client.credentials,
            "threadId": "thread/1",
        }

    def perform(self, action, is_error_expected=False, **parameters):
        print(json.dumps(self.settings | parameters | {"action": action}), file=self.node.stdin)
        self.node.stdin.flush()
        self.view = json.loads(self.node.stdout.readline() or self.node.stderr.read())
        assert self.view["warnings"] == []
        assert bool(self.view.get("error")) == is_error_expected, self.view
        return [tuple(item) for item in self.view["items"]]

    def send(self, text, **parameters):
        return self.perform("send", text=text, **parameters)

    def respond(self, *responses, **parameters):
        assert self.view["waitCount"] == len(responses)
        return self.perform("respond", responses=responses, **parameters)

    def list_runs(self):
        return self.client.request_json("runs")["runs"]


@pytest.fixture(params=["ai-sdk", "ag-ui"])
def connect(request, node):
    return lambda client: Browser(node, request.param, client)


@pytest.fixture
def open_chat(connect, serve):
    def open_chat(model, *tools, **options):
        return connect(serve(Agent("shop", model, tools, **options)))

    return open_chat


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def refund(refunds):
    @tool(approval=True)
    def refund(order: int) -> str:
        """Refund an order."""
        refunds.append(order)
        return f"Refunded {order}."

    return refund


def find_order(order: int) -> str:
    """Find an order."""
    return f"Order {order} is late."


def echo_user_turns(request):
    return " + ".join(turn.text for turn in request.turns if hasattr(turn, "from_person"))


def test_text_reasoning_and_calls_reach_the_client_over_several_turns(open_chat):
    first_reply = Reply("Looking.", [ToolCall("find_order", {"order": 7})], reasoning="Hm.")
    chat = open_chat(ScriptedModel(first_reply, "It is late.", echo_user_turns), find_order)
    chat.send("Where is 7?")
    items = chat.send("Thanks.")
    assert ("reasoning", "Hm.") in items
    assert [item for item in items if item[0] != "reasoning"] == [
        ("user", "Where is 7?"),
        ("assistant", "Looking."),
        ("call", "find_order", {"order": 7}),
        ("result", "Order 7 is late."),
        ("assistant", "It is late."),
        ("user", "Thanks."),
        ("assistant", "Where is 7? + Thanks."),
    ]
    assert len(chat.list_runs()) == 1


def test_one_call_is_approved_and_another_denied(open_chat, refund, refunds):
    calls = [ToolCall("refund", {"order": order}) for order in (1, 2)]
    chat = open_chat(ScriptedModel(calls, "Done."), refund)
    chat.send("Refund both.")
    assert refunds == []
    assert chat.respond(APPROVE, {"approved": False, "reason": "Too old."})[1:] == [
        ("call", "refund", {"order": 1}),
        ("result", "Refunded 1."),
        ("call", "refund", {"order": 2}),
        ("result", "denied"),
        ("assistant", "Done."),
    ]
    assert refunds == [1]


def test_a_call_that_is_blocked_behind_an_approval_does_not_block_the_client(open_chat, refund):
    calls = [ToolCall("refund", {"order": 1}), ToolCall("find_order", {"order": 1})]
    model = ScriptedModel(Reply("Wait.", calls), "Done.")
    chat = open_chat(model, refund, tool(find_order, in_order=True))
    chat.send("Go.")
    assert chat.respond(APPROVE)[1:] == [
        ("assistant", "Wait."),
        ("call", "refund", {"order": 1}),
        ("result", "Refunded 1."),
        ("call", "find_order", {"order": 1}),
        ("result", "Order 1 is late."),
        ("assistant", "Done."),
    ]


def test_the_calls_of_a_sub_agent_are_approved(open_chat, refund, refunds):
    calls = [ToolCall("refund", {"order": order}) for order in (1, 2)]
    clerk = Agent("clerk", ScriptedModel(calls, "Both refunded."), [refund])
    chat = open_chat(ScriptedModel(ToolCall("clerk", {"prompt": "Go."}), "Done."), clerk.as_tool())
    chat.send("Refund both.")
    items = chat.respond(APPROVE, APPROVE)
    results = {item[1] for item in items if item[0] == "result"}
    assert results == {"Refunded 1.", "Refunded 2.", "Both refunded."}
    assert (items[-1], sorted(refunds)) == (("assistant", "Done."), [1, 2])


def test_a_workflow_is_followed_through_its_timer_and_its_signal(open_chat, refund, refunds):
    @workflow
    async def return_order(context, order: int) -> str:
        await context.run_step(refund, order)
        await context.sleep(0.2)
        return await context.wait_for_signal("parcel")

    model = ScriptedModel(ToolCall("return_order", {"order": 7}), "Returned.")
    chat = open_chat(model, return_order.as_tool())
    chat.send("Return it.")
    [run] = chat.list_runs()
    [pending] = chat.client.wait_until_idle(run["id"])["pending"]
    assert chat.respond(APPROVE)[-2:] == [
        ("result", '"Refunded 7."'),
        ("assistant", WAITING_NOTICE),
    ]
    chat.client.request_json(
        f"runs/{pending['run_id']}/signal", {"name": "parcel", "value": "Here."}
    )
    items = chat.perform("reconnect")
    assert items[-1] == ("assistant", "Returned.") and ("assistant", WAITING_NOTICE) not in items
    assert ("result", "Here.") in items and refunds == [7]


def test_a_question_is_answered(open_chat):
    question = ToolCall("ask_user", {"question": "Which order?"})
    model = ScriptedModel(question, lambda request: request.turns[-1].results[0].text)
    chat = open_chat(model, ask_user)
    assert chat.send("Refund it.")[-1] == ("call", "ask_user", {"question": "Which order?"})
    assert chat.respond({"answer": "Seven."})[-2:] == [
        ("result", "Seven."),
        ("assistant", "Seven."),
    ]


def test_a_retry_removes_the_deltas_of_the_failed_attempt(open_chat):
    class FlakyModel(ScriptedModel):
        async def complete(self, request, emit=None):
            emit(ReasoningDelta("Lost thought."))
            emit(TextDelta("Lost text."))
            emit(ToolCallDelta(f"lost-{request.step}", "find_order", '{"ord'))
            await asyncio.sleep(0)
            emit(Retrying("Overloaded.", 1, 0))
            return await super().complete(request, emit)

    chat = open_chat(FlakyModel(ToolCall("find_order", {"order": 7}), "Late."), find_order)
    assert chat.send("Where?")[1:] == [
        ("call", "find_order", {"order": 7}),
        ("result", "Order 7 is late."),
        ("assistant", "Late."),
    ]


@pytest.mark.parametrize("is_finished", [False, True])
def test_a_dropped_connection_is_resumed_without_repetition(open_chat, is_finished):
    model = PausingModel(ToolCall("find_order", {"order": 7}), "Still late|, sorry.")
    chat = open_chat(model, find_order)
    chat.send("Where?", dropAfter="Still late", is_error_expected=True)
    if is_finished:
        model.resume_event.set()
        assert chat.client.wait_until_idle(chat.list_runs()[0]["id"])["status"] == "completed"
    else:
        threading.Timer(0.2, model.resume_event.set).start()
    assert chat.perform("reconnect") == [
        ("user", "Where?"),
        ("call", "find_order", {"order": 7}),
        ("result", "Order 7 is late."),
        ("assistant", "Still late|, sorry."),
    ]
    assert len(model.requests) == 2


def test_a_connection_that_drops_after_an_approval_is_resumed(open_chat, refund, refunds):
    model = PausingModel(ToolCall("refund", {"order": 1}), "All done|.")
    chat = open_chat(model, refund)
    chat.send("Refund.")
    chat.respond(APPROVE, dropAfter="All done", is_error_expected=True)
    model.resume_event.set()
    assert chat.perform("reconnect")[1:] == [
        ("call", "refund", {"order": 1}),
        ("result", "Refunded 1."),
        ("assistant", "All done|."),
    ]
    assert refunds == [1]


def test_regenerating_and_editing_branch_the_thread(open_chat):
    model = ScriptedModel(echo_user_turns)
    chat = open_chat(model)
    for text in ("A", "B", "C"):
        chat.send(text)
    assert chat.perform("regenerate")[-2:] == [("user", "C"), ("assistant", "A + B + C")]
    assert len(model.requests) == 4
    assert chat.send("D", replaces=chat.view["messages"][2]["id"])[-1] == ("assistant", "A + D")
    assert chat.send("E")[-1] == ("assistant", "A + D + E")
    assert [run["status"] for run in chat.list_runs()] == ["completed"] * 3


def test_a_failed_turn_shows_its_error_and_continues_without_repeating_a_call(open_chat):
    orders, errors = [], [ModelError("No credit.", "billing")]

    def place_order() -> str:
        """Place an order."""
        orders.append(1)
        return "Placed."

    model = ScriptedModel(ToolCall("place_order"), lambda _: errors.pop() if errors else "Done.")
    chat = open_chat(model, place_order)
    chat.send("Order.", is_error_expected=True)
    assert "No credit." in chat.view["error"]
    items = chat.perform("regenerate")
    assert (items[-2:], orders) == ([("result", "Placed."), ("assistant", "Done.")], [1])


def test_files_reach_the_model_and_the_client(open_chat):
    def draw() -> ToolResult:
        """Draw a chart."""
        return ToolResult("A chart.", images=[Image(PNG)])

    model = ScriptedModel(ToolCall("draw"), "Done.")
    chat = open_chat(model, draw)
    files = [
        build_upload("photo.png", PNG) | {"mediaType": "image/png"},
        build_upload("notes.txt", b"Order 7.") | {"mediaType": "text/plain"},
    ]
    chat.send("See these.", files=files)
    turn = model.requests[0].turns[0]
    assert [image.data for image in turn.images] == [PNG]
    assert "notes.txt" in turn.text and "Order 7." in turn.text
    assert files[0]["data"] in json.dumps(chat.view["messages"][1:])


def test_a_replaced_answer_is_shown_once(open_chat):
    guardrail = check_answer(lambda answer: Verdict("replace", "Redacted."))
    chat = open_chat(ScriptedModel(Reply("Secret.", reasoning="Secret.")), guardrails=[guardrail])
    assert chat.send("Tell me.") == [("user", "Tell me."), ("assistant", "Redacted.")]


AGENT_FILE = '''
import os, pathlib, signal
from outlast import Agent, ToolCall, tool
from outlast.testing import ScriptedModel

@tool(approval=True, on_crash="ask")
def refund() -> str:
    """Refund the order."""
    marker = pathlib.Path(__file__).with_name("attempts")
    with marker.open("a") as file:
        file.write("x")
    if marker.read_text() == "x":
        os.kill(os.getpid(), signal.SIGKILL)
    return "Refunded."

agent = Agent("shop", ScriptedModel(ToolCall("refund"), "Done."), [refund])
'''


@pytest.mark.exhaustive
def test_a_thread_survives_a_killed_server(connect, start_cli_server, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTLAST_TOKEN", "a-token-for-restarts")
    (tmp_path / "shop.py").write_text(AGENT_FILE)
    arguments = "serve", "--agent", str(tmp_path / "shop.py"), "--port"
    server = start_cli_server(*arguments, "0")
    with Client(server.url, {"Authorization": "Bearer a-token-for-restarts"}) as client:
        chat = connect(client)
        chat.send("Refund.")
        chat.respond(APPROVE, is_error_expected=True)
        server.close()
        start_cli_server(*arguments, server.port)
        wait_until(lambda: chat.list_runs()[0]["status"] == "waiting")
        chat.perform("reconnect")  # AG-UI repeats the approval, which must not run the call again.
        assert (tmp_path / "attempts").read_text() == "x"
        assert chat.respond(APPROVE)[-2:] == [("result", "Refunded."), ("assistant", "Done.")]
