"""The HTTP requests for one reply: retries, corrections after a rejection, and continuations."""

import asyncio
import logging
import math
import re
import time
from dataclasses import dataclass, field

from msgspec.structs import replace

from outlast.core.errors import ModelError
from outlast.core.events import Notice, RequestEncoding, Retrying, TextDelta
from outlast.core.messages import Reply, Request, Usage
from outlast.core.model import EmitCallback, attempt_observer
from outlast.models.formats.request_encoder import (
    RequestEncoder,
    compute_text_size,
    is_stale_signature_error,
)
from outlast.models.formats.response_parser import ResponseParser
from outlast.models.providers import FormatName
from outlast.models.remote import pricing, transport
from outlast.models.remote.endpoint import Endpoint
from outlast.models.remote.error_messages import format_error
from outlast.models.remote.errors import StalledError, is_responses_required
from outlast.models.remote.rate_control import Permit
from outlast.models.remote.refused_files import FileFilter
from outlast.models.remote.request_queue import RequestLimits, RequestQueue, get_request_queue
from outlast.models.remote.retry import RetryState, compute_retry_limit
from outlast.net.urls import is_credential

log = logging.getLogger(__name__)

_TIMEOUT_BEFORE_OUTPUT_SECONDS = 900.0  # A provider may be silent during reasoning.
_TIMEOUT_AFTER_OUTPUT_SECONDS = 300.0
_QUEUE_NOTICE_DELAY_SECONDS = 1.0
_MAX_CONTINUATIONS = 20
_MIN_OUTPUT_TOKENS = 512
_MIN_AFFORDABLE_TOKENS = 4_096  # Below this, a billing error is more useful than a truncated reply.
_OUTPUT_LIMIT_FIELD = r"max_\w*tokens"
_OUTPUT_LIMIT_PHRASE = r"max(imum)? ?(number of )?((output|completion) ?)?tokens|output token limit"
_MAX_BYTES_PER_TOKEN = 8
_INPUT_DROPPED = (
    "the provider counted far fewer tokens than were sent, so it may be dropping input. "
    "Increase its context window, or set context_window= to its real size."
)


@dataclass(slots=True)
class ModelSession:
    """One model at one endpoint in one format, with the limits learned from its errors."""

    endpoint: Endpoint
    format: FormatName
    encoder: RequestEncoder
    output_token_limit: int | None = None
    """An output limit that the provider accepted after it rejected a higher one."""
    is_text_only: bool = False
    _warnings: set[str] = field(default_factory=set)
    queue: RequestQueue = field(init=False)
    limits: RequestLimits = field(init=False)
    initial_quirks: frozenset[str] = field(init=False)

    def __post_init__(self) -> None:
        options = self.encoder.options
        self.initial_quirks = self.encoder.quirks
        # Providers set their limits for each model and account.
        headers = self.endpoint.headers.items()
        credentials = frozenset(value for name, value in headers if is_credential(name, value))
        self.queue = get_request_queue((self.endpoint.address, options.name, hash(credentials)))
        self.limits = RequestLimits(
            options.max_concurrency,
            options.requests_per_minute,
            compute_retry_limit(options.retries),
        )

    def warn_once(self, text: str, emit: EmitCallback | None) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _report_warning(f"{self.encoder.options.spec}: {text}", emit)


