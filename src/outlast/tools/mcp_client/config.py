"""Parsing of MCP server configuration from a command, a URL or an `mcpServers` file."""

# ruff: noqa: PTH111, PTH113
# The arguments need not be paths: pathlib would drop a "./", and raise for one that is too long.

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from outlast.core.errors import UsageError
from outlast.net.urls import validate_url
from outlast.system import redaction
from outlast.system.settings import get_setting

Source = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]

_VARIABLE = re.compile(r"\$\{(?:env:)?([^}:]*)(?::-([^}]*))?[^}]*\}")
_INTERPRETERS = {".py": sys.executable, ".js": "node", ".mjs": "node", ".cjs": "node"}


class ServerConfig(Struct, frozen=True, rename="camel"):
    """An entry of `mcpServers`."""

    name: str = ""
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    type: str = ""
    disabled: bool = False
    enabled: bool = True
    include_tools: list[str] | None = None
    exclude_tools: list[str] = []
    disabled_tools: list[str] = []

    def expand_variables(self) -> ServerConfig:
        """Return a copy with each `${NAME}` or `${NAME:-default}` expanded. Register secrets."""

        def get_value(match: re.Match[str]) -> str:
            if (value := get_setting(match[1]) or match[2]) is None:
                raise UsageError(
                    f"MCP server '{self.name}' uses {match[0]}, but that variable is not set."
                )
            redaction.register_variables([(match[1], value)])
            return value

        def expand(text: str) -> str:
            return _VARIABLE.sub(get_value, text)

        env = {name: expand(text) for name, text in self.env.items()}
        headers = {name: expand(text) for name, text in self.headers.items()}
        redaction.register_variables([*env.items(), *headers.items()])
        args = [expanduser(expand(argument)) for argument in self.args]
        url = expand(self.url)
        redaction.register_embedded_secrets(" ".join(args))
        if url:
            validate_url(url, f"The url of MCP server '{self.name}'")
        return replace(
            self,
            command=expanduser(expand(self.command.strip())),
            args=args,
            cwd=expanduser(expand(self.cwd)),
            url=url,
            env=env,
            headers=headers,
        )

    def find_scripts(self) -> list[Path]:
        """Return the program, if it is specified by path, and the source files in `args`."""
        names = [name for name in self.args if Path(name).suffix in (*_INTERPRETERS, ".ts", ".sh")]
        names += [self.command] if os.sep in self.command else []
        paths = (Path(expanduser(self.cwd), expanduser(name)).absolute() for name in names)
        return list(filter(isfile, paths))

    def is_tool_enabled(self, tool: str) -> bool:
        included = self.include_tools is None or tool in self.include_tools
        return included and tool not in (*self.exclude_tools, *self.disabled_tools)


def read_servers(
    source: Source, args: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[list[ServerConfig], Path | None]:
    """Return the enabled servers, and the path of the file that lists them, if any."""
    config_path = None
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source).strip()
        if re.match(r"https?://", text, re.I):
            source = {"url": text}
        elif not args and _is_single_path(source, text) and text.lower().endswith(".json"):
            config_path = Path(text).expanduser().absolute()
            source = _read_config_file(config_path)
        else:
            source = [text] if _is_single_path(source, text) else _split_command(text)
    if not isinstance(source, Mapping):
        argv = [os.fspath(argument) for argument in (*source, *args)] or [""]
        interpreter = _INTERPRETERS.get(Path(argv[0]).suffix)
        source = {"command": interpreter or argv[0], "args": argv if interpreter else argv[1:]}
    entries = source.get("mcpServers", source.get("servers", source))
    if any(isinstance(source.get(key), str) for key in ("command", "url", "serverUrl")):
        entries = {"": source}
    if not entries or not isinstance(entries, Mapping):
        raise UsageError(
            f"{config_path or 'mcp()'} names no server. Pass a command, a URL, or "
            '{"mcpServers": {"NAME": {"command": ..., "args": [...]}}}.'
        )
    servers = [_parse_server(name, entry, overrides) for name, entry in entries.items()]
    return [server for server in servers if server.enabled and not server.disabled], config_path


def _is_single_path(source: object, text: str) -> bool:
    return not isinstance(source, str) or " " not in text or isfile(expanduser(text))


def _split_command(command: str) -> list[str]:
    try:
        if os.name == "nt":  # A backslash is the path separator here.
            return [argument.strip('"') for argument in shlex.split(command, posix=False)]
        return shlex.split(command)
    except ValueError as error:
        raise UsageError(f"The MCP command can't be parsed: {error}. Pass it as a list.") from None


def _read_config_file(path: Path) -> Mapping[str, Any]:
    try:
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])
    except (OSError, ValueError) as error:
        raise UsageError(
            f"{path} can't be read ({error}). It must be a UTF-8 file of plain JSON."
        ) from None


def _parse_server(name: str, entry: Any, overrides: Mapping[str, Any]) -> ServerConfig:
    try:
        fields = {"url": entry.get("serverUrl", ""), **entry}
        for key in ("env", "headers"):
            fields[key] = {**(fields.get(key) or {}), **overrides[key]}
        fields["cwd"] = overrides["cwd"] or fields.get("cwd") or "."
        server = msgspec.convert(_stringify_scalars(fields), ServerConfig, strict=False)
    except (AttributeError, TypeError, ValueError) as error:
        reason = (
            error if isinstance(error, ValueError) else "the entry, env and headers must be objects"
        )
        raise UsageError(f"MCP server '{name}' is misconfigured: {reason}.") from None
    if bool(server.command) == bool(server.url):
        raise UsageError(f"MCP server '{name}' needs a command or a url. Set exactly one of them.")
    # The name never includes the full URL or command line, which may contain a secret.
    name = name or urlsplit(server.url).hostname or Path(server.command).name or "server"
    cwd = server.cwd if server.cwd.startswith(("$", "~")) else str(Path(server.cwd).absolute())
    return replace(server, name=name, cwd=cwd)


def _stringify_scalars(value: Any) -> Any:
    """Convert the scalars in `value` to strings: users write ports as numbers and pass Paths."""
    if isinstance(value, Mapping):
        return {key: _stringify_scalars(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_stringify_scalars, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
