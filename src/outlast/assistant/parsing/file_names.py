"""Recognising file names in text of any language."""

import re

_CODE_SUFFIX = re.compile(
    r"\.(py|[cm]?[jt]sx?|vue|svelte|html|sh|bash|zsh|ps1|sql|go|rs|java|kts?|scala|swift|cs|rb"
    r"|php|pl|lua|r|jl|dart|exs?|hs|zig|[ch](pp)?|cc)$",
    re.IGNORECASE,
)
# Latin, Greek and Cyrillic only: Chinese and Japanese put no space between a name and a word.
_NAME_CHARACTERS = r"A-Za-z0-9_\u00c0-\u052f"
_FILE_NAME = re.compile(
    rf"(?<![{_NAME_CHARACTERS}./@\\-])[{_NAME_CHARACTERS}./-]{{0,200}}\.[A-Za-z][A-Za-z0-9]{{0,7}}"
    rf"(?![{_NAME_CHARACTERS}(/]|\.[A-Za-z])"
)
_URL = re.compile(r"\b(?:https?://|www\.)[!-~]+")
# Products, sites, abbreviations and the conventional files that people discuss in general.
_GENERIC_NAME = re.compile(
    r"[A-Z]\w*\.js|(node|vue|next|nuxt|nest|react|express|three|d3|p5|chart|moment)\.js"
    r"|(docs|lib)\.rs|bun\.sh|__\w+__\.py|(setup|conftest|manage|settings)\.py|.*\.[hr]|\w\.c"
    r"|\.\w+"
)


def is_code_file(path: str) -> bool:
    return _CODE_SUFFIX.search(path) is not None


def may_be_product_name(name: str) -> bool:
    """Return True for a name like `llama.cpp` or `alpine.js`."""
    return "/" not in name and name.endswith((".js", ".cpp", ".rs"))


def get_base_name(path: str) -> str:
    return path.rpartition("/")[2]


def find_file_names(text: str) -> list[str]:
    """Return the distinct words of `text` that have a file extension, outside URLs."""
    return list(dict.fromkeys(_FILE_NAME.findall(_URL.sub(" ", text))))


def find_script_names(text: str) -> list[str]:
    """Return the names in `text` of particular source files, so not `Node.js` or `__init__.py`."""
    names = (name.removeprefix("./") for name in find_file_names(text) if is_code_file(name))
    return [name for name in dict.fromkeys(names) if not _GENERIC_NAME.fullmatch(name)]
