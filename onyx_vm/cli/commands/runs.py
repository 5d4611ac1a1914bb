"""List runs, newest first. `prune` deletes old ones, closed chats and the history of state."""

import argparse
import time

from harness.errors import HarnessError
from onyx_vm.cli import arguments
from onyx_vm.console import clock_time, print_json, print_table, say
from onyx_vm.service import Onyx
from onyx_vm.trace.words import spent

SHOWN = 50


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["list", "prune"], default="list")
    parser.add_argument("--older-than", metavar="AGE", help="for prune: an age such as 30d, 12h or 2w")
    parser.add_argument("--all", action="store_true", help=f"list more than the newest {SHOWN}")
    parser.add_argument("--json", action="store_true", help="print all runs as JSON")


def main(args: argparse.Namespace) -> int:
    onyx = Onyx()
    if args.action == "prune":
        if (age := arguments.age_in_seconds(args.older_than or "")) is None:
            raise HarnessError("Say which runs to delete, as in: onyx runs prune --older-than 30d")
        runs = onyx.prune(time.time() - age)
        say(f"Deleted runs: {len(runs)}.")
    else:
        runs = onyx.runs(None if args.all or args.json else SHOWN, everywhere=True)
    if args.json:
        print_json([run.summary() for run in runs])
    elif args.action == "list":
        rows = [
            (r.id, r.program, r.status, clock_time(r.created), spent(r.cost, r.unconfirmed), r.project)
            for r in runs
        ]
        print_table(("RUN", "PROGRAM", "STATUS", "STARTED", "COST", "PROJECT"), rows)
    return 0
