"""Executing a call of `run_code`: its program is a child run."""

import dataclasses
import secrets
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from outlast.core import events as e
from outlast.core.actions import Budget, ValidatedCall
from outlast.core.agent import AgentSpec
from outlast.core.builtin_tools import ProgramTool
from outlast.core.errors import OutlastError
from outlast.core.tool import Tool
from outlast.core.tool_calls import build_tool_finished
from outlast.core.workflow_state import WorkflowState
from outlast.runtime.executors.subagent import (
    build_child_start,
    build_wait_events,
    create_child_config,
    drive_child_run,
)
from outlast.runtime.programs.output import ProgramOutput, format_report
from outlast.runtime.programs.program import Program
from outlast.runtime.run_config import RunConfig
from outlast.runtime.run_session import RunSession


def create_program_config(
    session: RunSession, tool: Tool, agent: AgentSpec, budget: Budget
) -> RunConfig:
    """Return the configuration of a program that `agent` has passed to `tool`."""
    assert isinstance(tool, ProgramTool) and isinstance(tool.agent, Program)
    program = dataclasses.replace(
        tool.agent, guardrails=agent.guardrails, middleware=agent.middleware
    )
    config = create_child_config(session, program, budget)
    config.agent_session = session
    return config


async def execute_program(
    session: RunSession, validated_call: ValidatedCall, agent: AgentSpec, budget: Budget
) -> Sequence[e.Event]:
    """Start or resume the call's program, and return the events of the agent's run."""
    call = validated_call.call
    config = create_program_config(session, validated_call.tool, agent, budget)
    program = config.agent
    assert isinstance(program, Program) and call.child
    prompt = program.encode_input(validated_call.arguments["code"])
    start_event = build_child_start(session.log.state, program, prompt, is_model_call=True)
    start_event = replace(start_event, is_program=True, seed=secrets.token_hex(16))
    child = await drive_child_run(session, call.id, call.child, config, start_event)
    assert isinstance(child, WorkflowState)
    if child.status == "waiting":
        return build_wait_events(call.id, [child])
    if child.status == "failed":  # the error is the application's, such as a guardrail's
        raise OutlastError(child.reason) from config.error
    if child.output:
        output = msgspec.json.decode(child.output, type=ProgramOutput)
    else:
        output = ProgramOutput(error=f"The program was {child.status}. {child.reason}".strip())
    text = format_report(output, child)
    report = build_tool_finished(call, text, "error" if output.error else "ok", child.usage)
    # The output may quote a tool's exception, which an application's user must not see.
    if any(result.outcome == "error" for result in child.results):
        report = replace(report, details={"has_call_errors": True})
    # A guardrail that stops a program stops its agent too.
    verdicts = [replace(child.stop_verdict, call_id=call.id, at=0.0)] if child.stop_verdict else []
    return [*verdicts, replace(report, redacted=child.has_redactions)]
