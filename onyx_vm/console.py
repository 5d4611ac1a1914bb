"""Printing: results on standard output, the rest on standard error, and nothing a terminal would obey."""

import logging
import re
import sys
import time
from collections.abc import Iterable, Sequence

import msgspec

from harness.redaction import redact

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


_encode = msgspec.json.Encoder(enc_hook=str, decimal_format="number").encode


def plain(text: str) -> str:
    """Show control characters as escapes, so that text from a model or a tool stays text."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    """Progress and errors go to standard error."""
    print(plain(text), file=sys.stderr, flush=True)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            say(redact(self.format(record)))
        except OSError:
            self.handleError(record)


def json_text(value: object, *, indent: int = 0) -> str:
    text = msgspec.json.format(_encode(value), indent=indent).decode()
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def print_json(value: object, *, indent: int = 0) -> None:
    print(json_text(value, indent=indent))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(table_text(header, rows))


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [header, *([" ".join(plain(str(cell)).split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def clock_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
