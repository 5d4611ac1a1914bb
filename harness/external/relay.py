"""A loopback server that an external agent uses as its model API. It queues the requests for the loop."""

import asyncio
import contextlib
import http.client
import io
import secrets
from dataclasses import dataclass

from harness.confinement.own_ports import closed_to_runs

MAX_REQUEST_BYTES = 256_000_000
_REFUSAL = b'{"type":"error","error":{"type":"invalid_request_error","message":"Onyx did not send this."}}'


@dataclass
class PendingRequest:
    """A model request that waits for its reply."""

    headers: dict[str, str]
    body: bytes
    reply: asyncio.Future[bytes]


class Relay:
    def __init__(self, path: str) -> None:
        self.token = secrets.token_urlsafe()
        """The program's API key for the relay. Without it, any local process could submit a request."""
        self.pending: asyncio.Queue[PendingRequest] = asyncio.Queue()
        self._path = path
        self._clients: set[asyncio.Task[None]] = set()
        self._cleanup = contextlib.ExitStack()

    async def open(self) -> None:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        port = self._server.sockets[0].getsockname()[1]
        self._cleanup.enter_context(closed_to_runs(port))
        self.origin = f"http://127.0.0.1:{port}"

    def close(self) -> None:
        """Refuse the pending requests, which ends the program's turn."""
        self._cleanup.close()
        self._server.close()
        for client in self._clients:
            client.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.add(client := asyncio.create_task(self._serve(reader, writer)))
        client.add_done_callback(self._clients.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        status, kind, body = b"400 Bad Request", b"application/json", _REFUSAL
        try:
            with contextlib.suppress(
                OSError, EOFError, ValueError, asyncio.LimitOverrunError, http.client.HTTPException
            ):
                if pending := await self._read(reader):
                    self.pending.put_nowait(pending)
                    status, kind, body = b"200 OK", b"text/event-stream", await pending.reply
        finally:
            head = b"HTTP/1.1 %b\r\ncontent-type: %b\r\ncontent-length: %d\r\nconnection: close\r\n\r\n"
            writer.write(head % (status, kind, len(body)) + body)
            writer.close()

    async def _read(self, reader: asyncio.StreamReader) -> PendingRequest | None:
        line, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
        headers = {name.lower(): value for name, value in http.client.parse_headers(io.BytesIO(rest)).items()}
        token = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        size = int(headers.get("content-length", 0))
        if not secrets.compare_digest(token.encode(), self.token.encode()) or size > MAX_REQUEST_BYTES:
            return None
        body = await reader.readexactly(size)
        method, target, _ = line.decode().split()
        if (method, target.partition("?")[0]) != ("POST", self._path):
            return None
        return PendingRequest(headers, body, asyncio.get_running_loop().create_future())
