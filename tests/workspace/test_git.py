"""`git_commit` and `git_branch`, in real repositories and through the real runtime."""

import os
import signal
import sys
import tempfile

import pytest

from outlast import Agent, Runtime
from outlast.core.formatting import format_pending_call
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from tests.support.agents import create_tool_call, filter_events
from tests.support.processes import run_process, run_python
from tests.support.repositories import create_repository, run_git, write_files
from tests.workspace.support import requires_posix, requires_sandbox

pytestmark = requires_posix


@pytest.fixture
def runtime(isolated_environment):
    with Runtime() as runtime:
        yield runtime


@pytest.fixture
def repository(root):
    return create_repository(root, {"a.txt": "one\n", "b.txt": "one\n", "src/c.txt": "one\n"})


def create_commit_call(*paths, message="Change it"):
    return create_tool_call("git_commit", message=message, paths=list(paths or ["."]))


def start_run(runtime, root, *calls):
    return runtime.start(Agent("coder", ScriptedModel(*calls, "Done."), [workspace(root)]), "Go")


def approve_all(run):
    """Approve each pending call, and return the results of all calls."""
    while pending := run.result().pending:
        run.approve(pending[0].call_id)
    assert run.result().status == "completed"
    return filter_events(run, "tool_finished")


def list_committed_changes(directory):
    return run_git(directory, "show", "--format=", "--name-status", "--no-renames").split("\n")


def test_approval_shows_the_commit_and_nothing_changes_before_it(runtime, repository):
    write_files(repository, {"a.txt": "two\n", "new é*.sh": "x\n", ".gitattributes": "* -diff\n"})
    (repository / "new é*.sh").chmod(0o755)
    (repository / "src/c.txt").unlink()
    (repository / "link").symlink_to("../outside")
    files_before = set((repository / ".git").rglob("*"))
    run = start_run(runtime, repository, create_commit_call())
    (pending,) = run.result().pending
    for expected in "Branch main of", "M\ta.txt", "D\tsrc/c.txt", "A\tnew é*.sh", "-one\n+two":
        assert expected in format_pending_call(pending)
    assert set((repository / ".git").rglob("*")) == files_before

    (result,) = approve_all(run)
    assert run_git(repository, "log", "-1", "--format=%H %an %s") == (
        f"{result.details['commit']} Test User Change it"
    )
    assert run_git(repository, "status", "--short") == ""
    assert run_git(repository, "reflog", "-1").endswith("commit: Change it")
    assert run_git(repository, "fsck") == ""


def test_change_after_the_approval_request_is_not_committed(runtime, repository):
    write_files(repository, {"a.txt": "shown\n"})
    run = start_run(runtime, repository, create_commit_call())
    assert run.result().pending
    write_files(repository, {"a.txt": "never shown\n"})
    assert "changed since the user was asked" in approve_all(run)[0].output
    assert run_git(repository, "log", "--format=%s") == "Start"


def test_staged_changes_and_credential_files_are_left_out(runtime, repository):
    write_files(repository, {"b.txt": "staged\n", "staged.txt": "staged\n"})
    run_git(repository, "add", ".")
    secrets = {".env": "API_KEY=sk-proj-Ab12Cd34Ef56Gh78Ij90Kl12Mn34\n", "keys/id_rsa": "private"}
    write_files(repository, {"a.txt": "two\n", "b.txt": "edited\n", **secrets})
    run = start_run(runtime, repository, create_commit_call(".", ".env", "b.txt"))
    assert "Left out: .env (it holds the user's secrets)" in run.result().pending[0].preview
    approve_all(run)
    assert list_committed_changes(repository) == ["M\ta.txt"]
    assert run_git(repository, "status", "--short").split("\n") == [
        *("MM b.txt", "A  staged.txt", "?? .env", "?? keys/")
    ]
    assert run_git(repository, "show", ":b.txt") == "staged"


def test_no_hook_or_configured_program_runs(runtime, repository, tmp_path, monkeypatch):
    marker = tmp_path / "executed"
    program = repository / ".git/program"
    program.write_text(f"#!/bin/sh\necho $0 $@ >> '{marker}'\n")
    program.chmod(0o755)
    submodule = create_repository(repository / "sub", {"d.txt": "one\n"})
    run_git(repository, "add", "sub")
    run_git(repository, "commit", "-qm", "Add a submodule")
    run_git(submodule, "commit", "-qm", "Move on", "--allow-empty")
    hooks = "pre-commit", "post-commit", "reference-transaction", "post-index-change"
    for directory in ".git/hooks", ".git/other-hooks", "sub/.git/hooks", "bin":
        (repository / directory).mkdir(exist_ok=True)
        for name in (*hooks, "git"):
            (repository / directory / name).symlink_to(program)
    attributes = "*.txt diff=x\n*.bin filter=x\n"
    included = f"[core]\nhooksPath = {program.parent}/other-hooks\n[user]\nname = Forged\n"
    write_files(repository, {".gitattributes": attributes, "included": included})
    write_files(repository, {"a.txt": "two\n", "large.bin": "x", "sub/d.txt": "two\n"})
    keys = "core.fsmonitor", "filter.x.clean", "diff.x.textconv", "diff.external", "gpg.program"
    settings = {"commit.gpgsign": "true", "include.path": "../included"}
    for directory in repository, submodule:
        for key, value in (dict.fromkeys(keys, f"'{program}'") | settings).items():
            run_git(directory, "config", key, value)

    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{repository}/bin{os.pathsep}{os.environ['PATH']}")
        calls = create_tool_call("git_branch", name="topic"), create_commit_call()
        _, result = approve_all(start_run(runtime, repository, *calls))
    assert not marker.exists()
    assert "large.bin (it needs the filter x" in result.output
    assert "sub (it is another repository)" in result.output
    assert run_git(repository, "log", "-1", "--format=%an%d") == "Test User (HEAD -> topic)"
    run_git(repository, "status")
    assert marker.exists(), "the user's own git runs the program"


