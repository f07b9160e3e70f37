"""The sampling and the saved states of the default model, which is partly recurrent."""

import subprocess

import pytest

from outlast.models.embedded.progress import ProgressReporter
from outlast.models.embedded.weights import prepare_model
from tests.models.test_embedded import start_python
from tests.support.tiny_qwen import model_path  # noqa: F401

pytestmark = [pytest.mark.xdist_group("embedded"), pytest.mark.timeout(900)]

CHAT_SCRIPT = """
import sys
from outlast import Agent, Model, Runtime
model = Model(f"local/{sys.argv[1]}", max_output_tokens=6, temperature=0)
agent = Agent("talker", model, instructions="Be brief. " * 50)
with Runtime() as runtime:
    run = runtime.start(agent, "Remember this. " * 100, id=sys.argv[2])
    run.result()
    for message in sys.argv[3:]:
        run.send(message)
        run.result()
    usage = [event.reply.usage for event in run.events() if event.type == "model_replied"][-1]
    print(usage.input_tokens, usage.cached_tokens)
"""


def test_source_has_the_sampling_of_the_model_card(model_path):  # noqa: F811
    assert prepare_model(str(model_path), ProgressReporter()).sampling == {
        "temperature": 0.7,
        "top_p": 0.8,
        "top_k": 20,
        "min_p": 0.0,
        "presence_penalty": 1.5,
    }


@pytest.mark.exhaustive
def test_recurrent_state_is_restored_after_a_restart(model_path):  # noqa: F811
    def count_tokens(*arguments):
        process = start_python(CHAT_SCRIPT, model_path, *arguments, stdout=subprocess.PIPE)
        return map(int, process.communicate()[0].split())

    first_input_tokens, cached_tokens = count_tokens("first")
    assert first_input_tokens > 2000
    assert cached_tokens == 0
    _, cached_tokens = count_tokens("first", "Go on.")
    assert cached_tokens > first_input_tokens - 150  # at most one batch is evaluated again
    _, cached_tokens = count_tokens("second")
    assert 500 <= cached_tokens < 1000  # the instructions
