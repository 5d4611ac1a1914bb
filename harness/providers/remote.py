"""A model behind HTTP: one attempt, streamed, with every failure classified and redacted."""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress

import httpcore2
import httpx2
import msgspec

from harness.config import Api
from harness.errors import ConfigError, ProviderError
from harness.events import TextDelta
from harness.messages import Assistant, Usage
from harness.providers import silence
from harness.providers.attempt import Attempt
from harness.providers.auth.keys import Key, configured_headers
from harness.providers.base import Provider, Request, Throttle
from harness.providers.caching import PromptCache
from harness.providers.clouds import serving
from harness.providers.dialects.anthropic import Anthropic
from harness.providers.dialects.base import Dialect, Reader
from harness.providers.dialects.chat import Chat, refused_reply
from harness.providers.dialects.responses import Responses
from harness.providers.failures import ServerFailure
from harness.providers.history import bind_thinking
from harness.providers.pool import ConnectionPool, core_url
from harness.providers.sse import EventParser
from harness.providers.vendors import Vendor
from harness.redaction import REDACTED, redact

MAX_STREAM_BYTES = 256_000_000
MAX_ERROR_BYTES = 64_000
MAX_MESSAGE_CHARACTERS = 1_000
CONNECT_SECONDS, HURRIED_CONNECT_SECONDS = 30, 5
"""The second is for a call that has a fallback."""
DRAIN_SECONDS = 0.25
USUAL_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.5, 120

_SILENT = "it is silent, and answers no other request"
_DIALECTS: dict[Api, type[Dialect]] = {
    "openai-chat": Chat,
    "openai-responses": Responses,
    "anthropic": Anthropic,
}
MALFORMED = (msgspec.DecodeError, ValueError, LookupError, TypeError, AttributeError, RecursionError)
_NEVER_SENT = (
    httpcore2.ConnectError,
    httpcore2.ConnectTimeout,
    httpcore2.ProxyError,
    httpcore2.LocalProtocolError,
)
LOST = (
    httpcore2.NetworkError,
    httpcore2.TimeoutException,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    httpx2.DecodingError,
)


def request_body(vendor: Vendor, model: str, request: Request) -> bytes:
    """What is sent for it, to a server that has refused no field."""
    vendor = serving(vendor, model)
    dialect = _DIALECTS[vendor.api](vendor, model)
    return dialect.body(request, dialect.fields(request))[0]


class _BrokenStream(ServerFailure):
    """The vendor reported no error, so it may have done the work."""


class Server:
    """What the models of one provider share."""

    def __init__(self, vendor: Vendor, key: Key) -> None:
        self.vendor, self.key = vendor, key
        self.throttle, self.reachable = Throttle(), silence.SharedTest()
        try:
            self.url = httpx2.URL(vendor.base_url)
        except httpx2.InvalidURL as error:
            raise ConfigError(f"[providers.{vendor.name}] in config.toml: base_url: {error}") from None
        # Used without an httpx2 client, whose cookies, redirects and auth flows would only cost time.
        self.transport = ConnectionPool(self.url)
        self.host = self.url.netloc.decode()
        login = b64encode(f"{self.url.username}:{self.url.password}".encode()).decode()
        self.headers = {"authorization": f"Basic {login}"} if self.url.userinfo else {}
        self.headers |= configured_headers(vendor)

    def url_of(self, path: str) -> httpcore2.URL:
        return core_url(self.url.copy_with(path=self.url.path.rstrip("/") + path))


