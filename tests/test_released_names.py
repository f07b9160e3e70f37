"""The public names, stored fields and HTTP routes of each release remain in every later one.

`released_names.txt` lists them. At a release, add its new lines; never remove one.
"""

from importlib import import_module
from pathlib import Path

from msgspec import inspect

from outlast import Agent, events
from outlast.server import create_app

PUBLIC_MODULES = ["", ".assistant", ".models", ".server", ".testing", ".tools"]


def list_public_names():
    modules = [import_module(f"outlast{suffix}") for suffix in PUBLIC_MODULES]
    return {f"name {module.__name__}.{name}" for module in modules for name in module.__all__}


def iterate_stored_fields(type_info, path=""):
    """Yield each field as its event's tag and its JSON path, which no class rename changes."""
    match type_info:
        case inspect.UnionType():
            for member in type_info.types:
                yield from iterate_stored_fields(member, path)
        case inspect.CollectionType():
            yield from iterate_stored_fields(type_info.item_type, path)
        case inspect.StructType():
            for field in type_info.fields:
                field_path = f"{path or type_info.tag}.{field.encode_name}"
                yield f"field {field_path}"
                yield from iterate_stored_fields(field.type, field_path)


def list_routes():
    paths = create_app([Agent("agent")], token="x" * 32).openapi()["paths"]
    return {f"route {method.upper()} {path}" for path in paths for method in paths[path]}


def list_names():
    fields = set(iterate_stored_fields(inspect.type_info(events.JournalEvent)))
    return list_public_names() | fields | list_routes()


def test_no_released_name_is_missing():
    released = set(Path(__file__).with_name("released_names.txt").read_text().splitlines())
    assert {line.split()[0] for line in released} == {"name", "field", "route"}
    assert released - list_names() == set()
