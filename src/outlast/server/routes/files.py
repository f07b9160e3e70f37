"""Routes for a run's files.

A model controls these files, so symlinks are never followed and no file is served as a page here.
"""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from fastapi import APIRouter, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import StreamingResponse

from outlast.core.errors import UsageError
from outlast.core.events import RunForked
from outlast.core.text import sanitize_for_storage, truncate_to_line
from outlast.server.access import allow_users
from outlast.server.caller import require_permission
from outlast.server.openapi import document_content, document_response
from outlast.server.schemas import MsgspecResponse
from outlast.server.service import RunId, ServiceDependency
from outlast.server.workspace_files import (
    OmittedPath,
    create_zip,
    get_own_workspace,
    get_workspace_root,
    open_file_stream,
    read_chunks,
    scan_workspace,
)
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces import undo as workspace_undo
from outlast.tools.workspaces.shell.logs import LOGS_DIRECTORY, get_log_name

router = APIRouter(prefix="/api/runs/{id:path}", tags=["Files"])

MAX_LISTED_FILES = 5000

_DOWNLOAD_HEADERS = {"Content-Disposition": "attachment", "Content-Security-Policy": "sandbox"}
_FILE_RESPONSE = document_content("application/octet-stream", "The file's bytes.")


class WorkspaceFile(msgspec.Struct):
    path: str
    size: int
    modified: float


class FileListing(msgspec.Struct, kw_only=True):
    folder: str | None = None
    """The workspace's path on the server."""
    is_missing: bool = False
    """Whether that directory was moved or deleted, or is on another machine."""
    files: list[WorkspaceFile] = []
    more: bool = False
    """Whether the list is truncated."""
    omitted: list[OmittedPath] = []
    """What neither this list nor the zip includes."""
    steps: list[workspace_undo.Step] = []
    undone_steps: list[int] = []
    """The numbers of the steps whose changes are currently reverted."""
    can_redo: bool = False


async def _build_file_response(root: Path | None, name: str) -> Response:
    if root and (chunks := await open_file_stream(root, name)):
        return StreamingResponse(chunks, 200, _DOWNLOAD_HEADERS, "application/octet-stream")
    raise HTTPException(404, f"This run has no file '{truncate_to_line(name)}'.")


@router.get("/files", name="files", responses=document_response(FileListing))
@allow_users
async def list_files(service: ServiceDependency, id: RunId) -> MsgspecResponse:
    """The workspace's files, less secrets and caches, and the steps that changed them."""
    record = await get_own_workspace(service, id)
    if not record:
        return MsgspecResponse(FileListing())
    directory = record.path if service.caller.can_inspect else None
    if not record.root.is_dir():
        return MsgspecResponse(FileListing(folder=directory, is_missing=True))
    scan = await run_in_thread(scan_workspace, record.root, MAX_LISTED_FILES)
    history = await workspace_undo.read_change_history(await service.get_run(id))
    files = [
        WorkspaceFile(sanitize_for_storage(path), stat.st_size, stat.st_mtime)
        for path, stat in sorted(scan.files.items())
    ]
    listing = FileListing(
        folder=directory,
        files=files,
        more=scan.is_truncated,
        omitted=scan.omitted[:MAX_LISTED_FILES],
        steps=history.steps,
        undone_steps=history.undone_steps,
        can_redo=history.can_redo,
    )
    return MsgspecResponse(listing)


@router.get("/file", name="file", responses=_FILE_RESPONSE)
@allow_users
async def download_file(service: ServiceDependency, id: RunId, path: str) -> Response:
    """The bytes of one file of the workspace."""
    return await _build_file_response(await get_workspace_root(service, id), path)


@router.get("/screenshot", name="screenshot", responses=_FILE_RESPONSE)
@allow_users
async def download_screenshot(service: ServiceDependency, id: RunId, name: str) -> Response:
    """The picture that a result's `details.screenshot` names."""
    directory = (await service.get_run(id)).folder.resolve()
    return await _build_file_response(
        directory if re.fullmatch(r"[\w-]+\.png", name) else None, name
    )


@router.get("/log", name="log", responses=_FILE_RESPONSE)
@allow_users
async def download_log(service: ServiceDependency, id: RunId, call_id: str) -> Response:
    """The complete output of a command that was cancelled, or whose result omits a part."""
    run = await service.get_run(id)
    # Middleware may have removed some of it from the result.
    require_permission(service.caller.can_inspect, "read a command's log", "can_inspect")
    source_ids = [event.source for event in await run.history() if isinstance(event, RunForked)]
    owners = [await service.get_root_run(id)]
    owners += [await service.get_run(item) for item in source_ids if await service.has_run(item)]
    for owner in owners:
        with suppress(HTTPException):
            directory = owner.folder.resolve() / LOGS_DIRECTORY
            return await _build_file_response(directory, get_log_name(call_id))
    raise HTTPException(404, "This machine has no log of that command.")


@router.get("/zip", name="archive", responses=document_content("application/zip", "A zip."))
@allow_users
async def download_archive(service: ServiceDependency, id: RunId) -> Response:
    """The workspace's files and empty directories. The zip's comment lists what it omits."""
    root = await get_workspace_root(service, id)
    if not root:
        raise HTTPException(404, "This run has no files.")
    chunks = read_chunks(await run_in_thread(create_zip, root))
    return StreamingResponse(chunks, 200, _DOWNLOAD_HEADERS, "application/zip")


class Diff(msgspec.Struct):
    diff: str


@router.get("/diff", name="diff", responses=document_response(Diff))
@allow_users
async def get_diff(
    service: ServiceDependency, id: RunId, step: int | None = None
) -> MsgspecResponse:
    """A unified diff of what the run changed, or of one step."""
    await get_workspace_root(service, id)
    diff = await workspace_undo.diff(await service.get_run(id), step)
    return MsgspecResponse(Diff(sanitize_for_storage(diff)))


class Undo(BaseModel):
    to: int = Field(0, description="The step to go back to. 0 is before the run.")
    step: int | None = Field(None, description="Instead of `to`, the first step to revert.")
    redo: bool = Field(False, description="Revert the latest undo that is still in effect.")
    force: bool = Field(False, description="Overwrite edits made outside the run.")
    confirmed: list[str] = Field([], description="The `paths` of an `unconfirmed` conflict.")


@router.post("/undo", name="undo", responses=document_response(workspace_undo.Undone))
@allow_users
async def undo_changes(
    service: ServiceDependency, id: RunId, request: Undo | None = None
) -> MsgspecResponse:
    """Put the files back as they were after a step.

    A 409 has a `reason` (`last_copy`, `edits` or `unconfirmed`) and the `paths` that it concerns.
    """
    run = await service.get_run(id)
    await get_workspace_root(service, id)
    request = request or Undo.model_validate({})
    if await service.runtime.has_live_driver(id):
        raise UsageError.from_template(
            t"Run {id:run} is running. Wait for it to finish or cancel it, and then undo."
        )
    try:
        if request.redo:
            undone = await workspace_undo.redo(run, force=request.force)
        elif request.step is not None:
            undone = await workspace_undo.undo_step(
                run, request.step, request.force, confirmed=request.confirmed
            )
        else:
            undone = await workspace_undo.undo(
                run, request.to, request.force, confirmed=request.confirmed
            )
    except workspace_undo.ConflictError as error:
        details = {"message": error.description, "reason": error.reason, "paths": error.paths}
        return MsgspecResponse({"error": {"status": 409, **details}}, 409)
    return MsgspecResponse(undone if service.caller.can_inspect else replace(undone, folder=""))
