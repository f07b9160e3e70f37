"""A command's environment: its shell, variables, readable programs and package index."""

import configparser
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from outlast.system.secret_detection import is_secret_variable
from outlast.tools.workspaces.access_rules import Access, AccessRules

_SYSTEM_PATHS = """
    /usr /bin /sbin /lib /lib32 /lib64 /etc /opt /nix /snap /proc /sys
    /home/linuxbrew/.linuxbrew /etc/resolv.conf /dev/random /dev/urandom"""
_WRITABLE_DEVICES = "/dev/null /dev/zero /dev/full /dev/tty"
_PYTHON_PREFIX_ENTRIES = "bin lib lib64 libexec include ssl pyvenv.cfg"
_CERTIFICATE_VARIABLES = """
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE NODE_EXTRA_CA_CERTS
    GIT_SSL_CAINFO"""
_ALLOWLISTED_VARIABLE = re.compile(
    r"LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME|LD_LIBRARY_PATH|JAVA_HOME|GOROOT"
    r"|RUSTUP_TOOLCHAIN|UV_(DEFAULT_INDEX|INDEX_URL|EXTRA_INDEX_URL)|NPM_CONFIG_REGISTRY|"
    + "|".join(_CERTIFICATE_VARIABLES.split()),
    re.IGNORECASE,
)
_HOST_ONLY_VARIABLE = re.compile(r"OUTLAST_.*|VIRTUAL_ENV|PYTHONHOME", re.IGNORECASE)
_PIP_OPTIONS = """
    index-url extra-index-url no-index find-links trusted-host cert constraint timeout
    default-timeout retries"""
# Not CARGO_HOME: cargo must write its downloads, and shared directories are read-only.
_TOOLCHAIN_DIRECTORIES = {
    "RUSTUP_HOME": ".rustup",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
}
_PUBLIC_INDEXES = ["pypi.org:443", "files.pythonhosted.org:443", "registry.npmjs.org:443"]
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
_NON_INTERACTIVE_VARIABLES = {
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_OPTIONAL_LOCKS": "0",
    "NO_COLOR": "1",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",
    "PYTHONUTF8": "1",
    "PIP_NO_INPUT": "1",
    "PIP_PROGRESS_BAR": "off",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "MPLBACKEND": "agg",
}
# The interpreter is resolved on every call, because a shell caches the location of `python` from
# before the virtual environment was created.
_LAUNCHER_TEMPLATE = """#!/bin/sh
for python in {choices}; do [ -x "$python" ] && break; done
exec "$python" {arguments}"$@"
"""
_HOME_FILES = {
    ".curlrc": "silent\nshow-error\n",
    ".gitconfig": "[user]\nname = Outlast\nemail = outlast@localhost\n",
}


def get_shell_argv() -> list[str]:
    """Return the shell's argv, to which the command is appended."""
    if sys.platform == "win32":
        if executable := shutil.which("pwsh") or shutil.which("powershell"):
            return [executable, "-NoProfile", "-NonInteractive", "-Command"]
        return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/c"]
    for name in ("zsh", "bash") if sys.platform == "darwin" else ("bash",):
        if executable := shutil.which(name, path=os.defpath) or shutil.which(name):
            # Without pipefail, `pytest | tail` would always succeed.
            return [executable, "-o", "pipefail", "-c"]
    return ["/bin/sh", "-c"]


def get_installation_paths() -> list[Path]:
    """Return the paths of the Outlast package and of the Python installation that runs it."""
    prefixes = {Path(sys.prefix), Path(sys.base_prefix)}
    parts = [prefix / name for prefix in prefixes for name in _PYTHON_PREFIX_ENTRIES.split()]
    return [*parts, Path(sys.modules["outlast"].__path__[0])]


def grant_system_access(access_rules: AccessRules) -> AccessRules:
    """Return `access_rules` plus the paths that programs need. In HOME, that is only Python."""
    variables = read_pip_settings() | {
        name: os.environ.get(name, "") for name in _CERTIFICATE_VARIABLES.split()
    }
    tokens = (token for value in variables.values() for token in (value, *value.split()))
    paths = [unquote(token[7:]) if token.startswith("file://") else token for token in tokens]
    paths = [path for path in paths if not Path.home().is_relative_to(path)]
    return (
        access_rules.grant_access(Access.READ, map(Path, _SYSTEM_PATHS.split()))
        .grant_access(Access.WRITE, map(Path, _WRITABLE_DEVICES.split()))
        .restrict_access(Access.NONE, [Path.home()])
        .grant_access(
            Access.READ, [*filter(Path.is_absolute, map(Path, paths)), *get_installation_paths()]
        )
    )


