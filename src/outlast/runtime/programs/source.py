"""The source text that the interpreter executes: a prelude, and then the model's program."""

import ast
import builtins
from collections.abc import Iterable

HOST_FUNCTION = "__call_tool__"
HOST_BATCH_FUNCTION = "__call_tools__"
"""Takes calls and `return_exceptions`. Returns an awaitable, or None if a call is invalid."""
UNAWAITED_NAMES = "[*{call[0]: None for _, call in __unawaited__.values()}]"
"""An expression for the tools that were called and never awaited."""

# A host function starts when it is called. These wrappers start when awaited, as in CPython.
# `__unawaited__` has each such coroutine by its id, with the name and the arguments of its call.
# A gather of only those is one exchange with the host, instead of two for each call.
# The program shares these globals and may assign `id` or `len`, hence the aliases.
_PRELUDE = f"""
import asyncio, json
__asyncio__, __id__, __len__ = asyncio, id, len
__unawaited__ = {{}}

async def __await_tool__(ids):
    if ids[0] not in __unawaited__:
        raise RuntimeError("cannot reuse already awaited coroutine")
    name, args, kwargs = __unawaited__.pop(ids[0])[1]
    return await {HOST_FUNCTION}(name, args, kwargs)

def __define_tool__(name):
    def call(*args, **kwargs):
        ids = []
        coroutine = __await_tool__(ids)
        ids.append(__id__(coroutine))
        __unawaited__[ids[0]] = coroutine, (name, args, kwargs)
        return coroutine
    return call

async def __capture_error__(awaitable):
    try:
        return await awaitable
    except Exception as error:
        return error

def __gather_all__(*awaitables, return_exceptions=False):
    if return_exceptions:
        awaitables = [__capture_error__(item) for item in awaitables]
    return __asyncio__.gather(*awaitables)

def __gather_awaited__(*awaitables, return_exceptions=False):
    ids = {{__id__(item): None for item in awaitables if __id__(item) in __unawaited__}}
    if ids and __len__(ids) == __len__(awaitables):
        calls = [__unawaited__[key][1] for key in ids]
        results = {HOST_BATCH_FUNCTION}(calls, return_exceptions)
        if results is not None:
            for key in ids:
                __unawaited__.pop(key)
            return results
    return __gather_all__(*awaitables, return_exceptions=return_exceptions)
"""


# In a top-level comprehension, Monty 1.7 resolves a variable that has the name of a built-in to
# that built-in, unless the name is already a global.
_PRELUDE += "".join(
    f"try: {name} = {name}\nexcept NameError: pass\n"
    for name in dir(builtins)
    if name.islower() and not name.startswith("_")
)


def build_prelude(identifiers: Iterable[str]) -> str:
    """Return the code that defines an async function for each of `identifiers`."""
    return _PRELUDE + "".join(f"{name} = __define_tool__({name!r})\n" for name in identifiers)


def replace_gather(code: str) -> str:
    """Redirect each call of `asyncio.gather` to the prelude. Line numbers are unchanged.

    Monty does not implement `return_exceptions`. Only a gather that is awaited immediately may
    start its calls as a batch.
    """
    if "gather" not in code:
        return code
    try:
        tree = ast.parse(code)
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return code  # the interpreter reports it
    names = _find_gather_names(tree)
    lines = [bytearray(line) for line in code.encode().splitlines(keepends=True)]
    awaited = {node.value for node in ast.walk(tree) if isinstance(node, ast.Await)}
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    # From right to left, because a replacement shifts the rest of its line.
    for call in sorted(calls, key=lambda node: -node.func.col_offset):
        callee = call.func
        line, span = lines[callee.lineno - 1], slice(callee.col_offset, callee.end_col_offset)
        if callee.lineno == callee.end_lineno and bytes(line[span]) in names:
            line[span] = b"__gather_awaited__" if call in awaited else b"__gather_all__"
    return b"".join(lines).decode()


def _find_gather_names(tree: ast.AST) -> set[bytes]:
    """Return the expressions that the imports in `tree` bind to `asyncio.gather`."""
    names = ["asyncio.gather"]
    for node in ast.walk(tree):
        match node:
            case ast.alias(name="asyncio", asname=str(alias)):
                names.append(f"{alias}.gather")
            case ast.ImportFrom(module="asyncio"):
                names += [item.asname or item.name for item in node.names if item.name == "gather"]
    return {name.encode() for name in names}
