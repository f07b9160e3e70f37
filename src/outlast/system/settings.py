"""Settings, read from the environment, then `./.env`, then `OUTLAST_HOME/.env`."""

import io
import logging
import os
import re
import stat
from functools import lru_cache
from hashlib import sha256
from pathlib import Path

lazy import platformdirs
lazy from dotenv import dotenv_values

from outlast.core.errors import UsageError
from outlast.system import forks
from outlast.system.pipes import read_pipe

_LOCAL_DOTENV_PATH = Path(".env")
_API_KEY_NAME = re.compile(r"(?!OUTLAST_)\w+_API_KEY|SERPAPI_KEY|HF_TOKEN|HUGGING_FACE_HUB_TOKEN")
_pipe_values: dict[tuple[Path, int], dict[str, str]] = {}
_pipe_lock = forks.create_lock()


def get_data_directory() -> Path:
    """Return the directory of the default journal and the user's `.env`. It may not exist yet."""
    return _get_user_dotenv_path().parent


def get_projects_directory() -> Path:
    """Return the directory in which conversations get their own workspaces."""
    if configured_directory := get_setting("OUTLAST_PROJECTS"):
        return Path(configured_directory).expanduser().resolve()
    custom_home = os.environ.get("OUTLAST_HOME")
    return (
        get_data_directory() / "projects" if custom_home else Path.home() / "outlast-projects"
    ).resolve()


def _get_user_dotenv_path() -> Path:
    get_variable = os.environ.get
    return _resolve_user_dotenv_path(
        get_variable("OUTLAST_HOME"), get_variable("HOME"), get_variable("XDG_DATA_HOME")
    ).absolute()


@lru_cache(maxsize=1)
def _resolve_user_dotenv_path(home_directory: str | None, *_cache_key: str | None) -> Path:
    """Return the path of the user's `.env`. Cached, because every request looks up settings."""
    if home_directory:
        return Path(home_directory).expanduser() / ".env"
    return platformdirs.user_data_path("outlast", appauthor=False) / ".env"


def get_prompt_cache_directory(run_id: str) -> Path:
    """Return the directory where the embedded model caches the prompt of the run `run_id`."""
    return get_data_directory() / "prompt-cache" / sha256(ascii(run_id).encode()).hexdigest()[:16]


def get_setting(*names: str) -> str | None:
    """Return the value of the first of `names` that is set and not blank."""
    for name in names:
        if value := os.environ.get(name, "").strip() or read_dotenv_settings().get(name):
            return value
    return None


def read_dotenv_settings() -> dict[str, str]:
    # The working directory is untrusted, so its `.env` must not set any destination address.
    local_settings = {
        name: value
        for name, value in _read_dotenv(_LOCAL_DOTENV_PATH).items()
        if name == "OUTLAST_MODEL" or is_api_key_name(name)
    }
    return _read_dotenv(_get_user_dotenv_path()) | local_settings


def read_dotenv_variables() -> list[tuple[str, str]]:
    """Return every (name, value) pair of both `.env` files, including those that set nothing."""
    return [
        *_read_dotenv(_get_user_dotenv_path()).items(),
        *_read_dotenv(_LOCAL_DOTENV_PATH).items(),
    ]


def is_api_key_name(name: str) -> bool:
    """Return True if the variable `name` holds the API key of an external service."""
    return _API_KEY_NAME.fullmatch(name) is not None


def _read_dotenv(path: Path) -> dict[str, str]:
    try:
        file_stat = path.stat()
    except OSError:
        return {}
    if stat.S_ISFIFO(file_stat.st_mode):
        return _read_pipe_once(path, file_stat.st_ino)
    if stat.S_ISREG(file_stat.st_mode):
        return _read_file(path.absolute(), file_stat.st_mtime_ns, file_stat.st_size)
    return {}


@lru_cache(maxsize=8)
def _read_file(path: Path, *_version: int) -> dict[str, str]:
    try:
        return _parse_dotenv(path.read_bytes())
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"{path} can't be read ({error}). Make it a readable UTF-8 file, or remove it."
        ) from None


def _read_pipe_once(path: Path, inode: int) -> dict[str, str]:
    """Return the variables in the named pipe `path`, which is read once per process.

    A password manager's pipe may prompt its user on each read, or serve only one reader.
    """
    key = path.resolve(), inode
    with _pipe_lock:
        if key not in _pipe_values:
            try:
                _pipe_values[key] = _parse_dotenv(read_pipe(path))
            except (OSError, UnicodeError) as error:
                message = (
                    f"{key[0]} can't be read ({error}). Start or unlock the password manager "
                    "that serves it, or remove it."
                )
                # Continuing without the user's `.env` could select another journal.
                if path is not _LOCAL_DOTENV_PATH:
                    raise UsageError(message) from None
                logging.getLogger(__name__).warning("%s", message)
                _pipe_values[key] = {}
        return _pipe_values[key]


def _parse_dotenv(content: bytes) -> dict[str, str]:
    stream = io.StringIO(content.decode("utf-8-sig"), newline=None)
    # No interpolation: `OUTLAST_MODEL=${SECRET}` would copy the secret into a request.
    values = dotenv_values(stream=stream, interpolate=False)
    return {name: value.strip() for name, value in values.items() if value and value.strip()}
