"""Optional dependencies (extras), which are imported on first use."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

from outlast.core.errors import UsageError


class Extra(NamedTuple):
    module: str
    purpose: str


EXTRAS = {
    "local": Extra("xllamacpp", "the embedded model"),
    "search": Extra("ddgs", "web search without a key"),
    "browser": Extra("playwright", "the browser"),
    "pdf": Extra("pypdf", "reading PDFs"),
    "finance": Extra("yfinance", "stock prices"),
    "mcp": Extra("mcp", "MCP"),
    "code": Extra("pydantic_monty", "code mode"),
    "cluster": Extra("temporalio", "PostgreSQL and Temporal"),
    "otel": Extra("opentelemetry.sdk", "tracing"),
}


def is_installed(extra: str) -> bool:
    try:
        return find_spec(EXTRAS[extra].module) is not None
    except ModuleNotFoundError:
        return False


def get_install_command(extra: str) -> str:
    """Return the shell command that installs `extra`.

    It names this interpreter, which already has Outlast, so only the extra is downloaded.
    """
    python = shlex.quote(sys.executable)
    pip = f"{python} -m pip install" if find_spec("pip") else f"uv pip install --python {python}"
    return f'{pip} "outlast[{extra}]"'


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Convert a failed import in the block to a UsageError with the install command of `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The '{extra}' extra is needed for {EXTRAS[extra].purpose} ({error}). "
            f"Install it with: {get_install_command(extra)}"
        ) from None
