"""Start a new run from the current source, keeping the finished steps that are still valid."""

import argparse
import asyncio

import msgspec

from onyx_vm.cli import arguments, running
from onyx_vm.console import plain, print_json, print_table, say
from onyx_vm.model.answers import read_words
from onyx_vm.model.records import Launch
from onyx_vm.service import Onyx, RetryUnanswered, Started, Surroundings
from onyx_vm.trace.words import counted, dollars


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser)
    arguments.add_inputs(parser)
    parser.add_argument(
        "--redo", action="append", default=[], metavar="STEP", help="run this step again; * matches any text"
    )
    parser.add_argument(
        "--redo-failed", action="store_true", help="also repeat the failures that the program handled"
    )
    parser.add_argument(
        "--keep", action="store_true", help="keep steps even if their files have changed since"
    )
    parser.add_argument(
        "--redo-stale", action="store_true", help="repeat steps whose files have changed since"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only show what would be kept and what would run"
    )
    parser.add_argument("--id", metavar="NAME", help="a name for the new run")
    arguments.add_run_flags(parser)


def main(args: argparse.Namespace) -> int:
    if args.dry_run:
        return _dry_run(args)
    if arguments.wants_queue(args):
        return running.queue(args, lambda onyx: onyx.queue(_launch(onyx, args), args.id, pool=args.pool))

    async def begin(onyx: Onyx, options: Surroundings) -> Started:
        return await onyx.start(_launch(onyx, args), options, args.id)

    return running.run_and_report(args, begin)


def _launch(onyx: Onyx, args: argparse.Namespace) -> Launch:
    launch = onyx.retry_launch(
        args.run,
        redo=args.redo,
        redo_failed=args.redo_failed,
        keep=args.keep,
        redo_stale=args.redo_stale,
        input=arguments.read_input(args.input),
        words=read_words(args.words),
        model=args.model,
        budget=args.budget,
        permissions=arguments.permissions(args),
    )
    if (named := onyx.find(args.run).id) != launch.replaces:
        say(f"Run {named} has been retried before, so this goes on from the newest retry, {launch.replaces}.")
    return launch


def _dry_run(args: argparse.Namespace) -> int:
    with Onyx() as onyx:
        plan, outcome = asyncio.run(onyx.plan(_launch(onyx, args)))
    if args.json:
        print_json(msgspec.to_builtins(plan, builtin_types=[type(plan.saved_usd)]) | {"error": outcome.error})
        return 0
    groups = (("keep", plan.kept), ("live", plan.live), ("later", plan.later))
    rows = [
        (verdict, each.step, each.source, dollars(each.cost_usd) if each.cost_usd else "", each.why)
        for verdict, group in groups
        for each in group
    ]
    print_table(("", "STEP", "SOURCE", "COST", "WHY"), rows)
    print(f"\nKept: {counted(len(plan.kept), 'step')}. Saved: {dollars(plan.saved_usd)}.")
    if plan.later:
        print("A later step, also a command, runs again if it was edited, or a live one leaves other files.")
    if plan.taken_back:
        print(plain(f"Earlier output would be taken back from: {', '.join(plan.taken_back)}"))
    if plan.briefing_changes:
        print(plain(f"Changed since its agents ran, whose work is kept: {', '.join(plan.briefing_changes)}."))
    if plan.question:
        print(plain(f"It would ask first. {RetryUnanswered(plan.question)}"))
    if error := outcome.error:
        print(plain(f"It would fail at {error.file}:{error.line} with {error.type}: {error.message}"))
    elif not plan.live:
        print("It would finish with no live work.")
    return 0
