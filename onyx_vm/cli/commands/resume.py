"""Continue a run that was interrupted, suspended or paused, from the source stored with it."""

import argparse
import asyncio
import contextlib

from harness.errors import HarnessError
from onyx_vm.cli import arguments, reporting, running
from onyx_vm.console import say
from onyx_vm.model.records import Outcome
from onyx_vm.service import Onyx, Started, Surroundings


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_run(parser, nargs="?")
    parser.add_argument("--all", action="store_true", help="resume every interrupted run")
    parser.add_argument("--to", metavar="AGENT", help="resume only this paused agent or program")
    parser.add_argument(
        "--write-off", action="store_true", help="stop counting the calls whose cost was never reported"
    )
    arguments.add_run_flags(parser)


def main(args: argparse.Namespace) -> int:
    if args.all == bool(args.run) or (args.all and (args.detach or args.queue)):
        raise HarnessError("Name one run, or give --all, which stays in the foreground.")
    if args.all and arguments.permissions(args).flags():
        raise HarnessError("With --all, each run keeps its permissions. Name one run to give it more.")
    if args.write_off and (args.all or args.queue):
        raise HarnessError("--write-off is for one run that is resumed here. Leave out --all and --queue.")

    async def submit(onyx: Onyx) -> str:
        return onyx.requeue(
            args.run, pool=args.pool, budget=args.budget, permissions=arguments.permissions(args)
        )

    if arguments.wants_queue(args):
        return running.queue(args, submit)
    if args.all:
        with Onyx() as onyx:
            return asyncio.run(_resume_all(onyx, args))
    with contextlib.suppress(HarnessError), Onyx() as onyx:
        if args.to or onyx.is_paused(args.run):
            return _unpause(onyx, args)

    async def begin(onyx: Onyx, options: Surroundings) -> Started | Outcome:
        record = onyx.find(args.run)
        if record.status == "completed" and record.outcome and not onyx.retried_as(record):
            return record.outcome
        options.writes_off = args.write_off
        return await onyx.resume(
            record.id, options, budget=args.budget, permissions=arguments.permissions(args)
        )

    return running.run_and_report(args, begin)


def _unpause(onyx: Onyx, args: argparse.Namespace) -> int:
    try:
        if args.budget or args.write_off or arguments.permissions(args).flags():
            raise HarnessError("A live run keeps its budget and permissions. Stop it first to change them.")
        asyncio.run(onyx.pause(args.run, args.to, paused=False))
    except HarnessError as error:
        return reporting.report(reporting.not_started(error), args.json)
    say(f"{args.to or 'The run'} goes on.")
    return 0


async def _resume_all(onyx: Onyx, args: argparse.Namespace) -> int:
    stopped = asyncio.Event()
    statuses = [0]

    def stop() -> None:
        stopped.set()
        onyx.interrupt_all()

    async def report_when_done(run: Started) -> None:
        statuses.append(reporting.report(await run.outcome(), args.json))

    running.on_stop_signals(stop)
    waiting = [
        record
        for record in onyx.runs(everywhere=True)
        if record.status == "interrupted" and not record.is_session
    ]
    say(f"Interrupted runs: {', '.join(record.id for record in waiting) or 'none'}.")
    async with asyncio.TaskGroup() as group:
        for record in reversed(waiting):
            try:
                options = Surroundings(waits_for_answers=True)
                started = await onyx.resume(record.id, options, budget=args.budget)
                group.create_task(report_when_done(started))
            except HarnessError as error:
                statuses.append(reporting.report(reporting.not_started(error), args.json))
            if stopped.is_set():
                stop()
                break
    return max(statuses)
