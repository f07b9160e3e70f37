"""The embedded model's next step, where a small model would answer in place of acting.

Each decision comes from the file names in the request, from the results so far, or from the
model's own classification of the request. Any step that none of these decides is left to the model.
"""

import re
from pathlib import Path, PurePath

from msgspec.structs import replace

from outlast.assistant.guidance import scripts
from outlast.assistant.guidance.intent import estimate_intent, is_run_forbidden
from outlast.assistant.guidance.task_state import (
    EDIT_TOOL,
    MAX_GUIDED_CHANGES,
    READ_TOOL,
    RUN_TOOL,
    WRITE_TOOL,
    TaskState,
    create_forbidden_run,
    create_guided_call,
    is_forbidden_call,
)
from outlast.assistant.parsing.request_parser import parse_request
from outlast.assistant.verification.example_results import ExampleStatus, evaluate_examples
from outlast.assistant.verification.missing_scripts import exclude_existing_files
from outlast.assistant.verification.problems import find_run_problem
from outlast.assistant.verification.work_state import WorkState, get_command, get_command_output
from outlast.core.messages import CallResult, Reply, Request, ResultsTurn, ToolCall, UserTurn
from outlast.core.reply_guide import ScratchChat
from outlast.core.text import truncate_middle
from outlast.system.threads import run_in_thread

_WORKSPACE_TOOLS = {READ_TOOL, WRITE_TOOL, EDIT_TOOL, RUN_TOOL}
_MAX_INITIAL_READS = 3
_INITIAL_READ_LINES = 60
_MAX_DEFAULT_NAMES = 100
_SHELL_NAME = re.compile(r"\b(bash|shell)\b", re.A | re.I)
# A request that names one of these needs the conversation's tools or another file type.
_OTHER_TECHNOLOGY = re.compile(
    r"https?://|\b(java|javascript|typescript|node|rust|golang|ruby|php|perl|sql|html|powershell)\b"
    r"|(?-i:\b(C|Go|R)\b)",
    re.A | re.I,
)
_SENTENCE_END = re.compile(r"([.!?]\s|[。！？]|\n)\s*\S")
_SUCCESS_NOTE = "If that was all, report this briefly in the user's language, with no code."
_FAILURE_NOTE = "The script still fails. Say so briefly in the user's language, with no code."
_MISSING_DEPENDENCY = re.compile(r"No module named|Cannot find module|command not found")


async def guide_reply(
    request: Request, chat: ScratchChat, *, workspace_root: Path | None
) -> Reply | Request:
    if not _WORKSPACE_TOOLS.issubset(tool.name for tool in request.tools):
        return request
    if not request.turns:
        await estimate_intent("", chat)
        return request
    state = TaskState.from_turns(request.turns)
    required_tools = request.required_tools
    step: ToolCall | Request | None = None
    match request.turns[-1]:
        case UserTurn(paths=[_, *_] as paths) if not required_tools or READ_TOOL in required_tools:
            return Reply(tool_calls=_build_initial_reads(list(dict.fromkeys(paths))))
        case ResultsTurn(results=[result]) if is_forbidden_call(result.call):
            return replace(request, may_call=False)
        case _ if list(required_tools) == [RUN_TOOL] and await _must_not_run(state, chat):
            # The self-check requires a run, and ends only when one is denied.
            work = WorkState.from_results(state.results)
            path = work.untested_path or next(iter(state.previews), "program")
            step = create_forbidden_run(scripts.format_run_command(path))
        case _ if required_tools or not state.is_guided:
            pass
        case ResultsTurn(results=[result]) if state.script:
            step = await _plan_after_result(state, request, result, chat)
        case _:
            step = await _plan_first_change(state, request, chat, workspace_root)
    return Reply(tool_calls=[step]) if isinstance(step, ToolCall) else step or request


async def _must_not_run(state: TaskState, chat: ScratchChat) -> bool:
    """Return True if the request forbids running its program, and no run has been attempted."""
    has_attempt = any(result.call.name == RUN_TOOL for result in state.results)
    return not has_attempt and await is_run_forbidden(state.request, chat)


def _build_initial_reads(paths: list[str]) -> list[ToolCall]:
    """Return reads of the files that a message names, whose content the model would invent."""
    return [
        create_guided_call(READ_TOOL, {"path": path, "lines": _INITIAL_READ_LINES})
        for path in paths[:_MAX_INITIAL_READS]
    ]


