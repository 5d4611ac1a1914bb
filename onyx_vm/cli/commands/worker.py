"""Take runs, and steps sent with on=, from the shared Postgres store. SIGTERM hands the runs back.

A worker uses its own keys and config.toml, and suspends a run that needs more than it allows.
"""

import argparse
import asyncio
import contextlib
import time

from onyx_vm.cli import arguments, running
from onyx_vm.console import clock_time, say
from onyx_vm.service import Onyx


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pool", action="append", metavar="NAME", help="the pool to serve (default: `default`)"
    )
    parser.add_argument(
        "--concurrency",
        type=arguments.positive,
        default=8,
        metavar="N",
        help="how many runs, and how many steps, at once (default: 8)",
    )
    parser.add_argument(
        "--park-after",
        type=arguments.positive,
        default=30,
        metavar="SECONDS",
        help="release a run that waits longer than this (default: 30)",
    )
    arguments.add_permission_flags(parser)


def main(args: argparse.Namespace) -> int:
    with Onyx() as onyx:
        onyx.require_cluster("`onyx worker`")
        from onyx_vm.cluster import jobs
        from onyx_vm.worker import Worker

        pools = [jobs.checked_pool(pool) for pool in args.pool or [jobs.DEFAULT_POOL]]
        worker = Worker(onyx, onyx.permitted(arguments.permissions(args)), args.park_after, _log)

        async def serve() -> None:
            running.on_stop_signals(worker.stop)
            await worker.serve(pools, args.concurrency)

        asyncio.run(serve())
    return 0


def _log(text: str) -> None:
    with contextlib.suppress(OSError):
        say(f"{clock_time(time.time())} {text}")
