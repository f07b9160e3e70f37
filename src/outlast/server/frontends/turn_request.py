"""What a front end's request asks for, in neither protocol's terms. All of it is untrusted."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from outlast.core.errors import UsageError
from outlast.server.uploads import Upload

ClientId = Annotated[str, Field(min_length=1, max_length=1000)]


class ProtocolModel(BaseModel):
    """A JSON object of either protocol. Fields that a later version adds are accepted."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow")


@dataclass(frozen=True, slots=True)
class ClientMessage:
    id: str
    role: Literal["user", "assistant"]
    text: str

    @property
    def key(self) -> str:
        """The start of its `message_id` in the journal. An edit keeps it."""
        return _compute_digest(self.id)


@dataclass(frozen=True, slots=True)
class Decision:
    """A response to the `Wait` that has the id `wait_id`."""

    wait_id: str
    is_approved: bool | None = None
    answer: str | None = None
    reason: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class TurnRequest:
    messages: Sequence[ClientMessage] = ()
    """The conversation's text, up to the user message that asks for a response, if one does."""
    uploads: Sequence[Upload] = ()
    """The files of that message."""
    is_regeneration: bool = False
    regeneration_id: str | None = None
    """A value that distinguishes a retry of this regeneration from another regeneration."""
    decisions: Sequence[Decision] = ()
    continued_ids: Sequence[str] = ()
    """The ids of calls or waits in the model reply after which the response continues."""

    @property
    def content_id(self) -> str:
        """The last message's key, and a digest that an edit changes."""
        message = self.messages[-1]
        files = [blake2b(upload.data).hexdigest() for upload in self.uploads]
        return f"{message.key}:{_compute_digest(message.text, files)}"

    @property
    def message_id(self) -> str:
        """The last message's id in the journal. It starts with `content_id`."""
        if self.is_regeneration and self.regeneration_id:
            return f"{self.content_id}:{_compute_digest(self.regeneration_id)}"
        return self.content_id


def get_message_key(message_id: str) -> str | None:
    """Return the `ClientMessage.key` in `message_id`, or None if no front end sent that message."""
    key, separator, _ = message_id.partition(":")
    return key if separator and len(key) == len(_compute_digest()) else None


def create_upload(url: str, name: object, field_path: str) -> Upload:
    """Return the file in the data URL `url`, which is at `field_path` in the request."""
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise UsageError(
            f"{field_path} must contain the file's data in base64. This server fetches no URL."
        )
    media_subtype = header.partition("/")[2].partition(";")[0]
    extension = "txt" if media_subtype == "plain" else media_subtype
    return Upload.model_validate({"name": name or f"file.{extension}", "data": data})


def _compute_digest(*parts: object) -> str:
    return blake2b(ascii(parts).encode(), digest_size=12).hexdigest()