async def _plan_first_change(
    state: TaskState, request: Request, chat: ScratchChat, root: Path | None
) -> ToolCall | Request | None:
    parsed_request = parse_request(state.request)
    if parsed_request.has_pasted_code:  # its files may be on another machine
        return None
    intent = await estimate_intent(state.request, chat)
    existing_names = [name for name in state.previews if _is_script(name)]
    new_names = [name for name in parsed_request.script_names if name not in state.previews]
    if existing_names and not new_names:
        # The models label "How would I fix a.py?" as a fix, so a lone question changes no file.
        is_lone_question = parsed_request.is_question and not _SENTENCE_END.search(state.request)
        is_fix = intent.text < 0.5 and intent.fix > 0.25 and not is_lone_question
        if is_fix and len(existing_names) == 1 and existing_names[0] in state.files:
            return await scripts.generate_fix(state, existing_names[0], chat)
        return None
    if await _list_unused_names(new_names, root) != new_names:
        return None  # The script is in a subdirectory, or it could not be read.
    # The name of a script that does not exist is itself evidence of a request to write it.
    if not (max(intent.text, intent.fix) < 0.8 if new_names else intent.code + intent.app > 0.5):
        return None
    needs_conversation = (
        state.request_index > 0
        or len(new_names) > 1
        or not all(map(_is_script, new_names))
        or existing_names
        or intent.app > (0.5 if new_names else 0.3)
        or (_OTHER_TECHNOLOGY.search(state.request) and (not new_names or "://" in state.request))
    )
    if needs_conversation:
        return replace(request, required_tools=[tool.name for tool in request.tools])
    suffix = ".sh" if _SHELL_NAME.search(state.request) else ".py"
    numbered_names = (f"script{number}{suffix}" for number in range(2, _MAX_DEFAULT_NAMES))
    names = new_names or await _list_unused_names([f"script{suffix}", *numbered_names], root)
    return await scripts.generate_script(state, names[0], chat) if names else None


async def _list_unused_names(names: list[str], root: Path | None) -> list[str]:
    return await run_in_thread(exclude_existing_files, names, root) if root else names


async def _plan_after_result(
    state: TaskState, request: Request, result: CallResult, chat: ScratchChat
) -> ToolCall | Request | None:
    """Run the script after a change, then the request's examples, and fix what they show."""
    if result.failed:  # denied or timed out: a command's exit code is not a failure of its call
        return None
    if not _is_script(state.script):  # an approval or middleware changed the path
        return None
    if await _must_not_run(state, chat):
        return create_forbidden_run(scripts.format_run_command(state.script))
    if result.call.name != RUN_TOOL:
        return await scripts.generate_run(state, state.script, chat)
    examples = evaluate_examples(parse_request(state.request).examples, state.results)
    problem = find_run_problem(WorkState.from_results(state.results), examples)
    if not problem:
        return replace(request, turns=[*request.turns[:-1], _append_note(result, _SUCCESS_NOTE)])
    if RUN_TOOL in problem.tools:
        commands = (item.command for item in examples if item.status is ExampleStatus.NOT_RUN)
        command = " && ".join(filter(None, commands))
        is_new = command and command != get_command(result)
        return create_guided_call(RUN_TOOL, {"command": command}) if is_new else None
    needs_dependency = _MISSING_DEPENDENCY.search(state.last_error)
    if needs_dependency or not problem.tools or state.script not in state.files:
        return None
    if state.change_count >= MAX_GUIDED_CHANGES:
        # Reading the failed attempts takes minutes on a CPU, and the model would repeat them.
        turns = [*request.turns[: state.request_index + 1], request.turns[-2]]
        return replace(request, turns=[*turns, _append_note(result, _FAILURE_NOTE)], may_call=False)
    state.last_error = state.last_error or (
        f"It printed:\n{truncate_middle(get_command_output(result), 300)}\n"
        f"Problem: {problem.description} {problem.instruction}"
    )
    return await scripts.generate_fix(state, state.script, chat)


def _append_note(result: CallResult, note: str) -> ResultsTurn:
    return ResultsTurn([replace(result, text=f"{result.text}\n({note})")])


def _is_script(path: str) -> bool:
    return PurePath(path).suffix in scripts.INTERPRETERS
