"""Validation of run ids, messages and metadata, before anything is written."""

from collections.abc import Sequence

from outlast.core.errors import UsageError
from outlast.core.events import Attachments
from outlast.core.files import File
from outlast.core.messages import Json, generate_id
from outlast.core.metadata import Metadata, is_same_metadata, normalize_metadata
from outlast.journal.codec import sanitize_value
from outlast.system import redaction
lazy from outlast.models.files import prepare_files

MAX_ID_LENGTH = 200
MAX_PROMPT_LENGTH = 20_000_000


def validate_run_id(id: str | None) -> str:
    return generate_id() if id is None else validate_id("id", id)


def validate_id(name: str, value: str) -> str:
    """Return `value`, the argument `name`, if the journal can store it unchanged."""
    if not (isinstance(value, str) and 0 < len(value) <= MAX_ID_LENGTH and value.isprintable()):
        raise UsageError(f"{name} must be a str of 1 to {MAX_ID_LENGTH} printable characters.")
    if redaction.redact_secrets(value) != value:
        raise UsageError(f"{name} must not contain a secret. Use a different {name}.")
    return value


def validate_message(text: str, images: Sequence[File]) -> str:
    if not isinstance(text, str) or not (text.strip() or images):
        raise UsageError(
            f"The message is empty or is not a str (got {type(text).__name__}). Pass text that "
            "describes the task."
        )
    if len(text) > MAX_PROMPT_LENGTH:
        raise UsageError(
            f"The message has over {MAX_PROMPT_LENGTH:,} characters (got {len(text):,}). Save it "
            "to a file that a tool can read."
        )
    return text


async def prepare_message(
    text: str,
    images: Sequence[File] = (),
    files: Sequence[File] = (),
    attachments: Attachments | None = None,
) -> tuple[str, Sequence[File], Attachments | None]:
    """Return a message's text, images and PDFs, and attachment record, or raise UsageError."""
    validate_message(text, images or files)
    if not (images or files):
        return text, (), attachments
    prepared = await prepare_files(text, images or (), files or ())
    if prepared.quoted_names and not attachments:
        attachments = Attachments(prepared.quoted_names, text, is_inline=True)
    return validate_message(prepared.text, prepared.files), prepared.files, attachments


def validate_metadata(metadata: Metadata | None) -> Json | None:
    """Return a copy of `metadata`, if the journal can store it unchanged."""
    if metadata is None:
        return None
    normalized = normalize_metadata(metadata)
    for key, value in normalized.items():
        if sanitize_value([key, value]) != [key, value]:
            raise UsageError(
                f"metadata[{sanitize_value(key)!r}] contains a secret, which the journal can't "
                "store. Pass an id instead, and look the secret up in deps_factory."
            )
    return normalized


def validate_same_metadata(run_id: str, stored: Metadata | None, metadata: Metadata | None) -> None:
    """Raise UsageError if `metadata` was passed, and differs from the run's `stored` metadata."""
    # The message has no stored value, since the run may be another user's.
    if metadata is not None and not is_same_metadata(stored or {}, metadata):
        raise UsageError(
            f"Run {run_id} exists and has other metadata, which cannot be changed. "
            "Use a new id, or pass the metadata that the run was started with."
        )
