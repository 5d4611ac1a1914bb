"""HTTP/1.1 connections under httpx.

httpx's own pool rescans every connection for each request, which is quadratic in a wide fan-out, and its
parser is pure Python. This is a free list of asyncio connections, parsed by httptools. Behind a proxy it is
a free list of httpx's own transports instead. benchmarks/providers.py compares the two.
"""

import asyncio
import select
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cached_property
from typing import cast

import httptools
import httpx

from harness.errors import ConfigError
from harness.providers.vendors import is_loopback

KEEP_ALIVE_SECONDS = 30
LINGER_SECONDS = 0.25
MAX_UNREAD_BYTES = 1_000_000
MAX_HEAD_BYTES = 1_000_000
BURST, BURST_SECONDS = 16, 0.005


def transport_for(url: httpx.URL) -> httpx.AsyncBaseTransport:
    proxies = {} if is_loopback(url.host) else urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(url.netloc.decode()):
        return DirectTransport()
    try:
        return StockTransports(proxy if "://" in proxy else f"http://{proxy}")
    except (ValueError, ImportError, httpx.InvalidURL) as error:
        raise ConfigError(
            f"The proxy in {url.scheme.upper()}_PROXY or ALL_PROXY cannot be used: {error}"
        ) from None


def chunks_of(response: httpx.Response) -> AsyncIterator[bytes]:
    """httpx's decoding layers take a twentieth of a round, also when there is nothing to decode."""
    body = response.stream
    if isinstance(body, _Body) and all(name.lower() != b"content-encoding" for name, _ in body.headers):
        return body
    return response.aiter_bytes()


async def drain(chunks: AsyncIterator[bytes]) -> None:
    """Only a response that came to its end leaves a connection that can be used again."""
    if not (isinstance(chunks, _Body) and chunks.complete):
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                async for _ in chunks:
                    pass


class _Transport(httpx.AsyncBaseTransport):
    @cached_property
    def tls(self) -> ssl.SSLContext:
        """Loading the certificates takes longer than a whole call on loopback."""
        try:
            return httpx.create_ssl_context()
        except OSError as error:
            raise ConfigError(
                f"The certificates in SSL_CERT_FILE or SSL_CERT_DIR cannot be read: {error}"
            ) from None


class DirectTransport(_Transport):
    """Serves one origin."""

    def __init__(self) -> None:
        self._idle: list[_Connection] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        connection = self._reuse() or await self._connect(request.url, timeouts["connect"])
        try:
            return await connection.exchange(request, timeouts["read"])
        except BaseException:
            connection.transport.abort()
            raise

    def _reuse(self) -> "_Connection | None":
        while self._idle:
            connection = self._idle.pop()
            if connection.usable():
                return connection
            connection.discard()
        return None

    async def _connect(self, url: httpx.URL, timeout: float) -> "_Connection":
        secure, host = url.scheme == "https", url.raw_host.decode()
        try:
            async with asyncio.timeout(timeout):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _Connection(self._idle.append),
                    host,
                    url.port or (443 if secure else 80),
                    ssl=self.tls if secure else None,
                    happy_eyeballs_delay=None if is_loopback(host) else 0.25,
                )
        except OSError as error:
            raise httpx.ConnectError(str(error) or "timed out") from error
        return connection

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().discard()
        await asyncio.sleep(0)  # The sockets close on the loop's next turn.


