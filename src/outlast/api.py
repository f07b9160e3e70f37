"""The public names of the `outlast` package."""

import logging

from outlast.agent import Agent
from outlast.core.builtin_tools import ask_user
from outlast.core.errors import (
    JournalError,
    ModelError,
    OutlastError,
    RunError,
    ToolError,
    UnknownRunError,
    UsageError,
)
from outlast.core.events import Event, Pending
from outlast.core.files import File, Image
from outlast.core.guardrails import Verdict, check_answer, check_call, check_prompt
from outlast.core.messages import (
    CallResult,
    ModelTurn,
    Reply,
    Request,
    ResultsTurn,
    ToolCall,
    Usage,
    UserTurn,
)
from outlast.core.middleware import Middleware, ModelHandler, ToolHandler
from outlast.core.result import Result
from outlast.core.run_info import RunInfo
from outlast.core.tool import Context, Tool, ToolResult, tool
from outlast.core.toolset import Kit, Scope, Toolset
from outlast.models import Model
from outlast.runtime.run import AsyncRun
from outlast.runtime.runtime import AsyncRuntime
from outlast.runtime.sync_api import Run, Runtime
lazy import outlast.events as events
lazy from outlast.runtime.schedules.schedule import Schedule
lazy from outlast.runtime.workflows.context import WorkflowContext
lazy from outlast.runtime.workflows.definition import Workflow, workflow
lazy from outlast.runtime.workflows.errors import StepError

__all__ = [
    "Agent",
    "AsyncRun",
    "AsyncRuntime",
    "CallResult",
    "Context",
    "Event",
    "File",
    "Image",
    "JournalError",
    "Kit",
    "Middleware",
    "Model",
    "ModelError",
    "ModelHandler",
    "ModelTurn",
    "OutlastError",
    "Pending",
    "Reply",
    "Request",
    "Result",
    "ResultsTurn",
    "Run",
    "RunError",
    "RunInfo",
    "Runtime",
    "Schedule",
    "Scope",
    "StepError",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolHandler",
    "ToolResult",
    "Toolset",
    "UnknownRunError",
    "Usage",
    "UsageError",
    "UserTurn",
    "Verdict",
    "Workflow",
    "WorkflowContext",
    "ask_user",
    "check_answer",
    "check_call",
    "check_prompt",
    "events",
    "tool",
    "workflow",
]

logging.getLogger("outlast").addHandler(logging.NullHandler())
