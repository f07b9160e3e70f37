"""The state of an agent's run: the conversation, folded from its events."""

from copy import copy
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.attachments import create_user_turn
from outlast.core.call_state import CallState
from outlast.core.history import (
    History,
    estimate_text_tokens,
    estimate_turn_tokens,
    format_edited_result,
    get_max_result_length,
    truncate_result,
)
from outlast.core.input_index import Snapshot
from outlast.core.messages import (
    NO_USAGE,
    CallResult,
    Json,
    ModelTurn,
    Reply,
    ResultsTurn,
    ToolCall,
    UserTurn,
    collect_call_results,
)
from outlast.core.run_state import RunState
lazy from outlast.core.request_rewrites import RewrittenRequest, decode_rewrite
lazy from outlast.core.task_list import append_task_list

# An alias is evaluated lazily, whereas a dataclass resolves the names in its annotations.
type _OptionalRewrite = RewrittenRequest | None

_CANCELLED_REPLY_NOTE = (
    "(The user stopped your reply at that point. If no message follows this one, go on with the "
    "task, and give your answer in full.)"
)


@dataclass(slots=True)
class InboxMessage:
    """A message that the model has not replied to yet."""

    seq: int
    turn: UserTurn
    checked_guardrails: set[str] = field(default_factory=set)
    is_aside: bool = False
    """True if the message does not require a reply of its own."""