class RemoteProvider(Provider):
    def __init__(self, server: Server, model: str, cache: PromptCache | None = None) -> None:
        """There is no `cache` for a model whose cached tokens cost no less."""
        self._server, self.vendor, self.cache = server, server.vendor, cache
        self._dialect = _DIALECTS[server.vendor.api](server.vendor, model)
        self._url = server.url_of(self._dialect.path if server.vendor.path is None else server.vendor.path)
        self._timeout = httpx2.Timeout(server.vendor.timeout).as_dict()

    async def stream(self, request: Request) -> AsyncGenerator[TextDelta | Assistant, None]:
        request.used = Usage()
        lead = await self.cache.admit(request) if self.cache else None
        reader = self._dialect.reader(request)
        attempt = Attempt(request, reader, lead, self._server.vendor.stops_at_disconnect)
        try:
            response, digest = await self._begin(request)
        except BaseException as error:
            attempt.end()
            if not isinstance(error, ServerFailure):
                raise
            yield self._reply_in(error, rejected=True)
            return
        chunks: AsyncIterator[bytes] = response.aiter_bytes()
        if request.has_fallback:
            chunks = self._watched(chunks, request.stalls)
        parser, size, opening = EventParser(), 0, b""
        try:
            async for chunk in chunks:
                if (size := size + len(chunk)) > MAX_STREAM_BYTES:
                    raise _BrokenStream(f"the reply is over the limit of {MAX_STREAM_BYTES:,} bytes", 400)
                if len(opening) < MAX_ERROR_BYTES:
                    opening += chunk
                for data in parser.feed(chunk):
                    if data and not reader.ended and (text := reader.feed(data)):
                        yield TextDelta(text)
                if attempt.is_awaited and reader.began:
                    attempt.on_output()
                if reader.ended:
                    await _drain(chunks)
                    break
            reply = self._finish(reader, opening)
        except LOST as error:
            if not reader.whole:
                raise self._lost(error) from None
            reply = reader.reply(self._dialect.name)
        except ServerFailure as failure:
            # An error that the vendor reports before any output costs nothing, as an HTTP error does.
            reply = self._reply_in(failure, rejected=not (reader.began or isinstance(failure, _BrokenStream)))
        except MALFORMED as error:
            raise self._explain(
                ServerFailure(f"the stream is malformed: {error!r}"), rejected=False
            ) from None
        finally:
            attempt.end()
            await response.aclose()
        reply = attempt.accept(reply)
        yield bind_thinking(reply, digest) if "claude" in self._dialect.model else reply

    async def validate_auth(self) -> None:
        try:
            response = await self._send(self._server.url_of(self._server.vendor.auth_path))
        except ServerFailure as failure:
            if failure.status not in (404, 405):  # A server need not list its models.
                raise self._explain(failure) from None
        else:
            await response.aclose()

    def _reply_in(self, failure: ServerFailure, *, rejected: bool) -> Assistant:
        """Raises the failure, unless it is the model's own mistake, which the loop can tell it of."""
        if failure.failed_generation is None:
            raise self._explain(failure, rejected=rejected) from None
        return refused_reply(failure.failed_generation, self._dialect.name)

    def _finish(self, reader: Reader, opening: bytes) -> Assistant:
        if reader.whole:
            return reader.reply(self._dialect.name)
        text = opening.decode(errors="replace").strip()
        if text.startswith("{") and '"error"' in text:
            raise ServerFailure(text)
        if text.startswith(("{", "<")):
            raise _BrokenStream(f"expected an event stream (is base_url right?), and got: {text}", 400)
        raise _BrokenStream("the stream ended before the reply did")

    async def _begin(self, request: Request) -> tuple[httpx2.Response, int]:
        body, digest = self._dialect.body(request, self._dialect.fields(request))
        while True:
            try:
                return await (
                    self._send_or_leave(body) if request.has_fallback else self._send(self._url, body)
                ), digest
            except ServerFailure as failure:
                if failure.failed_generation is not None:
                    raise
                if failure.kind == "bad_request":
                    self._dialect.adapt(request, failure.body)
                refused, (body, digest) = body, self._dialect.body(request, self._dialect.fields(request))
                if failure.kind != "bad_request" or body == refused:
                    raise

    async def _send_or_leave(self, body: bytes) -> httpx2.Response:
        try:
            return await silence.watch(self._send(self._url, body, HURRIED_CONNECT_SECONDS), self._is_down)
        except TimeoutError:
            raise self._lost(httpcore2.ReadError(_SILENT)) from None

    async def _watched(
        self, chunks: AsyncIterator[bytes], stalls: silence.Test | None
    ) -> AsyncIterator[bytes]:
        """The reply is being paid for by now, so one slow answer to the free request does not end it."""
        try:
            while chunk := await silence.watch(anext(chunks, b""), self._is_down, times=2, stalls=stalls):
                stalls = None
                yield chunk
        except TimeoutError:
            raise httpcore2.ReadError(_SILENT) from None

    async def _is_down(self) -> bool:
        async def no_answer() -> bool:
            try:
                async with asyncio.timeout(silence.ANSWER_SECONDS):
                    await self.validate_auth()
            except TimeoutError:
                return True
            except ProviderError as error:
                return error.status is None  # An error from the server is an answer too.
            return False

        return await self._server.reachable.fails(no_answer)

    async def _send(
        self, url: httpcore2.URL, body: bytes = b"", connect: float = CONNECT_SECONDS
    ) -> httpx2.Response:
        key = await self._server.key.current()
        try:
            return await self._send_as(key, url, body, connect)
        except ServerFailure as failure:
            if failure.status != 401 or (renewed := await self._server.key.current(refused=key)) == key:
                raise
        return await self._send_as(renewed, url, body, connect)

    def _headers(self, key: str | None) -> dict[str, str]:
        return {"content-type": "application/json", "user-agent": "onyx", **self._dialect.headers(key)}

    async def _send_as(
        self, key: str | None, url: httpcore2.URL, body: bytes, connect: float
    ) -> httpx2.Response:
        headers = {"host": self._server.host} | self._headers(key) | self._server.headers
        if body:
            headers["content-length"] = str(len(body))
        request = httpcore2.Request(
            "POST" if body else "GET",
            url,
            headers=[(name.encode(), value.encode()) for name, value in headers.items()],
            content=body,
            extensions={"timeout": self._timeout | {"connect": connect}},
        )
        try:
            response = await self._server.transport.send(request)
        except LOST as error:
            raise self._lost(error) from None
        if response.is_success:
            return response
        text = await read_text(response)
        if key and len(key) > 3:  # Even a key that is too plain for `redact`.
            text = text.replace(key, REDACTED)
        raise ServerFailure(text or response.reason_phrase, response.status_code, response.headers)

    def _lost(self, error: Exception) -> ProviderError:
        never_sent = isinstance(error, _NEVER_SENT)
        what = "cannot reach" if never_sent else "lost the reply from"
        match error:
            case httpcore2.ReadTimeout():
                why = f"nothing came for {self._server.vendor.timeout:g} s"
            case httpcore2.LocalProtocolError():  # Its own text quotes the header, which may hold the key.
                why = "a header holds a line break or another character that HTTP forbids"
            case _:
                why = str(_root_cause(error)) or repr(error)
        message = f"{self._dialect.name}: {what} {self._server.host}: {why}"
        if isinstance(_root_cause(error), ssl.SSLCertVerificationError):
            return ProviderError("bad_request", f"{redact(message)}\nSet SSL_CERT_FILE to trust its issuer.")
        return ProviderError("retry", redact(message), rejected=never_sent)

    def _explain(self, failure: ServerFailure, *, rejected: bool = True) -> ProviderError:
        kind, wait, name = failure.kind, failure.retry_after, self._dialect.name
        if kind == "retry" and failure.status in (429, 529):
            self._server.throttle.slow(
                min(USUAL_PAUSE_SECONDS if wait is None else wait, LONGEST_PAUSE_SECONDS)
            )
        said = " ".join(redact(failure.message).split())[:MAX_MESSAGE_CHARACTERS]
        advice = self._advice(failure, said)
        status = f"HTTP {failure.status}: " if rejected and failure.headers else ""
        return ProviderError(
            kind,
            f"{name}: {status}{said}\n{advice}".strip(),
            rejected=rejected,
            retry_after=wait,
            status=failure.status,
            excess_tokens=failure.excess_tokens,
        )

    def _advice(self, failure: ServerFailure, said: str) -> str:
        name = self._dialect.name
        set_limits = f'If the model is smaller than assumed, set context and max_output in [models."{name}"].'
        match failure.kind:
            case "auth":
                return self._server.key.advice
            case "quota":
                return "Add credit, or wait for the quota to renew."
            case "overflow":
                return set_limits
            case "retry" | "bad_request":
                if "max_tokens" in said or "max_output_tokens" in said:
                    return set_limits
                if failure.status == 404 or failure.status < 400:
                    return f"Check the model's name, and base_url in [providers.{self._server.vendor.name}]."
                return ""


def _root_cause(error: BaseException) -> BaseException:
    """The error of the socket or of TLS, which says more than the ones that httpcore2 wraps it in."""
    while inner := error.__cause__ or next((arg for arg in error.args if isinstance(arg, Exception)), None):
        error = inner
    return error


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """Only a response that was read to its end leaves a connection that can be used again."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in chunks:
                pass


async def read_text(response: httpx2.Response) -> str:
    """As much of a short body as arrives."""
    body = b""
    try:
        with suppress(*LOST):  # The status alone says enough.
            async for chunk in response.aiter_bytes():
                if len(body := body + chunk) > MAX_ERROR_BYTES:
                    break
    finally:
        await response.aclose()
    return body.decode(errors="replace")
