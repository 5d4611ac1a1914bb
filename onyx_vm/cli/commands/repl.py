"""Open an interactive Python session, with the API imported and `await` at the top level."""

import argparse

from onyx_vm.chat.display import Display
from onyx_vm.chat.scripting import Scripting
from onyx_vm.chat.statements import statements
from onyx_vm.cli import arguments, reporting, running, sessions
from onyx_vm.model.records import Outcome
from onyx_vm.service import Onyx


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_session_flags(parser)


def main(args: argparse.Namespace) -> int:
    if sessions.has_terminal():
        outcome = sessions.with_service(lambda onyx: sessions.in_terminal(Scripting, onyx, args))
    else:
        outcome = sessions.with_service(lambda onyx: _from_pipe(onyx, args))
    return reporting.report_session("repl", outcome)


async def _from_pipe(onyx: Onyx, args: argparse.Namespace) -> Outcome:
    session = Scripting(onyx, Display())

    async def feed() -> None:
        await session.until(lambda: session.is_idle)
        async for statement in statements(sessions.piped_lines()):
            await session.enter(statement)
            await session.until(lambda: session.is_idle)
        session.leave()

    return await running.run_to_end(sessions.start(session, args), feed)
