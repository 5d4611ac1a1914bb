"""What `onyx chat` and `onyx repl` share: starting a session, and its input from a terminal or a pipe."""

import argparse
import asyncio
import codecs
import concurrent.futures
import contextlib
import io
import itertools
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from harness.errors import HarnessError
from onyx_vm.chat.display import Display
from onyx_vm.chat.session import Session
from onyx_vm.cli.arguments import permissions
from onyx_vm.cli.running import run_to_end
from onyx_vm.model.answers import MAX_TEXT
from onyx_vm.model.records import Outcome
from onyx_vm.service import Onyx, Started

S = TypeVar("S", bound=Session)
Lines = asyncio.Queue[str | None]
"""None ends the input."""
LINES_AHEAD = 100_000


def has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def piped_lines() -> Lines:
    """Lines written together arrive together, so an empty queue means that the writer has paused."""
    lines = Lines(LINES_AHEAD)
    loop = asyncio.get_running_loop()

    async def add(batch: Sequence[str | None]) -> None:
        for line in batch:
            await lines.put(line)

    def read() -> None:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")("replace"), True)
        unfinished = ""
        with contextlib.suppress(RuntimeError, concurrent.futures.CancelledError):  # The session has ended.
            while data := os.read(0, 1 << 16):
                *whole, unfinished = (unfinished + decoder.decode(data)).split("\n")
                unfinished = unfinished[: MAX_TEXT + 1]  # Enough to be refused as too long.
                asyncio.run_coroutine_threadsafe(add(whole), loop).result()
            last = unfinished + decoder.decode(b"", final=True)
            asyncio.run_coroutine_threadsafe(add([last.removesuffix("\n"), None]), loop).result()

    # Not in the loop's thread pool, which would wait at exit for a read that never returns.
    threading.Thread(target=read, daemon=True).start()
    return lines


async def in_terminal(kind: Callable[[Onyx, Display], S], onyx: Onyx, args: argparse.Namespace) -> Outcome:
    from onyx_vm.chat.screen import Screen

    screen, lines = Screen(), Lines()
    session = kind(onyx, screen)
    session.options.approve, session.options.waits_for_answers = session.questions.approve, True
    session.questions.needs_number = False
    screen.note(f"Onyx {session.name}. /help lists the commands, and Ctrl-D leaves.")
    screen.draw()

    async def feed() -> None:
        early = lines.qsize()
        for number in itertools.count():
            line = await lines.get()
            if line and number < early and session.questions.targets().of(line):
                screen.note(f"Not sent, since it was typed before the question was shown: {line}", "yellow")
                continue
            await session.enter("/exit" if line is None else line)

    # The prompt comes first. What is typed before the run has begun waits in `lines`.
    keyboard = asyncio.create_task(screen.attend(session, lines.put_nowait))
    keyboard.add_done_callback(lambda _: session.interrupt())
    await asyncio.sleep(0.005)
    try:
        async with session.while_open():
            return await run_to_end(start(session, args), feed)
    finally:
        keyboard.cancel()
        await asyncio.wait([keyboard])
        screen.end_stream()
        screen.draw()
        if not keyboard.cancelled():
            keyboard.result()


async def start(session: Session, args: argparse.Namespace) -> Started:
    allowed = permissions(args)
    if getattr(args, "ask", False):
        session.ask_before_changes()
    if not args.resume:
        return await session.start(
            model=args.model, budget=args.budget, max_agents=args.max_agents, permissions=allowed
        )
    if args.max_agents or (args.model and "model" not in session.commands):
        flag = "--max-agents" if args.max_agents else "--model"
        raise HarnessError(f"A continued {session.name} keeps its {flag}. Leave that out.")
    return await session.resume(args.resume, args.budget, allowed, args.model)


def with_service(work: Callable[[Onyx], Coroutine[Any, Any, Outcome]]) -> Outcome:
    with Onyx() as onyx:
        return asyncio.run(work(onyx))
