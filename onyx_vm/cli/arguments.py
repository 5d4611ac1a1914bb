"""Arguments that several commands take."""

import argparse
from typing import Any

from harness.errors import HarnessError


def add_run(parser: argparse.ArgumentParser, **options: Any) -> None:
    parser.add_argument("run", metavar="RUN", help="an id, a unique prefix or `last`", **options)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def read_words(words: list[str]) -> dict[str, str]:
    given = {}
    for word in words:
        name, equals, value = word.partition("=")
        name = name.replace("-", "_")
        if not equals or not name.isidentifier():
            raise HarnessError(
                f"Write each input as name=value, not {word!r}. Quote a value that has spaces."
            )
        if name in given:
            raise HarnessError(
                f'The input {name} is given twice. Write a list as JSON: {name}=\'["a", "b"]\'.'
            )
        given[name] = value.encode(errors="replace").decode()
    return given
