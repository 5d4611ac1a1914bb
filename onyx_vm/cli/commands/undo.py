"""Take back what a run, or one of its steps, changed in the files. Later edits and git's history stay."""

import argparse
import asyncio
import shlex

from harness.errors import HarnessError
from onyx_vm.cli import arguments
from onyx_vm.console import plain, print_json, say
from onyx_vm.service import Onyx
from onyx_vm.snapshots.interruptions import warning_about
from onyx_vm.trace.words import counted


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    parser.add_argument("step", nargs="?", metavar="STEP", help="only this step, and those inside it")
    parser.add_argument("--redo", action="store_true", help="take back the last undo of this run")
    parser.add_argument("--json", action="store_true", help="print what was done as one JSON object")


def main(args: argparse.Namespace) -> int:
    if args.redo and args.step:
        raise HarnessError("--redo takes back the run's last undo as a whole, so it takes no step.")
    with Onyx() as onyx:
        run = onyx.find(args.run).id
        undone = asyncio.run(onyx.redo(run) if args.redo else onyx.undo(run, args.step))
    if args.json:
        print_json(undone)
    elif undone.files:
        print(plain("\n".join(undone.files)))
    if undone.conflicts:
        say(undone.refusal(f"`onyx diff {shlex.quote(run)}`"))
        return 1
    if undone.not_stored:
        say(f"These are ignored or large, so they stay as they are: {', '.join(undone.not_stored)}")
    if not undone.files:
        say(
            "No recorded change is left to take back."
            if undone.cut_short
            else "There is nothing to take back."
        )
    elif args.redo:
        say(f"Put back the changes to {counted(len(undone.files), 'file')}.")
    else:
        files = counted(len(undone.files), "file")
        say(f"Took back the changes to {files}. To put them back: onyx undo {shlex.quote(run)} --redo")
    if undone.cut_short:
        say(warning_about(undone.cut_short))
        return 1
    return 0
