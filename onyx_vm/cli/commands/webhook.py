"""Run a program for each POST to an address, while `onyx serve` is up. The POST's JSON is its input."""

import argparse
import asyncio
import secrets

from onyx_vm.cli import arguments
from onyx_vm.cli import triggers as shared
from onyx_vm.console import print_json, say
from onyx_vm.model.triggers import DEFAULT_PORT, Trigger, Webhook
from onyx_vm.service import Onyx
from onyx_vm.service.triggers import Triggers


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_arguments(parser)
    parser.add_argument(
        "--rate",
        type=arguments.positive,
        default=60,
        metavar="N",
        help="the most deliveries in a minute (default: 60)",
    )


def main(args: argparse.Namespace) -> int:
    shared.check_arguments(args, Webhook)
    with Onyx() as onyx:
        triggers = Triggers(onyx)
        shared.manage(triggers, Webhook, args, _add, lambda hook: {"address": _address(triggers, hook)})
    return 0


def _add(triggers: Triggers, args: argparse.Namespace) -> None:
    webhook = Webhook(launch=shared.launch(triggers.onyx, args), token=secrets.token_hex(24), rate=args.rate)
    address = _address(triggers, asyncio.run(triggers.add(args.name, webhook)))
    if args.json:
        print_json({"name": args.name, "address": address, "token": webhook.token})
    else:
        print(f"Address: {address}\nToken:   {webhook.token}", flush=True)
    say("The token is shown only now. Send it as `Authorization: Bearer TOKEN`, or as GitHub's secret.")
    shared.warn_unless_served(triggers)


def _address(triggers: Triggers, hook: Trigger[Webhook]) -> str:
    origin = next(iter(triggers.addresses()), f"http://127.0.0.1:{DEFAULT_PORT}")
    return f"{origin}/hooks/{hook.id}"
