"""The `onyx` command. Each subcommand is a module in `commands`, imported only when it is the one called."""

import os
import sys
from importlib import import_module

from harness.import_path import drop_editable_projects

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse

OPEN_FILES = 10_240

COMMANDS = {
    "run": "run a program",
    "resume": "carry on a stopped run",
    "retry": "run today's source, keeping the finished work that is still valid",
    "runs": "list or prune runs",
    "trace": "show what a run did, and why it failed",
    "diff": "show what a run changed in the files",
    "undo": "take a run's changes to the files back",
    "cost": "show what all runs have spent",
    "notify": "send a message to a run or one of its agents",
    "pause": "hold a run",
    "cancel": "end a run, after its finally blocks",
    "answer": "answer a run's question",
    "state": "read and change lasting state",
    "programs": "list the programs that can be run",
    "check": "find mistakes in programs without running them",
    "new": "write a starter program and its test",
    "chat": "talk to the main agent",
    "repl": "script agents live",
    "mcp": "serve Onyx to another agent",
    "serve": "fire schedules, take webhooks and resume runs",
    "schedule": "run a program at set times",
    "webhook": "run a program for each POST",
    "ui": "open the web page",
    "models": "list models with their prices",
    "login": "sign in with a subscription",
    "logout": "forget a subscription",
    "doctor": "say what is set up and what is not",
    "kb": "add to and search the knowledge base",
    "memory": "read and change what agents remember",
    "skills": "list, add and update skills",
    "learn": "run and review the learning passes",
    "worker": "take runs from a shared Postgres store",
    "store": "copy runs and state to another store",
}


def main() -> int:
    drop_editable_projects()
    name, *words = sys.argv[1:] or ["--help"]
    if name == "--version":
        from importlib.metadata import version

        print("onyx", version("onyx-vm"))
        return 0
    if name not in COMMANDS:
        return _usage(name)
    if name in ("run", "resume", "retry", "chat", "repl"):
        from onyx_vm.guest_process import start_early

        start_early()
    from onyx_vm.cli.pipes import never_blocking

    try:
        with never_blocking():
            return _dispatch(name, words)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def build_parser(name: str) -> "argparse.ArgumentParser":
    import argparse

    command = import_module(f"{__name__}.commands.{name}")
    parser = argparse.ArgumentParser(
        prog=f"onyx {name}", description=command.__doc__, conflict_handler="resolve"
    )
    command.configure(parser)
    add_logging_flags(parser)
    return parser


def add_logging_flags(parser: "argparse.ArgumentParser") -> None:
    parser.add_argument("-v", "--verbose", action="store_true", help="log what Onyx itself does")
    parser.add_argument("--log-json", action="store_true", help="log one JSON object a line")


def _dispatch(name: str, words: list[str]) -> int:
    import gc
    import logging
    import resource

    from harness.errors import HarnessError
    from onyx_vm.console import LogHandler, say

    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    # Each agent at work holds a connection, and the usual soft limit is 256 or 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES) if hard > 0 else OPEN_FILES), hard)
    )
    # Imports make many objects and no garbage.
    gc.disable()
    command = import_module(f"{__name__}.commands.{name}")
    gc.freeze()
    # A wide fan-out is many live objects and few cycles. At the usual 700, collecting was a sixth of its CPU.
    gc.set_threshold(50_000, 50)
    # Once it has freed a block this large, glibc stops mapping new memory for each socket read and request.
    bytes(4_000_000)
    gc.enable()
    parser = build_parser(name)
    # Options may stand between the other words, which argparse cannot do for a command with subcommands.
    parse = parser.parse_args if parser._subparsers else parser.parse_intermixed_args
    args = parse(words)
    logging.lastResort = LogHandler(logging.WARNING)  # A warning can quote a repository or a server.
    if args.verbose or args.log_json:
        from onyx_vm.trace import diagnostics

        diagnostics.configure(verbose=args.verbose, as_json=args.log_json)
    try:
        status: int = command.main(args)
    except HarnessError as error:
        say(f"onyx {name}: {error}")
        return 2
    except OSError as error:
        if error.filename is None:
            raise
        say(f"onyx {name}: {error.filename}: {error.strerror}. Put that right, and try again.")
        return 2
    return status


def _usage(asked: str) -> int:
    commands = "\n".join(f"  {name:<9} {purpose}" for name, purpose in COMMANDS.items())
    text = f"usage: onyx COMMAND [--help]\n       onyx --version\n\n{commands}"
    if asked in ("-h", "--help", "help"):
        print(text)
        return 0
    print(f"onyx: there is no command {asked!r}.\n{text}", file=sys.stderr)
    return 2
