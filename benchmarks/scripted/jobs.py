"""The jobs of benchmarks/interfaces.py: their prompts, the model's script, and the right answer.

A script gets the job's size and the request's body. It checks the body, and returns the next calls,
or none if the model should answer.
"""

import json
import re
from functools import cache
from typing import NamedTuple

RESULT_END = "[end of result]"
IMAGE_BYTES = 300_000
_DEFAULT_ANSWER_TOKENS = 30
_LAYOUT = {40: ".\n\n- ", 50: "\n- ", 60: "\n\n```python\n", 70: "\n", 80: "\n```\n\n", 99: ".\n\n"}


class Job(NamedTuple):
    script: str
    size: int

    @property
    def prompt(self):
        return f"job={self.script},{self.size}"

    @property
    def answer_deltas(self):
        is_long = self.script == "steps"
        return build_answer(30 * self.size if is_long else _DEFAULT_ANSWER_TOKENS)

    @classmethod
    def parse_last_prompt(cls, body):
        script, size = re.match(rb"job=(\w+),(\d+)", body[body.rindex(b"job=") :]).groups()
        return cls(script.decode(), int(size))


@cache
def build_answer(token_count=_DEFAULT_ANSWER_TOKENS):
    """Return the deltas of a Markdown answer with paragraphs, lists and code."""
    return [f"w{n}{_LAYOUT.get(n % 100, ' ')}" for n in range(token_count - 1)] + ["end."]


def extract_words(text):
    """Return the words that `build_answer` writes, without any other text or formatting."""
    return re.findall(r"\bw\d+(?=\W)|\bend\.", text)


def _read_results(body):
    return [item["content"] for item in json.loads(body)["messages"] if item["role"] == "tool"]


def _select_sequential_calls(size, body):
    """The only script that works in every wire format."""
    result_bytes = 200 * size
    if body.count(RESULT_END.encode()) < size:
        return [("look_up", {"size": result_bytes})]
    assert len(body) > size * result_bytes, "the results were truncated"
    return []


def _select_parallel_calls(size, body):
    if not (results := _read_results(body)):
        return [("look_up", {"size": 200 + index}) for index in range(size)]
    assert sum(RESULT_END in result for result in results) == size, "a result is missing"
    return []


def _select_middleware_calls(size, body):
    results = _read_results(body)
    assert b"Be polite." in body, "the middleware did not rewrite the request"
    assert all(result.startswith("audited") for result in results), "a result was not rewritten"
    return [("look_up", {"size": 2000})] if len(results) < size else []


def _check_conversation(size, body):
    assert body.count(b"job=") > size, "an earlier message is missing"
    return []


def _check_images(size, body):
    assert body.count(b"data:image/png") == size, "an image is missing"
    assert len(body) > size * IMAGE_BYTES, "an image was truncated"
    return []


def _select_memory_calls(size, body):
    results = _read_results(body)
    if not results:
        return [("save_memory", {"text": f"Parcel p{n} is on shelf {n}."}) for n in range(size)]
    if len(results) == size:
        return [("search_memory", {"query": "p7"})]
    assert "Parcel p7 is on shelf 7." in results[-1], results[-1]
    return []


def _select_skill_calls(size, body):
    if not (results := _read_results(body)):
        assert body.count(b"Writes report") == size, "a skill is not listed"
        return [("load_skill", {"name": "report-7"})]
    assert "Use template 7." in results[0], results[0]
    return []


def _select_program_call(size, body):
    if not (results := _read_results(body)):
        code = f"sum(await asyncio.gather(*[double_number(n) for n in range({size})]))"
        return [("run_code", {"code": code})]
    assert results[0] == str(size * (size - 1)), results[0]
    return []


def _select_search_calls(size, body):
    results = _read_results(body)
    if not results:
        return [("search_tools", {"query": "stock of warehouse depot7"})]
    if len(results) == 1:
        assert "count_stock_7" in results[0], results[0]
        return [("call_tool", {"name": "count_stock_7", "arguments": {"product": "tea"}})]
    assert results[1] == "depot7 has tea", results[1]
    return []


SCRIPTS = {
    "steps": _select_sequential_calls,
    "parallel": _select_parallel_calls,
    "middleware": _select_middleware_calls,
    "conversation": _check_conversation,
    "images": _check_images,
    "memory": _select_memory_calls,
    "skills": _select_skill_calls,
    "program": _select_program_call,
    "search": _select_search_calls,
    "reply": lambda size, body: [],
}
