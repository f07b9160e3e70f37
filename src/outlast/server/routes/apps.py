"""Routes for trying what a run has built: its servers, and previews of its pages."""

import mimetypes
from typing import Annotated
from urllib.parse import unquote

import msgspec
from fastapi import APIRouter, Request, Response
from pydantic import AfterValidator, BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from outlast.server.access import allow_users
from outlast.server.openapi import document_response
from outlast.server.previews import PreviewGrants, rewrite_root_relative_urls
from outlast.server.schemas import MsgspecResponse
from outlast.server.service import RunId, Service, ServiceDependency
from outlast.server.workspace_files import get_workspace_root, open_file_stream
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.servers import list_app_ports, stop_servers

router = APIRouter(tags=["Files"])

_MAX_REWRITTEN_BYTES = 5_000_000


class App(msgspec.Struct):
    ports: list[int]
    """In ascending order. Only the commands that this server process has executed count."""


@router.get("/api/runs/{id:path}/app", name="app", responses=document_response(App))
@allow_users
async def get_app(service: ServiceDependency, id: RunId) -> MsgspecResponse:
    """The ports on which the commands of the run and its sub-agents listen now."""
    await service.get_run(id)
    return MsgspecResponse(App(await list_app_ports(id, service.journal.private_paths)))


@router.post("/api/runs/{id:path}/stop_app", name="stop_app", responses=document_response(App))
@allow_users
async def stop_app(service: ServiceDependency, id: RunId) -> MsgspecResponse:
    """Kill the commands that listen on a port, and return those ports. A working run continues."""
    run = await service.get_run(id)
    if ports := await list_app_ports(id, service.journal.private_paths):
        await stop_servers(id, service.journal.private_paths)
        addresses = ", ".join(f"localhost:{port}" for port in ports)
        await run.add_system_message(f"The user stopped the app at {addresses}.")
    return MsgspecResponse(App(ports))


class PreviewRequest(BaseModel):
    base_url: str | None = Field(
        None,
        pattern=r"^https?://[!-~]+/$",
        max_length=2000,
        description="This app's URL in the browser. The default is derived from the request.",
    )


class Preview(msgspec.Struct):
    url: str
    """Append a file's path, and load that in a frame. It needs no token."""


@router.post("/api/runs/{id:path}/preview", name="preview", responses=document_response(Preview))
@allow_users
async def create_preview(
    service: ServiceDependency, id: RunId, request: Request, options: PreviewRequest | None = None
) -> MsgspecResponse:
    """A URL that serves the workspace's files as a site for 5 minutes. A repeat renews it."""
    root = await get_workspace_root(service, id)
    if not root:
        raise HTTPException(404, "This run has no files.")
    default_url = request.url.replace(path=f"{request.scope.get('root_path', '')}/", query="")
    base_url = (options and options.base_url) or str(default_url)
    grants: PreviewGrants = request.app.state.preview_grants
    return MsgspecResponse(Preview(grants.issue_grant(id, root, service.caller, base_url).url))


@router.get("/preview/{key}/{path:path}", include_in_schema=False)
@allow_users
async def get_preview_file(
    request: Request, key: str, path: Annotated[str, AfterValidator(unquote)]
) -> Response:
    """AuthMiddleware requires no token here, since `key` is the credential."""
    grants: PreviewGrants = request.app.state.preview_grants
    grant = grants.find_grant(key)
    # In a tab of its own, a page could navigate to another site, and send it the files or the key.
    if not grant or request.headers.get("sec-fetch-dest") == "document":
        raise HTTPException(404, "This preview is not available. Open it from the chat's files.")
    service: Service = request.app.state.service.for_caller(grant.caller)
    name = f"{path}index.html" if path.rpartition("/")[2] == "" else path
    headers = grant.build_headers()
    # The run may have been deleted, and its id reused.
    is_current = await get_workspace_root(service, grant.run_id) == grant.root
    chunks = await open_file_stream(grant.root, name) if is_current else None
    if not chunks:
        return Response("The workspace has no such file.", 404, headers, "text/plain")
    media_type = mimetypes.guess_file_type(name)[0] or "application/octet-stream"
    if (
        media_type in ("text/html", "text/css")
        and (grant.root / name).stat().st_size <= _MAX_REWRITTEN_BYTES
    ):
        content = await run_in_thread(
            lambda: rewrite_root_relative_urls(b"".join(chunks), grant.root, name)
        )
        return Response(content, 200, headers, media_type)
    return StreamingResponse(chunks, 200, headers, media_type)
