import pytest

from outlast.core.messages import FINAL_ANSWER, CallResult, ToolCall, ToolSpec
from outlast.models.embedded.decoding.tool_choice import ToolChoiceProbabilities

CALL = ToolCall("read_page")


def build_probabilities(tools=(), **probabilities):
    return ToolChoiceProbabilities.from_tokens(
        probabilities, [ToolSpec(name, "", {}) for name in tools]
    )


@pytest.mark.parametrize(
    ("outcome", "probabilities", "expected"),
    [
        (None, {"read": 0.4, "search": 0.4, "answer": 0.01}, True),
        (None, {"read": 0.7, "answer": 0.3}, False),
        ("ok", {"read": 0.4, "search": 0.4, "answer": 0.01}, False),
        ("ok", {"read": 0.7, "answer": 0.2}, True),
        ("error", {"read": 0.4, "answer": 0.4}, True),
        ("error", {"read": 0.3, "answer": 0.7}, False),
    ],
)
def test_call_threshold_depends_on_the_previous_outcome(outcome, probabilities, expected):
    results = [CallResult(CALL, "", outcome)] if outcome else []
    assert build_probabilities(**probabilities).should_call(results) == expected


def test_additional_call_threshold_depends_on_list_continuation():
    assert build_probabilities(read=0.99).should_call_again(CALL, is_list_continued=False)
    assert not build_probabilities(write=0.99).should_call_again(CALL, is_list_continued=False)
    assert not build_probabilities(read=0.95, answer=0.04).should_call_again(
        CALL, is_list_continued=False
    )
    assert build_probabilities(write=0.99).should_call_again(CALL, is_list_continued=True)
    assert not build_probabilities(write=0.4, answer=0.6).should_call_again(
        CALL, is_list_continued=True
    )


def test_real_tool_does_not_collide_with_the_answer_tool():
    assert build_probabilities(["answer_email"], answer=0.99, reply=0.01).should_call([])


def test_a_typed_answer_counts_as_an_answer():
    assert not build_probabilities([FINAL_ANSWER], final=0.9, read=0.1).should_call([])
