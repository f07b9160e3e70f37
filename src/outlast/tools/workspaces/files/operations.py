"""Workspace file operations, checked against the access rules. All of them block."""

import io
import mimetypes
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO
from unicodedata import normalize

from outlast.core.errors import ToolError
from outlast.core.files import MAX_FILE_BYTES, File, detect_media_type
from outlast.core.text import PLACEHOLDER, PLACEHOLDER_ERROR, sanitize_for_storage, truncate_middle
from outlast.core.tool import ToolResult
from outlast.tools.workspaces.access_rules import Access, AccessRules
from outlast.tools.workspaces.files.globs import compile_glob
from outlast.tools.workspaces.files.hidden_text import (
    INVALID_BYTE,
    MAX_LINE_BYTES,
    edit_text,
    replace_every,
    rewrite_text,
    truncate_line,
)
from outlast.tools.workspaces.files.line_diff import NO_NEWLINE_MARKER, format_hunks, split_lines
from outlast.tools.workspaces.files.safe_io import (
    open_regular_file,
    open_replacement_file,
    walk_directory,
)
from outlast.tools.workspaces.files.search import Search, SearchQuery, start_search
from outlast.tools.workspaces.files.syntax_check import find_syntax_error
from outlast.tools.workspaces.files.text_format import TextFormat, detect_newline
from outlast.tools.workspaces.shell.logs import LOGS_ALIAS

MAX_READ_BYTES = 1 << 30
MAX_EDIT_BYTES = 16 << 20
MAX_PAGE_CHARACTERS = 30_000
MAX_LISTED_ENTRIES = 300
MAX_DIFF_CHARACTERS = 100_000

_SAMPLE_BYTES = 8192
_COMPILED_SUFFIXES = {".a", ".bin", ".class", ".dll", ".exe", ".o", ".pyc", ".so", ".wasm"}
_NOT_UTF8_NOTICE = "[Not UTF-8: \ufffd stands for bytes that rewriting those lines would lose.]"


class _BinaryFileError(ToolError):
    pass


def _read_format(file: BinaryIO, name: str, max_bytes: int) -> TextFormat:
    """Return the format of `file`. Raise ToolError if it is binary or over `max_bytes`."""
    size = os.fstat(file.fileno()).st_size
    text_format = TextFormat.from_sample(_read_sample(file))
    if text_format.is_binary:
        message = f"{name} is a binary file of {size:,} bytes. Inspect it with a command."
        raise _BinaryFileError(message)
    if size > max_bytes:
        raise ToolError(
            f"{name} has {size:,} bytes, over the limit of {max_bytes:,}. Use a command."
        )
    return text_format


def _read_sample(file: BinaryIO) -> bytes:
    sample = file.read(_SAMPLE_BYTES)
    file.seek(0)
    return sample


def _read_text(file: BinaryIO, name: str) -> tuple[str, TextFormat]:
    text_format = _read_format(file, name, MAX_EDIT_BYTES)
    return text_format.decode(file.read()), text_format


def _read_normalized_text(file: BinaryIO, name: str) -> str:
    """Return the text of `file` with LF line endings."""
    text, text_format = _read_text(file, name)
    text = text.replace("\r\n", "\n")
    return text.replace("\r", "\n") if text_format.newline == "\r" else text


def _read_lines(file: BinaryIO, name: str) -> Iterator[tuple[bytes, int]]:
    """Yield the start of each line in UTF-8, and the number of its bytes that were not read."""
    text_format = _read_format(file, name, MAX_READ_BYTES)
    if text_format.encoding == "utf-8" and text_format.newline != "\r":
        file.seek(len(text_format.bom))
    else:
        file = io.BytesIO(_read_normalized_text(file, name).encode(errors="surrogateescape"))
    # Read more than is displayed, so that a secret at the truncation point is recognized.
    while line := file.readline(MAX_LINE_BYTES + _SAMPLE_BYTES):
        remainder = line
        unread_byte_count = 0
        while not remainder.endswith(b"\n") and (remainder := file.readline(1 << 20)):
            unread_byte_count += len(remainder.rstrip(b"\r\n"))
        yield line, unread_byte_count


def _replace_prefix(text: str, old: str, new: str) -> str:
    return new + text.removeprefix(old) if text.startswith(old) else text


def _adds_non_ascii(before: str, after: str) -> bool:
    return not all(character.isascii() for character in set(after) - set(before))


def _may_contain_text(path: Path) -> bool:
    """Return False for media and compiled files, which nobody expects a search to cover."""
    media_type = mimetypes.guess_file_type(path)[0] or ""
    is_media = media_type.startswith(("image/", "audio/", "video/", "font/"))
    return not is_media and path.suffix.lower() not in _COMPILED_SUFFIXES


def _format_diff(name: str, before: str | None, after: str) -> str:
    """Return a unified diff for display, without line ending markers."""
    body = "".join(format_hunks(split_lines(before or ""), split_lines(after)))
    body = body.replace(NO_NEWLINE_MARKER, "\n").replace("\r\n", "\n")
    source = "/dev/null" if before is None else f"a/{name}"
    return body and sanitize_for_storage(
        truncate_middle(f"--- {source}\n+++ b/{name}\n{body}", MAX_DIFF_CHARACTERS)
    )


