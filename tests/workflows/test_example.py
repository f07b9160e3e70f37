"""examples/nightly_report.py. tests/cluster/test_pipeline.py kills its workers."""

import json
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from examples import nightly_report
from outlast.testing import replay, skip_time
from tests.support.environment import wait_until
from tests.support.processes import run_cli


def test_the_schedule_sends_the_report_in_the_morning(runtime, fake_provider):
    fake_provider.script = ["Text."]
    with skip_time(datetime(2030, 1, 1, 1, tzinfo=ZoneInfo("Europe/Berlin"))) as clock:
        runtime.serve(nightly_report.nightly)
        clock.advance(timedelta(hours=1))
        [info] = wait_until(lambda: runtime.list(status="waiting"))
        assert not Path("outbox").exists()
        clock.advance(timedelta(hours=5))
        wait_until(lambda: runtime.get(info.id).status == "completed")
    assert [file.read_text() for file in Path("outbox").iterdir()] == ["Text."]
    Path("run.jsonl").write_bytes(runtime.export(info.id))
    assert replay(nightly_report.publish_report, "run.jsonl").output == "Text."
    assert len(fake_provider.requests) == 5


@pytest.mark.exhaustive
def test_the_terminal_starts_the_pipeline_and_releases_its_report(fake_provider):
    fake_provider.script = ["Text."]
    target = f"{nightly_report.__file__}:publish_report"
    run_cli("run", "--agent", target, "--id", "r", '["Acme"]', code=3)
    assert json.loads(run_cli("signal", "r", "publish", "--json").stdout)["output"] == "Text."
    assert len([*Path("outbox").iterdir()]) == 1
