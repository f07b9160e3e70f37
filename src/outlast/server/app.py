"""The ASGI application factory."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager

from fastapi import Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from starlette.middleware.cors import CORSMiddleware

from outlast.core.agent import ModelChoice
from outlast.core.errors import UsageError
from outlast.core.messages import Json
from outlast.journal import Location
from outlast.runtime.runtime import AsyncRuntime
from outlast.runtime.serving import Target
from outlast.server.access import check_access
from outlast.server.auth import AuthMiddleware, find_token_file, get_caller, resolve_token
from outlast.server.authenticator import Authenticate, Authenticator
from outlast.server.errors import EXPECTED_ERRORS, build_error_response
from outlast.server.frontends import routes as frontends
from outlast.server.maintenance import SERVER_OWNER
from outlast.server.openai_sessions import OpenAISessions
from outlast.server.openapi import API_DESCRIPTION, complete_document, document_response
from outlast.server.origins import ANY_ORIGIN, normalize_origins
from outlast.server.previews import PreviewGrants
from outlast.server.routes import (
    apps,
    files,
    memories,
    openai,
    runs,
    schedules,
    ui,
    warm_up,
    websocket,
)
from outlast.server.schemas import Refusal
from outlast.server.service import Service
from outlast.system.settings import get_setting
lazy from outlast.assistant import assistant


class _Application(FastAPI):
    def openapi(self) -> Json:
        if not self.openapi_schema:
            complete_document(super().openapi())
        return super().openapi()


def create_app(
    agents: Sequence[Target] = (),
    *,
    model: ModelChoice | None = None,
    journal: Location | None = None,
    temporal: str | None = None,
    token: str | None = None,
    names: Collection[str] = (),
    authenticate: Authenticate | None = None,
    allowed_origins: Collection[str] = (),
) -> FastAPI:
    """Create the app for the chat, the dashboard and the API. It can be run or mounted.

    Args:
        agents: The agents, workflows and schedules to serve. The default is the assistant.
        model: The model for new runs, overriding each agent's model.
        journal: The journal's location, as for `Runtime`.
        temporal: The Temporal address, as for `Runtime`.
        token: The operator's bearer token. The default is OUTLAST_TOKEN, or one in OUTLAST_HOME.
        names: Allowed host names, besides localhost, IP addresses and OUTLAST_SERVER_NAMES.
            With `authenticate` and no names, any host name is allowed.
        authenticate: A sync or async function of a request that lacks the token. It returns the
            caller's metadata, a `Caller`, or None for 401.
        allowed_origins: The origins of other sites' pages that may use the API.
    """
    origins = normalize_origins(allowed_origins)
    if authenticate is not None and not callable(authenticate):
        raise UsageError(f"authenticate must be a function of the request, got {authenticate!r}.")
    if authenticate and not agents:
        raise UsageError(
            "With authenticate, agents must not be empty: the default, the assistant, would let "
            "every user execute commands on the server."
        )
    if not agents:
        agents = [assistant()]
    service = Service(AsyncRuntime(journal, temporal, host=SERVER_OWNER), agents, model)

    @asynccontextmanager
    async def lifespan(app: object) -> AsyncIterator[None]:
        await service.open()
        try:
            yield
        finally:
            await service.close()

    app = _Application(
        title="Outlast",
        version="1",
        description=API_DESCRIPTION,
        lifespan=lifespan,
        openapi_url=None,
        dependencies=[Depends(check_access)],
    )
    app.state.service, app.state.openai_sessions = service, OpenAISessions()
    app.state.deliveries = frontends.Deliveries()
    app.state.preview_grants = PreviewGrants()
    app.state.token, app.state.tickets = resolve_token(token), set()
    app.state.token_file = find_token_file(token)
    # This only documents the scheme in OpenAPI. AuthMiddleware checks the token.
    bearer = [Depends(HTTPBearer(auto_error=False))]
    # A run id may contain slashes, so routes that end with one are registered last.
    for module in (apps, files, runs, schedules, memories, openai, frontends, ui, warm_up):
        app.include_router(
            module.router, dependencies=bearer, responses=document_response(Refusal, "4XX")
        )
    app.include_router(websocket.router)
    app.mount("/static", ui.StaticAssets())
    for error_class in EXPECTED_ERRORS:
        app.add_exception_handler(error_class, _handle_error)
    names = [*names, *(get_setting("OUTLAST_SERVER_NAMES") or "").replace(",", " ").split()]
    app.state.authenticator = Authenticator(app.state.token, app.state.tickets, authenticate)
    hosts = None if authenticate and not names else names
    app.add_middleware(
        AuthMiddleware, authenticator=app.state.authenticator, hosts=hosts, origins=origins
    )
    if origins:
        # As the outer middleware, it lets a page read a 401, and a preflight needs no token.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            allow_credentials=ANY_ORIGIN not in origins,
            expose_headers=["Outlast-Run", "X-Should-Retry"],
        )
    return app


async def _handle_error(request: Request, error: Exception) -> Response:
    return build_error_response(error, get_caller(request.scope))
