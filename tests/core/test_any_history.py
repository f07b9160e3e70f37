"""The core's invariants hold for any sequence of replies, user inputs and crashes.

The core performs no I/O, so a small simulator replaces the driver, and Hypothesis selects the
operations.
"""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from outlast import Agent, Reply, ToolCall, tool
from outlast.core import events as e
from outlast.core.actions import (
    AgentBinding,
    AppendEvents,
    RequestModel,
    StartCalls,
    TerminateRun,
    Wait,
)
from outlast.core.compaction import Compaction
from outlast.core.conversation_state import ConversationState
from outlast.core.messages import ModelTurn, ResultsTurn, UserTurn
from outlast.core.planner import MODEL_TASK_KEY, select_next_action
from outlast.core.request_builder import build_request
from outlast.core.tool_calls import MAX_CRASHES, cancel_open_calls, predict_startable_calls
from outlast.journal import codec

CONTEXT_WINDOW = 1500
TOOL_OPTIONS = {
    "report": {},
    "retry": {"on_crash": "retry"},
    "ask": {"on_crash": "ask"},
    "approval": {"approval": True},
    "in_order": {"in_order": True},
}
TOOLS = {name: tool(lambda: None, name=name, **options) for name, options in TOOL_OPTIONS.items()}
BINDING = AgentBinding(
    Agent("agent", tools=list(TOOLS.values()), max_steps=6), TOOLS, CONTEXT_WINDOW
)


class DriverSimulator:
    def __init__(self, random):
        self.random = random
        self.state, self.events, self.active_tasks = ConversationState("run"), [], {}
        self.previous_turns, self.sent_messages, self.started_call_ids, self.approved_call_ids = (
            None,
            ["task"],
            [],
            [],
        )
        setup = e.Setup(
            "agent", [{}], tools=[item.spec for item in TOOLS.values()], window=CONTEXT_WINDOW
        )
        self.append_events(e.RunStarted("agent", "task"), e.AgentSet(setup))

    def append_events(self, *events):
        for event in events:
            self.events.append(codec.decode(codec.encode(replace(event, seq=self.state.seq + 1))))
            self.state.apply(self.events[-1])

    def drive_until_blocked(self):
        while self.state.is_active:
            match action := select_next_action(self.state, BINDING, self.active_tasks):
                case RequestModel():
                    self.check_request(action.request)
                    self.active_tasks[MODEL_TASK_KEY] = action
                case Compaction():
                    self.previous_turns = None
                    self.append_events(
                        e.Compacted(action.turn_count, "A summary." if action.request else None)
                    )
                case StartCalls(calls):
                    for validated_call in calls:
                        self.start_call(validated_call.call)
                case AppendEvents(events):
                    self.append_events(*events)
                case TerminateRun(final_event):
                    self.active_tasks.clear()
                    self.previous_turns = None
                    self.append_events(*cancel_open_calls(self.state, {}), final_event)
                case Wait():
                    assert self.active_tasks
                    return

    def start_call(self, call):
        name, start_count = call.tool_call.name, self.started_call_ids.count(call.id)
        approval_count = self.approved_call_ids.count(call.id)
        assert call.id not in self.state.result_seqs
        assert start_count < {
            "retry": MAX_CRASHES,
            "ask": min(1 + approval_count, MAX_CRASHES),
        }.get(name, 1)
        assert approval_count or name != "approval"
        assert "in_order" not in self.active_tasks.values() and not (
            name == "in_order" and self.active_tasks
        )
        self.started_call_ids.append(call.id)
        self.active_tasks[call.id] = name
        self.append_events(e.ToolStarted(call.id, name, call.attempts + 1))

    def check_request(self, request):
        turns = list(request.turns)
        assert turns[0].text == "task" and not isinstance(turns[-1], ModelTurn)
        for turn, next_turn in pairwise([*turns, None]):
            calls = turn.reply.tool_calls if isinstance(turn, ModelTurn) else []
            results = next_turn.results if isinstance(next_turn, ResultsTurn) else []
            assert calls == [result.call for result in results]
        user_messages = [
            turn.text for turn in turns if isinstance(turn, UserTurn) and turn.from_person
        ]
        assert user_messages[-1] == self.sent_messages[-1] and user_messages == [
            text for text in self.sent_messages if text in user_messages
        ]
        assert not self.previous_turns or turns[: len(self.previous_turns)] == self.previous_turns
        assert self.state.estimated_tokens <= CONTEXT_WINDOW
        self.previous_turns = turns

    def finish_random_task(self):
        if not self.active_tasks:
            return
        random = self.random
        key = random.choice(list(self.active_tasks))
        action = self.active_tasks.pop(key)
        if key != MODEL_TASK_KEY:
            self.append_events(e.ToolFinished(key, action, "x" * random.choice([1, 400, 9000])))
            return
        rebuilt_request = build_request(
            ConversationState.from_events("run", self.events[: action.seen_seq])
        )
        assert len(rebuilt_request.turns) == len(action.request.turns)
        call_count = random.randint(0, 3) if action.request.may_call else 0
        names = random.choices([*TOOLS, "unknown"], k=call_count)
        reply = Reply(random.choice(["", "Some text."]), [ToolCall(name) for name in names])
        predicted_calls = predict_startable_calls(self.state, BINDING, reply)
        self.append_events(e.ModelReplied(reply, action.seen_seq))
        next_action = select_next_action(self.state, BINDING)
        assert predicted_calls == (next_action.calls if isinstance(next_action, StartCalls) else [])

    def resume_run(self):
        self.active_tasks.clear()
        if self.state.status != "completed":
            self.append_events(e.RunResumed())

    def send_message(self):
        self.sent_messages.append(f"message {len(self.sent_messages)}")
        self.append_events(e.MessageSent(self.sent_messages[-1]))
        if not self.state.is_active:
            self.append_events(e.RunResumed())

    def decide_pending_call(self):
        if pending := self.state.pending:
            call_id = self.random.choice(pending).call_id
            decision_type = self.random.choice([e.CallApproved, e.CallDenied])
            if decision_type is e.CallApproved:
                self.approved_call_ids.append(call_id)
            self.append_events(
                decision_type(call_id), *([] if self.state.is_active else [e.RunResumed()])
            )

    def cancel_run(self):
        if self.state.is_active:
            self.append_events(e.CancelRequested())


@pytest.mark.exhaustive
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_any_history_produces_valid_requests_and_respects_attempt_limits(random):
    simulator = DriverSimulator(random)
    operations = [
        simulator.finish_random_task,
        simulator.resume_run,
        simulator.send_message,
        simulator.decide_pending_call,
        simulator.cancel_run,
    ]
    for operation in random.choices(operations, weights=[12, 3, 1, 3, 0.5], k=120):
        simulator.drive_until_blocked()
        operation()
    finished_call_ids = [
        event.call_id for event in simulator.events if isinstance(event, e.ToolFinished)
    ]
    assert len(finished_call_ids) == len(set(finished_call_ids))
    refolded_state = ConversationState.from_events("run", simulator.events)
    assert (refolded_state.status, refolded_state.estimated_tokens) == (
        simulator.state.status,
        simulator.state.estimated_tokens,
    )
    assert refolded_state.pending == simulator.state.pending
