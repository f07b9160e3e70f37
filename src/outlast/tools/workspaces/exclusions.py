"""Name-based rules for what snapshots exclude or always include. No I/O."""

import re
from collections.abc import Collection

_VERSION_CONTROL_NAMES = frozenset({".git", ".hg", ".jj", ".svn"})
_GENERATED_NAMES = frozenset(
    {"__pycache__", ".gradle", ".next", ".hypothesis", ".mypy_cache", ".nox", ".pytest_cache"}
    | {".ruff_cache", ".tox", ".ds_store"}
)
_EXCLUDED_NAMES = _VERSION_CONTROL_NAMES | _GENERATED_NAMES | {"node_modules", ".cache"}

_ENVIRONMENT_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})
ENVIRONMENT_PARTS = _ENVIRONMENT_MARKERS | frozenset(
    {"bin", "include", "Include", "lib", "lib64", "Lib", "Scripts"}
)
_VIRTUALENV_NAMES = ENVIRONMENT_PARTS | {".gitignore", ".lock", "etc", "man", "share"}
_INSTALLED_NAME = re.compile(
    r"(python|pypy|pip)[\d.]*[tw]?(\.exe)?|(de)?activate(_this)?(\.\w+)?|site(-packages)?",
    re.IGNORECASE,
)
_SOURCE_NAME = re.compile(
    r"""(makefile|dockerfile|readme|license|package\.json|requirements.*\.txt|cmakelists\.txt|.*\.(
        py|pyi|pyx|ipynb|js|mjs|cjs|jsx|ts|tsx|vue|svelte|html|css|scss|c|h|cc|cpp|hpp|cu|cs|go|rs
        |java|kt|scala|swift|m|rb|php|pl|lua|r|jl|dart|ex|exs|hs|zig|sh|bash|zsh|ps1|bat|sql|proto
        |tf|tex|md|rst|toml|yaml|yml|ini|cfg
    ))""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)


def is_excluded_name(name: str) -> bool:
    return name.lower() in _EXCLUDED_NAMES


def has_excluded_name(path: str) -> bool:
    """Return True if any component of `path` is a name that snapshots exclude."""
    return not _EXCLUDED_NAMES.isdisjoint(path.lower().split("/"))


def is_generated_path(path: str) -> bool:
    """Return True if `path` is in a cache that its tool derives from other files."""
    return not _GENERATED_NAMES.isdisjoint(path.lower().split("/"))


def is_version_control_path(path: str) -> bool:
    return not _VERSION_CONTROL_NAMES.isdisjoint(path.lower().split("/"))


def is_installed_name(name: str) -> bool:
    """Return True if a virtual environment puts `name` in one of its `ENVIRONMENT_PARTS`."""
    return _INSTALLED_NAME.fullmatch(name) is not None


def is_source_name(name: str) -> bool:
    """Return True if `name` is that of source code, documentation or configuration."""
    return _SOURCE_NAME.fullmatch(name) is not None and not is_installed_name(name)


def has_environment(child_names: Collection[str]) -> bool:
    """Return True if a directory with these children holds an environment or a tagged cache."""
    return any(marker in child_names for marker in _ENVIRONMENT_MARKERS)


def has_only_environment(child_names: Collection[str]) -> bool:
    """Return True if no project shares the directory, as one does after `python -m venv .`."""
    if "pyvenv.cfg" in child_names:
        return all(name in _VIRTUALENV_NAMES or is_excluded_name(name) for name in child_names)
    return has_environment(child_names) and not any(map(is_source_name, child_names))
