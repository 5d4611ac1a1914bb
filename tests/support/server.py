"""A scripted model behind a real loopback HTTP server that speaks all three APIs.

    with ModelServer([call("shell", command="ls"), "Two files."]) as server:
        server.configure(home)              # config.toml: default model test/model, $3 in, $15 out
        ...                                 # run onyx, or use server.model() in process
        assert server.requests[1].results == ["a\\nb"]

The script is a list of replies, or a function (sync or async; it runs on the server's own loop, so wait with
`await`) from a `Seen` request to a reply. With no script, or where a reply is None, the answer is "ok" or a
value that fits the output schema. A list that runs out gives HTTP 400. `server.script` can be replaced.

A reply is one of:
    "text"    call("tool", arg=1)    finish(value)    ["text", call(…), Thinking("…", "signature")]
    Reply(*parts, delay=, usage=Usage(…) or False, stop="length", cut=True, stall=True, piece=)
    Failure(429, "slow down", code=, headers={"retry-after": "1"})
    Raw(b"data: …\\n\\n", status=, headers=, cut=, piece=)

A request (`Seen`) looks the same on every API:
    .prompt (first user text)  .last (last message's text)  .users  .results (tool results' texts)  .system
    .messages [(role, text)]  .text (all of it)  .turn (replies so far)  .tools {name: schema}  .schema
    .max_output  .model  .api  .number (from 0)  .time  .path  .headers  .body (the JSON)  .raw

The server keeps `.requests`, `.active`, `.peak` (requests at once), `.connections` and `.billed` (dollars,
for every reply it began, cut ones too). Usage is a token for four bytes, and output never passes the
request's limit. `server.wait_for(n)` blocks until n requests came. Pass `record=False` for long benchmarks.
"""

import asyncio
import inspect
import json
import threading
import time
import traceback
from decimal import Decimal
from pathlib import Path

import httptools
import msgspec

from harness.config import Settings
from harness.messages import Text, Thinking, Usage
from harness.testing import call, fitting_reply
from support.wire import APIS, STREAMS, Seen

__all__ = ["APIS", "Failure", "ModelServer", "Raw", "Reply", "Seen", "Thinking", "Usage", "call", "finish"]


def finish(result):
    return call("finish", result=result)


class Reply:
    """`cut` drops the connection before the end, `stall` goes silent there; `piece` is characters a delta."""

    def __init__(self, *parts, delay=0, usage=None, stop="end", cut=False, stall=False, piece=16):
        self.parts = [Text(part) if isinstance(part, str) else part for part in parts]
        self.delay, self.usage, self.stop = delay, usage, stop
        self.cut, self.stall, self.piece = cut, stall, piece


class Raw:
    """Exactly these bytes as the body; a list of bytes, or `piece`, sends them in writes `pause` apart."""

    def __init__(
        self, body, *, status=200, headers=None, delay=0, cut=False, stall=False, piece=None, pause=0
    ):
        self.pieces = body if isinstance(body, list) else [body]
        if piece:
            self.pieces = [body[start : start + piece] for start in range(0, len(body), piece)]
        self.status, self.headers = status, {"content-type": "text/event-stream", **(headers or {})}
        self.delay, self.cut, self.stall, self.pause = delay, cut, stall, pause


def Failure(status, message="scripted failure", *, code=None, headers=None, delay=0):
    body = json.dumps({"error": {"message": message, "type": code or "error", "code": code}}).encode()
    headers = {"content-type": "application/json", **(headers or {})}
    return Raw(body, status=status, headers=headers, delay=delay)


