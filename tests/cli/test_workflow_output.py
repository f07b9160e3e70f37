"""What the terminal shows of a workflow's run."""

import re
from datetime import timedelta

import pytest

from outlast import Runtime, StepError, workflow
from outlast.cli.commands.journal import list_runs, show_run
from outlast.cli.event_printer import EventPrinter
from outlast.cli.follow import follow_run

ESCAPE_SEQUENCE = "\x1b]0;title\x07"


async def check(number: int) -> int:
    if number == 7:
        raise ValueError(f"[bold]{ESCAPE_SEQUENCE}seven")
    return number


@workflow
async def check_all(context, count: int) -> object:
    async def check_or_skip(number):
        try:
            await context.run_step(check, number)
        except StepError:
            await context.wait_for_signal("skip")

    await context.map(check_or_skip, range(count), max_concurrency=5)
    return await context.wait_for_signal("review", timeout=60)


@workflow
async def nap(context) -> None:
    await context.map(lambda number: context.run_step(check, number), [1, 2])
    await context.sleep(timedelta(days=3))


def test_a_map_has_plain_progress_lines_that_continue_after_a_signal(capsys):
    with Runtime() as runtime:
        run = runtime.start(check_all, 100, id="r")
        follow_run(run, 0, as_json=False)
        lines = capsys.readouterr().err.splitlines()
        progress_lines = [line for line in lines if line.startswith("map check")]
        assert progress_lines[0] == "map check: 0 of 100 steps" and 9 < len(progress_lines) < 13
        assert progress_lines[-1] == "map check: 100 of 101 steps, 1 failed"
        assert "Waiting for a signal: outlast signal r skip VALUE" in lines
        [failure] = [line for line in lines if line.startswith("←")]
        assert "[bold]" in failure and "\x1b" not in failure

        last_seq = run.state().seq
        run.signal("review", "Approved")
        run.signal("skip")
        follow_run(run, last_seq, as_json=False)
    output = capsys.readouterr()
    assert output.out == "Approved\n"
    assert re.search(
        r'101 of 101 steps, 1 failed\n→ wait for signal review until .*Z\n← review: "Approved"',
        output.err,
    )


def test_a_child_workflow_names_its_signal_and_skips_items_without_steps(capsys):
    @workflow
    async def child(context) -> None:
        async def check_odd(number):
            if number % 2:
                await context.run_step(check, number)

        await context.map(check_odd, range(5))
        await context.wait_for_signal("review")

    @workflow
    async def parent(context) -> None:
        await context.run_workflow(child)

    with Runtime() as runtime:
        follow_run(runtime.start(parent, id="r"), 0, as_json=False)
        [child_info] = runtime.list(parent="r")
        assert f"outlast signal {child_info.id} review VALUE" in capsys.readouterr().err
        follow_run(runtime.get(child_info.id), 0, as_json=False)
    assert "map check: 2 of 2 steps\n→ wait for signal review\n" in capsys.readouterr().err


@pytest.fixture
def sleeping_run():
    with Runtime() as runtime:
        run = runtime.start(nap, id="r")
        run.outcome(through_timers=False)
        yield run


def test_a_terminal_gets_a_progress_bar(sleeping_run, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with EventPrinter() as printer:
        for event in sleeping_run.history():
            printer(event)
            printer._live.refresh()
    output = capsys.readouterr().out
    assert re.search("map check .*━.* 1 of 2 steps", output)
    assert output.count("map check: ") == 1 and output.count("until") == 1


def test_show_and_runs_describe_a_sleeping_workflow(sleeping_run, capsys):
    list_runs()
    assert re.search(r"r +sleeping until \d{4}-.* nap \(workflow\)", capsys.readouterr().out)
    show_run("r")
    output = capsys.readouterr().out
    assert output.startswith("Run r of nap, a workflow\n")
    assert re.search(r"step 2 +→ check\(number=2\).*step 3 +→ sleep until", output, re.DOTALL)
