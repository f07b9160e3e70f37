"""A minimal shell parser that splits a command line into simple commands, for verification."""

import re
import shlex
from collections.abc import Iterator
from itertools import dropwhile, groupby, takewhile
from typing import NamedTuple

from outlast.assistant.parsing.file_names import get_base_name, is_code_file

# Commands that inspect, manage files or install packages do not exercise the code.
_NON_EXECUTING_COMMAND = re.compile(
    r"(ls|dir|tree|pwd|cd|cat|type|head|tail|wc|e?grep|rg|find|stat|file|du|sed|sort|uniq|cut|tr"
    r"|tee|echo|printf|true|sleep|date|which|where|env|export|set|source|\.|mkdir|touch|cp|mv|rm"
    r"|awk|nl|less|more|diff|cmp|jq|od|xxd|tar|(un)?zip|\w+sum|df|id|whoami|uname|printenv|ss|lsof"
    r"|netstat|rmdir|trap|jobs|exit|command -v|test|\[\[?|:|for|done|fi|\}|black|isort|ruff format"
    r"|ln|chmod|git|ps|kill|pkill|pgrep|taskkill|wait|pip3?|activate|uv (pip|venv|add|sync)"
    r"|npm (i|install|ci|init)|python[\d.]* -m (pip|venv|py_compile|compileall)|\S+ --version"
    r"|python[\d.]* -V|node (-v|--check)|(ba)?sh -n)( |$)"
)
_COMMAND_PREFIX = re.compile(
    r"\w+=.*|if|then|elif|else|while|until|do|\{|env|time|timeout|nohup|exec|[\d.]+[smh]?", re.S
)
_REDIRECTION = re.compile(r"\d?[<>]")
_SEPARATORS = ";&|\n()"
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?(.*?)\n.*?^\s*\1$", re.DOTALL | re.MULTILINE)


class SimpleCommand(NamedTuple):
    operator: str
    """The control operator that precedes the command, such as `&&`."""
    text: str
    """The command, starting at the program's base name."""
    arguments: tuple[str, ...]
    """The words of `text`."""

    @property
    def runs_code(self) -> bool:
        return not _NON_EXECUTING_COMMAND.match(self.text)


def parse_commands(command: str) -> Iterator[SimpleCommand]:
    """Yield the simple commands in the command line `command`."""
    command = _COMMENT.sub("", _HERE_DOCUMENT.sub(r"\2", command))
    command = command.replace("&>", ">").replace(">&", ">")
    lexer = shlex.shlex(command, posix=True, punctuation_chars=_SEPARATORS)
    lexer.whitespace = " \t\r"
    lexer.whitespace_split = True
    lexer.commenters = ""
    try:
        tokens = list(lexer)
    except ValueError:
        tokens = command.split()
    operator = ""
    for is_separator, group in groupby(tokens, lambda token: not token.strip(_SEPARATORS)):
        if is_separator:
            operator = "".join(group).strip("()\n")
        elif argv := list(dropwhile(_COMMAND_PREFIX.fullmatch, group)):
            arguments = get_base_name(argv[0]), *argv[1:]
            yield SimpleCommand(operator, " ".join(arguments), arguments)


def find_script_invocations(command: str) -> list[tuple[str, ...]]:
    """Return the base name and the arguments of each source file that `command` runs."""
    invocations = []
    for simple_command in parse_commands(command):
        words = list(dropwhile(lambda word: not is_code_file(word), simple_command.arguments))
        if words and simple_command.runs_code:
            arguments = takewhile(lambda word: not _REDIRECTION.match(word), words[1:])
            invocations.append((get_base_name(words[0]), *arguments))
    return invocations
