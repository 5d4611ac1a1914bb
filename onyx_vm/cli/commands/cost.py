"""Show what the runs of every project have spent, including pruned runs."""

import argparse
import time

from harness.errors import HarnessError
from onyx_vm.cli import arguments
from onyx_vm.console import print_json, print_table
from onyx_vm.service import Onyx
from onyx_vm.trace.costs import GROUPS, Cost
from onyx_vm.trace.words import dollars

_HEADER = ("CALLS", "COST", "UNCONFIRMED", "CACHE SAVED", "BATCH SAVED")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--since", metavar="AGE", help="an age such as 7d, 12h or 2w (default: all time)")
    parser.add_argument(
        "--by",
        default="program",
        metavar="NAMES",
        help=f"group by some of {','.join(GROUPS)} (default: program)",
    )
    parser.add_argument("--json", action="store_true", help="print the total and the groups as JSON")


def main(args: argparse.Namespace) -> int:
    by = list(dict.fromkeys(name.strip().lower() for name in args.by.split(",")))
    if unknown := [name for name in by if name not in GROUPS]:
        raise HarnessError(f"--by cannot group by {unknown[0]!r}. It takes some of: {','.join(GROUPS)}")
    age = time.time() if args.since is None else arguments.age_in_seconds(args.since)
    if age is None:
        raise HarnessError(f"--since takes an age such as 7d, 12h or 2w, not {args.since!r}.")
    with Onyx() as onyx:
        groups, total = onyx.costs(by, time.time() - age)
    if args.json:
        print_json(total.summary() | {"groups": [group.summary() for group in groups]})
    else:
        rows = [(*group.group.values(), *_figures(group)) for group in groups]
        rows.append(("Total", *[""] * (len(by) - 1), *_figures(total)))
        print_table((*map(str.upper, by), *_HEADER), rows)
    return 0


def _figures(cost: Cost) -> list[str]:
    others = (cost.unconfirmed, cost.cache_saved, cost.batch_saved)
    return [f"{cost.calls:,}", dollars(cost.confirmed), *(dollars(each) if each else "" for each in others)]
