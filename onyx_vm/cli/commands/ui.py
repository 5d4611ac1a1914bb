"""Serve a web page of the runs on this machine's loopback address, until Ctrl-C."""

import argparse
import contextlib
import socket
from typing import Literal

import msgspec
import uvicorn

from harness.atomic import write_privately
from harness.config import onyx_home
from harness.confinement.own_ports import closed_to_runs
from harness.errors import HarnessError
from onyx_vm.console import say
from onyx_vm.service import Onyx
from onyx_vm.ui.server import Site, web_config, web_listener


class _Kept(msgspec.Struct):
    """The port that the page first had, so that links outlast a restart."""

    port: int
    version: Literal[1] = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, help="by default, the same one each time, if it is free")


def main(args: argparse.Namespace) -> int:
    with _listen(args.port) as listener, closed_to_runs(listener.getsockname()[1]), Onyx() as onyx:
        site = Site(onyx)
        # No browser is started: its command line would show the token to every user of the machine.
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={site.token}"
        print(address, flush=True)
        say("Whoever has this address can read and steer your runs. Ctrl-C stops the page, and no run.")
        uvicorn.Server(web_config(site.app, seconds_to_stop=2)).run([listener])
    return 0


def _listen(port: int | None) -> socket.socket:
    file, kept = onyx_home() / "page.json", None
    with contextlib.suppress(FileNotFoundError, ValueError):
        kept = msgspec.json.decode(file.read_bytes(), type=_Kept)
    if port is None and kept:
        with contextlib.suppress(OSError, OverflowError):
            return web_listener("127.0.0.1", kept.port)
    try:
        listener = web_listener("127.0.0.1", port or 0)
    except (OSError, OverflowError) as error:
        raise HarnessError(f"Cannot listen on port {port}: {error}. Choose another --port.") from None
    if not kept:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_privately(file, msgspec.json.encode(_Kept(listener.getsockname()[1])))
    return listener
