"""Finding a request's examples: a call or a command, followed by its result."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace

from outlast.assistant.parsing.code_blocks import (
    Block,
    BlockKind,
    Document,
    Exchange,
    parse_session,
)
from outlast.assistant.parsing.file_names import find_file_names
from outlast.assistant.parsing.shell_parser import find_script_invocations

MAX_EXAMPLES = 20

_MAX_GAP_WORDS = 3
_STRING = r"\"[^\"\n]{0,200}\"|'[^'\n]{0,200}'"
_NUMBER = r"-?\d++(?:[.:/-]\d++){0,8}"
_COLLECTION = r"[\[{](?:[^\[\]{}\n]|[\[{][^\[\]{}\n]{0,200}[\]}]){0,200}+[\]}]"
_CALL = (
    rf"(?<![A-Za-z0-9_])(?P<function>[A-Za-z_][A-Za-z0-9_]{{0,80}})"
    rf"\((?P<arguments>(?:{_STRING}|\([^()\n]{{0,200}}\)|[^()\"'\n]){{0,200}}+)\)"
)
_BARE_COMMAND = (
    r"(?<![A-Za-z0-9_])(?:(?:python3?|node|bash|sh|ruby) |\./)[\w./-]{1,200}\.[a-z]{2,3}"
    rf"(?: (?:{_STRING}|{_NUMBER}|--?[a-z][\w=-]*|[\w/-]+\.[a-z]+)(?![A-Za-z0-9]))*"
)
_SUBJECT = re.compile(
    rf"`(?P<command>[^`\n(]{{0,200}}\.[a-z]{{2,3}}(?: [^`\n]{{0,200}})?)`"
    rf"|(?P<bare_command>{_BARE_COMMAND})|`?(?:print\()?{_CALL}\)?`?"
)
_LITERAL = re.compile(
    rf"`(?P<code>[^`\n]{{1,200}})`|(?<![A-Za-z])(?P<string>{_STRING})"
    r"|[“„«「](?P<quotation>[^\n“”»」]{1,200})[“”»」]"
    rf"|(?P<value>{_COLLECTION}|\([-\d. ]{{1,30}},[-\d., ]{{1,200}}\)"
    r"|(?<![A-Za-z])(?:True|False|None|true|false|null)(?![A-Za-z]))"
    rf"|(?<![A-Za-z0-9_.])(?P<number>{_NUMBER}(?:,? {_NUMBER}(?=[ ,.`]|$))*+)(?![A-Za-z0-9])"
)
_ARROW = re.compile(r"\s*+(?:#|//)?\s*+(?:-+>|=+>|={1,3}|[→⇒])\s*")
_BARE_RESULT = re.compile(r"[^\s,;`]+(?<!\.)")
_CLAUSE_END = re.compile(r"[.,;!?。、]")
_SIGNATURE = re.compile(r"(?<![A-Za-z0-9_.])([A-Za-z_][A-Za-z0-9_]{0,80})\([a-z_]+\)")
_NON_RESULT = re.compile(r"--.*|int|float|str|bool|list|dict|tuple|set|stdout|stderr")
_ERROR_OR_TEMPLATE = re.compile(r"Traceback \(|^\w*Error\b|\.{3}|…|<\w+>", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Example:
    source: str
    """A call with literal arguments, such as `slugify("A b")`, or a shell command."""
    expected: str
    """The result as the request gives it. A string has no quotes."""
    function: str = ""
    """The name of the called function, or "" if `source` is a command."""
    is_explicit: bool = True
    """False if only words join `source` to `expected`, which may then be a count or an input."""
    other_values: tuple[str, ...] = ()
    """The later values in the line. In a bug report, one of these may be the correct result."""


def parse_examples(document: Document) -> list[Example]:
    examples: list[Example] = []
    for paragraph in document.prose.split("\n\n"):
        examples += _parse_exchanges(parse_session(paragraph))
        examples += _parse_lines(paragraph)
    for previous, block in zip([None, *document.blocks], document.blocks, strict=False):
        if block.kind is BlockKind.PLAIN:
            examples += _parse_exchanges(_pair_with_subject(block, previous))
        if block.kind is BlockKind.SESSION:
            examples += _parse_exchanges(block.exchanges)
        else:
            # A docstring's examples end at a blank line or at its closing quotes.
            for paragraph in re.split(r"\n\s*\n|\"\"\"", block.text):
                examples += _parse_exchanges(parse_session(paragraph))
            examples += (example for example in _parse_lines(block.text) if example.is_explicit)
    examples = examples or _parse_value_pairs(document.prose)
    return [example for example in dict.fromkeys(examples) if example.expected][:MAX_EXAMPLES]


def _pair_with_subject(block: Block, previous: Block | None) -> list[Exchange]:
    """Return `block` as the output of the command or call that directly precedes it, if any."""
    caption = block.introduction.rpartition("\n")[2]
    output_lines = block.text.splitlines()
    if subjects := list(_SUBJECT.finditer(caption)):
        subject = subjects[-1]
        gap = caption[subject.end() :]
        exchange = Exchange(subject[0].strip("`"), output_lines, not subject["function"])
    elif previous and previous.kind is BlockKind.COMMANDS:
        gap = block.introduction
        exchange = previous.exchanges[-1]._replace(output_lines=output_lines)
    else:
        return []
    return [exchange] if len(gap.split()) <= _MAX_GAP_WORDS and not _CLAUSE_END.search(gap) else []


def _parse_exchanges(exchanges: list[Exchange]) -> Iterator[Example]:
    for command, output_lines, is_shell in exchanges:
        output = "\n".join(output_lines).strip()
        if _ERROR_OR_TEMPLATE.search(output):
            continue
        if is_shell and find_script_invocations(command):
            yield Example(command, output)
            continue
        subject = _SUBJECT.fullmatch(command.strip())
        if subject and (example := _build_example(subject)):
            yield replace(example, expected=_remove_quotes(output))


def _parse_lines(text: str) -> Iterator[Example]:
    for line in text.splitlines():
        if line.lstrip().startswith(("if ", "elif ", "while ")) and line.endswith((":", "{")):
            continue
        subjects = [(match, _build_example(match)) for match in _SUBJECT.finditer(line)]
        starts = [match.start() for match, example in subjects if example][1:]
        ends = iter([*starts, len(line)])
        for match, example in subjects:
            if example and (example := _add_result(example, line[match.end() : next(ends)])):
                yield example


def _build_example(subject: re.Match[str]) -> Example | None:
    """Return an example without a result, or None if `subject` cannot be run as it is."""
    if command := subject["command"] or subject["bare_command"]:
        is_runnable = " " in command or command.startswith("./")
        has_placeholder = re.search(r"<\w+>|\[\w+\]| [A-Z]{1,8}$|\.\.\.", command)
        if is_runnable and not has_placeholder and find_script_invocations(command):
            return Example(command, "")
        return None
    source = f"{subject['function']}({subject['arguments']})"
    return Example(source, "", subject["function"]) if _has_literal_arguments(source) else None


def _has_literal_arguments(call_source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as an invalid escape sequence
            call = ast.parse(call_source, mode="eval").body
    except SyntaxError, ValueError:
        return False
    if not isinstance(call, ast.Call) or not (call.args or call.keywords):
        return False
    nodes = (node for argument in (*call.args, *call.keywords) for node in ast.walk(argument))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return names <= {"true", "false", "null"} and "..." not in call_source


def _add_result(example: Example, text: str) -> Example | None:
    """Return `example` with the result that `text`, which follows it, begins with."""
    literals = list(_LITERAL.finditer(text))
    values = tuple(map(_get_value, literals))
    if arrow := _ARROW.match(text):
        if literals and literals[0].start() == arrow.end():
            return replace(example, expected=values[0], other_values=values[1:])
        # An unquoted result of several words could as well be a description.
        clause = re.split(r"[,;`。]|\.(?: |$)", text[arrow.end() :])[0].strip()
        return replace(example, expected=clause) if _BARE_RESULT.fullmatch(clause) else None
    if not literals or not _is_result(literals[0], text):
        return None
    return replace(example, expected=values[0], is_explicit=False, other_values=values[1:])


def _is_result(literal: re.Match[str], text: str) -> bool:
    """Return True if `literal` is so near the start of `text` that only a verb can precede it."""
    gap = text[: literal.start()]
    value = _get_value(literal)
    if _CLAUSE_END.search(gap) or _NON_RESULT.fullmatch(value) or find_file_names(value):
        return False
    remainder = text[literal.end() :].strip()
    ends_clause = not remainder or _CLAUSE_END.match(remainder)
    max_word_count = 2 if literal["number"] and not ends_clause else _MAX_GAP_WORDS
    return 0 < len(gap.split()) <= max_word_count and len(gap) <= 30


def _parse_value_pairs(prose: str) -> list[Example]:
    """Return the examples of the form `'a b' -> 'AB'`, if `prose` has one unary function."""
    functions = set(_SIGNATURE.findall(prose))
    if len(functions) != 1:
        return []
    function = functions.pop()
    literals = [match for match in _LITERAL.finditer(prose) if match["string"] or match["number"]]
    is_only_pair = sum(bool(match["string"]) for match in literals) == 2
    examples = []
    for literal in literals:
        source = f"{function}({literal[0]})"
        text = prose[literal.end() : literal.end() + 500].partition("\n")[0]
        example = _add_result(Example(source, "", function), text)
        if not example or not _has_literal_arguments(source):
            continue
        # A single word between two strings is more likely a conjunction than a verb.
        has_verb = re.match(rf"( \w+){{2,3}} ({_STRING})", text)
        if example.is_explicit or (is_only_pair and literal["string"] and has_verb):
            examples.append(replace(example, other_values=()))
    return examples


def _get_value(literal: re.Match[str]) -> str:
    return _remove_quotes(literal["code"] or literal["quotation"] or literal[0])


def _remove_quotes(text: str) -> str:
    return text[1:-1] if re.fullmatch(_STRING, text) else text
