"""The terminal starts, lists and continues the runs of an application's users."""

import json
from pathlib import Path

import pytest

from outlast import Runtime, UsageError
from outlast.cli.options import parse_metadata
from tests.support.agents import create_scripted_agent, create_tool_call
from tests.support.environment import wait_until
from tests.support.processes import OUTLAST, kill_process, run_cli, start_process


@pytest.mark.exhaustive
def test_a_killed_run_gets_its_deps_from_the_factory(fake_provider, shop_arguments):
    source = Path("shop.py").read_text()
    factory = 'deps_factory=lambda metadata: f"{metadata}", '
    source = source.replace("tools=[", f"{factory}tools=[")
    Path("shop.py").write_text(f"{source}agent.run('go', deps='another user')")
    fake_provider.script = [
        create_tool_call("hold"),
        lambda request: request["messages"][-1]["content"],
    ]
    with Runtime() as runtime:
        runtime.run(create_scripted_agent("Done."), "Go", metadata={"user": "ana", "tenant": "7"})
    options = "--metadata", "user=ana", "--metadata", '{"tenant": 7}'
    with start_process(*OUTLAST, "run", "go", "--id", "r", *options, *shop_arguments) as process:
        wait_until(Path("holding").exists)
        kill_process(process)
    (info,) = json.loads(run_cli("runs", "--json", *options).stdout)
    assert (info["id"], info["metadata"]) == ("r", {"user": "ana", "tenant": 7})
    assert 'Metadata: {"user":"ana","tenant":7}' in run_cli("show", "r").stdout
    Path("released").touch()
    assert run_cli("resume").stdout == "held for {'user': 'ana', 'tenant': 7}\n"


def test_the_option_takes_text_or_json():
    assert parse_metadata(["a=1", "b=x=y", ' {"c": "="}']) == {"a": "1", "b": "x=y", "c": "="}
    for values in ["user"], ["[1]"], ['{"a": "="'], ["a=1", '{"a": 2}']:
        with pytest.raises(UsageError, match="--metadata"):
            parse_metadata(values)
