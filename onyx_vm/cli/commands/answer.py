"""Answer the question that a run is waiting on. With no VALUE, list its open questions."""

import argparse
import asyncio

from onyx_vm.cli.arguments import add_run
from onyx_vm.console import print_json, print_table, say
from onyx_vm.model.answers import answer_command
from onyx_vm.service import Onyx


def configure(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("value", nargs="?", metavar="VALUE", help="text, a number, yes or no, or JSON")
    parser.add_argument("--to", metavar="QUESTION", help="the question's id or step (default: the oldest)")
    parser.add_argument("--json", action="store_true", help="list the questions as JSON")


def main(args: argparse.Namespace) -> int:
    with Onyx() as onyx:
        record = onyx.find(args.run)
        if args.value is not None:
            taken = asyncio.run(onyx.answer(record.id, args.value, args.to))
            queued = onyx.is_queued(record)
            later = "The run waits for a worker." if queued else f"Carry on with: onyx resume {record.id}"
            say("Answered." if taken else f"Recorded. {later}")
        elif args.json:
            print_json(onyx.questions(record))
        else:
            rows = [
                (each.step, each.source, each.question, answer_command(record.id, each.schema, each.id))
                for each in onyx.questions(record)
            ]
            print_table(("STEP", "SOURCE", "QUESTION", "ANSWER WITH"), rows)
    return 0
