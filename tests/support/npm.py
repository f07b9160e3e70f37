"""npm packages that tests use as oracles and servers, at their latest release."""

import fcntl
import hashlib
import os
import shutil
import time
from pathlib import Path

from tests.support.environment import require_executable
from tests.support.processes import run_process

_CACHE_DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outlast-npm")
_MAX_AGE_SECONDS = 24 * 3600
_INSTALL_OPTIONS = ["--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"]


def install_npm_packages(*names):
    """Return a `node_modules` directory that holds the packages `names`, with their `.bin`.

    Test processes share the installation for a day. A test that may be the first to call this
    needs `pytest.mark.timeout(300)`.
    """
    npm = require_executable("npm")
    key = hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:16]
    directory = _CACHE_DIRECTORY / key
    marker = directory / "installed"
    _CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not marker.exists() or time.time() - marker.stat().st_mtime > _MAX_AGE_SECONDS:
            shutil.rmtree(directory, ignore_errors=True)
            install = run_process(
                npm, "install", "--prefix", directory, *_INSTALL_OPTIONS, *names, timeout=240
            )
            assert install.returncode == 0, install.stderr
            marker.touch()
    return directory / "node_modules"
