"""Stop a run from starting new steps until `onyx resume`. Steps that are under way finish."""

import argparse
import asyncio

from onyx_vm.cli.arguments import add_run
from onyx_vm.console import say
from onyx_vm.service import Onyx


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("--to", metavar="AGENT", help="only this agent or child program")


def main(args: argparse.Namespace) -> int:
    with Onyx() as onyx:
        asyncio.run(onyx.pause(args.run, args.to))
    say(f"Paused. Carry on with: onyx resume {args.run}{f' --to {args.to}' if args.to else ''}")
    return 0
