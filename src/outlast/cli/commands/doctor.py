"""The `doctor` command: checks of the installation, with a hint for each failure."""

import os
import platform
import sqlite3
import ssl
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from rich.text import Text

from outlast.cli.options import ModelOption
from outlast.cli.output import create_console, pluralize
from outlast.core.errors import OutlastError
from outlast.core.text import sanitize_for_terminal
from outlast.journal import open_journal, resolve_location
from outlast.journal.queries import RunFilter, count_runs
from outlast.models import choose_model, configured_keys, model_from_settings
from outlast.models.model import is_embedded_spec
from outlast.runtime.sync_api import Runtime
from outlast.system import extras, redaction
from outlast.system.event_loop import block_on
from outlast.system.settings import get_data_directory, get_setting
lazy from outlast.models.embedded.model import describe_model
lazy from outlast.tools.web.chromium import find_chromium, get_browser_setup_hint
lazy from outlast.tools.web.search import get_search_status
lazy from outlast.tools.workspaces.sandbox.self_test import get_sandbox_status

Level = Literal["ok", "note", "fail"]
CheckResults = Iterator[tuple[Level, str]]

_LEVEL_SYMBOLS = {"ok": ("✓", "green"), "note": ("·", "yellow"), "fail": ("✗", "red")}


def run_doctor(*, model: ModelOption = None) -> int:
    """Check the installation, and suggest fixes."""
    checks: dict[str, Callable[[], CheckResults]] = {
        "Python": _check_python,
        "Keys": _check_api_keys,
        "Model": lambda: _check_models(model or []),
        "Certificates": _check_certificates,
        "Journal": _check_journal,
        "Temporal": _check_temporal,
        "Sandbox": _check_sandbox,
        "Search": _check_search,
        "Browser": _check_browser,
        "Extras": _check_extras,
    }
    stdout = create_console()
    has_failure = False
    for name, check in checks.items():
        for level, message in _run_check(check):
            has_failure |= level == "fail"
            label = Text.assemble(_LEVEL_SYMBOLS[level], f" {name:<13}")
            stdout.print(
                label + sanitize_for_terminal(redaction.redact_secrets(message)), soft_wrap=True
            )
    return int(has_failure)


def _run_check(check: Callable[[], CheckResults]) -> CheckResults:
    try:
        yield from check()
    except (OutlastError, OSError) as error:
        yield "fail", str(error)


def _check_python() -> CheckResults:
    versions = f"{platform.python_version()} with SQLite {sqlite3.sqlite_version}"
    if sqlite3.sqlite_version_info < (3, 31):
        yield "fail", f"{versions}. The journal needs SQLite 3.31: install a newer Python."
    else:
        yield "ok", f"{versions}, at {sys.executable}"


def _check_api_keys() -> CheckResults:
    redaction.register_configured_secrets()
    if names := configured_keys():
        yield "ok", ", ".join(names)
    else:
        locations = f"the environment or {get_data_directory() / '.env'}"
        yield "note", f"None. For a hosted model, set one such as OPENAI_API_KEY in {locations}."


def _check_models(specs: list[str]) -> CheckResults:
    models = [model_from_settings(spec) for spec in specs]
    if not models:
        default_model, reason = block_on(choose_model())
        models = [default_model]
        yield "ok", reason
    for model in models:
        warning = block_on(model.check())
        if is_embedded_spec(model.spec):
            yield "ok", describe_model(model.spec.partition("/")[2])
        else:
            yield "ok", f"{model.spec} can be reached."
        if warning:
            yield "note", warning


def _check_certificates() -> CheckResults:
    hint = "Install your system's CA certificates, or set SSL_CERT_FILE to a bundle of them."
    for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"):
        for path in os.environ.get(name, "").split(os.pathsep):
            if path and not Path(path).exists():
                yield "fail", f"{name} names {path}, which does not exist. Correct or unset it."
                return
    count = ssl.create_default_context().cert_store_stats()["x509_ca"]
    ca_directory = ssl.get_default_verify_paths().capath
    if count:
        yield "ok", f"{count} authorities are trusted."
    elif ca_directory and any(Path(ca_directory).iterdir()):
        yield "ok", f"The authorities in {ca_directory} are trusted."
    else:
        if sys.platform == "darwin":
            hint += " On macOS, run Python's `Install Certificates.command`."
        yield "fail", f"None found, so HTTPS fails. {hint}"


def _check_journal() -> CheckResults:
    async def inspect_journal() -> str:
        journal = await open_journal(resolve_location())
        try:
            await journal.verify_writable()
            count = await count_runs(journal, RunFilter())
        finally:
            await journal.close()
        return f"{journal.name} has {pluralize(count, 'run')}."

    yield "ok", block_on(inspect_journal())


def _check_temporal() -> CheckResults:
    if address := get_setting("OUTLAST_TEMPORAL"):
        with Runtime():  # opening it verifies the address, TLS, the API key and the namespace
            yield "ok", f"{address} can be reached."


def _check_sandbox() -> CheckResults:
    sandbox_status = get_sandbox_status()
    if sandbox_status.is_enabled:
        yield "ok", sandbox_status.summary
    else:
        yield "note", f"{sandbox_status.summary} {sandbox_status.hint}"


def _check_search() -> CheckResults:
    is_available, message = get_search_status()
    yield "ok" if is_available else "note", message


def _check_browser() -> CheckResults:
    hint = get_browser_setup_hint()
    yield ("note", hint) if hint else ("ok", str(find_chromium()))


def _check_extras() -> CheckResults:
    if installed := [extra for extra in extras.EXTRAS if extras.is_installed(extra)]:
        yield "ok", ", ".join(installed)
    for extra, (_, purpose) in extras.EXTRAS.items():
        if extra not in installed:
            yield "note", f"For {purpose}: {extras.get_install_command(extra)}"
