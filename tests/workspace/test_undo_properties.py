"""Seeded interleavings of commands, user edits, attachments, undos, redos and forks."""

import random
from functools import partial
from itertools import count

import pytest

from outlast import ToolCall, UsageError
from outlast.tools.workspaces import undo
from tests.workspace.conversation import PAUSE_COMMAND, read_files, write_files
from tests.workspace.support import requires_sandbox

OPERATION_COUNT = 30
PATHS = ["a", "b", "c", "one/a", "one/b", "two/a"]


def exclude_cache(files):
    return {path: content for path, content in files.items() if not path.startswith(".cache/")}


def get_lines(files):
    return {line for content in files.values() for line in content.splitlines()}


class Simulation:
    """Every write adds a unique line, so a line identifies its author and can be traced."""

    def __init__(self, conversation, seed):
        self.conversation, self.root = conversation, conversation.root
        self.random, self.counter = random.Random(seed), count()
        self.fork_points = []
        """The arguments of `fork`, and the files that the source had there."""
        self.files_before_undos = []
        """The files that each redo must restore, until something else changes them."""
        self.lines_deleted_by_user = set()
        self.step = 0

    def create_line(self, author):
        return f"{author}-{next(self.counter)}\n"

    def choose_file(self):
        return self.random.choice(sorted(exclude_cache(read_files(self.root))) or ["a"])

    def create_command(self):
        source, target, line = (
            self.choose_file(),
            self.random.choice(PATHS),
            self.create_line("run"),
        )
        return "mkdir -p one two; " + self.random.choice(
            [
                f"echo {line.strip()} > {target}",
                f"echo {line.strip()} >> {source}",
                f"mv {source} {target}",
                f"cp {source} {target}",
                f"rm {source}",
                "rm -r two; mv one two",
                f"mv $(ls .cache/* | head -1) {target}",
            ]
        )

    def edit_as_user(self, may_delete=True):
        path = self.random.choice([*PATHS, self.choose_file()])
        if may_delete and self.random.random() < 0.2:
            self.lines_deleted_by_user.update(read_files(self.root).get(path, "").splitlines())
            (self.root / path).unlink(missing_ok=True)
        else:
            content = read_files(self.root).get(path, "") + self.create_line("user")
            write_files(self.root, {path: content})
        write_files(self.root, {"anchor": "the workspace is never empty\n"})
        self.files_before_undos.clear()

    async def run_turn(self, kind):
        self.fork_points.append(((self.step, "Edited"), read_files(self.root)))
        if kind == "concurrent edit":
            command = "; ".join(self.random.sample([PAUSE_COMMAND, self.create_command()], 2))
            await self.conversation.send_and_edit(command, partial(self.edit_as_user, False))
        elif kind == "attachment":
            attachments = {f"upload-{next(self.counter)}": self.create_line("user")}
            await self.conversation.send(ToolCall("list_files"), attachments=attachments)
        elif kind == "file tool":
            arguments = {"path": self.random.choice(PATHS), "content": self.create_line("run")}
            await self.conversation.send(ToolCall("write_file", arguments))
        else:
            await self.conversation.send(self.create_command())
        self.step += 2
        self.fork_points += [((s,), read_files(self.root)) for s in (self.step - 1, self.step)]
        self.files_before_undos.clear()

    async def check_undo(self):
        """No undo removes the user's lines unless forced, or the last copy of a cached one."""
        before, step = read_files(self.root), self.random.randint(0, self.step)
        try:
            result = await undo.undo(self.conversation.run, step)
            protected_authors = ("cached", "user")
        except undo.ConflictError:
            assert read_files(self.root) == before
            result = await undo.undo(self.conversation.run, step, force=True)
            protected_authors = ("cached",)
        removed_lines = get_lines(before) - get_lines(read_files(self.root))
        # Undoing to a later step, after an undo, repeats the removals that had happened by then.
        removed_lines -= self.get_lines_removed_by_run(step) | self.lines_deleted_by_user
        assert not [line for line in removed_lines if line.startswith(protected_authors)]
        if result.number:
            self.files_before_undos.append(before)

    def get_lines_removed_by_run(self, last_step):
        """Return the lines that a turn up to `last_step` began with, and ended without."""
        turns = zip(self.fork_points[::3], self.fork_points[1::3], strict=True)
        return {
            line
            for (_, start_files), ((step,), end_files) in turns
            if step <= last_step
            for line in get_lines(start_files) - get_lines(end_files)
        }

    async def check_redo(self):
        before = read_files(self.root)
        if self.files_before_undos:
            await undo.redo(self.conversation.run)
            assert read_files(self.root) == self.files_before_undos.pop()
            return
        try:
            result = await undo.redo(self.conversation.run)
        except UsageError:
            assert read_files(self.root) == before
        else:
            await undo.redo(self.conversation.run, result.number)
            assert read_files(self.root) == before

    async def check_fork(self):
        arguments, files = self.random.choice(self.fork_points)
        assert await self.conversation.read_fork_files(*arguments) == exclude_cache(files)


@pytest.mark.exhaustive
@requires_sandbox
@pytest.mark.parametrize("seed", [0, 1, 7])
async def test_no_content_is_lost_and_each_fork_matches_its_source(conversation, root, seed):
    simulation = Simulation(conversation, seed)
    write_files(root, {f".cache/{n}": simulation.create_line("cached") for n in range(30)})
    simulation.edit_as_user()
    await simulation.run_turn("command")
    turns = ["command", "command", "concurrent edit", "file tool", "attachment"]
    checks = [*[simulation.check_undo, simulation.check_fork] * 2, simulation.check_redo]
    for _ in range(OPERATION_COUNT):
        match simulation.random.choice([*turns, *checks, None, None]):
            case None:
                simulation.edit_as_user()
            case str(kind):
                await simulation.run_turn(kind)
            case check:
                await check()
    for _ in range(5):
        await simulation.check_fork()
