"""Several projects with the same names on the default journal."""

import shutil
from pathlib import Path
from runpy import run_path

import pytest

from outlast import Runtime, UsageError
from outlast.testing import skip_time
from tests.support.environment import wait_until

SOURCE = """
from outlast import Schedule, workflow

@workflow
async def report(context) -> str:
    await context.sleep(3600)
    return {version!r}

nightly = Schedule(report, "0 0 29 2 *")
"""


def load_file(path, version, project_name=None):
    file = Path(path).absolute()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(SOURCE.format(version=version))
    if project_name:
        Path(Path(path).parts[0], "pyproject.toml").write_text(f"project.name = '{project_name}'")
    return run_path(str(file))


@pytest.mark.parametrize(
    ("first", "second", "is_moved", "is_served"),
    [
        (["a/app.py", "1"], ["b/app.py", "2"], False, False),
        (["a/app.py", "1", "shop"], ["b/app.py", "2", "blog"], False, False),
        (["a/app.py", "1"], ["b/main.py", "2"], True, False),
        (["a/app.py", "1"], ["b/app.py", "2"], True, True),
        (["a/app.py", "1"], ["b/app.py", "1"], False, True),
        (["a/app.py", "1"], ["a/main.py", "2"], False, True),
        (["a/src/app.py", "1", "shop"], ["b/main.py", "2", "shop"], False, True),
        (["a/site-packages/shop/app.py", "1"], ["b/site-packages/shop/app.py", "2"], False, True),
    ],
)
def test_only_its_own_project_continues_a_run(first, second, is_moved, is_served, caplog):
    with skip_time() as clock, Runtime() as runtime:
        run = runtime.start(load_file(*first)["report"])
        run.outcome(through_timers=False)
        if is_moved:
            shutil.rmtree("a")
        runtime.serve(load_file(*second)["report"])
        clock.advance(3600)
        wait_until(lambda: run.status == "completed" or "another project" in caplog.text)
        assert run.status == ("completed" if is_served else "waiting")


def test_a_name_is_sufficient_on_a_chosen_journal(runtime):
    with skip_time() as clock:
        run = runtime.start(load_file("a/app.py", "1")["report"])
        run.outcome(through_timers=False)
        runtime.serve(load_file("b/app.py", "2")["report"])
        clock.advance(3600)
        wait_until(lambda: run.status == "completed")
        assert run.result().output == "2"


def test_a_schedule_does_not_replace_that_of_another_project():
    first, second = (load_file(f"{name}/app.py", name)["nightly"] for name in "ab")
    with Runtime() as runtime:
        runtime.serve(first)
        for operation in (runtime.serve, runtime.pause_schedule, runtime.run_schedule):
            with pytest.raises(UsageError, match=r"another project, at .*a/app\.py"):
                operation(second)
        assert [info.file for info in runtime.list_schedules()] == [first.file]
        runtime.delete_schedule("report")
        runtime.serve(second)
        assert [info.file for info in runtime.list_schedules()] == [second.file]
