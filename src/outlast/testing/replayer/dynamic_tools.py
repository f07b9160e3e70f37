"""Replay of tools that a toolset added, changed or removed during the recorded run.

The call that caused such a change does not run in a replay by default, so the toolset does not
repeat the change. The record then supplies it.
"""

from collections.abc import Sequence

from msgspec import to_builtins
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import AgentBinding
from outlast.core.builtin_tools import ProgramTool
from outlast.core.errors import ToolError
from outlast.core.messages import ToolSpec
from outlast.core.tool import OnCrash, Tool
from outlast.journal.codec import sanitize_value


class ToolChanges:
    """The tool changes in one run's events."""

    def __init__(self, events: Sequence[e.Event]) -> None:
        self._setups = [event.setup for event in events if isinstance(event, e.AgentSet)]
        self._starts = [event for event in events if isinstance(event, e.ToolStarted)]
        self._requests = [
            pending
            for event in events
            if isinstance(event, e.ApprovalRequested)
            for pending in event.pending
        ]
        self._calls = [
            call
            for event in events
            if isinstance(event, e.ModelReplied)
            for call in event.reply.tool_calls
        ]
        self.stub_names: set[str] = set()
        """The tools for which the latest `apply` created a stub."""

    def apply(
        self, binding: AgentBinding, setup: e.Setup, recorded: e.Setup, agent_instructions: str
    ) -> e.Setup:
        """Give `binding` the dynamic tools of `recorded`, and return `setup` with those changes.

        A definition that appears nowhere in the record is left, to be reported as a difference.
        """
        tools, specs = dict(binding.tools), {spec.name: spec for spec in setup.tools}
        recorded_specs = {spec.name: spec for spec in recorded.tools}
        self.stub_names = set()
        for name, versions in self._find_changing_tools(recorded.agent).items():
            current = sanitize_value(to_builtins(specs.get(name)))
            expected = recorded_specs.get(name)
            if current == to_builtins(expected) or (current and current not in versions):
                continue
            if expected:
                tools[name], specs[name] = self._create_stub(expected, binding), expected
                self.stub_names.add(name)
            else:
                del tools[name], specs[name]
        # In recorded order, since the error for an unknown tool lists the names.
        binding.tools = {name: tools[name] for name in (*recorded_specs, *tools) if name in tools}
        initial = next((s for s in self._setups if s.agent == recorded.agent), recorded)
        has_changed = recorded.instructions != initial.instructions
        if has_changed and recorded.instructions.startswith(agent_instructions):
            setup = replace(setup, instructions=recorded.instructions)
        return replace(setup, tools=list(specs.values()))

    def restore_program_tools(
        self, binding: AgentBinding, setup: e.Setup, recorded: e.Setup
    ) -> e.Setup:
        """Give a `code_mode` its `recorded` functions, if it has those of any recorded setup."""
        specs = {spec.name: spec for spec in setup.tools}
        versions = [spec for item in self.list_setups(recorded.agent) for spec in item.tools]
        for spec in recorded.tools:
            if (
                isinstance(binding.tools.get(spec.name), ProgramTool)
                and specs[spec.name] in versions
            ):
                specs[spec.name] = spec
        return replace(setup, tools=list(specs.values()))

    def list_setups(self, agent_name: str) -> list[e.Setup]:
        return [setup for setup in self._setups if setup.agent == agent_name]

    def _find_changing_tools(self, agent_name: str) -> dict[str, list[object]]:
        """Return each changing tool's definition in every setup, with None where it is absent."""
        setups = self.list_setups(agent_name)
        definitions = [{spec.name: to_builtins(spec) for spec in setup.tools} for setup in setups]
        versions = {
            name: [by_name.get(name) for by_name in definitions]
            for name in {name for setup in setups for name in setup.dynamic_tools}
        }
        return {
            name: items for name, items in versions.items() if items.count(items[0]) < len(items)
        }

    def _create_stub(self, spec: ToolSpec, binding: AgentBinding) -> Tool:
        """Create a tool that waits for approval and handles a crash as its recorded calls did."""

        def run(**arguments: object) -> None:
            raise ToolError(
                f"No toolset offers '{spec.name}' here. Add the tool that enables it to run_tools."
            )

        requests = [request for request in self._requests if request.name == spec.name]
        approval_ids = {request.call_id for request in requests if request.reason == "approval"}
        binding.approval_required |= {
            call.call_id: call.call_id in approval_ids
            for call in self._calls
            if call.name == spec.name
        }
        on_crash: OnCrash = "report"
        if any(request.reason == "in_doubt" for request in requests):
            on_crash = "ask"
        elif any(start.name == spec.name and start.attempt > 1 for start in self._starts):
            on_crash = "retry"
        return Tool.from_schema(
            spec.name,
            spec.description,
            spec.parameters,
            run,
            approval=lambda: (
                True
            ),  # never evaluated: binding.approval_required has each recorded call's answer
            on_crash=on_crash,
        )
