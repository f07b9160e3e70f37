"""The ports on which a conversation's commands listen, and the address policy that opens them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

from yarl import URL

from outlast.core.toolset import Scope
from outlast.net.address_policy import AddressPolicy, get_configured_policy
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.record import get_workspace_record

_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


class CommandRunner(Protocol):
    def list_listening_ports(self) -> list[int]: ...
    def list_app_ports(self) -> list[int]: ...
    def kill_servers(self) -> None: ...


_tree_keys: WeakKeyDictionary[CommandRunner, str] = WeakKeyDictionary()
"""The run tree of each shell in this process."""


def get_run_tree_key(root_id: str, private_paths: Sequence[Path]) -> str:
    """Return a key for a run tree. It includes the journal, since run ids are not global."""
    return f"{root_id} {private_paths}"


def register_shell(shell: CommandRunner, scope: Scope) -> None:
    _tree_keys[shell] = get_run_tree_key(scope.root_id, scope.private_paths)


async def list_conversation_ports(root_id: str, private_paths: Sequence[Path]) -> list[int]:
    """Return the TCP ports on which the commands of a run and its sub-agents listen now, sorted.

    A port on which any other program also listens, on another address, is omitted. The result is
    empty on systems other than Linux, and in a process that did not start the commands.

    Args:
        root_id: The id of the root run.
        private_paths: Those of the run's journal, which a `Scope` also has.
    """
    ports: set[int] = set()
    for shell in _list_shells(root_id, private_paths):
        ports.update(await run_in_thread(shell.list_listening_ports))
    return sorted(ports)


async def list_app_ports(root_id: str, private_paths: Sequence[Path]) -> list[int]:
    """Like `list_conversation_ports`, but on any system. For display only: see `Shell`."""
    ports: set[int] = set()
    for shell in _list_shells(root_id, private_paths):
        ports.update(await run_in_thread(shell.list_app_ports))
    return sorted(ports)


async def stop_servers(root_id: str, private_paths: Sequence[Path]) -> None:
    """Kill the conversation's commands that listen on a port. Its other commands continue."""
    for shell in _list_shells(root_id, private_paths):
        await run_in_thread(shell.kill_servers)


def _list_shells(root_id: str, private_paths: Sequence[Path]) -> list[CommandRunner]:
    tree_key = get_run_tree_key(root_id, private_paths)
    shells = (reference() for reference in _tree_keys.keyrefs())
    return [shell for shell in shells if shell and _tree_keys.get(shell) == tree_key]


def is_local_url(url: URL) -> bool:
    return url.raw_host in _LOCAL_HOSTS


async def is_conversation_server(scope: Scope | None, url: URL) -> bool:
    if not (scope and is_local_url(url)):
        return False
    return url.port in await list_conversation_ports(scope.root_id, scope.private_paths)


async def get_conversation_policy(scope: Scope | None, url: URL) -> AddressPolicy:
    """Return the user's policy, extended with `url` if the conversation serves it now.

    Call it for each connection: another program may take the port of a server that has exited.
    """
    policy = get_configured_policy()
    if await is_conversation_server(scope, url):
        return replace(policy, hosts=(*policy.hosts, (url.raw_host or "", url.port)))
    return policy


async def get_server_hint(scope: Scope | None, url: URL) -> str:
    """Return a line to append to the error for `url`, if the model may have meant its server."""
    if not (scope and is_local_url(url) and get_workspace_record(scope.internal.notes)):
        return ""
    ports = await list_conversation_ports(scope.root_id, scope.private_paths)
    if url.port in ports or get_configured_policy().is_host_allowed(
        url.raw_host or "", url.port or 0
    ):
        return ""
    hint = (
        f"They listen on: {', '.join(map(str, ports))}."
        if ports
        else "Start your server with background=true. A restart of Outlast ends all servers."
    )
    return f"\nNone of your commands listens on port {url.port}. {hint}"
