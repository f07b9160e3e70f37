"""Writing a script, and the command that runs it, in a scratch chat.

With tools and examples in its prompt, a small model writes worse code, misquotes a file and misses
its bug. Given only the request, the file and the error, it usually succeeds.
"""

import re
import shlex
from collections.abc import Iterator
from pathlib import PurePath

from outlast.assistant.guidance.minimal_edit import build_minimal_edit
from outlast.assistant.guidance.task_state import (
    EDIT_TOOL,
    RUN_TOOL,
    WRITE_TOOL,
    TaskState,
    create_guided_call,
)
from outlast.assistant.parsing.file_names import find_file_names
from outlast.core.code_fences import format_code_block
from outlast.core.messages import ToolCall
from outlast.core.reply_guide import ScratchChat

INTERPRETERS = {".py": "python", ".sh": "bash", ".js": "node"}

_STYLE = "Write no comments. When it runs, it must print its result."
_READS_ARGUMENTS = re.compile(r"\bargv\b|\bargparse\b|\$\{?[1@]")
_READS_STDIN = re.compile(r"\binput\(|\bstdin\b|^\s*read ", re.MULTILINE)
_FUNCTION_NAME = re.compile(r"(?<![\w.])([a-z_]\w+)\((?!s\))", re.ASCII)
_DATA_SUFFIXES = ".txt", ".csv", ".tsv", ".json", ".log"
_MAX_COMMANDS = 3


async def generate_script(state: TaskState, path: str, chat: ScratchChat) -> ToolCall | None:
    """Return the call that creates the script at `path`, or None if it is too long."""
    messages, prefix = _build_write_chat(state, path)
    content = await chat.generate_code(messages, prefix, path)
    if content and (omission := _find_omission(state, path, content)):
        messages += [prefix + format_code_block(path, content), omission]
        content = await chat.generate_code(messages, f"Here is the corrected {path}:\n", path)
    return create_guided_call(WRITE_TOOL, {"path": path, "content": content}) if content else None


async def generate_fix(state: TaskState, path: str, chat: ScratchChat) -> ToolCall | None:
    """Return the call that changes the file at `path`, or None if the model changes nothing."""
    for messages, prefix, temperature in _iter_fix_attempts(state, path):
        content = await chat.generate_code(messages, prefix, path, temperature=temperature)
        if content is None:
            break
        if arguments := build_minimal_edit(path, state.files[path], content):
            return create_guided_call(EDIT_TOOL, arguments)
    return None


def format_run_command(path: str) -> str:
    return f"{INTERPRETERS.get(PurePath(path).suffix, '')} {shlex.quote(path)}".lstrip()


async def generate_run(state: TaskState, path: str, chat: ScratchChat) -> ToolCall:
    """Return the call that runs the script at `path`. The model supplies any input."""
    command = format_run_command(path)
    source = state.files.get(path, "")
    if _READS_ARGUMENTS.search(source):
        start, hint = command, "with its arguments"
    elif _READS_STDIN.search(source):
        start, hint = "printf", "with its input piped to it"
    else:
        return create_guided_call(RUN_TOOL, {"command": command})
    messages = [
        state.request,
        format_code_block(path, source),
        f"Which command runs {path} {hint}, as I asked? Use real values.",
    ]
    block = await chat.generate_code(messages, "", "run.sh", first_line_start=start) or ""
    lines = [line for line in block.splitlines() if line.startswith(start) and path in line]
    commands = list(dict.fromkeys(lines))[:_MAX_COMMANDS]
    return create_guided_call(RUN_TOOL, {"command": " && ".join(commands) or command})


def _find_omission(state: TaskState, path: str, content: str) -> str:
    """Return an instruction about a file or function that the request names and `content` lacks."""
    for name in find_file_names(state.request):
        is_data_file = name in state.previews or PurePath(name).suffix in _DATA_SUFFIXES
        if is_data_file and name not in content and not _READS_ARGUMENTS.search(content):
            return f"It must open the file {name}."
    for name in _FUNCTION_NAME.findall(state.request) if path.endswith(".py") else ():
        if f"{name}(" not in content:
            return f"It must define {name}."
    return ""


def _build_write_chat(state: TaskState, path: str) -> tuple[list[str], str]:
    message = _join_lines(*_format_previews(state, path), state.request, _STYLE)
    return [message], f"Here is {path}:\n"


def _iter_fix_attempts(state: TaskState, path: str) -> Iterator[tuple[list[str], str, float]]:
    """Yield (messages, reply prefix, temperature) for each attempt."""
    source = f"{path}:\n{format_code_block(path, state.files[path])}"
    message = _join_lines(*_format_previews(state, path), source, state.request, state.last_error)
    prefix = f"Here is the corrected {path}:\n"
    # The model copies its own mistake if that is in the prompt, unless an error locates it.
    has_crashed = (state.results[-1].details or {}).get("exit_code")
    if not state.is_script_new or (has_crashed and state.change_count == 1):
        yield [message], prefix, 0.0
    if state.is_script_new:
        yield *_build_write_chat(state, path), 0.4 + 0.2 * state.change_count
    yield [message], prefix, 0.8


def _format_previews(state: TaskState, path: str) -> list[str]:
    previews = []
    for name, text in state.previews.items():
        header = text.partition("\n")[0]
        has_header = name.endswith(".csv") and not any(map(str.isdigit, header))
        hint = "\n(Python reads it with csv.DictReader.)" if has_header else ""
        if name != path:
            previews.append(f"{name} begins:\n{text}{hint}")
    return previews


def _join_lines(*parts: str) -> str:
    return "\n".join(filter(None, parts))
