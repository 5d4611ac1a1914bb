"""Serve Onyx to another agent over MCP, on standard input and output. The workspace is the current folder.

The caller cannot raise the budget or the permissions given here.
"""

import argparse
import asyncio
import os
from pathlib import Path

from onyx_vm.cli import arguments, reporting, running
from onyx_vm.cli.mcp_import import import_servers
from onyx_vm.mcp_server.owner import Owner
from onyx_vm.mcp_server.server import build
from onyx_vm.service import Onyx, read_limit


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["import"], help="copy servers into config.toml instead")
    parser.add_argument(
        "file", nargs="?", default=".mcp.json", metavar="FILE", help="for import (default: .mcp.json)"
    )
    parser.add_argument("--yes", action="store_true", help="for import: do not ask")
    parser.add_argument(
        "--budget", metavar="DOLLARS", help="for all runs together: dollars, DOLLARS/day or none"
    )
    parser.add_argument("--model", help="the default model of its agents")
    arguments.add_permission_flags(parser)


def main(args: argparse.Namespace) -> int:
    if args.action:
        return import_servers(Path(args.file), args.yes)
    with Onyx() as onyx:
        budget = read_limit(onyx.config.budget if args.budget is None else args.budget)
        asyncio.run(_serve(Owner(onyx, budget, arguments.permissions(args), args.model)))
    return 0


async def _serve(owner: Owner) -> None:
    stopped = asyncio.Event()
    running.on_stop_signals(stopped.set)
    serving = asyncio.create_task(build(owner).run_stdio_async())
    serving.add_done_callback(lambda _: stopped.set())
    await stopped.wait()
    await owner.aclose()
    if not serving.done():
        os._exit(reporting.EXIT["interrupted"])  # Nothing else ends the thread that waits for input.
    serving.result()
