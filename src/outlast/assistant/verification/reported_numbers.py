"""Finding the numbers that an answer's prose reports as output, and that no call produced.

Prose also has counts, versions and derived values, so markup or position must mark the number.
"""

import re

from outlast.assistant.parsing.file_names import get_base_name
from outlast.assistant.parsing.shell_parser import find_script_invocations
from outlast.assistant.verification.task_analysis import TaskAnalysis
from outlast.assistant.verification.task_record import TaskRecord

_MAX_CHECKED_NUMBERS = 20
_MIN_COMPUTED_DIGITS = 3

_VALUE = r"-?(\d{1,40}(?:,\d{3})*(?:\.\d{1,40})?)"
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_MARKED_VALUE = re.compile(rf"(?:`|\*\*){_VALUE}(?:`|\*\*)")
_COMMAND_RESULT = re.compile(rf"`([^`\n]{{1,200}})`[^`\n.,;。]{{1,30}}{_MARKED_VALUE.pattern}")
_CAPTIONED_VALUE = re.compile(rf"[:\uff1a]\s{{0,10}}{_VALUE}[.。]?$", re.MULTILINE)
_CAPTIONED_CODE = re.compile(rf"[:\uff1a]\s{{0,10}}`{_VALUE}`[.。]?$", re.MULTILINE)


def list_reported_numbers(task: TaskAnalysis) -> list[str]:
    """Return the numbers that the answer presents as the output of one of the task's scripts."""
    prose, work = task.answer.prose, task.work
    scripts = set(map(get_base_name, [*task.named_scripts, *work.changed_paths]))
    if not scripts:
        return []
    numbers = [
        number
        for command, number in _COMMAND_RESULT.findall(prose)
        if command not in scripts
        and any(invocation[0] in scripts for invocation in find_script_invocations(command))
    ]
    if task.is_brief and work.last_run:
        numbers += filter(_may_be_computed, _CAPTIONED_CODE.findall(prose))
    elif task.is_brief and task.is_instruction and not task.source_blocks:
        values = _MARKED_VALUE.findall(prose) + _CAPTIONED_VALUE.findall(prose)
        numbers += filter(_may_be_computed, values)
    return numbers[:_MAX_CHECKED_NUMBERS]


def find_invented_number(task: TaskAnalysis, conversation: TaskRecord) -> str | None:
    """Return the first reported number that is nowhere in `conversation`, even before rounding."""
    numbers = list_reported_numbers(task)
    if not numbers:
        return None
    call_texts = (f"{result.call.arguments} {result.text}" for result in conversation.results)
    text = "\n".join([*conversation.messages, *call_texts])
    known_values = set(map(float, _NUMBER.findall(f"{text} {text.replace(',', '')}")))
    for number in numbers:
        value = float(number.replace(",", ""))
        fraction = number.partition(".")[2]
        tolerance = 10.0 ** -len(fraction) if fraction else 0.5
        if not any(abs(known_value - value) <= tolerance for known_value in known_values):
            return number
    return None


def _may_be_computed(number: str) -> bool:
    """Return False for a short or round number, which is more likely a count or a setting."""
    return len(re.sub(r"\D", "", number).strip("0")) >= _MIN_COMPUTED_DIGITS
