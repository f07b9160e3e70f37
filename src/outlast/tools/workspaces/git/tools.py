"""The `git_commit` and `git_branch` tools: approval, and recovery after a crash."""

import hashlib
import os
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Literal

import msgspec

from outlast.core.approval_rules import ApprovalPreview
from outlast.core.errors import ToolError
from outlast.core.tool import Context, Tool, ToolResult, tool
from outlast.core.toolset import Scope
from outlast.journal.codec import sanitize_value
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.files.operations import FileOperations
lazy from outlast.tools.workspaces.git import commits, repository

_NOTE_KEY = "outlast:commit"


class _CommitRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """The progress of a run's latest `git_commit` call."""

    call_id: str = ""
    error: str = ""
    """Why the call cannot succeed. Nobody was asked to approve it, so it must not run."""
    paths_digest: str = ""
    plan_digest: str = ""
    """Identifies the commit that the approval request showed, for the paths of `paths_digest`."""
    commit: str = ""
    """Stored before the branch moves, so that a retry publishes the same commit."""
    ref: str = ""
    summary: str = ""


def _compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _validate_message(message: str) -> None:
    if not message.strip() or "\0" in message:
        raise ToolError("`message` must be text that is not empty. Describe the change.")


class GitTools:
    def __init__(self, scope: Scope, get_files: Callable[[], Awaitable[FileOperations]]) -> None:
        self._scope = scope
        self._get_files = get_files

    def build_tools(self, is_enabled: bool) -> list[Tool]:
        tools = (
            tool(self.git_commit, approval=self._preview_commit),
            tool(self.git_branch, approval=True),
        )
        return [tool(item, in_order=True, on_crash="retry", enabled=is_enabled) for item in tools]

    async def git_commit(self, context: Context, message: str, paths: list[str]) -> ToolResult:
        """Commit the changes in these files or folders to the user's repository."""
        record = msgspec.convert(self._scope.notes.get(_NOTE_KEY, {}), _CommitRecord)
        if record.call_id != context.call_id:  # the user approved all commits of this run
            record = _CommitRecord(context.call_id)
        if record.error:
            raise ToolError(record.error)
        _validate_message(message)

        def write_commit(git: repository.Git, plan: commits.CommitPlan) -> _CommitRecord:
            # An approver who edits the paths chooses the content themselves.
            was_previewed = record.paths_digest == _compute_digest(paths)
            if was_previewed and record.plan_digest != _identify_plan(git, plan):
                raise ToolError(
                    "Nothing was committed: the files or the branch have changed since the user "
                    "was asked. Call git_commit again."
                )
            commit = commits.write_commit(git, plan, message)
            summary = f"Committed {commit[:12]}. {commits.describe_plan(git, plan)}"
            return _CommitRecord(context.call_id, commit=commit, ref=plan.ref, summary=summary)

        if not record.commit:
            record = await self._plan_commit(paths, write_commit)
            await self._save_record(record)
        await self._use_git(
            paths, lambda git, *_: commits.publish_commit(git, record.ref, record.commit)
        )
        return ToolResult(record.summary, details={"commit": record.commit})

    async def git_branch(self, name: str, path: str = ".") -> str:
        """Create a branch at HEAD of the user's repository, and switch to it."""
        return await self._use_git([path], lambda git, *_: commits.switch_branch(git, name))

    async def _preview_commit(
        self, context: Context, message: str, paths: list[str]
    ) -> ApprovalPreview | Literal[False]:
        def describe_commit(git: repository.Git, plan: commits.CommitPlan) -> tuple[str, str]:
            text = f"{commits.describe_plan(git, plan)}\n\n{commits.format_diff(git, plan)}"
            return text.rstrip("\n"), _identify_plan(git, plan)

        try:
            _validate_message(message)
            text, plan_digest = await self._plan_commit(paths, describe_commit, is_dry_run=True)
        except ToolError as error:
            await self._save_record(_CommitRecord(context.call_id, error=str(error)))
            return False
        await self._save_record(
            _CommitRecord(context.call_id, "", _compute_digest(paths), plan_digest)
        )
        return ApprovalPreview(text)

    async def _plan_commit[T](
        self,
        names: Sequence[str],
        use_plan: Callable[[repository.Git, commits.CommitPlan], T],
        is_dry_run: bool = False,
    ) -> T:
        def run_plan(git: repository.Git, files: FileOperations, paths: list[Path]) -> T:
            if is_dry_run:
                git.discard_new_objects()
            return use_plan(git, commits.plan_commit(git, files, paths))

        return await self._use_git(names, run_plan)

    async def _use_git[T](
        self,
        names: Sequence[str],
        function: Callable[[repository.Git, FileOperations, list[Path]], T],
    ) -> T:
        """Call `function` in a thread, with git for the repository that contains all `names`."""
        files = await self._get_files()

        def call_function() -> T:
            paths = commits.resolve_paths(files, names)
            common_path = Path(os.path.commonpath(paths))
            start = common_path.parent if common_path.is_symlink() else common_path
            with repository.open_git(files, start) as git:
                return function(git, files, paths)

        return await run_in_thread(call_function)

    async def _save_record(self, record: _CommitRecord) -> None:
        await self._scope.note(_NOTE_KEY, sanitize_value(msgspec.to_builtins(record)))


def _identify_plan(git: repository.Git, plan: commits.CommitPlan) -> str:
    return _compute_digest(git.repository, plan.ref, plan.parent, plan.tree)
