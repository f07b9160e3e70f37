"""Real git repositories."""

import os
import subprocess

from tests.support.environment import require_executable


def run_git(directory, *arguments):
    variables = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = [require_executable("git"), "-C", directory, *arguments]
    result = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.rstrip("\n")


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)


def create_repository(directory, files):
    """Create a repository on the branch main, with one commit of `files` if there are any."""
    directory.mkdir(parents=True, exist_ok=True)
    run_git(directory, "init", "-qb", "main")
    run_git(directory, "config", "user.name", "Test User")
    run_git(directory, "config", "user.email", "user@example.com")
    if files:
        write_files(directory, files)
        run_git(directory, "add", ".")
        run_git(directory, "commit", "-qm", "Start")
    return directory
