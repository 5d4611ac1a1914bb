"""Read and change what agents remember: your profile, this project's notes, and each agent's own."""

import argparse

from harness.learned.changes import locked
from harness.learned.folders import CHAT, Project, Target
from harness.learned.history import PERSON
from harness.learning.instructions import check_agent
from harness.memory.notes import lists_of
from harness.memory.tool import edit_memory
from onyx_vm.console import plain, print_json
from onyx_vm.service import learning


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action="list", agent=None, json=False, text="", old="")
    parser.add_argument("--json", action="store_true", help="the same as list --json")
    actions = parser.add_subparsers(metavar="list|add|replace|remove|path")

    def command(
        name: str, purpose: str, *words: str, aliases: tuple[str, ...] = ()
    ) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=purpose, aliases=aliases)
        action.set_defaults(action=name)
        action.add_argument("--agent", metavar="NAME", help="an agent's own notes, such as the chat's")
        for word in words:
            action.add_argument(word, metavar=word.upper())
        if words:
            action.add_argument("--user", action="store_true", help="your profile, which every project sees")
        return action

    command("list", "show the entries", aliases=("show",)).add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS
    )
    command("add", "add an entry", "text")
    command("replace", "replace the one entry that holds OLD", "old", "text")
    command("remove", "remove the one entry that holds OLD", "old")
    command("path", "print the folder of the chat, or of --agent, to edit its files")


def main(args: argparse.Namespace) -> int:
    project, agent = learning.project_here(), args.agent or CHAT
    check_agent(project, agent)
    if args.action == "list":
        _list(project, agent, args.json)
    elif args.action == "path":
        with locked():
            project.agent(agent).mkdir(parents=True, exist_ok=True)
        print(project.agent(agent))
    else:
        print(edit_memory(project, PERSON, agent, args.action, _target(project, args), args.text, args.old))
    return 0


def _target(project: Project, args: argparse.Namespace) -> Target:
    """With no flag it is the project's notes, unless only the chat has the entry."""
    if args.user or args.agent:
        return "user" if args.user else "notes"
    lists = lists_of(project, CHAT)
    return "notes" if lists["notes"].has(args.old) and not lists["project"].has(args.old) else "project"


def _list(project: Project, agent: str, as_json: bool) -> None:
    titles = {"user": "Your profile", "project": "The project's notes", "notes": f"The notes of {agent}"}
    listed = {}
    for target, notes in lists_of(project, agent).items():
        path, text, cap = notes.path, notes.text, notes.cap
        listed[target] = {"path": path, "entries": notes.entries(), "used": len(text), "cap": cap}
        if not as_json:
            heading = f"{titles[target]}: {path} ({len(text):,} of {cap:,} characters)"
            print(plain(f"{heading}\n{text.strip() or '(nothing yet)'}\n"))
    if as_json:
        print_json(listed)
