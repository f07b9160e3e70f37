"""The registry of this process's secrets, and their redaction from text.

`secret_detection` defines what a secret is. Only registered values are redacted: text that merely
looks like a credential may be the user's data.
"""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from outlast.core.text import PLACEHOLDER
from outlast.system import forks
from outlast.system.secret_detection import (
    Secret,
    Specificity,
    classify_credential,
    find_secrets_in_text,
    find_secrets_in_variable,
)
from outlast.system.settings import read_dotenv_variables

# A token may begin right after an escape sequence or a percent-encoded character.
_TOKEN_START = r"(?:(?<=\\[nrt])|(?<=%[0-9A-F]{2})|(?<![\w/\\])(?<!\w[-.@]))"
_TOKEN_END = r"(?![\w/]|[-.@]\w)"

_MIN_SECRET_PREFIX_LENGTH = 8

_secrets: frozenset[Secret] = frozenset()
_last_scan: object = None
_registration_lock = forks.create_lock()


def register_secrets(secrets: Iterable[Secret]) -> None:
    """Redact `secrets` from now on, in their JSON-escaped and percent-encoded forms too."""
    global _secrets
    new_secrets = {
        secret._replace(value=form)
        for secret in secrets
        if secret not in _secrets
        for form in _list_forms(secret.value)
    }
    if new_secrets:
        with _registration_lock:
            _secrets |= new_secrets


def _list_forms(value: str) -> tuple[str, ...]:
    return value, json.dumps(value)[1:-1], quote(value, safe="", errors="replace")


@lru_cache(maxsize=1)
def list_variable_secrets(variables: tuple[tuple[str, str], ...]) -> dict[str, list[str]]:
    """Return, by variable name, each form of each secret in its value, in the value's order."""
    forms_by_name = {}
    for name, value in variables:
        secrets = {secret.value for secret in find_secrets_in_variable(name, value)}
        ordered = sorted(secrets, key=lambda text: (value.find(text), len(text), text))
        forms_by_name[name] = [form for text in ordered for form in _list_forms(text)]
    return forms_by_name


def register_credentials(*values: str | None) -> None:
    """Register values that are used as credentials. Dummy values such as `none` are skipped."""
    register_secrets(secret for value in values if value for secret in classify_credential(value))


def register_variables(variables: Iterable[tuple[str, str]]) -> None:
    """Register the secrets in the (name, value) pairs of environment variables or headers."""
    register_secrets(
        secret for name, value in variables for secret in find_secrets_in_variable(name, value)
    )


def register_embedded_secrets(text: str) -> None:
    """Register the secrets in a URL, a connection string, a command line or JSON."""
    register_secrets(find_secrets_in_text(text))


def register_configured_secrets() -> None:
    """Register the secrets in the environment and in the `.env` files that hold settings."""
    global _last_scan
    # This runs at the start of every run. Comparing the undecoded variables is much faster
    # than iterating over `os.environ`.
    raw_environment = dict(vars(os.environ)["_data"])
    dotenv_variables = read_dotenv_variables()
    if _last_scan != (raw_environment, dotenv_variables, _secrets):
        register_variables([*os.environ.items(), *dotenv_variables])
        _last_scan = raw_environment, dotenv_variables, _secrets


def get_registered_secrets() -> frozenset[Secret]:
    return _secrets


@lru_cache(maxsize=1024)
def _compile_pattern(secret: Secret) -> re.Pattern[str]:
    """Return a pattern whose last matched group is an occurrence of `secret`."""
    value = f"({re.escape(secret.value)})"
    match secret.specificity:
        case Specificity.ANYWHERE:
            return re.compile(value)
        case Specificity.WHOLE_TOKEN:
            return re.compile(rf"{_TOKEN_START}{value}{_TOKEN_END}|:{value}@")
        case Specificity.LABELLED:
            label = rf"""{re.escape(secret.label)}[\\"']{{0,2}} ?[=:] ?[\\"']{{0,2}}"""
            return re.compile(rf"{label}{value}(?![\w/]|[-.]\w)")


def find_secret_spans(text: str) -> list[tuple[int, int]]:
    """Return the sorted (start, end) offsets of the secrets in `text`, with overlaps merged."""
    spans: list[tuple[int, int]] = []
    matches = (
        match.span(match.lastindex or 0)
        for secret in _secrets
        if secret.value in text
        for match in _compile_pattern(secret).finditer(text)
    )
    for start, end in sorted(matches):
        if spans and start < spans[-1][1]:
            spans[-1] = spans[-1][0], max(end, spans[-1][1])
        else:
            spans.append((start, end))
    return spans


def redact_partial_text(text: str) -> str:
    """Like `redact_secrets`, for a `text` that was cut off, possibly within a secret."""
    text = redact_secrets(text)
    prefix_lengths = [
        length
        for secret in _secrets
        for length in range(_MIN_SECRET_PREFIX_LENGTH, len(secret.value))
        if text.endswith(secret.value[:length])
    ]
    return text[: -max(prefix_lengths)] + PLACEHOLDER if prefix_lengths else text


def redact_secrets(text: str) -> str:
    """Return `text` with `PLACEHOLDER` in place of each registered secret."""
    chunks = []
    offset = 0
    for start, end in find_secret_spans(text):
        chunks.append(text[offset:start])
        offset = end
    return PLACEHOLDER.join([*chunks, text[offset:]]) if chunks else text
