"""Previews of a workspace's pages: their keys, their headers and their root-relative URLs.

A frame cannot send the token, and a page that a model wrote must not have it. So a preview's URL
contains a key, which grants read access to the servable files of one workspace and nothing else.
"""

import os
import posixpath
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from outlast.server.caller import Caller

KEY_LIFETIME_SECONDS = 300

# The URLs that a content security policy can express, which excludes an IPv6 address.
_POLICY_SOURCE = re.compile(r"https?://[A-Za-z0-9.-]+(:\d+)?/[A-Za-z0-9%/._~@+=:-]*")
_ROOT_RELATIVE_URL = re.compile(
    rb"""(?P<prefix>\s(?:src|href|poster)=["']?|url\(["']?|@import\s["'])"""
    rb"""/(?!/)(?P<path>[^\s"'()<>?#]{1,1000})""",
    re.IGNORECASE,
)


@dataclass(slots=True)
class PreviewGrant:
    key: str
    run_id: str
    root: Path
    caller: Caller
    base_url: str
    """The app's URL in the browser, which a proxy may hide from the server."""
    expires_at: float = 0

    @property
    def url(self) -> str:
        return f"{self.base_url}preview/{self.key}/"

    def build_headers(self) -> dict[str, str]:
        """Return headers that give a page no origin, and let it load only the preview's files."""
        source = self.url if _POLICY_SOURCE.fullmatch(self.url) else "'self'"
        return {
            "Content-Security-Policy": (
                f"sandbox allow-scripts allow-forms; default-src {source} data: blob: "
                "'unsafe-inline' 'unsafe-eval'; form-action 'none'; frame-ancestors 'self'"
            ),
            # For a page with no origin, every request is cross-origin. Modules and fonts use CORS.
            "Access-Control-Allow-Origin": "*",
            "Cross-Origin-Resource-Policy": "cross-origin",
        }


class PreviewGrants:
    """The unexpired grants of this process."""

    def __init__(self) -> None:
        self._grants: dict[str, PreviewGrant] = {}

    def issue_grant(self, run_id: str, root: Path, caller: Caller, base_url: str) -> PreviewGrant:
        """Return a new grant, or renew the one with these values, so that its URL stays valid."""
        now = time.monotonic()
        self._grants = {key: item for key, item in self._grants.items() if item.expires_at > now}
        values = run_id, root, caller, base_url
        matches = (
            item
            for item in self._grants.values()
            if (item.run_id, item.root, item.caller, item.base_url) == values
        )
        grant = next(matches, None) or PreviewGrant(secrets.token_urlsafe(24), *values)
        grant.expires_at = now + KEY_LIFETIME_SECONDS
        self._grants[grant.key] = grant
        return grant

    def find_grant(self, key: str) -> PreviewGrant | None:
        grant = self._grants.get(key)
        return grant if grant and grant.expires_at > time.monotonic() else None


def rewrite_root_relative_urls(content: bytes, root: Path, name: str) -> bytes:
    """Make URLs such as `/app.js` relative, in the HTML or CSS `content` of the file `name`.

    The site's root is taken to be the nearest directory, from the file's upwards, with that path.
    """

    def rewrite_url(match: re.Match[bytes]) -> bytes:
        target = posixpath.normpath("/" + unquote(match["path"])).lstrip("/")
        for depth, directory in enumerate(PurePosixPath(name).parents):
            path = root / directory / target
            if os.path.lexists(path) and os.path.realpath(path) == str(path):
                return match["prefix"] + (b"../" * depth or b"./") + match["path"]
        return match[0]

    return _ROOT_RELATIVE_URL.sub(rewrite_url, content)