class FileOperations:
    def __init__(
        self,
        root: Path,
        access_rules: AccessRules,
        is_hidden: Callable[[Path], bool],
        git_rule: str = "",
        logs_directory: Path | None = None,
    ) -> None:
        """`is_hidden` covers credential files that appeared or moved since the last scan.

        `git_rule` is appended to the error for a path in the user's `.git`. In names,
        LOGS_ALIAS stands for `logs_directory`.
        """
        self._logs_directory = str(logs_directory or LOGS_ALIAS)
        self._git_rule = git_rule
        self.root = root
        self.access_rules = access_rules
        self._is_hidden = is_hidden

    def get_access(self, path: Path) -> Access:
        access = self.access_rules.get_access(path)
        return Access.NONE if access and self._is_hidden(path) else access

    def _get_display_name(self, path: str | Path) -> str:
        name = str(path).removeprefix(f"{self.root}{os.sep}")
        name = _replace_prefix(name, self._logs_directory, LOGS_ALIAS)
        return sanitize_for_storage(name.replace(os.sep, "/"))

    @contextmanager
    def _resolve_path(self, name: str, access: Access) -> Iterator[Path]:
        try:
            expanded = _replace_prefix(name, LOGS_ALIAS, self._logs_directory)
            path = Path(os.path.realpath(self.root / os.path.expanduser(expanded)))  # noqa: PTH111
            if (granted_access := self.get_access(path)) >= access:
                yield path
            elif not path.is_relative_to(self.root):
                hint = f"Use a relative path, such as {path.name or '.'}"
                raise ToolError(f"{name} is outside the workspace. {hint}")
            else:
                reason = (
                    "is read-only, as it runs outside"
                    if granted_access
                    else "holds the user's secrets"
                )
                message = f"{name} is protected: it {reason}. Leave it to the user."
                is_in_git = ".git" in path.relative_to(self.root).parts
                raise ToolError(f"{message} {self._git_rule}".rstrip() if is_in_git else message)
        except FileNotFoundError:
            raise ToolError(f"{name} does not exist. list_files shows what does.") from None
        except FileExistsError, NotADirectoryError:
            raise ToolError(f"{name} can't exist: a part of that path is a file.") from None
        except (OSError, ValueError) as error:
            raise ToolError(f"{name}: {getattr(error, 'strerror', None) or error}.") from None

    def read_file(self, name: str, start: int, count: int) -> ToolResult:
        start = max(start, 1)
        size = 0
        details = None
        rows: list[str] = []
        with self._resolve_path(name, Access.READ) as path, open_regular_file(path) as file:
            for number, line in enumerate(islice(_read_lines(file, name), start - 1, None), start):
                if len(rows) >= max(count, 1) or size > MAX_PAGE_CHARACTERS:
                    rows.append(f"[There is more. Read on with start={number}.]")
                    details = {"next_line": number}
                    break
                rows.append(f"{number}\t{truncate_line(*line)}")
                size += len(rows[-1])
        text, invalid_byte_count = INVALID_BYTE.subn("\ufffd", "\n".join(rows))
        if invalid_byte_count:
            text += f"\n{_NOT_UTF8_NOTICE}"
        text = text or f"{name} {'is empty' if start == 1 else 'has no such line'}."
        return ToolResult(text, details=details)

    def read_media_file(self, name: str) -> ToolResult | None:
        """Return the file as an attachment if it is an image or a PDF, and otherwise None."""
        with self._resolve_path(name, Access.READ) as path, open_regular_file(path) as file:
            if not (media_type := detect_media_type(_read_sample(file))):
                return None
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(
                f"{name} is over the limit of {MAX_FILE_BYTES:,} bytes. Reduce it with a command."
            )
        attachment = File(data, media_type, sanitize_for_storage(path.name))
        return ToolResult(f"{name} ({media_type}) is attached.", files=[attachment])

    def read_text(self, name: str) -> str:
        with self._resolve_path(name, Access.READ) as path, open_regular_file(path) as file:
            return _read_normalized_text(file, name)

    def write_file(self, name: str, content: str, has_redactions: bool = False) -> ToolResult:
        if name.endswith(("/", os.sep)):
            raise ToolError(f"{name} names a folder. Writing a file in it makes it.")
        if has_redactions and PLACEHOLDER in name:
            raise ToolError(PLACEHOLDER_ERROR)
        with self._resolve_path(name, Access.WRITE) as path:
            before = None
            text_format = TextFormat()
            with suppress(FileNotFoundError), open_regular_file(path) as file:
                before = ""
                # A binary or oversized file is replaced without being read.
                with suppress(ToolError, UnicodeError):
                    before, text_format = _read_text(file, name)
            if text_format.bom:
                content = content.removeprefix("\ufeff")
            if before and text_format.newline != "\r":  # the sample may not be typical
                text_format = replace(text_format, newline=detect_newline(before))
            after = rewrite_text(before or "", content, text_format.newline, has_redactions)
            result = self._save_file(path, before, after, text_format, "Wrote")
        if "\r\n" in after and "\r\n" not in content:
            return replace(result, text=f"{result.text} It keeps its CRLF line endings.")
        return result

    def edit_file(
        self, name: str, old: str, new: str, has_redactions: bool = False, replace_all: bool = False
    ) -> ToolResult:
        with self._resolve_path(name, Access.WRITE) as path:
            with open_regular_file(path) as file:
                before, text_format = _read_text(file, name)
            count = 0
            if replace_all and old:
                after, count = replace_every(before, old, new, has_redactions)
            if not count:  # this tolerates whitespace errors, or shows the nearest lines
                after = edit_text(before, old, new, has_redactions)
            if after == before:
                raise ToolError("That edit changes nothing.")
            verb = f"Replaced {count:,} occurrences in" if count > 1 else "Edited"
            return self._save_file(path, before, after, text_format, verb)

    def _save_file(
        self, path: Path, before: str | None, after: str, text_format: TextFormat, verb: str
    ) -> ToolResult:
        data = text_format.encode(after)
        name = self._get_display_name(path)
        file_stat = None if before is None else path.lstat()
        # Replacing the file would succeed whatever its mode, so the mode is checked here.
        if file_stat and not file_stat.st_mode & stat.S_IWUSR:
            raise ToolError(f"{name} is read-only, so it was not changed. Ask the user first.")
        if before and INVALID_BYTE.search(after) and _adds_non_ascii(before, after):
            raise ToolError(
                f"Nothing was written: {name} is not UTF-8, and the new text would mix encodings. "
                "Convert the file with iconv first."
            )
        with open_replacement_file(path) as file:
            if file_stat and sys.platform != "win32":
                os.fchmod(file.fileno(), file_stat.st_mode & 0o777)
                # Only root may change the owner, and only root needs to.
                with suppress(OSError):
                    os.fchown(file.fileno(), file_stat.st_uid, file_stat.st_gid)
            file.write(data)
        text = f"{verb} {name}."
        if before and INVALID_BYTE.search(before) and not INVALID_BYTE.search(after):
            text += " It is UTF-8 now."
        if syntax_error := find_syntax_error(name, data):
            text += f" But it does not parse: {syntax_error}"
        return ToolResult(text, details={"path": name, "diff": _format_diff(name, before, after)})

    def _find_entries(self, top: Path, pattern: str) -> Iterator[os.DirEntry[str]]:
        """Yield entries whose name, or path from the workspace or from `top`, matches `pattern`."""
        top.stat()
        if top.is_dir():
            entries = walk_directory(top)
        else:
            with os.scandir(top.parent) as scan:
                entries = iter([entry for entry in scan if entry.name == top.name])
        match_glob = compile_glob(pattern).match
        directory_prefix = f"{self._get_display_name(top)}/"
        for entry in entries:
            name = self._get_display_name(entry.path)
            candidates = entry.name, name, name.removeprefix(directory_prefix)
            if any(match_glob(normalize("NFC", candidate)) for candidate in candidates):
                yield entry

    def list_files(self, name: str, pattern: str) -> str:
        with self._resolve_path(name, Access.READ) as top:
            entries = islice(self._find_entries(top, pattern), MAX_LISTED_ENTRIES + 1)
            rows = [
                self._get_display_name(entry.path) + ("/" if entry.is_dir() else "")
                for entry in entries
            ]
        lines = sorted(rows[:MAX_LISTED_ENTRIES])
        if len(rows) > MAX_LISTED_ENTRIES:
            lines.append("[There is more. List a folder, or give a glob.]")
        return "\n".join(lines) or "No files."

    def search_files(self, query: SearchQuery, name: str, pattern: str) -> str:
        with start_search(query) as search, self._resolve_path(name, Access.READ) as top:
            for entry in self._find_entries(top, pattern):
                self._search_entry(entry, search)
                if search.stop_notice:
                    break
        return search.format_result()

    def _search_entry(self, entry: os.DirEntry[str], search: Search) -> None:
        """Add the matches in `entry` to `search`, or the reason why it is skipped."""
        path, name = Path(entry.path), self._get_display_name(entry.path)
        skipped_files = search.skipped_files
        if entry.is_dir(follow_symlinks=False) and not os.access(path, os.R_OK | os.X_OK):
            skipped_files[f"{name}/"] = "unreadable"
        if entry.is_symlink():
            skipped_files[name] = "link"
        if not entry.is_file(follow_symlinks=False):
            return
        if not self.get_access(path):
            skipped_files[name] = "secrets"
            return
        try:
            with open_regular_file(path) as file:
                content = _read_normalized_text(file, name)
        except _BinaryFileError:
            if _may_contain_text(path):
                skipped_files[name] = "binary"
        except OSError, UnicodeError, ToolError:
            is_too_large = path.is_file() and path.stat().st_size > MAX_EDIT_BYTES
            skipped_files[name] = "too large" if is_too_large else "unreadable"
        else:
            search.add_file(name, content)
