"""The page's server. It gives data only to requests that have the token, and that the page could have made.

Each start has its own token, because an open page goes on sending it to whoever takes the port next.
Links hold none: the browser keeps the newest, so they work again once the printed address is opened.
"""

import asyncio
import functools
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route

from harness.errors import HarnessError
from harness.learned import history
from harness.learned.changes import refresh
from harness.learned.folders import Project
from harness.learning import review
from harness.messages import ToolResult
from harness.tools.outputs import kept_output
from onyx_vm.model.protocol import encode
from onyx_vm.service import Onyx, learning
from onyx_vm.trace.reader import Trace
from onyx_vm.ui import checkpoints, markup, views
from onyx_vm.ui.page import page
from onyx_vm.ui.steering import Order, obey

MOST_RUNS = 10_000
MAX_BODY_BYTES = 8_000_000
KEPT_TRACES = 4
_LOOPBACK = ("127.0.0.1", "localhost")
_HEADERS = {
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
}
_LEARNING: dict[str, Callable[[Project, str], Any]] = {
    "approve": review.approve,
    "reject": review.reject,
    "undo": history.undo,
}

Endpoint = Callable[[Request], Awaitable[Any]]


def web_listener(host: str, port: int) -> socket.socket:
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    # Its connections inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def web_config(app: Starlette, *, seconds_to_stop: int, max_connections: int | None = None) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,  # Or a client could name another's address as its own.
        limit_concurrency=max_connections,
        timeout_graceful_shutdown=seconds_to_stop,
    )


class Decision(msgspec.Struct):
    action: Literal["approve", "reject", "undo"]


class Site:
    """Use it on the thread that made `onyx`."""

    def __init__(self, onyx: Onyx) -> None:
        self.token = secrets.token_urlsafe(24)
        self._onyx = onyx
        self._project = learning.project_of(onyx)
        self._kept = functools.lru_cache(KEPT_TRACES)(self._open)
        routes: list[tuple[str, str, Endpoint]] = [
            ("GET", "/", self._page),
            ("GET", "/api/runs", self._runs),
            ("GET", "/api/runs/{run}/overview", self._overview),
            ("GET", "/api/runs/{run}/step", self._step),
            ("GET", "/api/runs/{run}/request", self._request),
            ("GET", "/api/runs/{run}/diff", self._diff),
            ("GET", "/api/runs/{run}/point", self._point),
            ("GET", "/api/runs/{run}/output", self._output),
            *(
                ("GET", f"/api/runs/{{run}}/{name}", functools.partial(self._panel, name))
                for name in views.PANELS
            ),
            ("POST", "/api/runs/{run}", self._steer),
            ("GET", "/api/learning", self._learning),
            ("GET", "/api/learning/{id}", self._change),
            ("POST", "/api/learning/{id}", self._decide),
        ]
        self.app = Starlette(
            routes=[Route(path, self._guarded(f), methods=[verb]) for verb, path, f in routes]
        )

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def answer(request: Request) -> Response:
            if refusal := self._refusal(request):
                return PlainTextResponse(refusal, 403, _HEADERS)
            try:
                value = await endpoint(request)
            except (HarnessError, ValueError) as error:
                return PlainTextResponse(str(error), 400, _HEADERS)
            if isinstance(value, Response):
                return value
            if isinstance(value, bytes):
                return Response(value, headers=_HEADERS, media_type="text/html")
            return Response(encode(value), headers=_HEADERS, media_type="application/json")

        return answer

    def _refusal(self, request: Request) -> str:
        # Any port will do, so that the page works through `ssh -L`.
        host = request.headers.get("host", "")
        if host.partition(":")[0] not in _LOOPBACK:
            return "This page is served only as 127.0.0.1 or localhost."
        if request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return "This request comes from another site."
        if request.scope["path"] != "/" and not self._has_token(request):
            return "Open the address that `onyx ui` or `onyx serve` last printed. This link then works again."
        return ""

    def _has_token(self, request: Request) -> bool:
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        given = given or request.query_params.get("token", "")
        return secrets.compare_digest(given.encode(), self.token.encode())

    def _trace(self, request: Request) -> Trace:
        run, generation = self._onyx.find(request.path_params["run"]), request.query_params.get("generation")
        return self._kept(run.id, run.created, int(generation) if generation else None).catch_up()

    def _open(self, id: str, created: float, generation: int | None) -> Trace:
        """`created` is part of the cache's key, since a new run may take the id of a pruned one."""
        return self._onyx.trace(id, generation)

    async def _page(self, request: Request) -> Response | bytes:
        """The page keeps the token in its address, so that of an earlier start must not reach it."""
        if "token" in request.query_params and not self._has_token(request):
            return RedirectResponse("/", 303, _HEADERS)
        return page()

    async def _runs(self, _: Request) -> object:
        return [views.listed(run) for run in self._onyx.runs(MOST_RUNS, everywhere=True)]

    async def _overview(self, request: Request) -> object:
        trace = self._trace(request)
        newest = self._onyx.retried_as(trace.record)
        overview = views.overview(trace, int(request.query_params.get("since", 0)))
        return overview | {"retried_as": newest and newest.id}

    async def _step(self, request: Request) -> object:
        query = request.query_params
        return views.step(self._trace(request), query.get("step", ""), int(query.get("since", 0)))

    async def _request(self, request: Request) -> object:
        from onyx_vm.trace.requests import sent_request

        trace, query = self._trace(request), request.query_params
        return sent_request(
            trace, trace.find(query.get("step", "")), int(query.get("number", -1)), self._onyx.config
        )

    async def _panel(self, name: str, request: Request) -> object:
        return views.PANELS[name](self._trace(request))

    async def _diff(self, request: Request) -> object:
        step = request.query_params.get("step", "")
        return (await views.diffs(self._trace(request), [step]))[step]

    async def _point(self, request: Request) -> object:
        trace = self._trace(request)
        return checkpoints.point(trace, trace.rows(steps=[request.query_params.get("step", "")]))

    async def _output(self, request: Request) -> Response:
        query = request.query_params
        seq = int(query.get("seq", 0))
        rows = self._trace(request).rows(kinds=["tool_call"], steps=[query.get("step", "")], since=seq)
        if not (
            rows and isinstance(result := rows[0].entry(), ToolResult) and (path := kept_output(result.text))
        ):
            raise HarnessError("That output is no longer kept.")
        return FileResponse(path, headers=_HEADERS, media_type="text/plain")

    async def _steer(self, request: Request) -> object:
        order = msgspec.json.decode(await _body(request), type=Order)
        return await obey(self._onyx, self._trace(request), order)

    async def _learning(self, _: Request) -> object:
        # In a thread, since a learning pass may hold their lock.
        await asyncio.to_thread(refresh, self._project)
        queue = await asyncio.to_thread(review.queue, self._project)
        changes = await asyncio.to_thread(history.history, self._project)
        return {"project": str(self._project.root), "queue": queue, "history": changes}

    async def _change(self, request: Request) -> object:
        shown = await asyncio.to_thread(review.show, self._project, request.path_params["id"])
        return shown | {"diff": markup.patch(shown["diff"])}

    async def _decide(self, request: Request) -> object:
        action = msgspec.json.decode(await _body(request), type=Decision).action
        return await asyncio.to_thread(_LEARNING[action], self._project, request.path_params["id"])


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HarnessError(f"The request is over the limit of {MAX_BODY_BYTES:,} bytes.")
    return bytes(body)
