"""An import hook that prevents libraries from importing modules that a model wrote.

A script's directory is on `sys.path`. If that directory is also a workspace, a library's next
import could execute a new `calendar.py` or `brotli.py` in it, outside any sandbox.
"""

import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_IMPORT_SYSTEM_MODULES = ("importlib", "_frozen_importlib", __name__)


class _ImportGuard:
    """A meta path finder that precedes `PathFinder`, and searches trusted directories first."""

    def __init__(self) -> None:
        self.roots: set[Path] = set()

    def is_untrusted(self, location: str) -> bool:
        path = Path(location).resolve()
        is_installed = path.is_relative_to(Path(sys.prefix).resolve())
        return not is_installed and any(map(path.is_relative_to, self.roots))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # This is a submodule, and its package has already been checked.
        if path is not None:
            return None
        trusted_paths = [entry for entry in sys.path if not self.is_untrusted(entry)]
        if spec := PathFinder.find_spec(name, trusted_paths):
            return spec
        # The project's own code can still import the project's modules.
        if PathFinder.find_spec(name) and self._is_importer_a_library():
            raise ModuleNotFoundError(f"No module named {name!r} outside the workspace", name=name)
        return None

    def _is_importer_a_library(self) -> bool:
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__", "").startswith(_IMPORT_SYSTEM_MODULES):
            frame = frame.f_back
        importer_globals = frame.f_globals if frame else {}
        is_script = importer_globals.get("__name__") == "__main__"
        return not (is_script or self.is_untrusted(importer_globals.get("__file__") or sys.prefix))


_import_guard = _ImportGuard()


def block_imports_from(root: Path, additional_paths: Sequence[str] = ()) -> None:
    """Prevent libraries from importing modules under `root`.

    `additional_paths` are about to be added to `sys.path`.
    """
    if any(Path(entry).resolve().is_relative_to(root) for entry in (*sys.path, *additional_paths)):
        _import_guard.roots.add(root)
        if _import_guard not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _import_guard)
