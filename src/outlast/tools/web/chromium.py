"""Discovery of a Chromium executable."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

lazy import platformdirs

from outlast.system import extras
from outlast.system.settings import get_setting

_EXECUTABLE_NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "google-chrome-stable",
    "chrome",
)
_APPLICATION_PATHS = (
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "%PROGRAMFILES%/Google/Chrome/Application/chrome.exe",
    "%LOCALAPPDATA%/Google/Chrome/Application/chrome.exe",
    "%PROGRAMFILES(X86)%/Microsoft/Edge/Application/msedge.exe",
)
_PLAYWRIGHT_PATTERNS = ("*linux*/chrome", "*mac*/*.app/Contents/MacOS/*", "*win*/chrome.exe")


def find_chromium() -> str | None:
    """Return the path in OUTLAST_CHROMIUM, or else one on PATH, Playwright's, or an app's."""
    if configured_path := get_setting("OUTLAST_CHROMIUM"):
        return shutil.which(str(Path(configured_path).expanduser()))
    return next(filter(None, map(shutil.which, _iter_candidates())), None)


def _iter_candidates() -> Iterator[str]:
    yield from _EXECUTABLE_NAMES
    default = platformdirs.user_cache_path("ms-playwright", appauthor=False, opinion=False)
    directory = Path(os.environ.get("PLAYWRIGHT_BROWSERS_PATH") or default)
    for pattern in _PLAYWRIGHT_PATTERNS:
        yield from sorted(map(str, directory.glob(f"chromium-*/{pattern}")), reverse=True)
    yield from filter(os.path.isabs, map(os.path.expandvars, _APPLICATION_PATHS))


def get_browser_setup_hint() -> str | None:
    """Return what the user must do before the browser can start, or None if it is ready."""
    if not extras.is_installed("browser"):
        return f"The browser is not installed. Run: {extras.get_install_command('browser')}"
    if find_chromium():
        return None
    if configured_path := get_setting("OUTLAST_CHROMIUM"):
        return (
            f"OUTLAST_CHROMIUM is '{configured_path}', which is no program. "
            "Correct it, or unset it."
        )
    return (
        f"Chromium was not found. Run `{shlex.quote(sys.executable)} -m playwright install "
        "chromium`, or set OUTLAST_CHROMIUM to the path of Chromium or Chrome."
    )