def read_pip_settings() -> dict[str, str]:
    """Return pip's settings as variables, because commands cannot read its configuration files."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    directories = "/etc/xdg/pip", "/etc", Path.home() / ".pip", config / "pip", sys.prefix
    files = [
        *(Path(directory, "pip.conf") for directory in directories),
        os.environ.get("PIP_CONFIG_FILE"),
    ]
    parser = configparser.RawConfigParser(strict=False)
    for file in filter(None, files):
        # pip itself reports a malformed file more clearly.
        with suppress(configparser.Error, UnicodeError):
            parser.read(file, encoding="utf-8-sig")
    file_options = {
        option.replace("_", "-"): value
        for section in filter(parser.has_section, ("global", "install"))
        for option, value in parser.items(section)
    }
    settings = {}
    for option in _PIP_OPTIONS.split():
        name = "PIP_" + option.upper().replace("-", "_")
        if value := os.environ.get(name) or file_options.get(option):
            settings[name] = " ".join(value.split())
    return settings


def get_allowlisted_variables() -> dict[str, str]:
    """Return the allowlisted environment variables, with credentials removed from URLs."""
    allowed_variables = {
        name: value for name, value in os.environ.items() if _ALLOWLISTED_VARIABLE.fullmatch(name)
    }
    return {
        name: _URL_CREDENTIALS.sub("", value)
        for name, value in (allowed_variables | read_pip_settings()).items()
    }


def get_index_hosts() -> list[str]:
    urls = map(
        urlsplit, re.findall(r"https?://\S+", " ".join(get_allowlisted_variables().values()))
    )
    hosts = list(_PUBLIC_INDEXES)
    for url in urls:
        with suppress(ValueError):
            default_port = 443 if url.scheme == "https" else 80
            hosts.append(url.netloc if url.port else f"{url.netloc}:{default_port}")
    return hosts


def build_unconfined_environment(venv: Path, temporary_directory: Path) -> dict[str, str]:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not (_HOST_ONLY_VARIABLE.fullmatch(name) or is_secret_variable(name, value))
    }
    return inherited | _build_common_variables(venv, temporary_directory, os.get_exec_path())


def build_confined_environment(
    venv: Path, temporary_directory: Path, access_rules: AccessRules, proxy: str
) -> dict[str, str]:
    path = [
        directory
        for directory in os.get_exec_path()
        if access_rules.get_access(os.path.realpath(directory))
    ]
    toolchain_variables = _locate_toolchains(access_rules)
    network = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "localhost,127.0.0.1,::1"}
    network |= {name.upper(): value for name, value in network.items()}
    for name, text in _HOME_FILES.items():
        (temporary_directory / name).write_text(text, encoding="utf-8")
    variables = (
        get_allowlisted_variables()
        | toolchain_variables
        | network
        | {"HOME": str(temporary_directory)}
    )
    return variables | _build_common_variables(venv, temporary_directory, path)


def _locate_toolchains(access_rules: AccessRules) -> dict[str, str]:
    """Return variables for the shared version managers, which would look in the temporary HOME."""
    directories = {
        name: os.environ.get(name) or str(Path.home() / default)
        for name, default in _TOOLCHAIN_DIRECTORIES.items()
    }
    return {
        name: directory
        for name, directory in directories.items()
        if Path(directory).is_dir() and access_rules.get_access(os.path.realpath(directory))
    }


def _build_common_variables(
    venv: Path, temporary_directory: Path, path: Iterable[str]
) -> dict[str, str]:
    """Return the variables that all commands get, and write the `python` and `pip` launchers.

    `python` is the project's virtual environment if it has one, and otherwise Outlast's base
    Python.
    """
    python = Path(getattr(sys, "_base_executable", sys.executable))
    if sys.platform == "win32":
        priority_directories = [venv / "Scripts", python.parent]
    else:
        priority_directories = [venv / "bin", temporary_directory / "bin"]
        priority_directories[1].mkdir()
        choices = shlex.join([f"./{venv.name}/bin/python", f"{venv}/bin/python", str(python)])
        for name, arguments in (("python", ""), ("python3", ""), ("pip", "-m pip ")):
            script = _LAUNCHER_TEMPLATE.format(choices=choices, arguments=arguments)
            (priority_directories[1] / name).write_text(script, encoding="utf-8")
            (priority_directories[1] / name).chmod(0o755)
    directories = dict.fromkeys([*map(str, priority_directories), *path])
    temporary_variables = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(temporary_directory))
    return _NON_INTERACTIVE_VARIABLES | temporary_variables | {"PATH": os.pathsep.join(directories)}
