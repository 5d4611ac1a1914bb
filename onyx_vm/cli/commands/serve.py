"""Fire schedules, take webhooks, resume runs after a crash or an outage, and serve the web page."""

import argparse
import asyncio
import contextlib
import socket
import time

import filelock

from harness.atomic import write_atomically
from harness.config import onyx_home
from harness.confinement.own_ports import closed_to_runs
from harness.errors import HarnessError
from onyx_vm.cli import running
from onyx_vm.console import clock_time, say
from onyx_vm.model.triggers import DEFAULT_PORT
from onyx_vm.serve.install import install
from onyx_vm.serve.server import Server
from onyx_vm.service import Onyx
from onyx_vm.ui.server import web_listener

_LOOPBACK = "127.0.0.1"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default=_LOOPBACK, help="the address for webhooks, such as 0.0.0.0 (default: %(default)s)")
    add("--port", type=int, default=DEFAULT_PORT, help="0 picks a free port (default: %(default)s)")
    add("--install", action="store_true", help="write a systemd or launchd file that keeps it running")


def main(args: argparse.Namespace) -> int:
    if args.install:
        say(install(["--host", args.host, "--port", str(args.port)]))
        return 0
    with Onyx() as onyx:
        try:
            only_one = filelock.FileLock(onyx_home() / "serve.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise HarnessError(
                f"It is running already. The address of its page is in {onyx_home() / 'serve.address'}."
            ) from None
        with only_one:
            listeners = [_listen(args.host, args.port)]
            address, port = listeners[0].getsockname()[:2]
            if address not in (_LOOPBACK, "0.0.0.0"):  # The page is always on loopback.
                listeners.append(_listen(_LOOPBACK, port))
            with closed_to_runs(port):
                asyncio.run(_serve(onyx, listeners, args.host))
    return 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        return web_listener(host, port)
    except (OSError, OverflowError) as error:
        raise HarnessError(f"Cannot listen on {host}:{port}: {error}. Choose another --port.") from None


async def _serve(onyx: Onyx, listeners: list[socket.socket], host: str) -> None:
    port = listeners[0].getsockname()[1]
    name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    server = Server(onyx, listeners, f"http://{name}:{port}", _log)

    def announce() -> None:
        page, saved = f"http://{_LOOPBACK}:{port}/?token={server.site.token}", onyx_home() / "serve.address"
        write_atomically(saved, f"{page}\n".encode(), 0o600)
        print(page, flush=True)
        _log(f"Serving {onyx.store.where} at http://{name}:{port}. The page's address is in {saved}.")

    running.on_stop_signals(server.stop)
    await server.serve(announce)


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        say(f"{clock_time(time.time())} {text}")
