"""Opening an asyncpg connection over a socket that follows libpq's parameters.

asyncpg supports only some of them. It opens its sockets through its `loop` argument, so the
others are applied there.
"""

import asyncio
import random
import socket
import ssl
import struct
import sys
from collections.abc import Callable
from typing import Any

from outlast.journal.postgres.auth import AuthFilter, AuthPolicyError
from outlast.journal.postgres.tls import create_tls_context
from outlast.journal.postgres.url import TLS_ONLY_MODES, Address, ConnectionParameters
from outlast.system import forks
from outlast.system.extras import require_extra
from outlast.system.threads import run_in_thread

with require_extra("cluster"):
    import asyncpg

_TLS_REQUEST = struct.pack("!II", 8, 80877103)
_TCP_OPTIONS = {
    "keepalives_idle": "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE",
    "keepalives_interval": "TCP_KEEPINTVL",
    "keepalives_count": "TCP_KEEPCNT",
    "tcp_user_timeout": "TCP_USER_TIMEOUT",
}
_TLS_ATTEMPTS = {"disable": [False], "allow": [False, True], "prefer": [True, False]}
_UNAVAILABLE_ERRORS = (
    OSError,
    asyncpg.CannotConnectNowError,
    asyncpg.TargetServerAttributeNotMatched,
)


async def connect(parameters: ConnectionParameters, **options: Any) -> Any:
    """Connect to the first available host. `options` are passed to `asyncpg.connect`."""
    addresses = list(parameters.addresses)
    if parameters.values.get("load_balance_hosts") == "random":
        random.shuffle(addresses)
    for address in addresses[:-1]:
        try:
            return await _connect_to_host(parameters, address, options)
        except _UNAVAILABLE_ERRORS:
            continue
    return await _connect_to_host(parameters, addresses[-1], options)


async def _connect_to_host(
    parameters: ConnectionParameters, address: Address, options: dict[str, Any]
) -> Any:
    use_tls, *fallback = _TLS_ATTEMPTS.get(parameters.values["sslmode"], [True])
    if parameters.requires_channel_binding:
        use_tls = True
        fallback = []
    connector = _Connector(parameters, address, use_tls)
    try:
        return await connector.connect(options)
    except (
        ssl.SSLError,
        ConnectionResetError,
        asyncpg.InvalidAuthorizationSpecificationError,
    ) as error:
        if not fallback or connector.is_tls == fallback[0]:
            raise
        try:  # pg_hba.conf may have another rule for the other kind of connection
            return await _Connector(parameters, address, fallback[0]).connect(options)
        except asyncpg.InvalidAuthorizationSpecificationError:
            if isinstance(error, asyncpg.InvalidPasswordError):
                raise error from None
            raise


class _Socket(socket.socket):
    def reset_after_fork(self) -> None:
        """The server keeps a dead parent's locks for as long as any process has its socket."""
        if self.fileno() != -1:
            forks.detach_descriptor(self.fileno())


class _Connection(asyncpg.Connection):  # type: ignore[misc]
    async def _cancel(self, *args: Any) -> None:
        """asyncpg looks for the current task on its `loop`, and finds none on a `_Connector`."""
        try:
            await super()._cancel(*args)
        finally:
            self._cancellations.discard(asyncio.current_task())


