"""The assistant has `ask_user` only where the command can prompt for the answer."""

import os

import pytest

from tests.support.processes import OUTLAST, start_process


@pytest.mark.exhaustive(except_first=True)
@pytest.mark.parametrize(
    ("is_terminal", "options", "is_offered"),
    [(True, [], True), (True, ["--json"], False), (False, [], False)],
)
def test_run_offers_ask_user_only_in_a_terminal(fake_provider, is_terminal, options, is_offered):
    fake_provider.script = ["Hello."]
    controller, terminal = os.openpty()
    streams = {"stdin": terminal, "stderr": terminal} if is_terminal else {}
    process = start_process(*OUTLAST, "run", "Hello", *options, **streams)
    process.communicate()
    for descriptor in controller, terminal:
        os.close(descriptor)
    assert process.returncode == 0
    names = [tool["function"]["name"] for tool in fake_provider.requests[0]["tools"]]
    assert ("ask_user" in names) == is_offered
