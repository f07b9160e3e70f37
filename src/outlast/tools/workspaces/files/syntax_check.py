"""Syntax checks for Python, JSON and TOML files after a write."""

import json
import re
import tomllib
import warnings

MAX_CHECKED_BYTES = 1 << 20
"""Parsing blocks the whole process, and a larger file is data that the model did not write."""

_ALLOWS_COMMENTS = re.compile(r"(^|/)([tj]sconfig|\.?devcontainer|\.eslintrc|\.vscode/)[^/]*$")


def find_syntax_error(name: str, data: bytes) -> str | None:
    if len(data) > MAX_CHECKED_BYTES:
        return None
    try:
        match name.rpartition(".")[2].lower():
            case "py":
                with warnings.catch_warnings(action="ignore"):
                    compile(data, "<file>", "exec", dont_inherit=True)
            case "json" if not _ALLOWS_COMMENTS.search(name):
                json.loads(data)
            case "toml":
                tomllib.loads(data.decode("utf-8-sig"))
    except SyntaxError as error:
        return f"{error.msg} (line {error.lineno})"
    except (ValueError, RecursionError, MemoryError) as error:
        return str(error) or "it is nested too deeply"
    return None