class _Connector:
    """A proxy for the running event loop that opens asyncpg's sockets."""

    def __init__(self, parameters: ConnectionParameters, address: Address, use_tls: bool) -> None:
        self.is_tls = False
        self._loop = asyncio.get_running_loop()
        self._parameters = parameters
        self._values = parameters.values
        self._address = address
        self._use_tls = use_tls
        self._filter: AuthFilter | None = None

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, attribute := getattr(self._loop, name))
        return attribute

    async def connect(self, options: dict[str, Any]) -> Any:
        names = "user", "password", "passfile", "target_session_attrs", "krbsrvname", "gsslib"
        try:
            return await asyncpg.connect(
                host=self._address.host,
                port=self._address.port,
                database=self._values.get("dbname"),
                server_settings=self._parameters.server_settings,
                timeout=self._parameters.connect_timeout,
                loop=self,
                connection_class=_Connection,
                ssl=False,  # `create_connection` has negotiated TLS before asyncpg writes
                direct_tls=False,
                **{name: self._values.get(name) for name in names},
                **options,
            )
        except Exception:
            if self._filter and self._filter.error:
                raise self._filter.error from None
            raise

    async def create_connection(self, factory: Callable[[], Any], host: str, port: int) -> Any:
        context = create_tls_context(self._values) if self._use_tls else None
        connection = await self._open_tcp_socket(self._address.ip_address or host, port)
        try:
            self.is_tls = self._use_tls and await self._request_tls(connection)
        except BaseException:
            connection.close()
            raise
        if not self.is_tls:
            return await self._attach(factory, connection)
        server_name = "" if self._values.get("sslsni") == "0" else host
        return await self._attach(factory, connection, ssl=context, server_hostname=server_name)

    async def create_unix_connection(self, factory: Callable[[], Any], path: str) -> Any:
        connection = await self._open_socket(socket.AF_UNIX, 0, path)
        if (user := self._values.get("requirepeer")) and user != _get_peer_user(connection):
            connection.close()
            raise AuthPolicyError(f"the server can't be shown to run as requirepeer={user}")
        return await self._attach(factory, connection)

    async def _attach(self, factory: Callable[[], Any], connection: _Socket, **tls: Any) -> Any:
        if not (self._parameters.requires_channel_binding or "require_auth" in self._values):
            return await self._loop.create_connection(factory, sock=connection, **tls)
        protocol = factory()
        auth_filter = self._filter = AuthFilter(protocol, self._parameters)
        await self._loop.create_connection(lambda: auth_filter, sock=connection, **tls)
        return auth_filter, protocol

    async def _open_tcp_socket(self, host: str, port: int) -> _Socket:
        errors = []
        for family, _, protocol, _, address in await run_in_thread(_resolve_host, host, port):
            try:
                return await self._open_socket(family, protocol, address)
            except OSError as error:
                errors.append(error)
        raise errors[-1]

    async def _open_socket(self, family: int, protocol: int, address: Any) -> _Socket:
        with forks.postpone_fork():
            forks.register(connection := _Socket(family, socket.SOCK_STREAM, protocol))
        try:
            connection.setblocking(False)
            if family in (socket.AF_INET, socket.AF_INET6):
                self._set_tcp_options(connection)
            await self._loop.sock_connect(connection, address)
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_tcp_options(self, connection: _Socket) -> None:
        keepalives = int(self._values.get("keepalives", 1))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, keepalives)
        for name, option in _TCP_OPTIONS.items():
            if (value := int(self._values.get(name, 0))) > 0 and hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    async def _request_tls(self, connection: _Socket) -> bool:
        if self._values.get("sslnegotiation") == "direct":
            return True
        await self._loop.sock_sendall(connection, _TLS_REQUEST)
        # One byte only: whatever follows it before the handshake is not authenticated.
        reply = await self._loop.sock_recv(connection, 1)
        if reply not in (b"S", b"N"):
            raise ConnectionError("the server did not answer the request for TLS")
        if reply == b"N" and (mode := self._values["sslmode"]) in TLS_ONLY_MODES:
            raise AuthPolicyError(f"the server has no TLS, which sslmode={mode} needs")
        return reply == b"S"


def _resolve_host(host: str, port: int) -> list[Any]:
    with forks.postpone_fork():  # the C library's resolver takes locks that a child would inherit
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)


def _get_peer_user(connection: _Socket) -> str | None:
    if sys.platform != "linux":
        return None
    import pwd

    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    try:
        return pwd.getpwuid(struct.unpack("iII", credentials)[1]).pw_name
    except KeyError:
        return None
