"""A PostgreSQL URL, read as libpq reads it: with its service file and its environment variables.

A parameter that would make libpq refuse a connection is either enforced or rejected, never ignored.
No error quotes a part of the URL that could be a password.
"""

import os
import re
from configparser import ConfigParser
from configparser import Error as ConfigError
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, unquote_plus

from outlast.core.errors import UsageError

AUTH_METHODS = frozenset({"password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none"})
VERIFYING_MODES = ("verify-ca", "verify-full")
TLS_ONLY_MODES = ("require", *VERIFYING_MODES)

_DEFAULT_CONNECT_TIMEOUT_SECONDS = 10
_URL = re.compile(
    r"(?P<scheme>\w+)://(?:(?![^@/]*\?\w+=)(?P<user>[^@/:]*)(?::(?P<password>[^@/]*))?@)?"
    r"(?P<hosts>[^/?]*)(?:/(?P<dbname>[^?]*))?(?:\?(?P<query>.*))?",
    re.DOTALL,
)
_HOST_AND_PORT = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<name>[^:\[\]]*))(?::(?P<port>\d*))?")

# Each of these has the environment variable "PG" plus its name in capitals, without underscores.
_PARAMETERS_WITH_VARIABLE = """
    host hostaddr port user password passfile service channel_binding require_auth
    sslmode sslnegotiation sslcert sslkey sslcertmode sslrootcert sslcrl sslcrldir sslsni
    requirepeer requiressl ssl_min_protocol_version ssl_max_protocol_version min_protocol_version
    gssencmode krbsrvname gsslib target_session_attrs load_balance_hosts"""
_VARIABLES = {
    name: f"PG{name.replace('_', '').upper()}" for name in _PARAMETERS_WITH_VARIABLE.split()
} | {
    "dbname": "PGDATABASE",
    "application_name": "PGAPPNAME",
    "connect_timeout": "PGCONNECT_TIMEOUT",
}
_INTEGER_PARAMETERS = (
    *("connect_timeout", "tcp_user_timeout"),
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
)
_IGNORED_PARAMETERS = (
    *("client_encoding", "sslcompression", "gssdelegation", "max_protocol_version"),
    *("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"),
    *("connection_limit", "pool_timeout", "supa"),  # Prisma's and Supabase's
)
_TLS_VERSIONS = ("TLSv1", "TLSv1.1", "TLSv1.2", "TLSv1.3")
_SUPPORTED_VALUES = {
    "sslmode": ("disable", "allow", "prefer", *TLS_ONLY_MODES),
    "sslnegotiation": ("postgres", "direct"),
    "sslcertmode": ("allow", "disable"),
    "sslsni": ("0", "1"),
    "ssl_min_protocol_version": _TLS_VERSIONS,
    "ssl_max_protocol_version": _TLS_VERSIONS,
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer"),
    "gsslib": ("gssapi", "sspi"),
    "min_protocol_version": ("3.0",),
    "load_balance_hosts": ("disable", "random"),
    "target_session_attrs": (
        *("any", "read-write", "primary"),
        *("read-only", "standby", "prefer-standby"),
    ),
    "replication": ("false", "off", "no", "0"),
    "pgbouncer": ("true", "false"),
    "ssl": ("true",),
}
_CLIENT_PARAMETERS = {
    *(*_VARIABLES, *_INTEGER_PARAMETERS, *_IGNORED_PARAMETERS, *_SUPPORTED_VALUES),
    *("database", "fallback_application_name", "sslpassword", "sslkeylogfile"),
    *("scram_client_key", "scram_server_key"),
}


@dataclass(frozen=True)
class Address:
    host: str | None
    """A name, an IP address or a socket's directory. None tries the default local addresses."""
    port: int
    ip_address: str | None
    """libpq's `hostaddr`: where to connect, while `host` is what the certificate must name."""


@dataclass(frozen=True, repr=False)
class ConnectionParameters:
    display_url: str
    """Without the user, the password and the parameters."""
    encoded_password: str
    """As it is written before the @."""
    values: dict[str, str]
    """Keyed by libpq's parameter names. No value is empty, and `sslmode` is always present."""
    server_settings: dict[str, str]
    addresses: list[Address]
    allowed_auth_methods: frozenset[str]

    @property
    def connect_timeout(self) -> int | None:
        seconds = int(self.values.get("connect_timeout", _DEFAULT_CONNECT_TIMEOUT_SECONDS))
        return seconds if seconds > 0 else None

    @property
    def requires_channel_binding(self) -> bool:
        return self.values.get("channel_binding") == "require"


def parse_url(url: str) -> ConnectionParameters:
    """Parse `url`. Its values override the service file's, which override the environment's."""
    defaults = {name: os.environ[key] for name, key in _VARIABLES.items() if os.environ.get(key)}
    if not (parts := _URL.fullmatch(url)):
        raise _build_syntax_error()
    explicit = _decode_url(parts)
    if service := explicit.get("service") or defaults.get("service"):
        explicit = _read_service(service) | explicit
    if "ssl" in explicit or explicit.get("requiressl") == "1":
        explicit.setdefault("sslmode", "require")
    values = defaults | explicit
    if values.get("sslrootcert") == "system":
        values.setdefault("sslmode", "verify-full")
    values.setdefault("sslmode", "require" if values.get("requiressl") == "1" else "prefer")
    _validate_values(values)
    _validate_combination(values)
    settings = {name: value for name, value in values.items() if name not in _CLIENT_PARAMETERS}
    if application := values.get("application_name") or values.get("fallback_application_name"):
        settings["application_name"] = application
    return ConnectionParameters(
        display_url=f"{parts['scheme']}://{parts['hosts']}/{parts['dbname'] or ''}".rstrip("/"),
        encoded_password=parts["password"] or "",
        values=values,
        server_settings=settings,
        addresses=_parse_addresses(values),
        allowed_auth_methods=_parse_require_auth(values.get("require_auth")),
    )


