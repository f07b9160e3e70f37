"""The address policy: a model may reach public addresses and the hosts that the user allowed.

This module performs no network I/O. Callers resolve a name, check each address, and connect to an
address that passed.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from outlast.core.errors import UsageError
from outlast.system.settings import get_setting

Network = IPv4Network | IPv6Network

NON_PUBLIC_NETWORKS: tuple[Network, ...] = tuple(
    ip_network(network)
    for network in (
        "0.0.0.0/8",  # reaches this machine
        "10.0.0.0/8",
        "100.64.0.0/10",  # carrier-grade NAT, Tailscale, Alibaba's metadata service
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host agent, which only looks public
        "169.254.0.0/16",  # link-local, with most clouds' metadata services
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",  # multicast, reserved and broadcast
        "::/3",  # loopback, and the forms that embed an IPv4 address
        "2001::/23",  # Teredo and other special uses
        "2001:db8::/32",
        "2002::/16",  # 6to4
        "3fff::/20",
        "4000::/2",
        "8000::/1",  # unique-local, link-local and multicast
    )
)
_IPV4_EMBEDDING_NETWORKS = (
    IPv6Network("::ffff:0:0/96"),
    IPv6Network("64:ff9b::/96"),
)  # mapped, NAT64
_HOST_ENTRY = re.compile(
    r"(?:https?://)?(?P<host>\*|(?:\*?\.)?[\w-]+(?:\.[\w-]+)*\.?|\[[\da-f:.]+\])"
    r"(?::(?P<port>\d{1,5}))?/?"
)


def is_public(address: str) -> bool:
    """Return True if `address` is a public IP address, and False for any other string."""
    ip = _parse_ip(address)
    return ip is not None and not any(ip in network for network in NON_PUBLIC_NETWORKS)


def _parse_ip(text: str) -> IPv4Address | IPv6Address | None:
    try:
        ip = ip_address(text.strip("[]"))
    except ValueError:
        return None
    return (
        IPv4Address(ip.packed[-4:])
        if any(ip in network for network in _IPV4_EMBEDDING_NETWORKS)
        else ip
    )


def _canonicalize_host(host: str) -> str:
    return str(_parse_ip(host) or host.lower().removesuffix("."))


@dataclass(frozen=True, slots=True)
class AddressPolicy:
    hosts: tuple[tuple[str, int | None], ...] = ()
    """Names, `*.` patterns and IP addresses, each with its port, or None for all ports."""
    networks: tuple[Network, ...] = ()

    def is_host_allowed(self, host: str, port: int) -> bool:
        """Return True if the user allowed `host`, as it is written in a URL, on `port`.

        Allowing an address does not allow the names that resolve to it, since anyone can register
        such a name.
        """
        host = _canonicalize_host(host)
        names = (name for name, allowed_port in self.hosts if allowed_port in (None, port))
        return any(
            host.endswith(name[1:]) if name.startswith("*") else host == name for name in names
        )

    def permits_connection(self, host: str, port: int, address: str) -> bool:
        """Return True if a connection to `address`, which `host` resolved to, is allowed."""
        if is_public(address) or self.is_host_allowed(host, port):
            return True
        ip = _parse_ip(address)
        return ip is not None and any(ip in network for network in self.networks)


@lru_cache(maxsize=8)
def parse_policy(allow_hosts: str) -> AddressPolicy:
    """Parse a list such as `localhost:8000, *.corp.example, 10.1.0.0/16`."""
    hosts: list[tuple[str, int | None]] = []
    networks: list[Network] = []
    for entry in re.findall(r"[^\s,]+", allow_hosts.lower()):
        if _parse_ip(entry):
            hosts.append((_canonicalize_host(entry), None))
        elif (match := _HOST_ENTRY.fullmatch(entry)) and int(match["port"] or 0) < 65536:
            name = re.sub(r"^\.", "*.", _canonicalize_host(match["host"]))
            hosts.append((name, int(match["port"]) if match["port"] else None))
        else:
            try:
                networks.append(ip_network(entry, strict=False))
            except ValueError:
                raise UsageError(
                    f"OUTLAST_ALLOW_HOSTS entry '{entry}' is not a valid host or network. Separate "
                    "entries with commas, as in: localhost:8000,*.corp.example,10.1.0.0/16"
                ) from None
    return AddressPolicy(tuple(hosts), tuple(networks))


def get_configured_policy() -> AddressPolicy:
    return parse_policy(get_setting("OUTLAST_ALLOW_HOSTS") or "")
