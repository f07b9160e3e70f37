"""Splitting Markdown into prose and fenced blocks, and classifying each block by its syntax."""

import re
from enum import Enum, auto
from typing import NamedTuple

lazy from markdown_it import MarkdownIt

_OUTPUT_LANGUAGES = "output", "stdout", "stderr"
_PLAIN_LANGUAGES = "", "text", "txt", "plain", "plaintext", "log", "none", *_OUTPUT_LANGUAGES
_SESSION_LANGUAGES = "console", "terminal", "shell-session", "shellsession", "sh-session", "pycon"
_SHELL_LANGUAGES = "bash", "sh", "shell", "zsh", "powershell", "cmd"
_DATA_LANGUAGE = re.compile(r"json\w?|ya?ml|toml|ini|[ct]sv|xml|(dot)?env|markdown|md|mermaid|http")
_COMMAND = re.compile(
    r"(\w+=\S* )*(\S*/)?(python[\d.]*|py|node|deno|bun|(ba|z)?sh|ruby|perl|php|java|go|cargo|gcc"
    r"|make|pytest|pip3?|uvx?|np[mx]|yarn|pnpm|docker|git|curl|wget|cd|ls|cat|echo|chmod|mkdir"
    r"|source|export|sudo|kill|flask|uvicorn)( |$)|\./\w"
)
_SHELL_LINE = re.compile(r"[\sa-z_./~$#(){}\"-]|\w+=|[A-Z]\w+-[A-Z]")
_SHELL_PROGRAM = re.compile(r"^(#!|[ \t]*(for|while|if) .*\b(do|then)\b|(done|fi)$)", re.MULTILINE)
_SOURCE_LINE = re.compile(
    r"^[ \t]*(def \w+\(|class \w+.*[:{]$|import \w|from \S+ import |function\b.*\("
    r"|(const|let) \w+ =|(print|console\.log)\(|#include|#!/)",
    re.MULTILINE,
)
# `$ 3.50` is a price.
_PROMPT = re.compile(
    r"(?:(?:\(\S+\) )?(?:\S+@\S+ ?)?[$%\u276f]|>>>|(?:PS |[A-Z]:\\)[^>]*>)(?: +(?!\d+\.\d\d)|$)"
)


class BlockKind(Enum):
    SOURCE = auto()
    COMMANDS = auto()
    """Shell commands without output."""
    SESSION = auto()
    """Commands or interpreter input, with output."""
    DATA = auto()
    PLAIN = auto()


class Exchange(NamedTuple):
    command: str
    output_lines: list[str]
    is_shell: bool
    """False for the input of Python's interactive interpreter."""


class Block(NamedTuple):
    kind: BlockKind
    language: str
    text: str
    introduction: str
    """The prose between the previous block and this one."""
    exchanges: list[Exchange]

    @property
    def is_tagged_as_output(self) -> bool:
        return self.language in _OUTPUT_LANGUAGES


class Document(NamedTuple):
    prose: str
    blocks: list[Block]


def parse_document(text: str) -> Document:
    if "```" not in text and "~~~" not in text:
        return Document(text, [])
    lines = re.split(r"\r\n?|\n", text)
    blocks: list[Block] = []
    prose_start = 0
    for token in MarkdownIt().disable(["inline", "html_block"]).parse(text):
        if token.type == "fence" and token.map:
            language = next(iter(token.info.lower().split()), "")
            introduction = "\n".join(lines[prose_start : token.map[0]]).strip()
            blocks.append(_build_block(language, token.content.strip("\n"), introduction))
            prose_start = token.map[1]
    paragraphs = [*(block.introduction for block in blocks), "\n".join(lines[prose_start:])]
    return Document("\n\n".join(paragraphs).strip(), blocks)


def parse_session(text: str) -> list[Exchange]:
    """Return the commands that follow a prompt in `text`, each with the lines below it."""
    exchanges: list[Exchange] = []
    for line in text.splitlines():
        if prompt := _PROMPT.match(line.lstrip()):
            exchanges.append(Exchange(line.lstrip()[prompt.end() :], [], ">>>" not in prompt[0]))
        elif exchanges:
            _append_line(exchanges, line)
    return exchanges


def _append_line(exchanges: list[Exchange], line: str) -> None:
    command, output_lines, is_shell = exchanges[-1]
    is_continuation = command.endswith("\\") if is_shell else line.startswith("... ")
    if is_continuation and not output_lines:
        exchanges[-1] = Exchange(f"{command}\n{line}", [], is_shell)
    elif not line.startswith("# "):
        output_lines.append(line)


def _build_block(language: str, text: str, introduction: str) -> Block:
    exchanges = _parse_exchanges(language, text)
    if not exchanges:
        kind = _classify_text(language, text)
    elif any(line.strip() for exchange in exchanges for line in exchange.output_lines):
        kind = BlockKind.SESSION
    else:
        kind = BlockKind.COMMANDS
    return Block(kind, language, text, introduction, exchanges)


def _parse_exchanges(language: str, text: str) -> list[Exchange]:
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("# ")]
    if not lines:
        return []
    if _PROMPT.match(lines[0].lstrip()):
        return parse_session(text)
    is_shell = language in _SHELL_LANGUAGES
    if not (is_shell or language in _PLAIN_LANGUAGES or language in _SESSION_LANGUAGES):
        return []
    if _SHELL_PROGRAM.search(text):
        return []
    # Without prompts, only a line's syntax tells a command from output.
    command_pattern = _SHELL_LINE if is_shell else _COMMAND
    is_literal_input = "<<" in text or any(line.count('"') % 2 for line in lines)
    exchanges: list[Exchange] = []
    for line in lines:
        if command_pattern.match(line) or (exchanges and is_literal_input):
            exchanges.append(Exchange(line, [], True))
        elif exchanges:
            _append_line(exchanges, line)
        else:
            break
    return exchanges


def _classify_text(language: str, text: str) -> BlockKind:
    if _DATA_LANGUAGE.fullmatch(language):
        return BlockKind.DATA
    if text.startswith("Traceback (") or not re.search(r"[^\W\d]", text):
        return BlockKind.PLAIN
    if language in (*_PLAIN_LANGUAGES, *_SESSION_LANGUAGES, *_SHELL_LANGUAGES):
        is_source = _SOURCE_LINE.search(text) or _SHELL_PROGRAM.search(text)
        return BlockKind.SOURCE if is_source else BlockKind.PLAIN
    return BlockKind.SOURCE
