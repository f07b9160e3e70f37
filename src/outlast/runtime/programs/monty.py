"""Loading pydantic-monty, also in a forked process."""

import os
import shutil
from importlib.util import module_from_spec, spec_from_file_location
from tempfile import TemporaryDirectory
from typing import Any

from outlast.system.extras import require_extra

_modules: dict[int, Any] = {}
"""By the id of the process that loaded it, each copy of the module."""


def load_monty() -> Any:
    """Return pydantic-monty's extension module, or raise UsageError if it is not installed."""
    if (pid := os.getpid()) not in _modules:
        _modules[pid] = _load_extension()
    return _modules[pid]


def _load_extension() -> Any:
    with require_extra("code"):
        from pydantic_monty import _monty
    if not _modules:
        return _monty
    # A fork has lost the threads of the module's Tokio runtime, so each of its calls would hang.
    # The module cannot restart them, but a copy of its file has a runtime of its own.
    with TemporaryDirectory(prefix="outlast-monty-") as directory:
        spec = spec_from_file_location(_monty.__name__, shutil.copy(_monty.__file__, directory))
        assert spec and spec.loader
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