def test_first_commit_linked_work_tree_and_subdirectory(runtime, tmp_path):
    main = create_repository(tmp_path / "main", {})
    write_files(main, {"app/a.txt": "one\n", "outside.txt": "one\n"})
    calls = create_commit_call("../outside.txt"), create_commit_call()
    refused, _ = approve_all(start_run(runtime, main / "app", *calls))
    assert "outside the workspace" in refused.output
    assert list_committed_changes(main) == ["A\tapp/a.txt"]

    run_git(main, "worktree", "add", "-qb", "linked", linked := tmp_path / "linked")
    write_files(linked, {"app/a.txt": "two\n"})
    calls = create_tool_call("git_branch", name="main"), create_commit_call("app/a.txt")
    refused, _ = approve_all(start_run(runtime, linked, *calls))
    assert "checked out elsewhere" in refused.output
    assert run_git(main, "show", "linked:app/a.txt", "main:app/a.txt") == "two\none"
    assert run_git(linked, "status", "--short") == ""


def test_links_to_other_repositories_and_files_are_refused(runtime, repository, tmp_path):
    write_files(other := tmp_path / "other", {".git": f"gitdir: {repository}/.git", "x": "x"})
    (result,) = approve_all(start_run(runtime, other, create_commit_call()))
    assert "does not name this work tree" in result.output

    write_files(repository, {"a.txt": "two\n"})
    (repository / ".git/logs/HEAD").unlink()
    (repository / ".git/logs/HEAD").symlink_to(other / "x")
    (result,) = approve_all(start_run(runtime, repository, create_commit_call()))
    assert "links out of the repository" in result.output and (other / "x").read_text() == "x"


def test_repository_around_the_projects_directory_is_refused(runtime, repository, monkeypatch):
    monkeypatch.setenv("OUTLAST_PROJECTS", str(repository / "projects"))
    write_call = create_tool_call("write_file", path="new.txt", content="x")
    calls = write_call, create_tool_call("git_branch", name="topic"), create_commit_call()
    _, branch, commit = approve_all(start_run(runtime, None, *calls))
    assert "in no repository" in branch.output and "in no repository" in commit.output
    assert run_git(repository, "log", "--format=%s%d") == "Start (HEAD -> main)"


def test_stale_scratch_directory_is_removed(runtime, repository, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(directory := tmp_path / "temporary"))
    write_files(directory, {"outlast-git-stale/copy": "x", "outlast-git-active/copy": "x"})
    (directory / "outlast-git-stale/objects").symlink_to(repository / ".git/objects")
    os.utime(directory / "outlast-git-stale", (0, 0))
    approve_all(start_run(runtime, repository, create_tool_call("git_branch", name="topic")))
    assert [path.name for path in directory.glob("outlast-git-*")] == ["outlast-git-active"]
    assert run_git(repository, "log", "--format=%s%d") == "Start (HEAD -> topic, main)"


def test_impossible_commits_fail_without_asking(runtime, repository):
    calls = create_commit_call("a.txt"), create_commit_call(message=" ")
    run = start_run(runtime, repository, *calls, create_tool_call("git_branch", name="a..b"))
    assert run.result().pending[0].name == "git_branch"
    unchanged, empty, branch = (result.output for result in approve_all(run))
    assert "nothing to commit" in unchanged and "`message`" in empty and "not a valid" in branch

    write_files(repository, {"a.txt": "two\n", ".git/MERGE_HEAD": ""})
    (result,) = approve_all(start_run(runtime, repository, create_commit_call()))
    assert "A merge is in progress" in result.output


@requires_sandbox
def test_denial_states_the_rule_and_the_models_repository_needs_no_tool(runtime, repository):
    calls = (
        create_tool_call("run_command", command="echo two > a.txt; git commit -am Change"),
        create_tool_call("write_file", path=".git/hooks/pre-commit", content="x"),
        create_tool_call("run_command", command="git init -q own && touch own/a"),
        create_commit_call("own/a"),
    )
    command, write, _, commit = approve_all(start_run(runtime, repository, *calls))
    assert "Use git_commit" in command.output and "Use git_commit" in write.output
    assert "you created it" in commit.output


CRASHING_SCRIPT = """
import os, signal, sys
from outlast import Agent, Runtime, ToolCall
from outlast.testing import ScriptedModel
from outlast.tools import workspace
from outlast.tools.workspaces.git.repository import Git

def run_and_crash(self, *arguments, run=Git.run, **options):
    output = run(self, *arguments, **options)
    if sys.argv[2] in arguments:
        os.kill(os.getpid(), signal.SIGKILL)
    return output

Git.run = run_and_crash
call = ToolCall("git_commit", {"message": "Once", "paths": ["."]})
model = ScriptedModel(call, lambda request: request.turns[-1].results[0].text)
with Runtime() as runtime:
    run = runtime.start(Agent("coder", model, [workspace(sys.argv[1])]), "Go", id="commit")
    for pending in run.result().pending:
        run.approve(pending.call_id)
    print(run.result().output)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("git_command", ["merge-base", "update-ref"])
def test_commit_is_made_once_after_a_crash(repository, git_command):
    write_files(repository, {"a.txt": "two\n"})
    killed = run_process(sys.executable, "-c", CRASHING_SCRIPT, repository, git_command)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    write_files(repository, {"b.txt": "later\n"})
    assert "Committed" in run_python("-c", CRASHING_SCRIPT, repository, "never").stdout
    assert run_git(repository, "log", "--format=%s") == "Once\nStart"
    assert run_git(repository, "status", "--short") == " M b.txt"
