"""Makes a credential file behave like a broken symlink: it is listed but cannot be opened.

Substitute content would end up in copies and archives. A plain EACCES would crash the many
programs that load a `.env` if there is one. So `open` and `stat` fail with ENOENT, while `lstat`
and directory listings are unaffected.
"""

# ruff: noqa: PTH112, PTH114, PTH116, PTH119, PTH123
# The broker works on plain strings, for speed.

import errno
import os

from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.files.safe_io import UNLISTED_DIRECTORIES
from outlast.tools.workspaces.git_index import mark_unchanged
from outlast.tools.workspaces.sandbox import kernel
from outlast.tools.workspaces.sandbox.syscall_request import SyscallRequest, create_os_error
lazy from outlast.system.secret_detection import CredentialFileKind, classify_file_name

GIT_INDEX_SUFFIX = "/.git/index"

# `source .env` and a Makefile's `include .env` are errors if the file is absent.
_VARIABLE_LOADERS = {b"sh", b"bash", b"dash", b"zsh", b"make", b"gmake"}


class HiddenFiles:
    def __init__(self, access_rules: AccessRules, root: str) -> None:
        self._access_rules = access_rules
        self._root = root
        self.paths = {
            path
            for path, access in access_rules.rules.items()
            if access is Access.NONE and os.path.lexists(path) and not os.path.isdir(path)
        }
        links = (path for path in access_rules.rules if os.path.islink(path))
        self.base_names = set(map(os.path.basename, [*self.paths, *links]))

    def is_absent_for(self, request: SyscallRequest, path: str) -> bool:
        """Return True if `path` is hidden, unless the caller only loads variables from it."""
        if path not in self.paths:
            return False
        if classify_file_name(path) is not CredentialFileKind.DOTENV:
            return True
        program, *arguments = request.get_command_line()
        names_env_file = any(argument.startswith(b"--env-file") for argument in arguments)
        return not (names_env_file or os.path.basename(program) in _VARIABLE_LOADERS)

    def open_hidden_file(self, request: SyscallRequest, path: str) -> int:
        """Return a descriptor of an empty file for a loader of variables. Fail for any other."""
        if self.is_absent_for(request, path):
            raise create_os_error(errno.ENOENT)
        return _create_memory_file(request, b"")

    def open_git_index(self, request: SyscallRequest, handle: str, path: str) -> int | None:
        """Return a descriptor of an index that keeps git from comparing the hidden files."""
        prefix = path.removesuffix(GIT_INDEX_SUFFIX) + "/"
        names = [os.fsencode(p.removeprefix(prefix)) for p in self.paths if p.startswith(prefix)]
        if not names or not os.path.isfile(handle):  # noqa: PTH113
            return None
        with open(handle, "rb") as file:
            index = file.read()
            file_stat = os.stat(file.fileno())
        fd = _create_memory_file(request, mark_unchanged(index, names))
        # git compares the index's time with each entry's, to find edits that it could miss.
        os.utime(fd, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
        return fd

    def can_follow_rename(self, source: str, target: str) -> bool:
        """Return True if directory `source` may move although there are hidden files below it.

        They must stay where the next turn's scan finds them, and no other rule may move along.
        """
        restricted_paths = self._access_rules.list_restricted_paths_below(source)
        relative_target = target.removeprefix(f"{self._root}/")
        return (
            bool(restricted_paths)
            and self.paths.issuperset(restricted_paths)
            and self._access_rules.get_access(source) is Access.WRITE
            and relative_target != target
            and UNLISTED_DIRECTORIES.isdisjoint(relative_target.split("/"))
        )

    def follow_rename(self, source: str, target: str) -> None:
        for path in self._access_rules.list_restricted_paths_below(source):
            new_path = target + path.removeprefix(source)
            self._access_rules.move_rule(path, new_path)
            self.paths = self.paths - {path} | {new_path}


def _create_memory_file(request: SyscallRequest, content: bytes) -> int:
    fd = request.defer_close(kernel.invoke_syscall("memfd_create", b"hidden", 0))
    os.pwrite(fd, content, 0)
    return fd
