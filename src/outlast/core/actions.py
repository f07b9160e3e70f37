"""The actions that the planner returns to a driver, and the driver's inputs to the planner."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from outlast.core.agent import AgentSpec
from outlast.core.call_state import CallState
from outlast.core.events import Checked, Event, RunFinished
from outlast.core.guardrails import Guardrail
from outlast.core.messages import Json, Request, Usage
from outlast.core.output_schema import OutputSchema
from outlast.core.tool import Tool
lazy from outlast.core.reply_guide import ReplyGuide


class Budget(NamedTuple):
    tokens: float = math.inf
    cost: float = math.inf

    def apply_limits(self, tokens: float | None, cost: float | None) -> Budget:
        """Return this budget, lowered to the limits `tokens` and `cost` where they are set."""
        return Budget(min(self.tokens, tokens or math.inf), min(self.cost, cost or math.inf))

    def split_remaining(self, usage: Usage, share_count: int) -> Budget:
        """Return the budget that remains after `usage`, divided by `share_count`."""
        tokens = self.tokens - usage.total_tokens
        cost = self.cost - (usage.cost or 0)
        return Budget(tokens / share_count, cost / share_count)


@dataclass(slots=True)
class AgentBinding:
    """The active agent, with its toolsets open."""

    agent: AgentSpec
    tools: Mapping[str, Tool]
    context_window: int
    budget: Budget = field(default_factory=Budget)
    guide: ReplyGuide | None = None
    overflow_message: str = ""
    """The provider's error message, while it rejects the request as too long."""
    approval_required: dict[str, bool] = field(default_factory=dict)
    """By call id, whether the tool's approval rule requires approval for the open call."""
    rule_errors: dict[str, str] = field(default_factory=dict)
    """By call id, the error that an approval rule raised."""
    approval_previews: dict[str, str] = field(default_factory=dict)
    """By call id, the text of the `ApprovalPreview` that an approval rule returned."""
    unchecked_calls: deque[CallState] = field(default_factory=deque)
    """The call that a guardrail or an approval rule last evaluated, and the calls after it."""


class ConfigureAgent(Struct, frozen=True):
    """Create the `AgentBinding`, and journal the setup if it has changed."""


class RequestModel(Struct, frozen=True):
    request: Request
    seen_seq: int


class RunGuardrail(Struct, frozen=True):
    guardrail: Guardrail
    value: Any
    event_template: Checked
    """The event to journal, once it is completed with the verdict."""
    output: OutputSchema | None = None
    """For a typed answer, the type that a replacement must have."""


class ValidatedCall(Struct, frozen=True):
    call: CallState
    tool: Tool
    arguments: Json
    """The arguments, converted to Python values."""
    allows_live_output: bool = True
    """False if middleware may still redact what the tool emits."""
    output: OutputSchema | None = None
    """For a final tool, the type of the answer."""
    is_from_program: bool = False
    """True if a program gets the result, as data."""


class EvaluateApproval(Struct, frozen=True):
    """Evaluate the tool's `approval` function for this call."""

    validated_call: ValidatedCall


class StartCalls(Struct, frozen=True):
    calls: Sequence[ValidatedCall]


class AppendEvents(Struct, frozen=True):
    events: Sequence[Event]


class CancelChild(Struct, frozen=True):
    """Cancel a child run whose tool or guardrail has finished, and journal its usage."""

    child_id: str


class TerminateRun(Struct, frozen=True):
    """Cancel the active tasks, give every open call a result, and finish the run."""

    final_event: RunFinished


class Wait(Struct, frozen=True):
    """Wait for an active task to finish."""
