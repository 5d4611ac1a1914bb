"""Arguments that several commands take."""

import argparse
import re
from typing import Any

import msgspec

from harness.confinement.policy import Permissions
from harness.errors import HarnessError

MAX_INPUT_BYTES = 100_000_000

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800, "": 86_400}


def add_run(parser: argparse.ArgumentParser, **options: Any) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's id, the start of one, or `last`", **options)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def age_in_seconds(text: str) -> float | None:
    """Such as 30d, 12h or 2w. A bare number is days."""
    age = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw]?)", text.strip().lower())
    return float(age[1]) * _UNITS[age[2]] if age else None


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", nargs="*", metavar="name=value", help="inputs, read by each parameter's type"
    )
    parser.add_argument(
        "--input", metavar="JSON", help="inputs as a JSON object, @FILE or @- (standard input)"
    )
    parser.add_argument("--model", help="the default model of its agents")


def read_input(given: str | None) -> dict[str, Any]:
    if not given:
        return {}
    try:
        text = given
        if given.startswith("@"):
            with open(0 if given == "@-" else given[1:], encoding="utf-8-sig") as file:
                text = file.read(MAX_INPUT_BYTES + 1)
        if len(text) > MAX_INPUT_BYTES:
            raise ValueError(f"it is over the limit of {MAX_INPUT_BYTES:,} characters")
        return msgspec.json.decode(text, type=dict[str, Any])
    except (OSError, ValueError, RecursionError) as error:
        shown = given if given.startswith("@") else given[:60]
        raise HarnessError(f"--input {shown} must be one JSON object, in UTF-8: {error}.") from None


def add_permission_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("permissions")
    group.add_argument("--allow-net", action="store_true", help="let commands and tools use the network")
    group.add_argument(
        "--allow-host", action="append", default=[], metavar="HOST[:PORT]", help="let them reach this host"
    )
    group.add_argument(
        "--allow-secret",
        action="append",
        default=[],
        metavar="NAME[@HOST]",
        help="let the program send that variable to HOST, or to each --allow-host",
    )
    group.add_argument(
        "--env-file", action="append", default=[], metavar="FILE", help="also read secrets from this file"
    )
    group.add_argument("--allow-ssh", action="store_true", help='lend ssh keys to sh(using="ssh")')
    group.add_argument(
        "--allow-github", action="store_true", help='lend the GitHub token to sh(using="github")'
    )
    for verb in ("read", "write"):
        group.add_argument(
            f"--allow-{verb}",
            action="append",
            default=[],
            metavar="PATH",
            help=f"let the run {verb} this path",
        )
    group.add_argument(
        "--allow-env", action="append", default=[], metavar="NAME", help="pass this variable to commands"
    )
    group.add_argument("--unconfined", action="store_true", help="run commands with no sandbox")


def permissions(args: argparse.Namespace) -> Permissions:
    read, write, env = tuple(args.allow_read), tuple(args.allow_write), tuple(args.allow_env)
    hosts, secrets = tuple(args.allow_host), tuple(args.allow_secret)
    switches = args.allow_net, args.allow_ssh, args.allow_github, args.unconfined
    try:
        return Permissions(*switches, read, write, env, hosts, secrets, tuple(args.env_file))
    except ValueError as error:
        raise HarnessError(str(error)) from None


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", metavar="DOLLARS", help="the most to spend: dollars, DOLLARS/day or none")
    parser.add_argument("--json", action="store_true", help="print the outcome as one JSON object")
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="print only the result, or what went wrong"
    )
    parser.add_argument("--detach", action="store_true", help="run in the background, and print the run's id")
    parser.add_argument("--queue", action="store_true", help="queue the run for a worker, and print its id")
    parser.add_argument("--pool", metavar="NAME", help="with --queue: use this pool of workers")
    add_permission_flags(parser)


def wants_queue(args: argparse.Namespace) -> bool:
    if not args.queue and (args.pool or getattr(args, "git", None)):
        raise HarnessError("--pool and --git are for a run that goes to the workers. Add --queue.")
    return bool(args.queue)


def add_session_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--continue",
        dest="resume",
        nargs="?",
        const="last",
        metavar="RUN",
        help="reopen this folder's last session, with its variables and background work",
    )
    parser.add_argument("--model", help="the default model of its agents")
    parser.add_argument("--budget", metavar="DOLLARS", help="the most to spend: dollars, DOLLARS/day or none")
    parser.add_argument("--max-agents", type=positive, metavar="N", help="how many agents may work at once")
    add_permission_flags(parser)
