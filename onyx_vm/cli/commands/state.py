"""Read and change the lasting state of this project."""

import argparse
import getpass
from typing import Any

import msgspec

from harness.errors import HarnessError
from onyx_vm.console import clock_time, print_json, print_table, say
from onyx_vm.model.answers import misfit
from onyx_vm.model.protocol import MAX_STATE_BYTES, encode
from onyx_vm.service import Namespace, Onyx

_ACTIONS = {
    "list": "list the names",
    "get": "print a value as JSON",
    "set": "replace a value, which must fit the last known schema",
    "history": "show who wrote what, and when",
    "reset": "go back to the initial value",
    "restore": "go back to a version in the history",
    "join": "copy this folder's earlier state to its name in [projects], replacing nothing",
}


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    for name, purpose in _ACTIONS.items():
        action = actions.add_parser(name, help=purpose, description=purpose)
        if name not in ("list", "join"):
            action.add_argument("name", metavar="NAME")
        if name == "set":
            action.add_argument("value", metavar="JSON", help="the value, or @FILE")
            action.add_argument(
                "--force", action="store_true", help="set a value that does not fit the schema"
            )
        if name in ("get", "restore"):
            action.add_argument("--version" if name == "get" else "version", type=int, metavar="VERSION")
        if name == "join":
            continue
        action.add_argument("--run", metavar="RUN", help='use that run\'s scope="run" state')
        action.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    onyx = Onyx()
    if args.action == "join":
        return _join(onyx)
    known, scope = onyx.namespaces(args.run), f"run {args.run}" if args.run else onyx.state_scope
    if args.action == "list":
        return _list(list(known.values()), args.json)
    if (namespace := known.get(args.name)) is None:
        raise HarnessError(
            f"There is no state {args.name!r} in {scope}, only: {', '.join(known) or 'none'}. "
            "A namespace exists once a program has used it."
        )
    version = namespace.version()
    if getattr(args, "version", None) is not None:
        if not 0 <= args.version <= version:
            raise HarnessError(f"{args.name} has versions 0 to {version}, and not {args.version}.")
        version = args.version
    match args.action:
        case "get":
            print_json(namespace.shown(version), indent=0 if args.json else 2)
        case "history":
            _history(namespace, args.json)
        case "set":
            _write(namespace, _checked(namespace, args.value, args.force), "set")
        case action:
            _write(namespace, namespace.value(version) if action == "restore" else None, action)
    return 0


def _join(onyx: Onyx) -> int:
    if not onyx.project_name:
        raise HarnessError(f'Name this project first, in config.toml: [projects] NAME = "{onyx.project}"')
    copied = [
        name
        for name, own in onyx.state_left_behind().items()
        if onyx.namespace(name).copy_from(own, getpass.getuser(), "onyx state join")
    ]
    say(f"Copied to {onyx.project_name}: {', '.join(copied) or 'nothing'}. What it had already is unchanged.")
    return 0


def _list(namespaces: list[Namespace], as_json: bool) -> int:
    last = {each.name: next(iter(each.history(1)), None) for each in namespaces}
    if as_json:
        print_json(
            [{"name": n, "version": w.version if w else 0, "time": w and w.time} for n, w in last.items()]
        )
    else:
        rows = [
            (name, w.version, clock_time(w.time), w.step) if w else (name, 0, "", "")
            for name, w in last.items()
        ]
        print_table(("NAME", "VERSION", "WRITTEN", "BY"), rows)
    return 0


def _history(namespace: Namespace, as_json: bool) -> None:
    writes = namespace.history()
    if as_json:
        return print_json(writes)
    rows = []
    for write in writes:
        change = "; ".join(map(_brief, write.patch[:3]))
        rows.append((write.version, clock_time(write.time), write.run, write.step, write.source, change))
    return print_table(("VERSION", "TIME", "RUN", "BY", "SOURCE", "CHANGE"), rows)


def _brief(operation: dict[str, Any]) -> str:
    value = encode(operation["value"]).decode()[:80] if "value" in operation else ""
    return f"{operation['op']} {operation['path']} {value}"


def _checked(namespace: Namespace, given: str, force: bool) -> Any:
    try:
        if given.startswith("@"):
            with open(given[1:], encoding="utf-8-sig") as file:
                given = file.read(MAX_STATE_BYTES + 1)
        if len(given.encode()) > MAX_STATE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_STATE_BYTES:,} bytes")
        value = msgspec.json.decode(given)
    except (OSError, ValueError, RecursionError) as error:
        raise HarnessError(f"Nothing was changed: the value must be JSON, in UTF-8: {error}.") from None
    if not force and (problem := misfit(value, namespace.declared()[0])):
        raise HarnessError(f"Nothing was changed: {problem}. If the model has changed, add --force.")
    return value


def _write(namespace: Namespace, value: Any, action: str) -> None:
    version = namespace.replace(value, getpass.getuser(), f"onyx state {action}")
    say(f"Done. To undo: onyx state restore {namespace.name} {version}")
