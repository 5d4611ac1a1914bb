"""The HTTP proxy through which one command reaches its allowed hosts. It runs in the host.

The sandbox gives the command no other way out, so a program that ignores the proxy has no network.
"""

import asyncio
import base64
import contextlib
import socket
from collections import deque
from collections.abc import AsyncIterator
from urllib.parse import unquote, urlsplit

import h11

from harness.confinement.hosts import Host
from harness.confinement.network import addresses_of, upstream_proxy
from harness.confinement.own_ports import closed_to_runs
from harness.confinement.workspace_policy import WorkspacePolicy
from harness.errors import Refused

CONNECT_SECONDS = 10
MAX_CONNECTIONS = 256
MAX_NOTES = 5
CHUNK = 1 << 16
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")

_NOT_FORWARDED = (b"host", b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive")
# An agent's commands can share a private network, so each gets another port. Servers seldom use these.
# A port comes back only when its command has ended, which a background process may not do for hours.
_free_ports = deque(range(30_100, 32_700))


class Proxy:
    def __init__(self, policy: WorkspacePolicy, *, private_network: bool) -> None:
        """In a private network, the command's side listens on `port`, and sends that socket on `channel`."""
        self._policy = policy
        self.notes: dict[str, None] = {}
        """What was refused, in sentences."""
        self.channel: socket.socket | None = None
        self._cleanup = contextlib.ExitStack()
        if private_network:
            self._socket, self.channel = socket.socketpair()
            self.port = _free_ports.popleft()
        else:
            self._socket = socket.create_server(("127.0.0.1", 0), backlog=MAX_CONNECTIONS)
            self.port = self._socket.getsockname()[1]
            self._cleanup.enter_context(closed_to_runs(self.port))  # Another agent may have fewer hosts.

    def variables(self) -> dict[str, str]:
        # The command's own servers are reached directly, unless their name is that of an allowed host.
        allowed = {Host.parse(pattern).name for pattern in self._policy.hosts}
        direct = ",".join(name for name in LOCAL_NAMES if name not in allowed)
        env = dict.fromkeys(("http_proxy", "https_proxy", "all_proxy"), f"http://127.0.0.1:{self.port}")
        env["no_proxy"] = direct
        return env | {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._serve())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

    def close(self) -> None:
        self._cleanup.close()
        self._socket.close()
        if self.channel:
            self.channel.close()
            _free_ports.append(self.port)

    async def _serve(self) -> None:
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(MAX_CONNECTIONS)
        with await self._receive_listener() if self.channel else self._socket as listener:
            listener.setblocking(False)
            async with asyncio.TaskGroup() as connections:
                while await slots.acquire():
                    client, _ = await loop.sock_accept(listener)
                    connections.create_task(self._answer(client)).add_done_callback(lambda _: slots.release())

    async def _receive_listener(self) -> socket.socket:
        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(self._socket)
        _, (descriptor,), _, _ = socket.recv_fds(self._socket, 1, 1)
        return socket.socket(fileno=descriptor)

    async def _answer(self, client: socket.socket) -> None:
        send = asyncio.get_running_loop().sock_sendall
        with client, contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                request, early = await _read_request(client)
                server, head = await self._open(request)
            except Refused as error:
                if len(self.notes) < MAX_NOTES:
                    self.notes[str(error)] = None
                return await send(client, _failure(403, "Forbidden", str(error)))
            except (h11.ProtocolError, ValueError) as error:
                return await send(client, _failure(400, "Bad Request", f"Not a request for a proxy: {error}"))
            except OSError as error:
                return await send(client, _failure(502, "Bad Gateway", f"It cannot be reached: {error}"))
            with server:
                if not head:
                    await send(client, b"HTTP/1.1 200 Connection established\r\n\r\n")
                await send(server, head + early)
                async with asyncio.TaskGroup() as both:
                    upload = both.create_task(_copy(client, server))
                    await _copy(server, client)
                    upload.cancel()
        return None

    async def _open(self, request: h11.Request) -> tuple[socket.socket, bytes]:
        """A connection for the request, and the head to send on it. A direct tunnel has none."""
        is_tunnel = request.method == b"CONNECT"
        url = urlsplit(f"https://{request.target.decode()}" if is_tunnel else request.target.decode())
        authority = url.netloc.rpartition("@")[2]
        host = Host.parse(authority)
        if host.name.startswith("*") or not (is_tunnel or url.scheme == "http"):
            raise ValueError(url.geturl())
        host = Host(host.name, host.port or (443 if is_tunnel else 80))
        headers, target = [(b"Host", authority.encode())], str(host)
        if not is_tunnel:
            # One request to a connection, since the client's next may be for another host.
            headers += [pair for pair in request.headers.raw_items() if pair[0].lower() not in _NOT_FORWARDED]
            headers.append((b"Connection", b"close"))
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        # Never plain HTTP: that proxy would take what follows the head for a request to any host.
        if is_tunnel and (proxy := upstream_proxy(self._policy, host, "https")):
            upstream = urlsplit(proxy)
            if upstream.username:
                login = unquote(f"{upstream.username}:{upstream.password or ''}").encode()
                headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login)))
            return await _tunnel(
                upstream.hostname or "", upstream.port or 80, _head(request, target, headers)
            ), b""
        head = b"" if is_tunnel else _head(request, target, headers)
        return await _connect(await addresses_of(self._policy, host), host.port), head


