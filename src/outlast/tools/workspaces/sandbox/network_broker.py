"""Broker handlers for socket calls. They check and use the broker's own copy of each address."""

import errno
import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path

from outlast.net.address_policy import AddressPolicy, is_public
from outlast.tools.workspaces.sandbox import dns, kernel
from outlast.tools.workspaces.sandbox.file_broker import FileBroker
from outlast.tools.workspaces.sandbox.syscall_request import (
    CONTINUE,
    DescriptorResponse,
    SyscallRequest,
    SyscallResponse,
    create_os_error,
    to_c_int,
)
from outlast.tools.workspaces.shell.processes import get_listening_ports

_INTERNET_FAMILIES = (socket.AF_INET, socket.AF_INET6)
_SOCKET_TYPE_MASK = 0xF
_LOOPBACK: dict[int, bytes] = {  # what follows the port in a socket address
    socket.AF_INET: IPv4Address("127.0.0.1").packed + bytes(8),
    socket.AF_INET6: bytes(4) + IPv6Address("::ffff:127.0.0.1").packed + bytes(4),
}


class NetworkBroker:
    def __init__(self, policy: AddressPolicy, file_broker: FileBroker) -> None:
        self._policy = policy
        self._file_broker = file_broker
        self._sandbox_listener_inodes: set[int] = set()
        """The inodes of the commands' listening sockets."""
        self.handlers: dict[str, Callable[..., SyscallResponse]] = {
            "socket": self.create_socket,
            "socketpair": self.create_socket,
            "listen": self.listen,
            "connect": self.connect,
        }

    def create_socket(self, request: SyscallRequest, *arguments: int) -> SyscallResponse:
        """Allow only connection-oriented sockets, because a datagram can be sent to any address."""
        family, flags, protocol = map(to_c_int, arguments[:3])
        socket_type = flags & _SOCKET_TYPE_MASK
        if (
            (
                family == socket.AF_UNIX
                and socket_type in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET)
            )
            or (
                family in _INTERNET_FAMILIES
                and socket_type == socket.SOCK_STREAM
                and protocol in (0, 6)
            )
            or (family == socket.AF_NETLINK and protocol == socket.NETLINK_ROUTE)
        ):
            return CONTINUE
        if request.name == "socket" and socket_type == socket.SOCK_DGRAM:
            # Programs expect an error on send, not on creation, so return an unconnected socket.
            return DescriptorResponse(
                request.defer_close(socket.socket(socket.AF_UNIX).detach()), flags
            )
        raise create_os_error(errno.EPROTONOSUPPORT)

    def listen(self, request: SyscallRequest, fd: int, backlog: int, *_: int) -> int:
        with _borrow_socket(request, fd) as server:
            # Bind to the loopback device, so that 0.0.0.0 does not expose the server to the
            # network.
            if server.family in _INTERNET_FAMILIES:
                device = socket.SOL_SOCKET, socket.SO_BINDTODEVICE
                if server.getsockopt(*device, 16) != b"lo\0":
                    server.setsockopt(*device, b"lo")
                self._sandbox_listener_inodes.add(os.fstat(server.fileno()).st_ino)
            server.listen(to_c_int(backlog))
        return 0

    def connect(
        self, request: SyscallRequest, fd: int, pointer: int, size: int, *_: int
    ) -> SyscallResponse:
        client = request.duplicate_descriptor(fd)
        address = request.read_memory(pointer, min(size, 128))
        family = struct.unpack_from("H", address)[0]
        if family == socket.AF_UNIX:
            name = os.fsdecode(address[2:].partition(b"\0")[0])
            # An abstract socket has no path to check against the access rules.
            if not name:
                raise create_os_error(errno.ECONNREFUSED)
            path = os.path.join(f"/proc/{request.thread_id}/cwd", name)  # noqa: PTH118
            address = address[:2] + self._file_broker.resolve_writable(request, path).encode()

        def connect_socket() -> int:
            target = (
                address if family == socket.AF_UNIX else self._resolve_destination(family, address)
            )
            return kernel.invoke_syscall("connect", client, target, len(target))

        return connect_socket

    def _resolve_destination(self, family: int, address: bytes) -> bytes:
        if family not in _INTERNET_FAMILIES:
            raise create_os_error(errno.EAFNOSUPPORT)
        ip = IPv4Address(address[4:8]) if family == socket.AF_INET else IPv6Address(address[8:24])
        ip = getattr(ip, "ipv4_mapped", None) or ip
        port = int.from_bytes(address[2:4])
        if port == 53 and str(ip) in _read_name_servers():
            return address[:2] + dns.get_server_port().to_bytes(2) + _LOOPBACK[family]
        self._check_destination(ip, port)
        return address

    def _check_destination(self, ip: IPv4Address | IPv6Address, port: int) -> None:
        host = str(ip)
        if self._policy.is_host_allowed(host, port):
            return
        if self._policy.permits_connection(host, port, host) and not (
            is_public(host) and _is_local_address(host)
        ):
            return
        if ip.is_loopback or ip.is_unspecified:
            server_inodes = {
                inode
                for inode, listening_port in get_listening_ports().items()
                if listening_port == port
            }
            if not server_inodes:
                raise create_os_error(errno.ECONNREFUSED)
            if server_inodes <= self._sandbox_listener_inodes:
                return
        for name, allowed_port in self._policy.hosts:
            with suppress(OSError, UnicodeError):
                if (
                    allowed_port in (None, port)
                    and "*" not in name
                    and host in dns.resolve_addresses(name)
                ):
                    return
        raise create_os_error(errno.EACCES)


@contextmanager
def _borrow_socket(request: SyscallRequest, fd: int) -> Iterator[socket.socket]:
    borrowed = socket.socket(fileno=request.duplicate_descriptor(fd))
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _read_name_servers() -> list[str]:
    return re.findall(r"^nameserver\s+([^\s%]+)", Path("/etc/resolv.conf").read_text(), re.M)


def _is_local_address(host: str) -> bool:
    """Return True if `host` is an address of this machine, which would bypass its firewall."""
    with suppress(OSError), socket.socket(_INTERNET_FAMILIES[":" in host]) as probe:
        probe.bind((host, 0))
        return True
    return False