@dataclass(slots=True)
class ConversationState(RunState):
    """Its `calls` are those of the latest reply, until all of them have results."""

    setup: e.Setup | None = None
    setup_tokens: int = 0
    new_models: list[Json] | None = None
    model_override: e.Overridden | None = None
    """The event that selected the current models, if a caller did."""
    model_owner: str = ""
    """The latest agent that named models. An agent that names none keeps them after a handoff."""
    instructions_override: str | None = None

    history: History = field(default_factory=History)
    inbox: list[InboxMessage] = field(default_factory=list)
    result_seqs: dict[str, int] = field(default_factory=dict)
    """By call id, the `seq` of the event that stores the complete result."""
    is_answer_withheld: bool = False
    """True if the caller has not seen the text of the latest answer."""
    is_answer_from_tool: bool = False
    required_tools: tuple[str, ...] = ()
    """The tools of which a guardrail requires the next reply to call one."""
    replied_agents: set[str] = field(default_factory=set)
    """The agents that have replied since the latest user message in `history`."""
    ignored_tools: tuple[str, ...] = ()
    """The required tools of the latest request, if its reply called none of them."""
    last_rewrite: _OptionalRewrite = None
    """The latest request that middleware rewrote."""
    guardrail_call: CallState | None = None
    """Holds the waits of the children of a message's or an answer's guardrail. Its id is empty."""
    is_reply_truncated: bool = False
    """Whether the latest reply ended at the output limit."""
    must_continue: bool = False
    """True if the run stopped after the answer, so that a resume must request another reply."""
    passed_answer_guardrails: set[str] = field(default_factory=set)
    verdict: e.Checked | None = None
    """The latest verdict on whether the answer was verified."""

    token_estimate_ratio: float = 1.0
    """The ratio of the provider's token count to the local estimate."""
    steps_since_user_message: int = 0
    """The number of steps since the latest user message."""
    failed_steps: int = 0
    """The number of consecutive steps in which every call failed."""
    rejections: int = 0
    """The number of consecutive replies that were rejected."""
    limit_reason: str = ""
    """A description of the limit that was reached. The model is then asked for a final answer."""
    has_failed: bool = False
    """Whether the run has failed since the model last replied."""

    @property
    def waitable_calls(self) -> list[CallState]:
        return self.open_calls + ([self.guardrail_call] if self.guardrail_call else [])

    @property
    def verified(self) -> bool | None:
        return self.verdict.verified if self.verdict else None

    @property
    def estimated_tokens(self) -> int:
        """The estimated token count of the next request."""
        inbox_tokens = sum(estimate_turn_tokens(message.turn) for message in self.inbox)
        return int(
            (self.setup_tokens + self.history.token_count + inbox_tokens)
            * self.token_estimate_ratio
        )

    def create_call_states(self, reply: Reply) -> dict[str, CallState]:
        if not reply.tool_calls:
            return {}
        offered_names = {tool.name for tool in self.setup.tools} if self.setup else set()
        return {
            call.call_id: CallState(call, call.name in offered_names) for call in reply.tool_calls
        }

    def create_snapshot(self) -> Snapshot:
        return partial(
            super().create_snapshot(),
            setup=self.setup,
            guardrail_call=copy(self.guardrail_call),
            verdict=self.verdict,
        )

    def _apply_event(self, event: e.Event) -> None:
        match event:
            case e.ModelReplied():
                self._apply_model_reply(event)
            case e.ToolFinished():
                self._apply_tool_result(self.calls[event.call_id], event)
            case e.ToolStarted():
                super()._apply_event(event)
            # As the default case, but these occur in every turn, and each failed case takes time.
            case e.RunQueued() | e.RunResumed() | e.RunFinished():
                super()._apply_event(event)
                self._apply_lifecycle_event(event)
            case e.MessageSent():
                self._enqueue_user_message(create_user_turn(event))
            case e.Nudged(cause="aside"):
                turn = UserTurn(event.text, from_person=False)
                self.inbox.append(InboxMessage(self.seq, turn, is_aside=True))
            case e.Nudged():
                self._enqueue_system_message(UserTurn(event.text, from_person=False))
                if event.cause == "mistake":
                    self.rejections += 1
                self.limit_reason = event.limit or self.limit_reason
            case e.Checked():
                self._apply_verdict(event)
            case e.Compacted():
                summary = event.summary and append_task_list(event.summary, self.notes)
                self.history.compact_turns(event.turns, summary)
                self.usage += event.usage or NO_USAGE
            case e.AgentSet(setup=setup):
                self.setup = setup
                self.new_models = None
                if self.model_override and self.model_override.models != setup.models:
                    self.model_override = None
                if setup.named_models:
                    self.model_owner = setup.agent
                offered_tools = [tool for tool in setup.tools if tool.kind != "deferred"]
                tools = msgspec.json.encode(offered_tools).decode()
                self.setup_tokens = estimate_text_tokens(
                    setup.instructions, self.history.instructions, tools
                )
            case e.Overridden():
                if event.models:
                    self.new_models = event.models
                    self.model_override = event
                if event.instructions is not None:
                    self.instructions_override = event.instructions
            case e.HandedOff():
                self.agent = event.agent
                self.instructions_override = None
                self.auto_approved_tools.clear()
            case _:
                super()._apply_event(event)
                self._apply_lifecycle_event(event)

    def _apply_lifecycle_event(self, event: e.Event) -> None:
        """Update the conversation after `RunState` has applied `event`."""
        match event:
            case e.RunStarted():
                self.history.import_messages(event.history)
                for result in collect_call_results(self.history.turns):
                    self.result_seqs[result.call.call_id] = event.seq
                self._enqueue_user_message(create_user_turn(event))
            case e.RunResumed():
                self.guardrail_call = None
            case e.RunFinished():
                self.rejections, self.has_failed = 0, event.status == "failed"
                self.guardrail_call = None
                if event.answer:
                    self.is_answer_withheld = False
                if event.status == "stopped":
                    self.must_continue = True
                    self._reset_limit_counters()
            case e.RunForked():
                self._reset_limit_counters()
                if event.step:
                    self.inbox.clear()

    def _reset_limit_counters(self) -> None:
        self.steps_since_user_message = self.failed_steps = self.rejections = 0
        self.limit_reason = ""

    def _enqueue_user_message(self, turn: UserTurn) -> None:
        self.inbox.append(InboxMessage(self.seq, turn))
        if not self.is_active:
            self.required_tools = ()
        # The model would otherwise assume that the user has read this answer.
        if self.is_answer_withheld and self.answer and self.answer.text.strip():
            self.history.remove_last_turn()
        self.answer = self.verdict = None
        self._reset_limit_counters()

    def _enqueue_system_message(self, turn: UserTurn) -> None:
        self.inbox.append(InboxMessage(self.seq, turn))
        self.answer = None

    def _apply_model_reply(self, event: e.ModelReplied) -> None:
        reply = event.reply
        # A message that arrived during the request belongs after this reply and its results.
        while self.inbox and self.inbox[0].seq <= event.seen:
            turn = self.inbox.pop(0).turn
            self.history.append_turn(turn)
            if turn.from_person:
                self.replied_agents.clear()
        if reply.finish != "cancelled":
            self.replied_agents.add(self.agent)
        if event.rewrite:
            self.last_rewrite = decode_rewrite(event.rewrite, self.history.turns, self.last_rewrite)
        if context_tokens := reply.context_tokens or reply.usage.input_tokens:
            estimated_tokens = self.setup_tokens + self.history.token_count
            self.token_estimate_ratio = min(
                3.0, max(1.0, context_tokens / max(estimated_tokens, 500))
            )
        is_superseded = self._has_unanswered_message()
        if reply.tool_calls or (reply.text.strip() and not (is_superseded and event.is_withheld)):
            self.history.append_turn(ModelTurn(reply))
        self.step += 1
        self.steps_since_user_message += 1
        self.usage += reply.usage
        self.calls = self.create_call_states(reply)
        self.unfinished_calls = self.calls.copy()
        self.answer = None if self.calls or is_superseded else reply
        self.is_answer_withheld, self.is_answer_from_tool = event.is_withheld, False
        self.required_tools, self.ignored_tools = (), event.ignored_tools
        self.passed_answer_guardrails = set()
        self.verdict = None
        self.is_reply_truncated = reply.finish == "length"
        self.must_continue = self.has_failed = False
        if reply.finish == "cancelled":
            self.answer = None
            if reply.text.strip():
                self.history.append_turn(UserTurn(_CANCELLED_REPLY_NOTE, from_person=False))

    def _get_call(self, call_id: str) -> CallState:
        if call_id:
            return self.calls[call_id]
        self.guardrail_call = self.guardrail_call or CallState(ToolCall("", call_id=""), False)
        return self.guardrail_call

    def _has_unanswered_message(self) -> bool:
        return bool(self.inbox) and not all(message.is_aside for message in self.inbox)

    def _apply_tool_result(self, call: CallState, event: e.ToolFinished) -> None:
        max_length = get_max_result_length(self.setup.window if self.setup else 0, len(self.calls))
        text = truncate_result(event.output, call.id, max_length)
        self.history.has_truncated_output |= len(event.output) > max_length
        text = format_edited_result(text, call.edited_arguments)
        call.result = CallResult(call.tool_call, text, event.outcome, event.images, event.details)
        self.result_seqs[call.id] = event.seq
        if event.is_final:
            call.final_output = event.output
        self._finish_call(call, event)
        if self.unfinished_calls:
            return
        results = [call.result for call in self.calls.values() if call.result]
        self.history.append_turn(ResultsTurn(results))
        final_outputs = [c.final_output for c in self.calls.values() if c.final_output is not None]
        if final_outputs and not self._has_unanswered_message():
            self.answer = Reply(final_outputs[0])
            self.is_answer_withheld = self.is_answer_from_tool = True
            if self.answer.text.strip():
                self.history.append_turn(ModelTurn(self.answer))
        self.calls = {}
        if any(result.outcome not in ("error", "invalid") for result in results):
            self.failed_steps = self.rejections = 0
        else:
            self.failed_steps += 1

    def _apply_verdict(self, event: e.Checked) -> None:
        super()._apply_verdict(event)
        self.required_tools = event.required_tools or self.required_tools
        if self.children.open and not event.call_id:
            self.children.abandon_children("")
        if event.call_id in self.calls:
            return
        if event.subject == "prompt":
            self._apply_prompt_verdict(event)
        elif event.action in ("pass", "replace"):
            self.passed_answer_guardrails.add(event.guardrail)
            if event.action == "replace":
                self._replace_answer(event.reason)
            if event.verified is not None:
                self.verdict = event
        elif event.action == "revise":
            tools = event.required_tools
            code = event.code
            self._enqueue_system_message(
                UserTurn(event.reason, from_person=False, required_tools=tools, code=code)
            )
            self.rejections += 1
        else:
            self.answer = None

    def _replace_answer(self, text: str) -> None:
        """Replace the answer in the history too, if it is there."""
        if self.is_answer_withheld and not self.answer:  # a message has removed it
            return
        reply = Reply(text)
        if isinstance(last_turn := self.history.turns[-1], ModelTurn):
            reply = replace(last_turn.reply, text=text, reasoning="", opaque=None)
            self.history.remove_last_turn()
        self.history.append_turn(ModelTurn(reply))
        if self.answer:
            self.answer, self.is_answer_withheld = reply, True

    def _apply_prompt_verdict(self, event: e.Checked) -> None:
        message = next(message for message in self.inbox if message.seq == event.message)
        message.checked_guardrails.add(event.guardrail)
        if event.action == "stop":
            self.inbox.remove(message)
        elif event.action == "replace":
            message.turn = UserTurn(event.reason, message.turn.images)
            self.last_input_seq = event.seq  # the instructions may quote the original
        elif event.action == "revise":
            message.turn = message.turn.add_note(event.reason, event.paths)
