"""Detection of credential files by name and content. All functions do blocking I/O."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from outlast.system import redaction
from outlast.system.secret_detection import (
    CredentialFileKind,
    Specificity,
    classify_file_name,
    find_secrets_in_file,
)
from outlast.tools.workspaces.files.safe_io import walk_directory
from outlast.tools.workspaces.files.text_format import TextFormat
from outlast.tools.workspaces.git_index import find_index_entry

_MAX_SCANNED_BYTES = 1 << 20


def is_credential_file(path: Path) -> bool:
    """Return True if the content of `path` must be hidden from the model."""
    kind = classify_file_name(str(path))
    if kind is None or not path.exists() or path.is_dir():
        return False
    if kind is CredentialFileKind.KEY_STORE or not path.is_file():  # such as a named pipe
        return True
    secrets = list(find_secrets_in_file(_read_text(path)))
    if kind is CredentialFileKind.CONFIGURATION:
        # A translation's `"password": "Passwort"` is not a credential, but a `.pypirc`'s is.
        is_json_or_yaml = path.suffix in (".json", ".yaml", ".yml")
        return any(
            not is_json_or_yaml or s.specificity is not Specificity.LABELLED for s in secrets
        )
    return bool(secrets) or not _is_tracked(path)


def register_workspace_secrets(root: Path, *, recursive: bool = False) -> None:
    """Register the secrets of the credential files in `root`, for use before a full scan."""
    paths = (Path(entry.path) for entry in walk_directory(root)) if recursive else root.glob("*")
    for path in filter(is_credential_file, paths):
        register_file_secrets(path)


def register_file_secrets(path: Path) -> None:
    """Redact the secrets in `path` wherever else they occur."""
    redaction.register_secrets(find_secrets_in_file(_read_text(path)))


def compute_digest(path: Path) -> str:
    return hashlib.sha256(_read_bytes(path)).hexdigest()


def _read_bytes(path: Path) -> bytes:
    """Return the start of a regular file. Opening a named pipe would block."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(_MAX_SCANNED_BYTES)
    return b""


def _read_text(path: Path) -> str:
    data = _read_bytes(path)
    return data.decode(TextFormat.from_sample(data).encoding, "replace")


def _is_tracked(path: Path) -> bool:
    for directory in path.parents:
        if (index_path := directory / ".git/index").is_file():
            with suppress(OSError):
                relative_path = os.fsencode(path.relative_to(directory).as_posix())
                return find_index_entry(index_path.read_bytes(), relative_path) is not None
    return False
