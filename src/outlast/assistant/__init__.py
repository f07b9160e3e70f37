"""The built-in agent, which answers questions, and writes, runs and fixes programs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from outlast.agent import Agent
from outlast.assistant.coding_tools import CodingTools
from outlast.assistant.memory import AssistantMemory
from outlast.assistant.skills import AssistantSkills, list_user_skill_directories
from outlast.assistant.small_model_guardrails import check_embedded_call, list_mentioned_files
from outlast.assistant.verification.guardrail import verify_answer
from outlast.core.builtin_tools import Question
from outlast.core.guardrails import check_answer, check_call, check_prompt
from outlast.core.toolset import flatten_tools
from outlast.tools.calculator import calculate
from outlast.tools.long_term_memory import MemoryToolset
from outlast.tools.loop_detection import stop_repeats
from outlast.tools.reference.stocks import stock_price
from outlast.tools.reference.weather import weather
from outlast.tools.reference.wikipedia import wikipedia
from outlast.tools.web.read_page import read_page
from outlast.tools.web.response_time import response_time
from outlast.tools.web.search import search
from outlast.tools.workspaces import toolset

__all__ = ["assistant"]

_RESEARCH_TOOLS = calculate, search, read_page, wikipedia, weather, stock_price, response_time

# Journals store these names, so they stay when a function is renamed.
_VERIFICATION_GUARDRAILS = (check_answer(verify_answer, name="self_check", allows_streaming=True),)
_SMALL_MODEL_GUARDRAILS = (
    check_prompt(list_mentioned_files, name="name_files"),
    check_call(check_embedded_call, name="look_first"),
)


def assistant(
    workspace: str | Path | None = None,
    *,
    tools: Iterable[Any] = (),
    instructions: str = "",
    self_check: bool = True,
    memory: bool = True,
    protect: Iterable[str | Path] = (),
    share: Iterable[str | Path] = (),
    unconfined: bool = False,
    interactive: bool | None = None,
    **options: Any,
) -> Agent:
    """Create the agent that `outlast` uses by default.

    Args:
        workspace: The directory to work in. None gives each conversation a new one.
        tools: Tools to add to the built-in ones.
        instructions: Text to append to the built-in instructions.
        self_check: Whether to request a revision when it finishes with untested or failing code.
        memory: Whether to add the built-in memory. A `memory()` in `tools` also replaces it.
        protect: As for `outlast.tools.workspace`, like `share` and `unconfined`.
        interactive: Whether someone can answer `ask_user`. None means in runs that a client of
            the server started, and in those that were interactive before.
        options: As for `Agent`: `model`, `max_steps`, `guardrails` and so on.
    """
    base_instructions = Path(__file__).with_name("instructions.md").read_text(encoding="utf-8")
    workspace_toolset = toolset.workspace(
        workspace, protect=protect, share=share, unconfined=unconfined
    )
    workspace_toolset.list_implicit_shares = list_user_skill_directories
    tools = list(tools)
    if memory and not any(isinstance(item, MemoryToolset) for item in flatten_tools(tools)):
        tools.append(AssistantMemory())
    has_question_tool = any(isinstance(item, Question) for item in flatten_tools(tools))
    coding_tools = CodingTools(False if has_question_tool else interactive)
    skills = AssistantSkills(workspace_toolset.root)
    verification_guardrails = _VERIFICATION_GUARDRAILS if self_check else ()
    options.setdefault("name", "assistant")
    # Only the default name is reproduced by calling this function without arguments.
    if options["name"] == "assistant":
        options.setdefault("factory", assistant)
    options.setdefault("description", "Researches questions, and writes and runs programs.")
    return Agent(
        tools=[workspace_toolset, *_RESEARCH_TOOLS, coding_tools, *tools, skills],
        instructions=f"{base_instructions}\n{instructions}".strip(),
        guardrails=[
            *options.pop("guardrails", ()),
            *verification_guardrails,
            *_SMALL_MODEL_GUARDRAILS,
            stop_repeats(),
        ],
        **options,
    )
