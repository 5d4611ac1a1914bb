"""Queueing a run, or running it in this process until it ends or a signal stops it."""

import argparse
import asyncio
import contextlib
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from harness.errors import HarnessError
from onyx_vm.cli import detach, pipes
from onyx_vm.cli.person import Person
from onyx_vm.cli.reporting import not_started, report
from onyx_vm.console import say
from onyx_vm.model.records import Outcome, StopReason
from onyx_vm.service import Onyx, Started, Surroundings
from onyx_vm.trace.progress import Progress
from onyx_vm.trace.questions import Question

Begin = Callable[[Onyx, Surroundings], Awaitable[Started | Outcome]]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def queue(args: argparse.Namespace, submit: Callable[[Onyx], Coroutine[Any, Any, str]]) -> int:
    try:
        with Onyx() as onyx:
            id = asyncio.run(submit(onyx))
    except HarnessError as error:
        return report(not_started(error), args.json)
    detach.print_id(id, "queued", args.json)
    say(f"Run {id} is queued. Watch it with: onyx trace {id} --follow")
    return 0


def run_and_report(args: argparse.Namespace, begin: Begin) -> int:
    if args.detach and not detach.is_detached():
        return detach.relaunch()
    questions: list[Question] = []
    quiet = getattr(args, "quiet", False)
    progress = Progress()
    try:
        with Onyx() as onyx:
            outcome = asyncio.run(run_with_progress(onyx, begin, args.json, quiet=quiet, progress=progress))
            if outcome.run and outcome.reason is StopReason.QUESTION:
                questions = onyx.questions(onyx.find(outcome.run))
    except HarnessError as error:
        outcome = not_started(error)
    except KeyboardInterrupt:
        outcome = Outcome(None, "interrupted")
    was_asked = bool(questions) and questions[0].id in progress.printed_questions
    return report(outcome, args.json, questions, quiet=quiet, was_asked=was_asked)


async def run_with_progress(
    onyx: Onyx, begin: Begin, as_json: bool = False, *, quiet: bool = False, progress: Progress | None = None
) -> Outcome:
    progress = progress or Progress()
    options = Surroundings([progress.observe], progress.recall, waits_for_answers=detach.is_detached())
    if quiet:
        options.observers, options.recall = [], None
    person = Person(progress)
    if sys.stdin.isatty() and sys.stderr.isatty():
        options.ask, options.approve = person.ask, person.approve

    async def begin_and_detach() -> Started | Outcome:
        started = await begin(onyx, options)
        person.run = started.id if isinstance(started, Started) else ""
        if isinstance(started, Started) and detach.is_detached():
            options.ask = options.approve = None
            progress.close()
            detach.leave(started.id, as_json)
        return started

    with contextlib.closing(progress):
        return await run_to_end(begin_and_detach())


async def run_to_end(
    start: Awaitable[Started | Outcome], feed: Callable[[], Awaitable[None]] | None = None
) -> Outcome:
    """Start a run and wait for its outcome. A stop signal interrupts it, and so does an error in `feed`."""
    starting = asyncio.ensure_future(start)
    on_stop_signals(starting.cancel)
    try:
        started = await starting
    except asyncio.CancelledError:
        return Outcome(None, "interrupted")
    if isinstance(started, Outcome):
        return started
    on_stop_signals(started.interrupt)
    pipes.run = started.id

    async def feed_or_stop() -> None:
        try:
            if feed:
                await feed()
        except Exception:
            started.interrupt()
            raise

    feeding = asyncio.create_task(feed_or_stop())
    try:
        outcome = await started.outcome()
    finally:
        feeding.cancel()
    if feeding.done():
        feeding.result()
    return outcome


def on_stop_signals(action: Callable[[], object]) -> None:
    def on_signal() -> None:
        pipes.stop_was_asked.set()
        action()

    for number in _STOP_SIGNALS:
        # `nohup` asks that a closed terminal be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, on_signal)
