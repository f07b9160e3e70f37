"""A small real file system, in a mount namespace that only the test's processes enter."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE

import pytest

from tests.support.environment import require_executable
from tests.support.processes import kill_process, run_process, start_process


class Disk:
    def __init__(self, mount_point, process_id):
        self.mount_point = mount_point
        self.path = Path(f"/proc/{process_id}/root{mount_point}")
        """The mount point, as the test's own process can reach it."""
        user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        self._enter = [require_executable("nsenter"), "--target", process_id, "--mount", *user]

    def run(self, *command, code=0):
        """Run a command that has this disk as its OUTLAST_HOME."""
        result = run_process(*self._enter, *command, env={"OUTLAST_HOME": str(self.mount_point)})
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def remount(self, options):
        self.run("mount", "--options-mode=ignore", "-o", f"remount,{options}", self.mount_point)

    def fill(self):
        with (self.path / "filler").open("ab", buffering=0) as file, suppress(OSError):
            while True:
                file.write(bytes(4096))


@contextmanager
def mount_disk(mount_point, size):
    mount_point.mkdir()
    unshare = require_executable("unshare")
    script = f'mount -t tmpfs -o size={size} tmpfs "$0" && echo mounted && read line'
    user = ["--map-root-user"] if os.geteuid() else []
    holder = start_process(unshare, "--mount", *user, "sh", "-c", script, mount_point, stdin=PIPE)
    try:
        if not holder.stdout.readline():
            report = pytest.fail if os.environ.get("CI") else pytest.skip
            report(f"a tmpfs can't be mounted: {holder.stderr.read()}")
        yield Disk(mount_point, holder.pid)
    finally:
        kill_process(holder)
