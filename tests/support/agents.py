"""Helpers for building scripted agents and inspecting their requests."""

import threading

from outlast import Agent, ToolCall, tool
from outlast.core.messages import ModelTurn, ResultsTurn, UserTurn
from outlast.testing import ScriptedModel


def create_tool_call(name, /, **arguments):
    return ToolCall(name, arguments)


def create_scripted_agent(*script, name="agent", window=120_000, **options):
    return Agent(name, ScriptedModel(*script, window=window), **options)


def echo_last_turn(request):
    return f"re: {request.turns[-1].text}"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class BlockingTool:
    """A tool named `hold`, which blocks until the test releases it."""

    def __init__(self, **options):
        self.entered, self.opened, self.calls = threading.Event(), threading.Event(), 0
        self.tool = tool(self.hold, **options)

    def hold(self) -> str:
        self.calls += 1
        self.entered.set()
        assert self.opened.wait(60)
        return "through"

    def wait(self):
        assert self.entered.wait(30)


def get_last_request(agent):
    return agent.model.requests[-1]


def list_call_results(request):
    return [r for turn in request.turns if isinstance(turn, ResultsTurn) for r in turn.results]


def summarize_turns(request):
    """Return a short description of each turn of `request`."""

    def summarize_turn(turn):
        match turn:
            case UserTurn():
                return turn.text
            case ModelTurn(reply=reply):
                return reply.text or f"calls {' '.join(c.name for c in reply.tool_calls)}"
        return f"results {' '.join(result.outcome for result in turn.results)}"

    return [summarize_turn(turn) for turn in request.turns]


def filter_events(run, type):
    return [event for event in run.history() if event.type == type]
