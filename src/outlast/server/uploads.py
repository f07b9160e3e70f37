"""A message's uploads: they go to the model, to the workspace, or to both."""

import base64
import ntpath
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path, PureWindowsPath
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from outlast.core.attachments import ATTACHMENTS_DIRECTORY, append_attachment_names
from outlast.core.errors import UsageError
from outlast.core.events import Attachments, CallApproved, MessageSent, RunStarted
from outlast.core.files import File
from outlast.core.messages import generate_id
from outlast.core.run_state import RunState
from outlast.models.files import prepare_files, read_pdf_file
from outlast.runtime.loader import LoadedAgent
from outlast.runtime.messaging import find_message_seq, read_input
from outlast.server.service import Service
from outlast.system.files import write_atomically
from outlast.system.threads import run_in_thread
from outlast.tools.workspaces.record import get_workspace_record
from outlast.tools.workspaces.toolset import Workspace

MAX_INLINE_BYTES = 500_000

_MAX_PDF_PAGES = 50
_MAX_PDF_LENGTH = 50_000
# With an extension and a counter, a name stays below the common limit of 255 bytes.
_MAX_STEM_BYTES = 200
_EXTENSION = re.compile(r"(\.tar)?\.[A-Za-z0-9_-]{1,16}$")


def _decode_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise ValueError("data must be a base64 string")
    return base64.b64decode("".join(text.split()), validate=True)


class Upload(BaseModel):
    name: str = Field("file", max_length=1000)
    data: Annotated[bytes, BeforeValidator(_decode_base64)] = Field(description="In base64.")

    def to_file(self) -> File:
        file = File(self.data)
        return file if file.is_image else File(self.data, name=self.safe_name)

    @property
    def safe_name(self) -> str:
        """The name in NFC, without a directory, a leading dot or shell metacharacters."""
        name = unicodedata.normalize("NFC", PureWindowsPath(self.name).name)
        name = "".join(
            "".join(characters) if is_safe else "_"
            for is_safe, characters in groupby(name, _is_safe_character)
        )
        name = name.lstrip(".").rstrip("._-")
        match = _EXTENSION.search(name)
        extension = match[0] if match else ""
        stem = name.removesuffix(extension).lstrip("._-").encode()[:_MAX_STEM_BYTES]
        name = (stem.decode(errors="ignore") or "file") + extension
        return f"file-{name}" if ntpath.isreserved(name) else name


def _is_safe_character(character: str) -> bool:
    if character.isascii():
        return character.isalnum() or character in "._-"
    # Marks and joiners are part of words in many scripts, and of emoji.
    return unicodedata.category(character)[0] in "LMNS" or character in "\u200c\u200d"


async def process_uploads(
    service: Service,
    run_id: str,
    loaded_agent: LoadedAgent | None,
    text: str,
    uploads: Sequence[Upload],
    message_id: str | None = None,
    is_first_message: bool = False,
) -> tuple[str, list[File], Attachments | None]:
    """Store `uploads`, and return the model's text, its images and PDFs, and their record."""
    tools = loaded_agent.agent.all_tools if loaded_agent else ()
    workspaces = [tool for tool in tools if isinstance(tool, Workspace)]
    if not (uploads and workspaces):
        return await _prepare_without_workspace(text, uploads)
    directories = [service.journal.get_run_directory(run_id) / ATTACHMENTS_DIRECTORY]
    directories += [workspace.root for workspace in workspaces if workspace.root]
    stored_names = None
    if await service.runtime.has_run(run_id):
        state = await service.runtime.load_state(run_id)
        record = get_workspace_record(state.notes)
        directories += [record.root] if record else []
        stored_names = await _find_stored_names(service, state, message_id, is_first_message)
    service.journal.files_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if stored_names is None:
        names = [await run_in_thread(_store_upload, upload, directories) for upload in uploads]
    else:
        names = await run_in_thread(_match_stored_names, uploads, stored_names, directories[0])
    text, attachments = append_attachment_names(text, names)
    return text, await _select_model_files(uploads), attachments


def _store_upload(upload: Upload, directories: list[Path]) -> str:
    """Write `upload` to the first directory, under a name unused in all `directories`.

    Return that name. The workspace copies the file from there.
    """
    name = next(
        candidate
        for candidate in _generate_names(upload)
        if not any(os.path.lexists(directory / candidate) for directory in directories)
    )
    directories[0].mkdir(parents=True, exist_ok=True)
    with write_atomically(directories[0] / name, f".partial-{generate_id()}") as file:
        file.write(upload.data)
    return name


async def _find_stored_names(
    service: Service, state: RunState, message_id: str | None, is_first_message: bool
) -> list[str] | None:
    """Return the attachments of the message that this one repeats, or None if it is new."""
    seq = int(is_first_message) if message_id is None else find_message_seq(state, message_id)
    if not seq:
        return None
    event = await read_input(service.journal, state.id, seq)
    assert isinstance(event, RunStarted | MessageSent | CallApproved)
    return event.attachments.names if event.attachments else []


def _match_stored_names(
    uploads: Sequence[Upload], stored_names: list[str], directory: Path
) -> list[str]:
    """Return the stored name of each upload, or "?" for one that makes the message differ."""
    names = ["?"] * len(uploads)
    for index, (upload, name) in enumerate(zip(uploads, stored_names, strict=False)):
        if (directory / name).is_file() and (directory / name).read_bytes() == upload.data:
            names[index] = name
    return names


def _generate_names(upload: Upload) -> Iterator[str]:
    preferred_name = Path(upload.safe_name)
    yield preferred_name.name
    for number in count(2):
        yield f"{preferred_name.stem}-{number}{preferred_name.suffix}"


async def _prepare_without_workspace(
    text: str, uploads: Sequence[Upload]
) -> tuple[str, list[File], Attachments | None]:
    files = [upload.to_file() for upload in uploads]
    try:
        for file in files:
            if not file.media_type and len(file.data) > MAX_INLINE_BYTES:
                raise UsageError(
                    f"{file.label} is not a PDF, an image or text of up to "
                    f"{MAX_INLINE_BYTES // 1000} kB."
                )
        prepared = await prepare_files(text, files)
    except UsageError as error:
        raise UsageError(f"{error} This agent has no workspace for other files.") from None
    names = prepared.quoted_names
    attachments = Attachments(names, text, is_inline=True) if names else None
    return prepared.text, prepared.files, attachments


async def _select_model_files(uploads: Sequence[Upload]) -> list[File]:
    """Return the images and the short PDFs. The agent reads other files in its workspace."""
    files = []
    for file in map(Upload.to_file, uploads):
        if file.is_image:
            files.append(file)
        elif file.is_pdf:
            with suppress(UsageError):  # An encrypted PDF goes only to the workspace.
                pdf = await read_pdf_file(file)
                if 0 < pdf.page_count <= _MAX_PDF_PAGES and len(pdf.text or "") <= _MAX_PDF_LENGTH:
                    files.append(pdf)
    return files
