"""Learn memory and skills from this project's runs, and review or undo the changes."""

import argparse
import asyncio
from collections.abc import Callable
from typing import Any

from harness.errors import ConfigError
from harness.learned.changes import refresh
from harness.learned.history import history, undo
from harness.learning import review
from harness.learning.instructions import check_agent
from harness.learning.settings import PASSES, LearningSettings, Switch, switch_of
from harness.providers.catalog import Models
from onyx_vm.cli import reporting, running
from onyx_vm.console import plain, print_json, print_table, say
from onyx_vm.service import Onyx, Started, Surroundings, learning
from onyx_vm.service.terms import read_limit
from onyx_vm.trace.words import dollars

SHOWN_CHARS = 90


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_status, agent=None)
    parser.add_argument("--json", action="store_true", help="the same as status --json")
    actions = parser.add_subparsers(metavar="COMMAND")

    def command(action: Callable[[argparse.Namespace], int | None], purpose: str) -> argparse.ArgumentParser:
        added = actions.add_parser(action.__name__[1:], help=purpose, description=purpose)
        added.set_defaults(action=action)
        added.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
        return added

    command(_status, "show whether learning is on, its cost, and what awaits review")
    run = command(_run, "run one round now")
    run.add_argument("passes", nargs="*", type=_pass, metavar="PASS", help=f"default: {' '.join(PASSES)}")
    run.add_argument("--agent", metavar="NAME", help="only for this agent")
    start = command(_start, "switch learning on for this project")
    for each in (run, start):
        each.add_argument("--model", help="the model, if no `deep` role is set")
        each.add_argument("--budget", metavar="DOLLARS", help="default: `budget` under [learning]")
    command(_stop, "switch it off")
    command(_queue, "list the proposals that wait for review")
    command(_show, "show a proposal or a change, with its diff").add_argument("id", metavar="ID")
    command(_approve, "apply proposals").add_argument("ids", nargs="+", metavar="ID")
    command(_reject, "decline proposals").add_argument("ids", nargs="+", metavar="ID")
    listing = command(_history, "list who changed what, and when")
    listing.add_argument("--limit", type=int, default=50, metavar="N")
    command(_undo, "take a change back").add_argument(
        "id", nargs="?", metavar="ID", help="default: the latest"
    )


def main(args: argparse.Namespace) -> int:
    with Onyx() as args.onyx:
        args.project = learning.project_of(args.onyx)
        refresh(args.project)
        return args.action(args) or 0


def _pass(name: str) -> str:
    if name.replace("-", "_") not in PASSES:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PASSES)}")
    return name.replace("-", "_")


def _status(args: argparse.Namespace) -> None:
    onyx = args.onyx
    settings, switch = LearningSettings.of(onyx.config), switch_of(args.project) or Switch(onyx.project)
    spent, rounds = learning.spent_today(onyx), learning.rounds(onyx)
    status = {
        "on": switch.on,
        "budget": switch.budget or settings.budget,
        "spent": float(spent),
        "last_round": f"run {rounds[0].id}, {rounds[0].status}" if rounds else None,
        "passes": [name for name in PASSES if settings.allows(name, "")],
        "autonomous": settings.is_autonomous(""),
        "cadence": settings.cadence,
        "waiting": len(review.queue(args.project)),
        "folder": args.project.folder,
    }
    lines = [
        f"Learning is {'on' if switch.on else 'off: `onyx learn start`, or `onyx learn run` for one round'}.",
        f"It has spent {dollars(spent)} of ${status['budget']:g} in the last day.",
        f"Last round in the background: {status['last_round'] or 'none'}",
        f"Waiting for review: {status['waiting']}",
        f"Folder: {args.project.folder}",
    ]
    _tell(args, status, "\n".join(lines))


def _run(args: argparse.Namespace) -> int:
    async def begin(onyx: Onyx, options: Surroundings) -> Started:
        Models(onyx.config, args.model).get("deep")
        usual = LearningSettings.of(onyx.config).budget
        launch = learning.launch(onyx, args.model, args.budget or usual, passes=args.passes, agent=args.agent)
        return await onyx.start(launch, options)

    if args.agent:
        check_agent(args.project, args.agent)
    outcome = asyncio.run(running.run_with_progress(args.onyx, begin, quiet=True))
    summary = outcome.run_summary
    if summary and not args.json:
        print(plain("\n".join(summary.details) or summary.outcome))
        outcome.result = outcome.run_summary = None
    status = reporting.report(outcome, args.json)
    return int(summary.fell_short) if summary else status


def _start(args: argparse.Namespace) -> None:
    limit = float(read_limit(args.budget).dollars or 0) if args.budget else None
    if limit == 0:
        raise ConfigError("Learning in the background needs a daily limit. Give --budget in dollars.")
    _tell(args, {"on": True}, learning.turn_on(args.onyx, limit, args.model))


def _stop(args: argparse.Namespace) -> None:
    Switch(args.onyx.project).save(args.project)
    for run in learning.rounds(args.onyx):
        if not run.has_ended:
            asyncio.run(args.onyx.cancel(run.id))
    _tell(args, {"on": False}, "Learning is off.")


def _queue(args: argparse.Namespace) -> None:
    _table(args, review.queue(args.project), "Nothing waits for review.")


def _history(args: argparse.Namespace) -> None:
    _table(args, history(args.project, max(args.limit, 0)), "Nothing has been changed here.")


def _show(args: argparse.Namespace) -> None:
    shown = review.show(args.project, args.id)
    parts = [shown["title"], f"{shown['author']}, {shown['time']}", shown["evidence"], shown.get("problem")]
    _tell(args, shown, "\n".join([*filter(None, parts), "", shown["diff"].rstrip()]))


def _approve(args: argparse.Namespace) -> None:
    for id in args.ids:
        change = review.approve(args.project, id)
        _tell(args, change, f"Applied: {change['title']}")


def _reject(args: argparse.Namespace) -> None:
    for id in args.ids:
        proposal = review.reject(args.project, id)
        _tell(args, proposal, f"Rejected: {proposal['title']}")


def _undo(args: argparse.Namespace) -> None:
    change = undo(args.project, args.id)
    _tell(args, change, f"Applied: {change['title']}\n{change['evidence']}".strip())


def _tell(args: argparse.Namespace, value: object, text: str) -> None:
    if args.json:
        print_json(value)
    else:
        print(plain(text))


def _table(args: argparse.Namespace, rows: list[dict[str, Any]], if_empty: str) -> None:
    if args.json:
        print_json(rows)
    elif rows:
        titles = [("(undone) " if row.get("undone") else "") + row["title"][:SHOWN_CHARS] for row in rows]
        cells = [
            (row["id"], row["time"], row["author"], title) for row, title in zip(rows, titles, strict=True)
        ]
        print_table(("ID", "WHEN", "WHO", "WHAT"), cells)
    else:
        say(if_empty)
