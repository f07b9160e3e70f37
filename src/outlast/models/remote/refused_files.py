"""Find the files that a provider rejects: a note replaces an image, and its text a PDF.

Errors seldom identify the file. A rejected request is not billed, so candidates are omitted in
turn until a request succeeds. Files are identified by a digest of their data.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import batched
from math import ceil

from msgspec.structs import replace

from outlast.core.errors import ModelError
from outlast.core.files import File
from outlast.core.messages import CallResult, ModelTurn, Reply, Request, ResultsTurn, Turn, UserTurn
from outlast.models.files import format_pdf_text, list_files
from outlast.models.remote.errors import IncompleteReplyError, UnknownModelError

_NOTE = "\n[An image was omitted, because this model does not accept it.]"
_MAX_GROUPS = 16
_MAX_UNCHANGED_RETRIES = 2

_IMAGE_ERROR = (
    r"image|\bvision|multi.?modal|(media|mime).?type|inline.?data"
    r"|content.{0,20}must be a string|contains an invalid argument"
)
_TEXT_ONLY_ERROR = (
    r"(not|n't) support (image( input)?s?|vision|multi.?modal)(?![/\w])|support image input"
    r"|image\w* (inputs? )?(is|are) (not|only) supported|not a multi.?modal|variant .?image_url"
)
_IMAGE_PROPERTY = r"format|animated|\b(gif|webp|png|jpe?g)\b|size|dimension|pixel|larger"
_IMAGE_COUNT_ERROR = (
    r"too (many|much) (image|media)|many-image|(number|count) of (input )?images"
    r"|(at most|up to|maximum of|more than|only( supports)?) (\d+|one) image"
)
_PDF_ERROR = r"pdf|\bdocument(_url)?\b|\bfiles?\b|input_file|file_data|\bpages\b"
_BODY_SIZE_ERROR = r"payload size|(request|entity|payload) too large"


class FileFilter:
    """The files of one request, and which of them are omitted."""

    def __init__(self, request: Request, spec: str, is_text_only: bool) -> None:
        self.is_text_only = is_text_only
        self.reason = "it does not support images"
        """The provider's first message about the files."""
        self._request = request
        self._spec = spec
        self._unchanged_retry_count = 0
        self._recorded = self._omitted = request.omitted_images.get(spec, frozenset())
        self._converted: frozenset[str] = frozenset()
        """The PDFs that are sent as text for the rest of this request."""
        self._candidates: Iterator[Sequence[str]] | None = None
        if is_text_only and not self._has_required_images():
            self._omitted = self._recorded.union(_index_files(request.turns))

    def record_omissions(self, reply: Reply) -> Reply:
        """Return `reply` with the digests that are omitted now and that the run does not have."""
        if self._omitted <= self._recorded:
            return reply
        digests = sorted(self._omitted - self._recorded)
        files = _index_files(self._request.turns)
        return replace(
            reply,
            omitted_images=[digest for digest in digests if not files[digest].is_pdf],
            converted_pdfs=[digest for digest in digests if files[digest].is_pdf],
        )

    def format_warnings(self, reply: Reply) -> Iterator[str]:
        for digests, action, noun in (
            (reply.omitted_images, "answered without", "image"),
            (reply.converted_pdfs, "got only the text of", "PDF"),
        ):
            if digests:
                subject = f"1 {noun}" if len(digests) == 1 else f"{len(digests)} {noun}s"
                yield f"{action} {subject}, which it does not accept: {self.reason.rstrip('.')}."

    def filter_request(self, request: Request) -> Request:
        if not self._omitted:
            return request
        return replace(request, turns=[_filter_turn(t, self._omitted) for t in request.turns])

    def should_retry_unchanged(self, error: ModelError) -> bool:
        """Return True if `error` may be transient, so it must recur before an image is omitted."""
        mentions_files = self._mentions_images(error) or self._mentions_pdfs(error)
        is_explicit = error.status != 500 and mentions_files
        if is_explicit or not self._may_be_file_error(error) or self._has_required_images():
            return False
        if _index_files(self._request.turns).keys() <= self._omitted:
            return False
        self._unchanged_retry_count += 1
        return self._unchanged_retry_count <= _MAX_UNCHANGED_RETRIES

    def omit_next_candidate(self, error: ModelError, body_size: int) -> bool:
        """Omit other files after `error`. Return False if that cannot fix it."""
        if self._convert_pdfs(error, body_size):
            return True
        if self._has_required_images():
            return False
        excluded = self._recorded | self._converted
        all_files = _index_files(self._request.turns)
        files = {key: file for key, file in all_files.items() if key not in excluded}
        remaining = {key: file for key, file in files.items() if key not in self._omitted}
        message = str(error).lower()
        if _is_body_size_error(error, remaining, body_size):
            largest = max(remaining, key=lambda key: len(remaining[key].data))
            is_dominant = len(remaining[largest].data) > body_size // 3
            omitted = self._omitted.union([largest] if is_dominant else _get_older_half(remaining))
        elif not (remaining or self._candidates) or not self._may_be_file_error(error):
            return False
        elif remaining and re.search(_IMAGE_COUNT_ERROR, message):
            omitted = self._omitted.union(_get_older_half(remaining))
        elif re.search(_TEXT_ONLY_ERROR, message) and not re.search(_IMAGE_PROPERTY, message):
            self.is_text_only, omitted = True, excluded.union(files)
        else:
            self._candidates = self._candidates or _generate_candidates(self._request.turns, files)
            if (candidate := next(self._candidates, None)) is None:
                self._omitted = excluded  # No file is the cause, so retries include them.
                return False
            omitted = excluded.union(candidate)
        if omitted == self._omitted:
            return False
        if self._omitted == self._recorded:
            self.reason = str(error)
        self._omitted = omitted
        return True

    def _convert_pdfs(self, error: ModelError, body_size: int) -> bool:
        """Send every PDF as text if they may be the cause of `error`. That loses the least."""
        pdfs = {
            digest: file
            for digest, file in _index_files(self._request.turns).items()
            if file.is_pdf and digest not in self._omitted
        }
        if not pdfs or self._candidates:
            return False
        if error.kind == "overflow" and not self._mentions_pdfs(error):
            # A provider counts an image of each page too, so the text may still fit.
            may_be_cause = _is_most_of_body(pdfs, body_size)
        else:
            has_images = any(file.is_image for file in _index_files(self._request.turns).values())
            blames_image = has_images and self._mentions_images(error)
            may_be_cause = (
                self._mentions_pdfs(error)
                or _is_body_size_error(error, pdfs, body_size)
                or (self._may_be_file_error(error) and not blames_image)
            )
        if may_be_cause:
            self.reason = str(error)
            self._converted = frozenset(pdfs)
            self._omitted |= self._converted
        return may_be_cause

    def _mentions_pdfs(self, error: ModelError) -> bool:
        has_pdfs = any(file.is_pdf for file in _index_files(self._request.turns).values())
        return has_pdfs and bool(re.search(_PDF_ERROR, str(error).lower()))

    def _mentions_images(self, error: ModelError) -> bool:
        # A model name such as "llama3.2-vision" says nothing about the cause.
        model_name = self._spec.partition("/")[2].lower()
        name_pattern = rf"(?<![\w-]){re.escape(model_name)}(?![\w-])"
        return bool(re.search(_IMAGE_ERROR, re.sub(name_pattern, "", str(error).lower())))

    def _may_be_file_error(self, error: ModelError) -> bool:
        if isinstance(error, UnknownModelError | IncompleteReplyError):
            return False
        if error.kind == "invalid" and error.status in (400, 415, 422):
            return True  # Gateways replace the provider's message with a generic one.
        # llama.cpp and Ollama reject an image with status 500.
        is_rejection = error.kind in ("invalid", "overflow") or error.status == 500
        return is_rejection and self._mentions_images(error)

    def _has_required_images(self) -> bool:
        request = self._request
        return request.requires_latest_images and any(
            isinstance(turn, UserTurn) and any(file.is_image for file in turn.images)
            for turn in request.turns[-1:]
        )