def _head(request: h11.Request, target: str, headers: list[tuple[bytes, bytes]]) -> bytes:
    return h11.Connection(h11.CLIENT).send(h11.Request(method=request.method, target=target, headers=headers))


async def _tunnel(name: str, port: int, head: bytes) -> socket.socket:
    """Through the user's own proxy. The command gets the connection only once it is a tunnel."""
    loop = asyncio.get_running_loop()
    found = await loop.getaddrinfo(name, port, type=socket.SOCK_STREAM)
    with contextlib.ExitStack() as on_error:
        server = on_error.enter_context(await _connect([str(entry[4][0]) for entry in found], port))
        await loop.sock_sendall(server, head)
        answer = b""
        # A byte at a time, since what follows the head belongs to the command.
        while (
            not answer.endswith(b"\r\n\r\n")
            and len(answer) < CHUNK
            and (more := await loop.sock_recv(server, 1))
        ):
            answer += more
        if answer.split()[1:2] != [b"200"]:
            raise ConnectionRefusedError(f"the proxy {name} answered {answer[:40]!r}")
        on_error.pop_all()
        return server


async def _read_request(client: socket.socket) -> tuple[h11.Request, bytes]:
    """Its head, and the bytes that came after that."""
    parser = h11.Connection(h11.SERVER)
    while (event := parser.next_event()) is h11.NEED_DATA:
        parser.receive_data(await asyncio.get_running_loop().sock_recv(client, CHUNK))
    if not isinstance(event, h11.Request):
        raise ConnectionResetError
    return event, parser.trailing_data[0]


async def _connect(addresses: list[str], port: int | None) -> socket.socket:
    failure = OSError()
    for address in addresses:
        try:
            with contextlib.ExitStack() as on_error:
                server = on_error.enter_context(
                    socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
                )
                server.setblocking(False)
                server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                async with asyncio.timeout(CONNECT_SECONDS):
                    await asyncio.get_running_loop().sock_connect(server, (address, port))
                on_error.pop_all()
                return server
        except OSError as error:
            failure = error
    raise failure


async def _copy(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    with contextlib.suppress(OSError):
        while data := await loop.sock_recv(source, CHUNK):
            await loop.sock_sendall(sink, data)
            await asyncio.sleep(0)  # Neither call yields while its socket is ready.
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _failure(status: int, reason: str, text: str) -> bytes:
    body = f"{text}\n".encode()
    head = f"HTTP/1.1 {status} {reason}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    return head.encode() + body
