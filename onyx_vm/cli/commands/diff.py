"""Print what a run, or one of its steps, changed in the files, as a patch."""

import argparse
import asyncio
import os
import sys

from harness.errors import HarnessError
from onyx_vm.cli import arguments
from onyx_vm.console import plain, print_json, print_table, say
from onyx_vm.service import Onyx
from onyx_vm.snapshots.interruptions import warnings

SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("step", nargs="?", metavar="STEP", help="only this step, and those inside it")
    parser.add_argument("--stat", action="store_true", help="list the files, and the steps that changed them")
    parser.add_argument("--json", action="store_true", help="print that list as JSON")


def main(args: argparse.Namespace) -> int:
    with Onyx() as onyx:
        changes = onyx.changes(args.run, args.step)
        if changes.off and not changes.files:
            raise HarnessError(f"This run has no snapshots, because {changes.off}.")
        paths = [os.path.join(each.worktree or "", each.path) for each in changes.files]
        if args.json:
            print_json(changes.files)
        elif not changes.files:
            say("No change was recorded." if changes.unrecorded else "No file was changed.")
        elif args.stat:
            rows = [
                (each.status, path, ", ".join(each.steps))
                for path, each in zip(paths, changes.files, strict=True)
            ]
            print_table(("", "FILE", "STEPS"), rows)
        else:
            patch = asyncio.run(onyx.diff(args.run, args.step)).encode(errors="surrogateescape")
            sys.stdout.buffer.write(plain(patch.decode(errors="replace")).encode() if os.isatty(1) else patch)
            sys.stdout.flush()
    notes = []
    for path, each in zip(paths, changes.files, strict=True):
        if not each.stored:
            notes.append(
                f"{path} was {each.status}. It is ignored, large or secret, so its content is not stored."
            )
        if each.beside:
            steps = ", ".join(dict.fromkeys(each.steps + each.beside))
            notes.append(f"{path} changed while these steps wrote side by side: {steps}.")
    for note in notes[:SHOWN]:
        say(note)
    if len(notes) > SHOWN:
        say(f"There are {len(notes) - SHOWN:,} more such notes, which --json gives.")
    if changes.off:
        say(f"Later changes are missing: snapshots went off, because {changes.off}.")
    for warning in warnings(changes.cut_short, changes.unrecorded):
        say(warning)
    return 0
