"""Fenced code blocks for the content of a file."""

import re

_LANGUAGES = {"py": "python", "js": "javascript", "sh": "bash", "md": "markdown"}


def select_fence(path: str, content: str = "") -> str:
    """Return a fence that is longer than any that the file at `path` has, or may have."""
    is_markdown = path.lower().endswith((".md", ".mdx", ".markdown"))
    inner_fences = re.findall("`{3,}", content)
    return "`" + max(inner_fences, key=len, default="```" if is_markdown else "``")


def format_opening_fence(path: str, fence: str) -> str:
    suffix = "".join(re.findall(r"\.(\w+)$", path))
    return f"{fence}{_LANGUAGES.get(suffix, suffix)}\n"


def format_code_block(path: str, content: str) -> str:
    fence = select_fence(path, content)
    return f"{format_opening_fence(path, fence)}{content.removesuffix('\n')}\n{fence}"