def _is_body_size_error(error: ModelError, files: dict[str, File], body_size: int) -> bool:
    """Return True if the body exceeds a limit in bytes, and `files` are most of it."""
    message = str(error).lower()
    is_too_large = error.status == 413 or re.search(_BODY_SIZE_ERROR, message)
    return bool(is_too_large) and "token" not in message and _is_most_of_body(files, body_size)


def _is_most_of_body(files: dict[str, File], body_size: int) -> bool:
    return sum(len(file.data) for file in files.values()) * 4 // 3 > body_size // 2


def _get_older_half(files: dict[str, File]) -> list[str]:
    return list(files)[: ceil(len(files) / 2)]


def _generate_candidates(turns: Sequence[Turn], files: dict[str, File]) -> Iterator[Sequence[str]]:
    """Yield sets of digests to omit, smallest first. Files accepted earlier are tried last."""
    reply_index = max((i for i, turn in enumerate(turns) if isinstance(turn, ModelTurn)), default=0)
    answered = _index_files(turns[:reply_index])
    new_digests = [digest for digest in files if digest not in answered]
    old_digests = [digest for digest in files if digest in answered]
    for digests in filter(None, (new_digests, old_digests)):
        yield from batched(reversed(digests), ceil(len(digests) / _MAX_GROUPS), strict=False)
        if len(digests) > 1:
            yield digests
    if new_digests and old_digests:
        yield list(files)


def _index_files(turns: Sequence[Turn]) -> dict[str, File]:
    """Map digests to files, oldest first."""
    return {digest: file for turn in turns for digest, file in _get_turn_files(turn).items()}


def _get_turn_files(turn: Turn) -> dict[str, File]:
    files: dict[str, File] | None = turn.rendered.get("files")
    if files is None:
        files = turn.rendered["files"] = {_hash_file(file): file for file in list_files(turn)}
    return files


def _hash_file(file: File) -> str:
    digest = sha256(file.media_type.encode())
    digest.update(file.data)
    return digest.hexdigest()[:32]


def _filter_turn(turn: Turn, omitted: frozenset[str]) -> Turn:
    """Return `turn` without the `omitted` files. The copy is cached, and so is its encoding."""
    if isinstance(turn, ModelTurn) or not (digests := omitted & _get_turn_files(turn).keys()):
        return turn
    key = frozenset(digests)
    cached: tuple[frozenset[str], Turn] | None = turn.rendered.get("filtered")
    if cached is None or cached[0] != key:
        if isinstance(turn, ResultsTurn):
            cached = key, ResultsTurn([_filter_message(result, key) for result in turn.results])
        else:
            cached = key, replace(_filter_message(turn, key), rendered={})
        turn.rendered["filtered"] = cached
    return cached[1]


def _filter_message[T: (UserTurn, CallResult)](message: T, omitted: frozenset[str]) -> T:
    texts = [message.text]
    retained_files = []
    for file in message.images:
        if _hash_file(file) not in omitted:
            retained_files.append(file)
        else:
            texts.append(format_pdf_text(file) if file.is_pdf else _NOTE)
    return replace(message, text="".join(texts), images=retained_files)
