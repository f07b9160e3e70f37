"""A digest of everything that determines an agent's behaviour, stable across processes."""

import re
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import partial
from hashlib import blake2b
from numbers import Number
from pathlib import Path, PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    LazyImportType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from uuid import UUID

from msgspec import Struct
from msgspec.structs import asdict

from outlast.core.agent import AgentSpec
from outlast.core.guardrails import Guardrail
from outlast.core.model import LanguageModel
from outlast.core.tool import Tool
from outlast.core.toolset import Toolset
from outlast.core.workflow import WorkflowSpec
from outlast.testing.scripted_model import ScriptedModel
from outlast.tools.agent_skills.catalog import list_skill_files
from outlast.tools.agent_skills.toolset import MAX_LISTED_FILES, SkillToolset

_SCALAR_TYPES = (
    str,
    bytes,
    Number,
    PurePath,
    Enum,
    date,
    time,
    timedelta,
    UUID,
    re.Pattern,
    type(None),
)
_ADDRESS = re.compile(r" at 0x[\da-f]+", re.IGNORECASE)
_LIBRARY_DIRECTORIES = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]))


def compute_fingerprint(*values: object) -> str:
    """Return a digest of `values`, and of the user code and values that they reference.

    The traversal does not follow references inside libraries.
    """
    digest = blake2b(digest_size=8)
    pending = [*values]
    seen: dict[int, object] = {}  # retains each value, so that its id is not reused
    while pending:
        value = pending.pop()
        if isinstance(value, _SCALAR_TYPES):
            digest.update(ascii(value).encode() + b"\0")
        elif id(value) not in seen or isinstance(value, tuple | frozenset):
            seen[id(value)] = value
            components = list(_iter_components(value))
            pending += [*components, len(components), type(value).__qualname__]
    return digest.hexdigest()


def _iter_components(value: Any) -> Iterator[object]:
    match value:
        case list() | tuple() | deque():
            yield from value
        case range() | bytearray():
            yield ascii(value)
        case dict():
            yield from value.items()
        case set() | frozenset():
            yield from sorted(_ADDRESS.sub("", ascii(item)) for item in value)
        case WorkflowSpec():
            yield value.name, value.max_cost, value.max_tokens, value.deps_factory
            yield vars(value).get("function")
        case AgentSpec():
            yield value.name, value.model, value.tools, value.instructions, value.guardrails
            yield value.max_steps, value.max_cost, value.max_tokens, value.handoff_tools
            yield value.output_type, value.output and value.output.spec, value.deps_factory
        case SkillToolset():
            for skill in value.read_skills():
                names = list_skill_files(skill.directory, MAX_LISTED_FILES)
                yield skill.file, [(name, _hash_file(skill.directory / name)) for name in names]
        case ScriptedModel():
            yield value.script
        case LanguageModel():
            yield value.settings(), type(value)
        case Guardrail():
            yield value.subject, value.function
        case Struct():  # a scripted call has a random id
            yield tuple(item for name, item in asdict(value).items() if name != "call_id")
        case FunctionType():
            code = value.__code__
            yield code, _hash_file(code.co_filename), value.__closure__
            yield value.__defaults__, value.__kwdefaults__
            if _is_user_code(code.co_filename):
                directory = Path(
                    code.co_filename
                ).parent  # for modules that are imported at call time
                for name in _list_referenced_names(code):
                    sibling_module = directory / f"{name.replace('.', '/')}.py"
                    yield (
                        _resolve_lazy_import(value.__globals__.get(name)),
                        _hash_file(sibling_module),
                    )
        case CodeType():
            yield value.co_code, value.co_consts, value.co_names
        case CellType():
            with suppress(ValueError):  # it is empty
                yield value.cell_contents
        case MethodType():
            yield value.__func__, value.__self__
        case partial():
            yield value.func, value.args, value.keywords
        case ModuleType():
            if _is_user_code(file := getattr(value, "__file__", "")):
                members = map(_resolve_lazy_import, list(vars(value).values()))
                yield _hash_file(file), [*filter(_is_code, members)]
        case type():
            yield value.__qualname__, sys.modules.get(value.__module__)
        case _:
            file = getattr(sys.modules.get(type(value).__module__), "__file__", "")
            is_record = is_dataclass(value) or isinstance(value, SimpleNamespace)
            if is_record or isinstance(value, Tool | Toolset) or _is_user_code(file):
                spec = value.spec if isinstance(value, Tool) else None
                yield type(value), spec, object.__getstate__(value)  # its attributes and all slots
            else:
                yield getattr(value, "__dict__", {}).get("__wrapped__")


def _resolve_lazy_import(value: object) -> object:
    """Resolve a lazy import, so that its digest is the same before and after its first use."""
    if isinstance(value, LazyImportType):
        with suppress(ImportError):
            return value.resolve()
    return value


def _is_code(value: object) -> bool:
    return isinstance(value, ModuleType | FunctionType | type)


def _list_referenced_names(code: CodeType) -> list[str]:
    nested_code = (const for const in code.co_consts if isinstance(const, CodeType))
    return [
        *code.co_names,
        *(name for const in nested_code for name in _list_referenced_names(const)),
    ]


def _is_user_code(file: str) -> bool:
    return (
        bool(file)
        and "-packages" not in file
        and not file.startswith((*_LIBRARY_DIRECTORIES, "<frozen"))
    )


def _hash_file(file: str | Path) -> bytes:
    with suppress(OSError):  # a notebook's code has no file
        return blake2b(Path(file).read_bytes()).digest()
    return b""
