"""Real processes."""

import os
import subprocess
import sys

from tests.support.environment import ROOT

OUTLAST = [sys.executable, "-m", "outlast"]


def _build_environment(extra):
    return os.environ | {"PYTHONPATH": str(ROOT), "COLUMNS": "200"} | (extra or {})


def run_process(*command, input="", env=None, timeout=100, **options):
    argv = [str(word) for word in command]
    return subprocess.run(
        argv,
        input=input,
        env=_build_environment(env),
        timeout=timeout,
        capture_output=True,
        encoding="utf-8",
        **options,
    )


def start_process(*command, env=None, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    argv = [str(word) for word in command]
    return subprocess.Popen(argv, env=_build_environment(env), encoding="utf-8", **pipes | options)


def run_cli(*arguments, code=0, **options):
    """Run the command, which must end with that code and show no traceback."""
    result = run_process(*OUTLAST, *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == code, result.stdout + result.stderr
    return result


def run_python(*arguments, **options):
    result = run_process(sys.executable, *arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def kill_process(process):
    process.kill()
    return process.communicate()
