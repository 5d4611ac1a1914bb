"""Manage skills, packs (collections of skills) and forks (copies that learning has changed)."""

import argparse
import asyncio
from collections.abc import Callable
from itertools import takewhile

from harness.errors import ToolError
from harness.learned.changes import Edit, changing
from harness.learned.folders import Project
from harness.learned.history import PERSON, diff_file, history
from harness.learned.proposals import proposals
from harness.learning import review
from harness.skills.forks import conflicts_of
from harness.skills.learned import Learned, spellings
from harness.skills.library import Library, load_library
from harness.skills.packs import Installed, add_pack, packs, remove_pack, update_pack
from harness.skills.skill import relocate
from onyx_vm.console import plain, print_json, print_table, say
from onyx_vm.service import learning

SHOWN_CHARS = 80


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list, json=False)
    actions = parser.add_subparsers(metavar="COMMAND")

    def command(action: Callable[..., int | None], purpose: str, *words: str) -> argparse.ArgumentParser:
        added = actions.add_parser(action.__name__[1:], help=purpose, description=purpose)
        added.set_defaults(action=action)
        for word in words:
            added.add_argument(word, metavar=word.upper())
        return added

    listing = command(_list, "list the skills, and report those that cannot load")
    for each in (parser, listing, command(_show, "print a skill", "name")):
        each.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    command(_diff, "show how a fork differs from its source", "name")
    resolve = command(_resolve, "show or settle a fork's conflicts with its source", "name")
    resolve.add_argument("--keep", choices=("fork", "source"), help="the side that wins each conflict")
    command(_drop, "delete a fork or a learned skill", "name")
    add = command(_add, "add a pack from a git URL or a folder", "source")
    add.add_argument("--name", help="default: the last part of SOURCE")
    update = command(_update, "fetch packs again, and merge their changes into forks")
    update.add_argument("packs", nargs="*", metavar="PACK", help="default: all")
    command(_remove, "remove a pack", "pack")


def main(args: argparse.Namespace) -> int:
    return args.action(learning.project_here(), args) or 0


def _load(project: Project) -> Library:
    """The library, having said what needs a person."""
    library = load_library(project)
    for problem in library.problems:
        say(f"warning: {problem}")
    for name in sorted(set(conflicts_of(project).values())):
        say(f"warning: The fork {name} conflicts with its source. See: onyx skills resolve {name}")
    return library


def _list(project: Project, args: argparse.Namespace) -> None:
    library = _load(project)
    if args.json:
        print_json(library.listing())
        return
    rows = []
    for name, skill in sorted(library.skills.items()):
        origin = f"fork of {library.sources[name].origin}" if library.is_fork(name) else skill.origin
        rows.append((name, origin, skill.description[:SHOWN_CHARS]))
    print_table(("NAME", "ORIGIN", "DESCRIPTION"), rows)


def _diff(project: Project, args: argparse.Namespace) -> None:
    library = _load(project)
    fork = library.get(args.name)
    if not library.is_fork(fork.name):
        raise ToolError(f"No fork of {fork.name} is in use. `onyx skills` shows the forks.")
    source = library.sources[fork.name]
    old, new = relocate(source.files(), spellings(source, project), fork.path), fork.files()
    changed = [name for name in sorted({*old, *new}) if old.get(name) != new.get(name)]
    print(plain("".join(diff_file(name, Edit(old.get(name), new.get(name))) for name in changed)), end="")


def _resolve(project: Project, args: argparse.Namespace) -> None:
    load_library(project).get(args.name)
    ids = [id for id, name in conflicts_of(project).items() if name == args.name]
    if not ids:
        raise ToolError(f"{args.name} has no conflict to resolve.")
    for id in ids:
        if args.keep:
            (review.approve if args.keep == "fork" else review.reject)(project, id)
            print(f"Kept the {args.keep}'s lines. To take that back: onyx learn undo {id}")
        else:
            shown = review.show(project, id)
            print(plain(shown["problem"] or shown["diff"].rstrip()))
    if not args.keep:
        say("Lines with - are the source's, which agents get now. Choose with --keep fork or --keep source.")


def _drop(project: Project, args: argparse.Namespace) -> None:
    with changing(project, PERSON, f"drop the skill {args.name}") as draft:
        if args.name.replace("-", "").isalnum():
            Learned(draft, args.name).remove()
        if not draft.change.edits:
            raise ToolError(f"No fork or learned skill is named {args.name!r}. `onyx skills` lists them.")
        forks = conflicts_of(project)
        for each in proposals(project):
            if forks.get(each.id) == args.name:
                draft.put(each.path(project), None)
    print(f"Dropped {args.name}. To take that back: onyx learn undo {draft.change.id}")


def _show(project: Project, args: argparse.Namespace) -> None:
    library = _load(project)
    skill = library.get(args.name)
    if args.json:
        row = next(each for each in library.listing() if each["name"] == skill.name)
        print_json({**row, "body": skill.body(), "files": sorted(skill.files())})
    else:
        print(plain(f"{skill.name} ({skill.origin}, {skill.path})\n{skill.description}\n\n{skill.body()}"))


def _add(project: Project, args: argparse.Namespace) -> None:
    _tell(asyncio.run(add_pack(project, args.source, args.name)))


def _update(project: Project, args: argparse.Namespace) -> int:
    status = 0
    names = args.packs or list(packs())
    if not names:
        say("There are no packs. Add one with `onyx skills add SOURCE`.")
    for name in names:
        try:
            _tell(asyncio.run(update_pack(project, name)))
        except ToolError as error:
            say(f"{name}: {error}")
            status = 1
    known = [change["id"] for change in history(project, 1)]
    _load(project)
    for change in takewhile(lambda change: change["id"] not in known, history(project)):
        print(plain(f"Applied: {change['title']}. {change['evidence']}".strip()))
    return status


def _remove(project: Project, args: argparse.Namespace) -> None:
    remove_pack(project, args.pack)
    print(f"Removed {args.pack}.")
    _load(project)


def _tell(installed: Installed) -> None:
    news = f"installed {', '.join(installed.skills)}" if installed.changed else "up to date"
    print(plain(f"{installed.pack}: {news}"))
    for problem in installed.problems:
        say(f"warning: {problem}")
