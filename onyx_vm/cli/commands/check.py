"""Find mistakes in programs and in what they import, without running any of it. Exits 1 if there are any."""

import argparse

from onyx_vm.check import gather, problems_in
from onyx_vm.check.roles import check_roles
from onyx_vm.check.stubs import FOLDER, write_stubs
from onyx_vm.console import plain, print_json, say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files, folders or program names (default: this folder)"
    )
    parser.add_argument("--json", action="store_true", help="print a list of {file, line, message}")
    parser.add_argument("--stubs", action="store_true", help=f"also write {FOLDER}/, for an editor")


def main(args: argparse.Namespace) -> int:
    sources = gather(args.paths)
    if args.stubs:
        say(f"Linked {len(write_stubs(sources))} modules in {FOLDER}/, where pyright and Pylance look.")
    slips, notes = check_roles(sources)
    problems = [*problems_in(sources), *slips]
    if args.json:
        print_json([{"file": each.path, "line": each.line, "message": each.message} for each in problems])
    else:
        for problem in problems:
            print(plain(str(problem)).replace("\n", " "), flush=True)
    for note in notes:
        say(str(note))
    if sources.modules:
        say(f"{_counted(len(problems), 'problem')} in {_counted(len(sources.modules), 'file')}.")
    else:
        say("There is no *.program.py file here. `onyx new NAME` writes one.")
    return 1 if problems else 0


def _counted(count: int, noun: str) -> str:
    return f"{count or 'No'} {noun}{'' if count == 1 else 's'}"
