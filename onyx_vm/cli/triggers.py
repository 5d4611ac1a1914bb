"""What `onyx schedule` and `onyx webhook` share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from onyx_vm.cli import arguments
from onyx_vm.cli.person import confirm
from onyx_vm.console import plain, print_json, print_table, say
from onyx_vm.model.answers import read_words
from onyx_vm.model.records import Launch
from onyx_vm.model.triggers import D, Trigger, kind_of
from onyx_vm.service import Onyx
from onyx_vm.service.triggers import Triggers


def add_arguments(parser: argparse.ArgumentParser, *more_actions: str) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=["add", "list", "remove", "approve", *more_actions], default="list")
    add("name", nargs="?", metavar="NAME")
    add("program", nargs="?", metavar="PROGRAM", help="for add: a path or a name")
    add("words", nargs="*", metavar="name=value", help="for add: inputs of every run")
    add("--budget", metavar="DOLLARS", help="the budget of each run")
    add("--model", help="the default model of its agents")
    add("--max-agents", type=arguments.positive, metavar="N", help="how many agents may work at once")
    add("--all", action="store_true", help="for list: those of every project")
    add("--yes", action="store_true", help="for approve: do not ask")
    add("--json", action="store_true", help="print JSON")
    arguments.add_permission_flags(parser)


def check_arguments(args: argparse.Namespace, kind: type[D]) -> None:
    command = f"onyx {kind_of(kind)} {args.action}"
    if args.action == "add":
        if not args.program:
            raise HarnessError(f"Name it and its program: {command} NAME PROGRAM")
    elif args.action != "list" and not args.name:
        raise HarnessError(f"Say which one: {command} NAME")
    elif args.program or args.budget or args.model or args.max_agents or arguments.permissions(args).flags():
        raise HarnessError("Inputs, limits and permissions are given at `add`. Remove it, and add it again.")


def manage(
    triggers: Triggers,
    kind: type[D],
    args: argparse.Namespace,
    add: Callable[[Triggers, argparse.Namespace], None],
    details: Callable[[Trigger[D]], dict[str, Any]],
) -> None:
    match args.action:
        case "add":
            add(triggers, args)
        case "remove":
            _remove(triggers, triggers.find(kind, args.name))
        case "approve":
            _approve(triggers, triggers.find(kind, args.name), args.yes)
        case _:
            _show_list(triggers, kind, args, details)


def launch(onyx: Onyx, args: argparse.Namespace) -> Launch:
    return onyx.launch(
        args.program,
        words=read_words(args.words),
        model=args.model,
        budget=args.budget,
        max_agents=args.max_agents,
        permissions=arguments.permissions(args),
    )


def warn_unless_served(triggers: Triggers) -> None:
    if not triggers.addresses():
        say("Nothing is serving, so no run starts yet. Run `onyx serve`, or `onyx serve --install`.")


def _show_list(
    triggers: Triggers,
    kind: type[D],
    args: argparse.Namespace,
    details: Callable[[Trigger[D]], dict[str, Any]],
) -> None:
    found = triggers.all(kind) if args.all else triggers.of_project(kind)
    listed = [_summary(triggers, each, details(each)) for each in found]
    if args.json:
        return print_json(listed)
    if not listed:
        return say(f"There is none here. `onyx {kind_of(kind)} add --help` shows how to add one.")
    columns = [name for name in listed[0] if name != "problem" and (args.all or name != "project")]
    header = [name.upper().replace("_", " ") for name in columns]
    print_table(header, [[each[name] or "" for name in columns] for each in listed])
    for each in listed:
        if each["problem"]:
            print(plain(f"\n{each['name']} does not start: {each['problem']}"))
    return warn_unless_served(triggers)


def _summary(triggers: Triggers, trigger: Trigger[D], details: dict[str, Any]) -> dict[str, Any]:
    launch, last, problem = trigger.definition.launch, triggers.record(trigger.run), trigger.problem
    try:
        triggers.approved_sources(trigger)
    except HarnessError as error:
        problem = str(error)
    return {
        "name": trigger.name,
        "program": Path(launch.path).name,
        **details,
        "budget": str(launch.budget),
        "grants": " ".join(triggers.grants(trigger)),
        "last_run": last and last.id,
        "status": last and last.status,
        "project": trigger.project,
        "problem": problem or None,
    }


def _remove(triggers: Triggers, trigger: Trigger[D]) -> None:
    triggers.delete(trigger)
    say(f"Removed the {trigger}. Its runs are kept, and one that is at work goes on.")


def _approve(triggers: Triggers, trigger: Trigger[D], without_asking: bool) -> None:
    diff, texts = triggers.changes(trigger)
    if texts == trigger.definition.approved:
        return say("Its source has not changed.")
    print(plain(diff), flush=True)
    grants = " ".join(triggers.grants(trigger)) or "the default permissions"
    if not (without_asking or confirm(f"Let this source run with {grants}?")):
        raise HarnessError("It is not approved. Answer yes at a terminal, or add --yes.")
    triggers.approve(trigger, texts)
    return say(f"Approved the {trigger}.")
