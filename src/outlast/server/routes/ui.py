"""Routes for the static pages, and the endpoints that only those pages use."""

import asyncio
import mimetypes
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypedDict

from fastapi import APIRouter, Body, Request, Response
from pydantic import BaseModel, Field
from starlette.responses import FileResponse, RedirectResponse
from starlette.staticfiles import StaticFiles

from outlast.core.errors import OutlastError
from outlast.core.events import LiveEvent
from outlast.core.text import sanitize_for_storage
from outlast.core.workflow import WorkflowSpec
from outlast.models import choose_model
from outlast.models.config import EMBEDDED_PROVIDER
from outlast.models.model import is_embedded_spec
from outlast.models.providers import PROVIDERS
from outlast.runtime.loader import ASSISTANT_FACTORY, get_factory_reference
from outlast.runtime.model_selection import to_model_list
from outlast.server.access import allow_users
from outlast.server.errors import build_error_detail
from outlast.server.event_streams import create_sse_response, encode_sse_event
from outlast.server.openapi import document_content, document_response
from outlast.server.schemas import MsgspecResponse
from outlast.server.service import Service, ServiceDependency
from outlast.system.settings import get_setting
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.toolset import Workspace
lazy from outlast.models.embedded.progress import ProgressReporter
lazy from outlast.models.embedded.weights import prepare_model
lazy from outlast.server import rendering

router = APIRouter(tags=["Pages"])

_STATIC_DIRECTORY = Path(__file__).parents[1] / "static"

# The Windows registry may map .js to another type.
mimetypes.add_type("text/javascript", ".js")


class StaticAssets(StaticFiles):
    def __init__(self) -> None:
        super().__init__(directory=_STATIC_DIRECTORY)

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers["Cache-Control"] = "no-cache"
        return response


@router.get("/", include_in_schema=False)
@allow_users
async def get_index_page() -> Response:
    return FileResponse(_STATIC_DIRECTORY / "index.html")


@router.get("/docs", include_in_schema=False)
@allow_users
async def redirect_to_api_reference() -> Response:
    return RedirectResponse("./#/api")


@router.get("/openapi.json", include_in_schema=False)
@allow_users
async def get_openapi_document(request: Request) -> MsgspecResponse:
    """Replaces FastAPI's own route, to which the app's dependencies do not apply."""
    root_path = request.scope.get("root_path")
    servers = {"servers": [{"url": root_path}]} if root_path else {}
    return MsgspecResponse(request.app.openapi() | servers)


@router.post("/api/token", include_in_schema=False)
async def redeem_ticket(request: Request) -> MsgspecResponse:
    """Return the token. This is the only route on which AuthMiddleware accepts a ticket."""
    return MsgspecResponse(request.app.state.token)


class ServedAgent(TypedDict):
    name: str
    description: str
    model: str | None
    """Null if it uses the default model."""
    is_assistant: bool
    is_workflow: bool
    has_workspace: bool


class DefaultModel(TypedDict):
    spec: str
    reason: str
    """Why it is the default."""
    missing: NotRequired[Any]
    """For the embedded model, a description of its download, or false if that is done."""
    error: NotRequired[str]
    """Why no model could be selected."""


class Config(TypedDict):
    agents: list[ServedAgent]
    default: DefaultModel
    models: list[str]
    """The models that are configured or have an API key."""
    token_file: str | None
    """The file that has the token, unless OUTLAST_TOKEN or `create_app` sets it."""


@router.get("/api/config", name="config", responses=document_response(Config))
async def get_config(service: ServiceDependency, request: Request) -> MsgspecResponse:
    """The agents, the default model and why it is that, and other models at hand."""
    default = await _describe_default_model(service)
    agents: list[ServedAgent] = [
        {
            "name": agent.name,
            "description": agent.description,
            "model": next(
                (model.spec for model in service.models or to_model_list(agent.model)), None
            ),
            "is_assistant": get_factory_reference(agent) == ASSISTANT_FACTORY,
            "is_workflow": isinstance(agent, WorkflowSpec),
            "has_workspace": any(isinstance(tool, Workspace) for tool in agent.all_tools),
        }
        for agent in (loaded_agent.agent for loaded_agent in service.agents.values())
    ]
    specs_with_api_key = [
        f"{name}/{provider.default}"
        for name, provider in PROVIDERS.items()
        if provider.default and get_setting(*provider.key_variables)
    ]
    known_specs = [model.spec for model in service.list_known_models()]
    models = [default["spec"], *known_specs, *specs_with_api_key, EMBEDDED_PROVIDER]
    token_file = request.app.state.token_file
    config = Config(
        agents=agents,
        default=default,
        models=[*filter(None, dict.fromkeys(models))],
        token_file=token_file and str(token_file),
    )
    return MsgspecResponse(config)


async def _describe_default_model(service: Service) -> DefaultModel:
    try:
        if service.models:
            spec = service.models[0].spec
            reason = "The server was started with this model."
        else:
            model, reason = await choose_model()
            spec = model.spec
        if not is_embedded_spec(spec):
            return {"spec": spec, "reason": reason}
        from outlast.models.embedded import weights

        name = spec.partition("/")[2]
        is_missing = not await run_in_thread(weights.find_local_model, name)
        return {
            "spec": spec,
            "reason": reason,
            "missing": is_missing and weights.describe_model(name),
        }
    except OutlastError as error:
        return {
            "spec": "",
            "reason": "",
            "error": build_error_detail(error, service.caller).message,
        }


@router.post(
    "/api/download",
    name="download",
    responses=document_content("text/event-stream", "Each `data` has `text`, `done` and `total`."),
)
async def download_model(service: ServiceDependency) -> Response:
    """Fetch the embedded model, where that is the default. Progress comes as server-sent events."""
    default = await _describe_default_model(service)
    progress_queue: asyncio.Queue[LiveEvent | None] = asyncio.Queue()

    async def stream_chunks() -> AsyncGenerator[bytes]:
        if default.get("missing"):
            download = run_in_thread(
                prepare_model,
                default["spec"].partition("/")[2],
                ProgressReporter(progress_queue.put_nowait),
            )
            task = asyncio.create_task(download)
            task.add_done_callback(lambda _: progress_queue.put_nowait(None))
            while event := await progress_queue.get():
                yield encode_sse_event(event)
            await task

    return create_sse_response(stream_chunks(), service.caller)


class Piece(BaseModel):
    text: str
    language: str | None = None
    is_document: bool = Field(False, description="Render relative images, with `data-source`.")


@router.post(
    "/api/render",
    name="render",
    responses=document_content("application/json", "A list of strings: the HTML of each piece."),
)
async def render_html(pieces: Annotated[list[Piece], Body(max_length=500)]) -> MsgspecResponse:
    """Markdown as safe HTML or, given a `language` or a file's name, highlighted code."""

    def render_item(item: Piece) -> str:
        text = sanitize_for_storage(item.text)
        if item.language is None:
            return rendering.render_markdown(text, item.is_document)
        return rendering.render_code(text, item.language)

    return MsgspecResponse(await run_in_thread(lambda: list(map(render_item, pieces))))
