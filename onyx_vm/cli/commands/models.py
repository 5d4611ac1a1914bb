"""List the models that can be used here, with their prices in dollars for a million tokens."""

import argparse

from harness.config import Settings
from harness.errors import ConfigError
from harness.providers.catalog import Models
from onyx_vm.console import print_json, say
from onyx_vm.model_list import matching_models, model_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("filter", nargs="?", default="", help="only names that hold this text")
    parser.add_argument("--all", action="store_true", help="include providers whose key is not set")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(args: argparse.Namespace) -> int:
    settings = Settings.load()
    models = Models(settings)
    shown = matching_models(models, settings, args.filter, args.all)
    if args.json:
        print_json(shown)
    elif shown:
        print(model_table(shown))
    if not shown:
        say(_why_none(models, args.filter))
    return 0


def _why_none(models: Models, text: str) -> str:
    try:
        models.resolve()
    except ConfigError as error:
        return str(error)
    return f"No model here matches {text!r}. --all includes the vendors whose key is not set."
