"""Talk to an agent that can do work itself, or write, run and watch programs."""

import argparse
import asyncio
import contextlib
import sys

import msgspec

from harness.errors import HarnessError
from onyx_vm.chat.conversation import Chat
from onyx_vm.chat.display import Display
from onyx_vm.cli import arguments, reporting, running, sessions
from onyx_vm.console import print_json
from onyx_vm.model.answers import MAX_TEXT
from onyx_vm.model.protocol import Failure
from onyx_vm.model.records import Outcome, StopReason
from onyx_vm.service import Onyx

POLL_SECONDS = 0.04


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p", "--prompt", metavar="TEXT", help="send this, print the reply and exit; - reads standard input"
    )
    parser.add_argument("--json", action="store_true", help="with -p, print the outcome as one JSON object")
    parser.add_argument("--ask", action="store_true", help="ask before each tool call that can write or run")
    arguments.add_session_flags(parser)


def main(args: argparse.Namespace) -> int:
    try:
        if args.prompt is None and not args.json and sessions.has_terminal():
            outcome = sessions.with_service(lambda onyx: sessions.in_terminal(Chat, onyx, args))
        else:
            outcome = sessions.with_service(lambda onyx: _unattended(onyx, args))
    except HarnessError as error:
        if not args.json:
            raise
        return reporting.report(reporting.not_started(error), as_json=True)
    can_continue = outcome.status != "completed" or outcome.result is not None
    if outcome.reason is StopReason.CLOSED:
        outcome = msgspec.structs.replace(outcome, status="completed", error=None)
    if args.json:
        print_json(outcome.summary())
    return reporting.report_session(
        "chat", outcome, can_continue=can_continue and outcome.status != "cancelled"
    )


async def _unattended(onyx: Onyx, args: argparse.Namespace) -> Outcome:
    """From -p, or a message a line from a pipe. It stays until nothing more can happen without a person."""
    chat = Chat(onyx, Display(prints_results=not args.json))
    prompt = (
        sys.stdin.buffer.read(4 * MAX_TEXT).decode("utf-8-sig", "replace")
        if args.prompt == "-"
        else args.prompt
    )
    if prompt is not None and not 0 < len(prompt.strip()) <= MAX_TEXT:
        raise HarnessError(f"-p takes a text of 1 to {MAX_TEXT:,} characters.")

    if prompt is not None and (args.ask or (args.resume and chat.find(args.resume).launch.asks)):
        raise HarnessError("This chat asks before each change, and with -p nobody can answer. Leave out -p.")

    async def feed() -> None:
        if prompt is None:
            lines = sessions.piped_lines()
            while (line := await lines.get()) is not None:
                await chat.enter(line)
                await chat.until(lambda: chat.is_idle or chat.wants_answer)
        else:
            await chat.enter(prompt)
        seen = -1
        # It must be quiet at two polls in a row, so that a task that was about to wake has run.
        while not (chat.run.is_quiet() and seen == chat.tree.seq and not (chat.news.wakes and chat.is_idle)):
            seen = chat.tree.seq
            await asyncio.sleep(POLL_SECONDS)
        chat.leave()

    # With -p it leaves after one reply, and would cut a round of learning short.
    async with chat.while_open() if prompt is None else contextlib.nullcontext():
        outcome = await running.run_to_end(sessions.start(chat, args), feed)
    if outcome.status == "completed" or outcome.reason is StopReason.CLOSED:
        outcome.result = chat.last_reply or None
        if error := chat.last_error or chat.mistake:
            outcome.status, outcome.error = "failed", error
        if question := next(iter(chat.background.questions.values()), None):
            outcome.status = "suspended"
            outcome.error = Failure(StopReason.QUESTION, question.ask.question, step=question.step)
    return outcome