class _Connection(asyncio.Protocol):
    def __init__(self, release: Callable[["_Connection"], None]) -> None:
        self.loop = asyncio.get_running_loop()
        self._idle_since = 0.0
        self._release = release
        self._body: _Body | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._body:
            self._body.receive(data)
        else:
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._body:
            self._body.hang_up(exc)

    def usable(self) -> bool:
        """A request that meets a closed connection is never resent here: the server may have billed it."""
        fresh = time.monotonic() - self._idle_since < KEEP_ALIVE_SECONDS
        if not fresh or self.loop is not asyncio.get_running_loop() or self.transport.is_closing():
            return False
        closing = select.poll()  # A busy loop may not have seen it yet.
        closing.register(self.transport.get_extra_info("socket"), select.POLLIN)
        return not closing.poll(0)

    async def exchange(self, request: httpx.Request, patience: float) -> httpx.Response:
        lines = [b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)]
        lines += [b"%b: %b" % header for header in request.headers.raw]
        if b"\n" in (joined := b"".join(lines)) or b"\r" in joined:
            raise httpx.LocalProtocolError("a header holds a line break")
        self._body = body = _Body(self, patience)
        self.transport.write(b"".join((b"\r\n".join(lines), b"\r\n\r\n", request.read())))
        while not body.status:
            await body.more()
        return httpx.Response(body.status, headers=body.headers, stream=body)

    def finish(self, reusable: bool) -> None:
        self._body = None
        if reusable and not self.transport.get_write_buffer_size():
            self._idle_since = time.monotonic()
            self.transport.resume_reading()
            self._release(self)
        else:
            self.transport.abort()

    def discard(self) -> None:
        if not self.loop.is_closed():
            self.transport.abort()


class _Body(httpx.AsyncByteStream):
    """One response. The `on_` methods are called by the parser."""

    def __init__(self, connection: _Connection, patience: float) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._connection, self._patience = connection, patience
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._unread = self._wakes = 0
        self._since = time.monotonic()
        self.complete = self._reusable = False
        self._error: httpx.TransportError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def receive(self, data: bytes) -> None:
        self._unread += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._error = httpx.RemoteProtocolError(f"the answer is not HTTP: {error}")
        if not self.status and self._unread > MAX_HEAD_BYTES:
            self._error = httpx.RemoteProtocolError("the answer's headers never end")
        if self._unread > MAX_UNREAD_BYTES and self._chunks:
            self._connection.transport.pause_reading()
        self._wake()

    def hang_up(self, error: Exception | None) -> None:
        framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self._reusable = False
        if self.status and not framed and not error:
            self.complete = True
        self._wake(httpx.ReadError(str(error or "the server closed the connection")))

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)
        # llama.cpp promises to keep the connection, and closes it after a stream.
        honest = (b"Server", b"llama.cpp") not in self.headers
        self._reusable = self.complete and self._parser.should_keep_alive() and honest

    def _wake(self, error: httpx.TransportError | None = None) -> None:
        self._error = self._error or error
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _stall(self) -> None:
        self._wake(httpx.ReadTimeout(f"nothing came for {self._patience:g} s"))

    async def more(self) -> None:
        if self._error:
            raise self._error
        self._connection.transport.resume_reading()
        self._waiter = self._connection.loop.create_future()
        timer = self._connection.loop.call_later(self._patience, self._stall)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        while not self._chunks:
            if self.complete:
                raise StopAsyncIteration
            self._wakes += 1
            if self._wakes < BURST:
                await self.more()
                continue
            # Waking for a delta costs more than reading it, so let a very fast stream pile up.
            if time.monotonic() - self._since < BURST_SECONDS:
                self._connection.transport.pause_reading()
                await asyncio.sleep(BURST_SECONDS)
            self._wakes, self._since = 0, time.monotonic()
        chunks, self._chunks, self._unread = self._chunks, [], 0
        return b"".join(chunks)

    async def aclose(self) -> None:
        del self._parser  # It points back here, and a cycle would keep each body until a collection.
        self._connection.finish(self._reusable and not self._error)


class StockTransports(_Transport):
    """httpx's own transport, one for each request in flight."""

    def __init__(self, proxy: str | None) -> None:
        self._proxy = proxy
        self._idle = [httpx.AsyncHTTPTransport(self.tls, proxy=proxy)]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        transport = self._idle.pop() if self._idle else httpx.AsyncHTTPTransport(self.tls, proxy=self._proxy)
        response = await transport.handle_async_request(request)
        assert isinstance(response.stream, httpx.AsyncByteStream)
        response.stream = _Borrowed(response.stream, lambda: self._idle.append(transport))
        return response

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()


class _Borrowed(httpx.AsyncByteStream):
    def __init__(self, stream: httpx.AsyncByteStream, give_back: Callable[[], None]) -> None:
        self._stream, self._give_back = stream, give_back

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(self._stream)

    async def aclose(self) -> None:
        await self._stream.aclose()
        self._give_back()
