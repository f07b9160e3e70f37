"""The check that precedes every route, and refuses an application's users by default."""

from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from outlast.server.auth import get_caller
from outlast.server.service import get_service

_user_endpoints: set[Callable[..., Any]] = set()


def allow_users[F: Callable[..., Any]](endpoint: F) -> F:
    """Open a route to the callers that `authenticate` accepts.

    `check_access` verifies the run in the path parameter `id`. For a run id from any other source,
    the route must use the methods of `Service`, which verify it too.
    """
    _user_endpoints.add(endpoint)
    return endpoint


async def check_access(connection: HTTPConnection) -> None:
    """Raise unless the caller may use the matched route. This is a dependency of the whole app."""
    caller = get_caller(connection.scope)
    is_operator = caller is not None and caller.is_operator
    if caller and not is_operator and "id" in connection.path_params:
        service = await get_service(connection)
        await service.verify_access(unquote(connection.path_params["id"]))
    if not (is_operator or connection.scope["endpoint"] in _user_endpoints):
        raise HTTPException(403, "This route requires the operator's token.")
