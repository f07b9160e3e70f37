"""A task's record together with what the checks of its answer derive from it."""

from pathlib import PurePosixPath

from outlast.assistant.parsing.code_blocks import BlockKind, parse_document
from outlast.assistant.parsing.file_names import find_file_names, get_base_name, may_be_product_name
from outlast.assistant.parsing.request_parser import parse_request
from outlast.assistant.verification.task_record import TaskRecord
from outlast.assistant.verification.work_state import WorkState, get_command
from outlast.core.messages import CallResult

_MAX_REPORT_BYTES = 400
_SUFFIXES_BY_LANGUAGE = {
    "python": "py",
    "python3": "py",
    "javascript": "js",
    "typescript": "ts",
    "bash": "sh",
    "shell": "sh",
    "powershell": "ps1",
    "ruby": "rb",
    "rust": "rs",
    "perl": "pl",
    "c++": "cpp",
}


class TaskAnalysis:
    def __init__(self, record: TaskRecord, answer: str) -> None:
        self.record = record
        self.request = parse_request(record.request)
        self.answer = parse_document(answer)
        self.work = WorkState.from_results(record.results)
        self.source_blocks = [b for b in self.answer.blocks if b.kind is BlockKind.SOURCE]
        self.is_brief = len(self.answer.prose.encode(errors="replace")) <= _MAX_REPORT_BYTES
        """Whether the answer has as little prose as a report. An explanation has more."""
        self.unseen_scripts = self._list_unseen_scripts()
        """The scripts that the request names, and that no successful call of the task does."""
        self.missing_scripts: list[str] = []
        """The `unseen_scripts` that do not exist. The caller looks them up."""

    @property
    def is_instruction(self) -> bool:
        """Whether the request may ask for an action. A question is assumed not to."""
        return not self.request.is_question

    @property
    def named_scripts(self) -> list[str]:
        """The scripts that the request names, without those that are more likely products."""
        return [
            name
            for name in self.request.script_names
            if not (name in self.missing_scripts and may_be_product_name(name))
        ]

    def shows_source_for(self, name: str) -> bool:
        """Return True if the answer has source code in the language of the file `name`."""
        suffixes = "", PurePosixPath(name).suffix[1:]
        languages = (block.language for block in self.source_blocks)
        return any(_SUFFIXES_BY_LANGUAGE.get(item, item) in suffixes for item in languages)

    def exclude_pasted_scripts(self, messages: list[str]) -> None:
        """Remove from `unseen_scripts` those whose code the user pasted in one of `messages`."""
        for text in messages:
            if any(name in text for name in self.unseen_scripts):
                request = parse_request(text)
                pasted_names = request.script_names if request.has_pasted_code else []
                self.unseen_scripts = [n for n in self.unseen_scripts if n not in pasted_names]

    def _list_unseen_scripts(self) -> list[str]:
        if self.request.has_pasted_code:
            return []
        results = [result for result in self.record.results if _is_successful(result)]
        names = self.request.script_names
        return [name for name in names if not find_results_naming(name, results)]


def find_results_naming(path: str, results: list[CallResult]) -> list[CallResult]:
    """Return the results of the calls that used, changed or listed a file with `path`'s name."""
    name = get_base_name(path)
    matches = []
    for result in results:
        arguments = result.call.arguments
        changed_paths = (result.details or {}).get("changed", ())
        text = f"{arguments.get('path', '')} {get_command(result)} {changed_paths} {result.text}"
        if name in text and name in find_file_names(text.replace("/", " ")):
            matches.append(result)
    return matches


def _is_successful(result: CallResult) -> bool:
    details = result.details or {}
    return not result.failed and ("changed" in details or not details.get("exit_code"))
