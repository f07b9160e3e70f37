"""Which sites' pages may send requests to the server."""

from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.types import Scope
from yarl import URL

from outlast.core.errors import UsageError

ANY_ORIGIN = "*"


def normalize_origins(origins: Collection[str]) -> list[str]:
    """Return `origins` as a browser writes them in the Origin header."""
    if isinstance(origins, str):
        raise UsageError(f"allowed_origins must be a list, as in [{origins!r}].")
    if list(origins) == [ANY_ORIGIN]:
        return [ANY_ORIGIN]
    return [_normalize_origin(origin) for origin in origins]


def _normalize_origin(origin: str) -> str:
    with suppress(TypeError, ValueError):
        url = URL(origin)
        has_extra_parts = url.path.strip("/") or url.query or url.fragment or url.user
        if url.scheme and url.host and not has_extra_parts and ANY_ORIGIN not in origin:
            return f"{url.scheme}://{url.host_port_subcomponent}"
    raise UsageError(
        "Each item of allowed_origins must be a scheme and a host, such as "
        f"'https://app.example.com', or the only item must be '*'; got {origin!r}."
    )


def is_allowed_origin(scope: Scope, headers: Headers, allowed_origins: Collection[str]) -> bool:
    """Return False for a request that another site's page may have made a browser send."""
    origin = headers.get("origin", "").lower()
    site = headers.get("sec-fetch-site")
    # Unlike a comparison with Host, Sec-Fetch-Site holds behind a proxy that rewrites Host.
    if site == "same-origin" or (origin and origin in allowed_origins):
        return True
    if ANY_ORIGIN in allowed_origins and not _has_ambient_credentials(headers):
        return True
    is_other_site = site in ("cross-site", "same-site")
    if origin:
        return not is_other_site and origin.partition("://")[2] == headers.get("host", "").lower()
    # A link has no Origin. A GET changes nothing, and the linking page cannot read its response.
    return not is_other_site or scope.get("method") in ("GET", "HEAD")


def _has_ambient_credentials(headers: Headers) -> bool:
    """Return True if the request has credentials that a browser attaches by itself."""
    scheme = headers.get("authorization", "bearer").partition(" ")[0]
    return "cookie" in headers or scheme.lower() != "bearer"