def _build_syntax_error() -> UsageError:
    return UsageError(
        "The PostgreSQL URL can't be read. Write it as "
        "postgresql://user:password@host:5432/database?name=value&name=value."
    )


def _decode_url(parts: re.Match[str]) -> dict[str, str]:
    options = [option.partition("=") for option in (parts["query"] or "").split("&") if option]
    # With one of these in a password, the rest of the password would be read as the address.
    unparsed = [parts["hosts"], parts["dbname"] or ""]
    unparsed += [name + value for name, _, value in options if name not in _CLIENT_PARAMETERS]
    if any("@" in text for text in unparsed):
        raise UsageError(
            "The PostgreSQL URL has one of / ? @ in its user or password. "
            "Percent-encode it, as in %40 for @."
        )
    values = {name: unquote(parts[name] or "") for name in ("user", "password", "dbname")}
    hosts = []
    ports = []
    for entry in parts["hosts"].split(","):
        if not (match := _HOST_AND_PORT.fullmatch(entry)):
            raise _build_syntax_error()
        hosts.append(unquote(match["ipv6"] or match["name"]))
        ports.append(match["port"] or "")
    values |= {"host": ",".join(hosts), "port": ",".join(ports) if any(ports) else ""}
    for name, separator, value in options:
        if not separator:
            raise _build_syntax_error()
        # To libpq, + is no space. In a server setting it can't be meant as anything else.
        decode = unquote if name in _CLIENT_PARAMETERS else unquote_plus
        values["dbname" if name == "database" else unquote(name)] = decode(value)
    return {name: value for name, value in values.items() if value}


def _read_service(name: str) -> dict[str, str]:
    paths = [Path(os.environ.get("PGSERVICEFILE") or "~/.pg_service.conf").expanduser()]
    if directory := os.environ.get("PGSYSCONFDIR"):
        paths.append(Path(directory, "pg_service.conf"))
    for path in paths:
        parser = ConfigParser(interpolation=None, strict=False)
        try:
            parser.read(path, encoding="utf-8-sig")
        except ConfigError, UnicodeError:
            raise UsageError(f"{path} must have only [service] and name=value lines.") from None
        if parser.has_section(name):
            return {key: value for key, value in parser[name].items() if value}
    raise UsageError(f"PostgreSQL service {name!r} is not defined in {paths[0]}. Add it there.")


def _validate_values(values: dict[str, str]) -> None:
    for name, value in values.items():
        supported = _SUPPORTED_VALUES.get(name)
        if supported and value.lower() not in map(str.lower, supported):
            problem = f"must be one of {', '.join(supported)}; {value!r} is not supported"
        elif name in _INTEGER_PARAMETERS and not re.fullmatch(r"-?\d{1,9}", value):
            problem = f"must be an integer, got {value!r}"
        elif name.startswith("scram_"):
            problem = "is not supported. Use the password instead"
        else:
            if supported:
                values[name] = next(
                    choice for choice in supported if choice.lower() == value.lower()
                )
            continue
        raise UsageError(f"The PostgreSQL parameter {name} {problem}.")


def _validate_combination(values: dict[str, str]) -> None:
    mode = values["sslmode"]
    if values.get("sslrootcert") == "system" and mode != "verify-full":
        # Anyone can get a certificate from a public authority, so only its name proves anything.
        problem = "sslrootcert=system needs sslmode=verify-full"
    elif values.get("sslnegotiation") == "direct" and mode not in TLS_ONLY_MODES:
        problem = "sslnegotiation=direct needs sslmode=require, verify-ca or verify-full"
    elif values.get("channel_binding") == "require" and mode == "disable":
        problem = "channel_binding=require needs TLS"
    elif values.get("sslsni") == "0" and mode == "verify-full":
        problem = "sslsni=0 is supported only where no host name is verified"
    else:
        return
    raise UsageError(f"The PostgreSQL parameter {problem}, got sslmode={mode}.")


def _parse_require_auth(text: str | None) -> frozenset[str]:
    if not text:
        return AUTH_METHODS
    methods = frozenset(text.split(","))
    if methods <= AUTH_METHODS:
        return methods
    if methods <= {f"!{method}" for method in AUTH_METHODS}:
        return AUTH_METHODS - {method[1:] for method in methods}
    raise UsageError(
        f"The PostgreSQL parameter require_auth must list some of {', '.join(sorted(AUTH_METHODS))}"
        f", either all or none of them after a !; got {text!r}."
    )


def _parse_addresses(values: dict[str, str]) -> list[Address]:
    columns = [values.get(name, "").split(",") for name in ("host", "port", "hostaddr")]
    count = max(map(len, columns))
    if any(len(column) not in (1, count) for column in columns):
        raise UsageError(
            "The PostgreSQL parameters host, port and hostaddr must list equally many values."
        )
    addresses = []
    columns = [column * (count // len(column)) for column in columns]  # repeat a single value
    for host, port, ip_address in zip(*columns, strict=True):
        if port and not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
            raise _build_syntax_error()
        addresses.append(Address(host or ip_address or None, int(port or 5432), ip_address or None))
    return addresses
