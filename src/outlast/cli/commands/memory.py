"""The `memory` command, which lists and deletes what agents have saved."""

from datetime import datetime
from typing import Annotated

from cyclopts import App, Parameter
from rich.text import Text

from outlast.cli.options import JsonOption
from outlast.cli.output import create_console, print_json, print_status
from outlast.core.errors import UnknownMemoryError, UsageError
from outlast.core.text import sanitize_for_terminal
from outlast.runtime.sync_api import Runtime

app = App("memory", help="List or delete what agents have saved.")

NamespaceOption = Annotated[str | None, Parameter(help="Only this namespace.")]


@app.command(name="list")
@app.default
def list_memories(*, namespace: NamespaceOption = None, json: JsonOption = False) -> None:
    """List the memories, newest first."""
    with Runtime() as runtime:
        memories = runtime.list_memories(namespace)
    if json:
        print_json(memories)
        return
    if not memories:
        print_status("No memories are saved.")
    stdout = create_console()
    for memory in memories:
        namespace_line = " ".join(memory.namespace.splitlines())
        heading = f"{memory.id}  {datetime.fromtimestamp(memory.created):%F %R}  {namespace_line}"
        body = "".join(f"\n  {line}" for line in memory.text.splitlines())
        entry = Text.assemble((sanitize_for_terminal(heading), "dim"), sanitize_for_terminal(body))
        stdout.print(entry, soft_wrap=True)


@app.command(name="delete")
def delete_memories(*ids: str, namespace: NamespaceOption = None, all: bool = False) -> None:
    """Delete memories.

    Args:
        ids: The memories' ids.
        all: Delete every memory of --namespace.
    """
    if all == bool(ids) or (all and namespace is None):
        raise UsageError("Pass either the ids of memories, or --all with --namespace.")
    with Runtime() as runtime:
        if all and namespace is not None:
            deleted_count = runtime.clear_memories(namespace)
        else:
            stored_ids = {memory.id for memory in runtime.list_memories(namespace)}
            if unknown_ids := set(ids) - stored_ids:
                raise UnknownMemoryError(min(unknown_ids))
            deleted_count = sum(runtime.delete_memory(id) for id in ids)
    print_status(f"Deleted {deleted_count:,} {'memory' if deleted_count == 1 else 'memories'}.")
