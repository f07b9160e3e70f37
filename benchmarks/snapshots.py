"""What snapshots cost in a large workspace: python benchmarks/snapshots.py [FILES]"""

import asyncio
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from outlast.tools.workspaces.snapshots import Tracker

ROUNDS = 30


class Scope:
    """A run without its journal, whose writes are measured elsewhere."""

    def __init__(self, folder, notes=()):
        self.folder, self.notes = folder, dict(notes)

    async def note(self, key, value):
        self.notes[key] = value


def create_files(root, count):
    """Ten files of 0 to 8 kB per directory, three levels deep."""
    files = [root / f"{n // 1000}/{n // 100 % 10}/{n // 10 % 10}/{n}.py" for n in range(count)]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(random.randbytes(random.randrange(8000)))
    return files


async def measure_change(tracker, file):
    """The milliseconds before and after a call that changes one file."""
    start = time.perf_counter()
    async with tracker.track_call("call") as changed:
        entered = time.perf_counter()
        file.write_bytes(random.randbytes(4000))
        written = time.perf_counter()
    assert len(changed.paths) == 1
    return (entered - start) * 1000, (time.perf_counter() - written) * 1000


def get_directory_bytes(directory):
    """Bytes in all files, counting hard links to one file once."""
    stats = (path.stat() for path in directory.rglob("*") if path.is_file())
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())


async def measure_sharing(directory):
    """Four runs on one workspace of 150 MB, each of which changes one file."""
    root = directory / "workspace"
    files = create_files(root, 2_500)
    for number in range(14):
        (root / f"{number}.bin").write_bytes(random.randbytes(10_000_000))
    for number in range(4):
        await measure_change(
            Tracker(Scope(directory / f"runs/{number}"), root), random.choice(files)
        )
    print(
        f"four runs on {get_directory_bytes(root) / 1e6:.0f} MB "
        f"store {get_directory_bytes(directory / 'runs') / 1e6:.0f} MB"
    )


async def main(directory, count):
    random.seed(0)
    root, scope = directory / "workspace", Scope(directory / "run")
    files = create_files(root, count)
    print(f"{count:,} files, {get_directory_bytes(root) / 1e6:.0f} MB")
    tracker = Tracker(scope, root)
    first, _ = await measure_change(tracker, files[0])
    stored = get_directory_bytes(scope.folder)
    print(f"first snapshot: {first:.0f} ms, {stored / 1e6:.0f} MB")
    rounds = [await measure_change(tracker, random.choice(files)) for _ in range(ROUNDS)]
    before, after = zip(*rounds, strict=True)
    for name, times in {"before a call": before, "one-file change": after}.items():
        print(f"{name}: median {statistics.median(times):.0f} ms, worst {max(times):.0f} ms")
    print(
        f"stored for each change of 4 kB: "
        f"{(get_directory_bytes(scope.folder) - stored) / ROUNDS / 1e3:.1f} kB"
    )
    resumed, _ = await measure_change(Tracker(scope, root), files[0])
    print(f"first snapshot after a resume: {resumed:.0f} ms")
    shutil.copytree(scope.folder, directory / "fork")
    start = time.perf_counter()
    await Tracker(Scope(directory / "fork", scope.notes), directory / "files").restore_fork()
    print(f"filling a fork's workspace: {(time.perf_counter() - start) * 1000:.0f} ms")
    await measure_sharing(directory / "sharing")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 10_000))
