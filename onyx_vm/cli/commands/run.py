"""Run a program in the current folder. Progress goes to standard error, and the result to standard output."""

import argparse
import asyncio
import sys

from onyx_vm.cli import arguments, running
from onyx_vm.console import plain, print_table
from onyx_vm.model.answers import read_words
from onyx_vm.model.records import Launch
from onyx_vm.service import Onyx, Started, Surroundings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-h", "--help", action="store_true", help="show this, or with PROGRAM its inputs")
    parser.add_argument(
        "program", nargs="?", metavar="PROGRAM", help="a name, a path, or FILE:NAME for one program of a file"
    )
    arguments.add_inputs(parser)
    parser.add_argument(
        "--max-agents", type=arguments.positive, metavar="N", help="how many agents may work at once"
    )
    parser.add_argument(
        "--batch", action="store_true", help="use the batch API: half price, but a call can take a day"
    )
    parser.add_argument("--id", metavar="NAME", help="a name for the run")
    arguments.add_run_flags(parser)
    parser.add_argument(
        "--git", metavar="REMOTE", help="with --queue: the worker fetches HEAD from this remote"
    )
    parser.set_defaults(parser=parser)


def main(args: argparse.Namespace) -> int:
    if args.program is None:
        args.parser.print_help(sys.stdout if args.help else sys.stderr)
        return 0 if args.help else 2
    if args.help:
        return _describe(args.program)
    if arguments.wants_queue(args):
        return running.queue(
            args, lambda onyx: onyx.queue(_launch(onyx, args), args.id, pool=args.pool, git=args.git)
        )

    async def begin(onyx: Onyx, options: Surroundings) -> Started:
        return await onyx.start(_launch(onyx, args), options, args.id)

    return running.run_and_report(args, begin)


def _launch(onyx: Onyx, args: argparse.Namespace) -> Launch:
    return onyx.launch(
        args.program,
        arguments.read_input(args.input),
        words=read_words(args.words),
        model=args.model,
        budget=args.budget,
        max_agents=args.max_agents,
        batch=args.batch,
        permissions=arguments.permissions(args),
    )


def _describe(program: str) -> int:
    with Onyx() as onyx:
        loaded = asyncio.run(onyx.describe(onyx.launch(program)))
    usage = (f"{each.name}=…" if each.default is None else f"[{each.name}=…]" for each in loaded.parameters)
    print(plain(f"usage: onyx run {program} {' '.join(usage)}\n\n{loaded.description}".strip()), end="\n\n")
    if loaded.parameters:
        rows = [
            (p.name, p.type, "required" if p.default is None else p.default, p.description)
            for p in loaded.parameters
        ]
        print_table(("INPUT", "TYPE", "DEFAULT", ""), rows)
    if loaded.needs:
        print(plain(f"\nIt needs: {', '.join(loaded.needs)}"))
    print("\n`onyx run --help` lists the options of every run.")
    return 0
