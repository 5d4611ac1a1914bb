"""Copy this machine's runs and state into the Postgres store that config.toml names. All or nothing."""

import argparse
from pathlib import Path

from harness.config import onyx_home
from harness.errors import HarnessError
from onyx_vm.console import print_json, say
from onyx_vm.service import Onyx


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["copy"])
    parser.add_argument(
        "--from",
        dest="source",
        type=Path,
        metavar="FILE",
        help="the SQLite file (default: $ONYX_HOME/onyx.db)",
    )
    parser.add_argument("--json", action="store_true", help="print what was copied as JSON")


def main(args: argparse.Namespace) -> int:
    path = args.source or onyx_home() / "onyx.db"
    if not path.is_file():
        raise HarnessError(f"There is nothing to copy: {path} does not exist.")
    with Onyx() as onyx:
        counts = onyx.copy_from(path)
    if args.json:
        print_json(counts)
    say(
        f"Copied {counts['runs']:,} runs ({counts['journal']:,} rows) and {counts['namespaces']:,} state "
        f"namespaces ({counts['state']:,} versions) to {onyx.store.where}. {path} is as it was."
    )
    return 0
