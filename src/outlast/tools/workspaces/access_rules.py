"""Path access rules, shared by the file tools and the sandbox."""

import os
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path

HOST_EXECUTED_PATHS: set[Path] = set()
"""Files that control what this process executes, such as MCP configuration. Always read-only."""


class Access(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2


class AccessRules:
    """Access levels by real path. The nearest ancestor's rule applies, and the default is NONE."""

    def __init__(self, rules: dict[str, Access]) -> None:
        self._set_rules(rules)

    def _set_rules(self, rules: dict[str, Access]) -> None:
        self.rules = rules
        # On a case-insensitive file system, `.GIT` is `.git`.
        by_strictness = sorted(rules.items(), key=lambda rule: -rule[1])
        self._casefolded_rules = {path.casefold(): access for path, access in by_strictness}
        self._restricted_ancestors = {
            str(parent).casefold()
            for path, access in rules.items()
            if access < Access.WRITE
            for parent in Path(path).parents
        }

    def get_access(self, path: str | Path) -> Access:
        path = str(path)
        return min(
            _find_nearest_access(self.rules, path),
            _find_nearest_access(self._casefolded_rules, path.casefold()),
        )

    def can_move(self, path: str) -> bool:
        """Return True if `path` is writable and moving it would move no restricted descendant."""
        return (
            self.get_access(path) is Access.WRITE
            and path.casefold() not in self._restricted_ancestors
        )

    def list_restricted_paths_below(self, directory: str) -> list[str]:
        """Return the paths inside `directory` whose rules forbid writing."""
        prefix = f"{directory}{os.sep}".casefold()
        return [
            path
            for path, access in self.rules.items()
            if access < Access.WRITE and path.casefold().startswith(prefix)
        ]

    def move_rule(self, source: str, target: str) -> None:
        self._set_rules({target if p == source else p: access for p, access in self.rules.items()})

    def grant_access(self, access: Access, paths: Iterable[Path]) -> AccessRules:
        real_paths = (os.path.realpath(path) for path in paths)
        return AccessRules(
            self.rules | {path: access for path in real_paths if self.get_access(path) < access}
        )

    def restrict_access(self, access: Access, paths: Iterable[Path]) -> AccessRules:
        """Return rules that cap `paths` at `access`.

        Symlinks that lead to a path become read-only, so that they cannot be retargeted.
        """
        limits: dict[str, Access] = {}
        for path in map(Path.absolute, paths):
            for link in filter(os.path.islink, (path, *path.parents)):
                limits[str(link.parent.resolve() / link.name)] = Access.READ
            limits[os.path.realpath(path)] = access
        return AccessRules(self.rules | {p: a for p, a in limits.items() if self.get_access(p) > a})


def _find_nearest_access(rules: dict[str, Access], path: str) -> Access:
    while path and path not in rules:
        path = path.rpartition(os.sep)[0]
    return rules.get(path, Access.NONE)
