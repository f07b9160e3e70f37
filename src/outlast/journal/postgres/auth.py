"""`channel_binding=require` and `require_auth`, which asyncpg does not implement."""

import asyncio
import struct
from typing import Any

from outlast.journal.postgres.scram import ScramExchange
from outlast.journal.postgres.url import ConnectionParameters

_OK = 0
_CLEARTEXT = 3
_GSS_CONTINUE = 8
_SASL = 10
_SASL_CONTINUE = 11
_SASL_FINAL = 12
_METHODS = {_CLEARTEXT: "password", 5: "md5", 7: "gss", 9: "sspi", _SASL: "scram-sha-256"}
_HEADER = struct.Struct("!cI")


class AuthPolicyError(ConnectionError):
    """The server's authentication does not meet the URL's requirements."""


class AuthFilter(asyncio.Protocol):
    """The socket's protocol until authentication ends, and asyncpg's transport throughout.

    It checks each authentication request before asyncpg sees it, so a server that is refused never
    gets the password. It performs SCRAM itself.
    """

    _transport: Any = None

    def __init__(self, protocol: Any, parameters: ConnectionParameters) -> None:
        self.error: AuthPolicyError | None = None
        self._protocol = protocol
        self._parameters = parameters
        self._buffer = b""
        self._method = "none"
        self._scram: ScramExchange | None = None
        self._captured: list[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: Any) -> None:
        if self._captured is None:
            self._transport.write(data)
        else:
            self._captured.append(bytes(data))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._protocol.connection_made(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._protocol.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        try:
            while not self.error and len(self._buffer) >= _HEADER.size:
                kind, length = _HEADER.unpack_from(self._buffer)
                if len(self._buffer) <= length:
                    return
                message, self._buffer = self._buffer[: length + 1], self._buffer[length + 1 :]
                if self._handle_message(kind, message):
                    self._transport.set_protocol(self._protocol)
                    self._protocol.data_received(message + self._buffer)
                    return
        except AuthPolicyError as error:
            self._abort(error)
        except (ValueError, LookupError, OverflowError, struct.error) as error:
            self._abort(AuthPolicyError(f"the server's SCRAM exchange is invalid: {error}"))

    def _abort(self, error: AuthPolicyError) -> None:
        self.error = error
        self._transport.abort()

    def _handle_message(self, kind: bytes, message: bytes) -> bool:
        """Return True if `message` completes an acceptable authentication."""
        if kind == b"E":
            self._protocol.data_received(message)
            return False
        if kind != b"R":
            raise AuthPolicyError("the server skipped authentication")
        (code,) = struct.unpack_from("!I", message, 5)
        payload = message[9:]
        if code == _OK:
            self._check_method()
            if self._scram and not self._scram.is_server_verified:
                raise AuthPolicyError("the server did not prove that it knows the password")
            return True
        if self._scram and code == _SASL_CONTINUE:
            self._send(self._scram.build_final_message(payload))
        elif self._scram and code == _SASL_FINAL:
            self._scram.verify_server(payload)
        elif code == _GSS_CONTINUE and self._method in ("gss", "sspi"):
            self._protocol.data_received(message)
        else:
            self._method = _METHODS.get(code, f"number {code}")
            self._check_method()
            if code == _SASL:
                self._start_scram(payload.split(b"\0"))
            else:
                self._protocol.data_received(message)
        return False

    def _check_method(self) -> None:
        if self._parameters.requires_channel_binding and self._method != "scram-sha-256":
            requirement = "channel_binding=require"
        elif self._method not in self._parameters.allowed_auth_methods:
            requirement = f"require_auth={self._parameters.values.get('require_auth', '')}"
        else:
            return
        raise AuthPolicyError(
            f"the server's authentication method is {self._method}, which {requirement} refuses"
        )

    def _start_scram(self, mechanisms: list[bytes]) -> None:
        certificate = None
        if self._parameters.requires_channel_binding:
            tls = self._transport.get_extra_info("ssl_object")
            certificate = tls and tls.getpeercert(binary_form=True)
            if not certificate or b"SCRAM-SHA-256-PLUS" not in mechanisms:
                raise AuthPolicyError(
                    "the server does not offer what channel_binding=require needs"
                )
        self._scram = ScramExchange(self._get_password(), certificate)
        message = self._scram.build_first_message()
        self._send(self._scram.mechanism + b"\0" + len(message).to_bytes(4) + message)

    def _get_password(self) -> str:
        """Ask asyncpg, which has also read `.pgpass`. Its reply does not reach the socket."""
        self._captured = []
        try:
            self._protocol.data_received(_HEADER.pack(b"R", 8) + _CLEARTEXT.to_bytes(4))
            return b"".join(self._captured)[_HEADER.size : -1].decode()
        finally:
            self._captured = None

    def _send(self, payload: bytes) -> None:
        self._transport.write(_HEADER.pack(b"p", len(payload) + 4) + payload)
