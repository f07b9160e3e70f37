"""Selection of the user's HTTP proxy, shared by models, web tools, the sandbox and MCP."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from urllib.request import getproxies_environment

from yarl import URL

from outlast.core.errors import UsageError
from outlast.net.urls import validate_url

_LOOPBACK = re.compile(r"(.*\.)?localhost|127(\.\d+){3}|::1")
# The last alternative of `host` is an IPv6 address or range without brackets, so it has no port.
_NO_PROXY_ENTRY = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?P<host>\[.*\](?:/\d+)?|[^:]*?|.*:.*:.*)(?::(?P<port>\d{1,5}))?/?"
)


def is_loopback(url: URL) -> bool:
    return bool(_LOOPBACK.fullmatch(url.raw_host or ""))


def _matches_host(pattern: str, host: str) -> bool:
    """Return True if `host` matches `pattern`: a wildcard, an IP address or range, or a domain."""
    if "*" in pattern:
        return fnmatchcase(host, pattern)
    try:
        address = ip_address(host)
    except ValueError:
        return f".{host}".endswith(f".{pattern.lstrip('.')}")
    with suppress(ValueError):
        return address in ip_network(pattern, strict=False)
    return False


def _matches_entry(entry: str, url: URL) -> bool:
    """Return True if the NO_PROXY `entry` covers `url`. A malformed entry covers nothing."""
    match = _NO_PROXY_ENTRY.fullmatch(entry)
    if not match or match["scheme"] not in (None, "all", url.scheme):
        return False
    if match["port"] and int(match["port"]) != url.port:
        return False
    pattern = re.sub(r"[\[\]]|\.$", "", match["host"])
    hosts = {url.raw_host, url.host}  # an international name has an ASCII and a Unicode form
    return any(_matches_host(pattern, host.removesuffix(".")) for host in hosts if host)


def select_upstream_proxy(url: URL) -> URL | None:
    """Return the proxy that HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY select for `url`.

    As in curl, host names are not resolved: an IP range matches only a URL with an IP address.
    """
    proxies = getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or is_loopback(url):
        return None
    entries = re.findall(r"""[^\s,;"']+""", proxies.get("no", "").lower())
    if any(_matches_entry(entry, url) for entry in entries):
        return None
    variable = f"{url.scheme.upper()}_PROXY"
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if (scheme := proxy.partition("://")[0]).startswith("socks"):
        raise UsageError(f"A {scheme} proxy can't be used. Set {variable} to an HTTP one.")
    validate_url(proxy, f"The HTTP proxy in {variable} or ALL_PROXY")
    return URL(proxy)