class Exchange:
    def __init__(self, session: ModelSession, request: Request, emit: EmitCallback | None) -> None:
        encoder, options = session.encoder, session.encoder.options
        self._session = session
        self._encoder = encoder
        self._options = options
        self._request = request
        self._emit = emit
        self._retries = RetryState(options.retries)
        self._observer = attempt_observer.get()
        self._first_permit: Permit | None = None
        self._files = FileFilter(request, options.spec, session.is_text_only)
        self._stream = (
            bool(emit or encoder.needs_stream()) if options.stream is None else options.stream
        )
        self._max_output_tokens = session.output_token_limit or encoder.get_max_output_tokens()
        self._is_output_limit_rejected = False
        self._discards_opaque = False
        self._paused: tuple[ResponseParser, Reply] | None = None
        """The reply so far, while the provider has paused it."""

    @property
    def failure_count(self) -> int:
        return self._retries.failure_count

    async def run(self) -> Reply:
        """Return the complete reply, or raise the last attempt's `ModelError`."""
        session = self._session
        quirks = self._encoder.quirks
        try:
            reply = await self._request_complete_reply()
        except ModelError:
            self._encoder.set_quirks(quirks)  # Discard quirks that did not fix the error.
            raise
        session.is_text_only |= self._files.is_text_only
        if self._is_output_limit_rejected:
            session.output_token_limit = self._max_output_tokens
        reply = self._files.record_omissions(reply)
        for warning in self._files.format_warnings(reply):
            _report_warning(f"{self._options.spec} {warning}", self._emit)
        instruction = self._encoder.get_added_instruction(self._request)
        if instruction or self._discards_opaque:
            return replace(reply, instruction=instruction, discards_opaque=self._discards_opaque)
        return reply

    async def _request_complete_reply(self) -> Reply:
        total_usage: Usage | None = None
        for continuation_count in range(_MAX_CONTINUATIONS + 1):
            parser, reply = await self._send_with_retries()
            usage = await self._add_cost(reply.usage)  # Each request has its own price tier.
            total_usage = total_usage + usage if total_usage else usage
            if parser.continuation is None:
                break
            self._paused = parser, reply
            if continuation_count == _MAX_CONTINUATIONS:
                parser.truncate_paused_reply()
                reply = transport.build_reply(parser, self._request)
        assert total_usage
        context_tokens = parser.get_context_tokens(reply.usage)
        if context_tokens == total_usage.input_tokens:
            context_tokens = 0
        return replace(reply, usage=total_usage, context_tokens=context_tokens)

    async def _add_cost(self, usage: Usage) -> Usage:
        if usage.cost is not None:
            return usage
        cost = await pricing.compute_cost(self._session.endpoint, self._options.name, usage)
        return replace(usage, cost=cost)

    async def _send_with_retries(self) -> tuple[ResponseParser, Reply]:
        while True:
            request = self._files.filter_request(self._request)
            body = self._build_body(request)
            if self._observer and not self._paused:
                self._observer.encoding = self._describe_encoding(body)
            permit = await self._acquire_permit()
            try:
                return await self._send_with_permit(request, body, permit)
            except ModelError as error:
                delay = self._prepare_retry(error, body)
                if delay is None:
                    raise
                if isinstance(error, StalledError) and self._options.stream is None:
                    self._stream = True  # Only a stream shows the progress of a slow reply.
                reason = format_error(error, self._session.endpoint, self._options.spec)
            log.info("Retrying in %.1f s: %s", delay, reason)
            if self._emit:
                self._emit(Retrying(reason, max(self.failure_count, 1), delay))
            if self._observer:
                await self._observer.record_retry(reason, delay)
            # Listeners discard their text on `Retrying`.
            if self._emit and self._paused and (text := self._paused[1].text):
                self._emit(TextDelta(text))
            await asyncio.sleep(delay)

    def _describe_encoding(self, body: bytes) -> RequestEncoding:
        session, encoder = self._session, self._encoder
        is_limit_lowered = self._max_output_tokens != encoder.get_max_output_tokens()
        return RequestEncoding(
            session.format,
            self._stream,
            len(body),
            tuple(sorted(encoder.quirks - session.initial_quirks)),
            self._max_output_tokens if is_limit_lowered else None,
            encoder.get_requested_context_window(),
            self._request.protocol,
        )

    async def _acquire_permit(self) -> Permit:
        start_time = time.monotonic()
        session, timer = self._session, None
        if self._emit and not self._first_permit:  # `Retrying` reports the later waits
            notice = Notice(f"Waiting for the rate limit of {self._options.spec}.", kind="queued")
            loop = asyncio.get_running_loop()
            timer = loop.call_later(_QUEUE_NOTICE_DELAY_SECONDS, self._emit, notice)
        try:
            permit = await session.queue.acquire_permit(session.limits, self._first_permit)
        finally:
            if timer:
                timer.cancel()
        self._first_permit = self._first_permit or permit
        self._retries.exclude_time(permit.send_time - start_time)
        return permit

    async def _send_with_permit(
        self, request: Request, body: bytes, permit: Permit
    ) -> tuple[ResponseParser, Reply]:
        refusal = None
        try:
            return await self._send(request, body)
        except ModelError as error:
            refusal = error if error.kind == "rate_limit" else None
            raise
        finally:
            self._session.queue.release_permit(permit, refusal)
            if permit.was_provider_busy:
                self._retries.add_retry()

    def _build_body(self, request: Request) -> bytes:
        body = self._encoder.encode_body(request, self._stream, self._max_output_tokens)
        if not self._paused:
            return body
        parser, reply = self._paused
        return self._encoder.build_continuation(body, reply, parser.continuation or {})

    async def _send(self, request: Request, body: bytes) -> tuple[ResponseParser, Reply]:
        session = self._session
        timeout = self._options.timeout
        before_output = timeout or _TIMEOUT_BEFORE_OUTPUT_SECONDS
        after_output = timeout or (_TIMEOUT_AFTER_OUTPUT_SECONDS if self._stream else before_output)
        timeouts = transport.ReadTimeouts(before_output, after_output)
        path = self._encoder.get_path(self._stream)
        parser = self._encoder.create_parser(self._emit)
        if self._paused:
            parser.preceding_text = self._paused[1].text
        await transport.post_request(session.endpoint, path, body, request.run_id, parser, timeouts)
        if self._paused:
            parser.prepend_content(self._paused[0])
        reply = transport.build_reply(parser, request)
        if parser.warning:
            session.warn_once(parser.warning, self._emit)
        is_comparable = session.format != "ollama" and not self._paused
        if is_comparable and _is_input_dropped(request, len(body), reply.usage):
            session.warn_once(_INPUT_DROPPED, self._emit)
        return parser, reply

    def _prepare_retry(self, error: ModelError, body: bytes) -> float | None:
        """Correct the request if possible. Return the retry delay, or None to raise `error`."""
        if self._session.format == "chat" and is_responses_required(error):
            return None
        is_rejection = error.kind in ("invalid", "overflow") or error.status == 500
        if is_rejection:
            self._encoder.update_quirks_from_error(error)
            self._lower_output_limit(error)
            if is_stale_signature_error(error):
                self._encoder.discard_signatures(self._request.turns)
                self._discards_opaque = True
        elif error.kind == "billing":
            self._limit_output_to_credit(error)
        if self._build_body(self._files.filter_request(self._request)) != body:
            return 0.0
        if self._files.should_retry_unchanged(error):
            return self._retries.compute_delay(error) or 0.0
        if is_rejection and self._files.omit_next_candidate(error, len(body)):
            return 0.0
        return self._retries.compute_delay(error)

    def _lower_output_limit(self, error: ModelError) -> None:
        """Halve the output limit if `error` quotes it, or names the field of the default limit."""
        if not (limit := self._max_output_tokens):
            return
        message = str(error)
        is_default = not self._options.max_output_tokens
        names_field = bool(re.search(_OUTPUT_LIMIT_FIELD, message))
        if is_default and re.search(_OUTPUT_LIMIT_PHRASE, message, re.IGNORECASE):
            names_field = True
        if re.search(rf"\b{limit}\b", message):
            is_cause = names_field or error.kind == "overflow"
        else:
            is_cause = names_field and is_default and error.kind == "invalid"
        if is_cause:
            self._max_output_tokens = min(limit, max(limit // 2, _MIN_OUTPUT_TOKENS))
            self._is_output_limit_rejected = error.kind == "invalid"

    def _limit_output_to_credit(self, error: ModelError) -> None:
        """Lower the default output limit to the token count that `error` says the credit covers."""
        match = re.search(r"can only afford (\d{1,9})\b", str(error))
        if not match or self._options.max_output_tokens:
            return
        affordable_tokens = int(match[1])
        if _MIN_AFFORDABLE_TOKENS <= affordable_tokens < (self._max_output_tokens or math.inf):
            self._max_output_tokens = affordable_tokens
            self._is_output_limit_rejected = False  # The credit changes, so do not reuse the limit.


def _report_warning(text: str, emit: EmitCallback | None) -> None:
    log.warning("%s", text)
    if emit:
        emit(Notice(text))


def _is_input_dropped(request: Request, body_size: int, usage: Usage) -> bool:
    max_size = usage.input_tokens * _MAX_BYTES_PER_TOKEN
    is_suspect = usage.input_tokens >= 1000 and body_size > max_size
    return is_suspect and compute_text_size(request, body_size) > max_size
