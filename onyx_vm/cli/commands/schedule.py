"""Run a program at set times, while `onyx serve` is up. `run` fires a schedule now, in this terminal."""

import argparse
import asyncio
import time

from harness.errors import HarnessError
from onyx_vm.cli import running
from onyx_vm.cli import triggers as shared
from onyx_vm.console import print_json, say
from onyx_vm.model.triggers import Schedule, Trigger
from onyx_vm.serve import timetable
from onyx_vm.serve.schedules import fire_now
from onyx_vm.service import Onyx
from onyx_vm.service.triggers import Triggers


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_arguments(parser, "run")
    when = parser.add_mutually_exclusive_group().add_argument
    when("--cron", metavar="FIELDS", help='minute, hour, day, month and weekday, as in "0 2 * * 1-5"')
    when("--every", metavar="TIME", help="such as 30m, 6h or 1d")
    parser.add_argument("--tz", metavar="ZONE", help="for --cron, such as Europe/Berlin (default: local)")
    parser.add_argument("-q", "--quiet", action="store_true", help="for run: print no progress")
    parser.add_argument("--detach", action="store_true", help="for run: go on in the background")


def main(args: argparse.Namespace) -> int:
    shared.check_arguments(args, Schedule)
    if args.action == "run":
        return running.run_and_report(
            args, lambda onyx, options: fire_now(Triggers(onyx), args.name, options)
        )
    with Onyx() as onyx:
        shared.manage(Triggers(onyx), Schedule, args, _add, _details)
    return 0


def _add(triggers: Triggers, args: argparse.Namespace) -> None:
    if not (args.cron or args.every) or (args.every and args.tz):
        raise HarnessError('Say when, as in --cron "0 2 * * 1-5" --tz Europe/Berlin, or else --every 30m.')
    schedule = Schedule(launch=shared.launch(triggers.onyx, args))
    if args.cron:
        schedule.cron, schedule.timezone = args.cron, timetable.read_timezone(args.tz)
    else:
        schedule.every = timetable.read_interval(args.every)
    now = time.time()
    details = _details(
        asyncio.run(triggers.add(args.name, schedule, timetable.next_time(schedule, now, now)))
    )
    if args.json:
        print_json({"name": args.name, **details})
    say(f"Added {args.name}. It first fires {details['next']}. Each run's budget: {schedule.launch.budget}.")
    shared.warn_unless_served(triggers)


def _details(trigger: Trigger[Schedule]) -> dict[str, str]:
    schedule = trigger.definition
    return {"when": timetable.describe(schedule), "next": timetable.local_time(schedule, trigger.due)}