class ModelServer:
    def __init__(self, script=None, *, api="openai-chat", prices=(3, 15), record=True, ssl=None):
        self.script, self.api, self.prices = script, api, prices
        self.requests = []
        self.count = self.active = self.peak = self.connections = 0
        self.billed = Decimal(0)
        self.routes = {"/v1/models": lambda seen: Raw(b'{"data": [{"id": "model"}]}')}
        """Other paths, each a function from the request to a `Raw`."""
        self._record, self._ssl = record, ssl
        self._open = set()
        self._bugs = []

    @property
    def script(self):
        return self._script

    @script.setter
    def script(self, script):
        self._script = script if script is None or callable(script) else iter(script)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        listen = self._loop.create_server(lambda: _Client(self), "127.0.0.1", 0, backlog=4096, ssl=self._ssl)
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._listener = asyncio.run_coroutine_threadsafe(listen, self._loop).result(60)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.origin = f"{'https' if self._ssl else 'http'}://127.0.0.1:{self.port}"
        self.url = f"{self.origin}/v1"
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(60)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        assert not self._bugs, f"the server's script raised:\n{self._bugs[0]}"

    async def _close(self):
        self._listener.close()
        for client in list(self._open):
            client.transport.abort()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, asyncio.sleep(0), return_exceptions=True)

    def config(self, top="", *, context=128_000, max_output=16_000, models=("model",), provider=""):
        """A config.toml. `top` goes first (settings, then tables); `provider` adds to its table."""
        text = f'model = "test/{models[0]}"\n{top}\n'
        text += f'[providers.test]\napi = "{self.api}"\nbase_url = "{self.url}"\n{provider}\n'
        for name in models:
            text += f'[models."test/{name}"]\ncontext = {context}\nmax_output = {max_output}\n'
            text += f"input_price = {self.prices[0]}\noutput_price = {self.prices[1]}\n"
            text += f"cache_write_price = {self.prices[0]}\n"
        return text

    def configure(self, home, top="", **options):
        """Write `config(…)` into an $ONYX_HOME."""
        Path(home).mkdir(parents=True, exist_ok=True)
        Path(home, "config.toml").write_text(self.config(top, **options))
        return self

    def models(self, top="", **options):
        """A `Models` for this server, with no file."""
        from harness.providers.catalog import Models

        return Models(msgspec.toml.decode(self.config(top, **options), type=Settings))

    def model(self, **options):
        return self.models(**options).get()

    def wait_for(self, count, timeout=60):
        deadline = time.monotonic() + timeout
        while self.count < count:
            assert time.monotonic() < deadline, f"only {self.count} of {count} requests came"
            time.sleep(0.005)

    async def _answer(self, seen):
        if seen.api is None:
            route = self.routes.get(seen.path.partition("?")[0], lambda _: Failure(404, "no such path"))
            return await _result(route(seen))
        seen.number = self.count
        if self._record:
            self.requests.append(seen)
        self.count += 1
        if callable(self._script):
            reply = await _result(self._script(seen))
        else:
            reply = self._script and next(self._script, Failure(400, "the script has no more replies"))
        if reply is None:
            reply = fitting_reply(seen.schema, seen.tools.get("finish"))
        if isinstance(reply, Raw):
            return reply
        if not isinstance(reply, Reply):
            reply = Reply(*reply) if isinstance(reply, list | tuple) else Reply(reply)
        return self._render(reply, seen)

    def _render(self, reply, seen):
        size = sum(len(getattr(part, "text", None) or getattr(part, "arguments", "")) for part in reply.parts)
        usage = reply.usage or Usage(len(seen.raw) // 4, size // 4 + 1)
        usage = msgspec.structs.replace(usage, output=min(usage.output, seen.max_output or usage.output))
        input_price, output_price = (Decimal(str(price)) for price in self.prices)
        self.billed += (usage.input * input_price + usage.output * output_price) / 1_000_000
        events, ending = STREAMS[seen.api](reply, None if reply.usage is False else usage)
        body = b"".join(events if reply.cut or reply.stall else events + ending)
        return Raw(body, delay=reply.delay, cut=reply.cut, stall=reply.stall)


async def _result(value):
    return await value if inspect.isawaitable(value) else value


class _Client(asyncio.Protocol):
    def __init__(self, server):
        self.server, self.task = server, None
        self.parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport):
        self.transport = transport
        self.server.connections += 1
        self.server._open.add(self)

    def connection_lost(self, error):
        self.server._open.discard(self)
        if self.task:
            self.task.cancel()

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_message_begin(self):
        self.path, self.headers, self.body = "", {}, []

    def on_url(self, url):
        self.path += url.decode()

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self.body.append(body)

    def on_message_complete(self):
        self.task = asyncio.ensure_future(self.serve(Seen(self.path, self.headers, b"".join(self.body))))

    async def serve(self, seen):
        server = self.server
        server.active += 1
        server.peak = max(server.peak, server.active)
        try:
            await self.send(await server._answer(seen))
        except Exception:
            server._bugs.append(traceback.format_exc())
            await self.send(Failure(400, server._bugs[-1]))
        finally:
            server.active -= 1

    async def send(self, raw):
        if raw.delay:
            await asyncio.sleep(raw.delay)
        headers = "".join(f"{name}: {value}\r\n" for name, value in raw.headers.items())
        pending = f"HTTP/1.1 {raw.status} Scripted\r\ntransfer-encoding: chunked\r\n{headers}\r\n".encode()
        for number, piece in enumerate(raw.pieces):
            if number:
                self.transport.write(pending)
                pending = b""
                await asyncio.sleep(raw.pause)
            if piece:  # An empty chunk would end the body.
                pending += b"%x\r\n%b\r\n" % (len(piece), piece)
        self.transport.write(pending if raw.cut or raw.stall else pending + b"0\r\n\r\n")
        if raw.cut:
            self.transport.close()
        elif raw.stall:
            await asyncio.Event().wait()
