"""Undo what a run, or one of its steps, changed in the files. Later edits and git's history stay."""

import argparse
import asyncio
import shlex

from harness.errors import HarnessError
from onyx_vm.cli import arguments
from onyx_vm.console import plain, print_json, say
from onyx_vm.model.records import branch_of
from onyx_vm.service import Onyx
from onyx_vm.snapshots.interruptions import warnings
from onyx_vm.trace.words import counted


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("step", nargs="?", metavar="STEP", help="only this step, and those inside it")
    parser.add_argument("--redo", action="store_true", help="reverse the last undo of this run")
    parser.add_argument("--json", action="store_true", help="print what was done as one JSON object")


def main(args: argparse.Namespace) -> int:
    if args.redo and args.step:
        raise HarnessError("--redo takes back the run's last undo as a whole, so it takes no step.")
    with Onyx() as onyx:
        record = onyx.find(args.run)
        run, place = record.id, record.launch.place
        undone = asyncio.run(onyx.redo(run) if args.redo else onyx.undo(run, args.step))
    if args.json:
        print_json(undone)
    elif undone.files:
        print(plain("\n".join(undone.files)))
    if undone.conflicts:
        say(undone.refusal(f"`onyx diff {shlex.quote(run)}`"))
        return 1
    if undone.not_stored:
        say(f"These are ignored, large or secret, so they stay as they are: {', '.join(undone.not_stored)}")
    if not undone.files and place and place.remote:
        say(f"There is nothing to take back here. The run's changes are on the branch {branch_of(run)}.")
    elif not undone.files:
        say(
            "No recorded change is left to take back."
            if undone.unrecorded
            else "There is nothing to take back."
        )
    elif args.redo:
        say(f"Put back the changes to {counted(len(undone.files), 'file')}.")
    else:
        files = counted(len(undone.files), "file")
        say(f"Took back the changes to {files}. To put them back: onyx undo {shlex.quote(run)} --redo")
    for warning in warnings(undone.cut_short, undone.unrecorded):
        say(warning)
    return 1 if undone.unrecorded else 0
