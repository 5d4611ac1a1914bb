"""Keeps keys and tokens out of errors, logs, tool results and the journal.

`redact` is for text that people read. Text that may be written back gets a marker that names the secret, so
that `unmask` can put the value back where it came from: `[redacted:NAME]` in a program's data, and
`[redacted NAME]` in what a model reads and writes. The two differ because a program must never copy the
first into a file, and may well save a model's report that quotes the second.
"""

import json
import os
import posix
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import NamedTuple
from urllib.parse import quote, quote_plus

from harness.errors import ToolError

REDACTED = "[redacted]"

_MARKER = re.compile(r"\[redacted([: ])(\w+)\]")
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:API_?KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|TOKEN|SECRET|PASSWORD)$", re.I
)

_SPELLINGS: dict[str, Callable[[str], str]] = {
    "json": lambda text: json.dumps(text)[1:-1],
    "json_utf8": lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    "repr": lambda text: repr(text)[1:-1],
    "url": lambda text: quote(text, safe="", errors="replace"),
    "form": lambda text: quote_plus(text, errors="replace"),
}
"""How results, tracebacks and addresses write a value that has quotes, slashes or letters beyond ASCII."""


class _Secret(NamedTuple):
    name: str
    value: str
    before: str = ""
    after: str = ""
    """A value that is too plain to hide everywhere is hidden only between `before` and `after`."""

    @property
    def text(self) -> str:
        return self.before + self.value + self.after


_remembered: dict[_Secret, None] = {}
_scanned: tuple[dict[bytes, bytes], int, list[_Secret]] = ({}, 0, [])


def remember(secret: str, name: str = "KEY") -> None:
    """Hide a secret that is not in an environment variable with a name like *_KEY."""
    if is_distinct(secret):
        remember_exactly(secret, name)


def remember_exactly(secret: str, name: str, before: str = "", after: str = "") -> None:
    """Hide it however plain it is, wherever it stands between `before` and `after`."""
    if secret:
        _remembered[_Secret(re.sub(r"\W", "_", name), secret, before, after)] = None


@cache
def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def is_distinct(value: str) -> bool:
    """A placeholder such as "ollama" or "postgres" is also a word, and hiding it would garble other text."""
    return len(value) >= (12 if value.isalpha() else 8)


def redact(text: str) -> str:
    return _MARKER.sub(REDACTED, masked) if (masked := mask(text)) != text else text


def redact_pieces(pieces: Iterable[str], *, was_cut: bool) -> Iterator[str]:
    """`redact` for a text too long to hold. A secret may lie across pieces, or across a cut end."""
    secrets, held = [secret.text for secret in _known()], ""
    for piece in pieces:
        text = held + piece
        cut = max(len(text) - max(map(len, secrets), default=0), 0)
        while starts := [start for each in secrets if (start := _start_across(text, cut, each)) >= 0]:
            cut = min(starts)
        yield redact(text[:cut])
        held = text[cut:]
    yield before_cut(redact(held)) if was_cut else redact(held)


def _start_across(text: str, cut: int, secret: str) -> int:
    """Where an occurrence that the cut would split begins, or -1."""
    return text.find(secret, max(cut - len(secret) + 1, 0), cut + len(secret) - 1)


def mask_for_model(text: str) -> str:
    if "[redacted:" not in (text := mask(text)):
        return text
    return _MARKER.sub(lambda found: f"[redacted {found[2]}]" if _is_known(found[2]) else found[0], text)


def mask(text: str) -> str:
    found = {secret.text: secret for secret in _known() if secret.value in text}
    if not found:
        return text

    def marker(match: re.Match[str]) -> str:
        secret = found.get(match[0])
        return f"{secret.before}[redacted:{secret.name}]{secret.after}" if secret else match[0]

    # In one pass and longest first, since a secret may be part of another, or of a marker.
    patterns = [_pattern(found[each]) for each in sorted(found, key=len, reverse=True)]
    return re.sub("|".join([_MARKER.pattern, *patterns]), marker, text)


def has_marker(text: str) -> bool:
    return "[redacted" in text and bool(_MARKER.search(text))


def hides_secret(text: str) -> bool:
    """Whether one of its markers stands for a value, and is not only quoted."""
    return "[redacted" in text and any(_is_known(found[2]) for found in _MARKER.finditer(text))


def unmask(text: str, original: str, what: str, *, by_model: bool = False) -> str:
    """Put back each hidden value that `original`, the text being replaced, holds too.

    Any other marker raises ToolError, which starts with `what`. As it stands it would corrupt a file, and
    its value would take a secret to a place where it was not.
    """

    def value(match: re.Match[str]) -> str:
        if match[0] in original:
            return match[0]
        for secret in _known():
            if secret.name == match[2] and secret.value in original:
                return secret.value
        if match[1] == " " and not (by_model and _is_known(match[2])):
            return match[0]
        raise ToolError(
            f"{what}: the text holds {match[0]}, which stands for a secret value that is hidden from you. "
            "Have a command copy the value from its file, refer to its variable, or leave it out."
        )

    return _MARKER.sub(value, text)


def before_cut(text: str) -> str:
    """Text whose end was cut off, without the start of any secret that the cut went through."""
    text = mask_for_model(text)
    return text[: len(text) - max((_overlap(text, secret.text) for secret in _known()), default=0)]


def after_cut(text: str) -> str:
    """Text whose start was cut off, without the end of any secret that the cut went through."""
    text = mask_for_model(text)
    return text[max((_overlap(secret.value, text) for secret in _known()), default=0) :]


def _overlap(left: str, right: str) -> int:
    """The length of the longest end of `left` that `right` starts with."""
    return next((size for size in range(min(len(left), len(right)), 0, -1) if left.endswith(right[:size])), 0)


def _is_known(name: str) -> bool:
    return any(secret.name == name for secret in _known())


def _pattern(secret: _Secret) -> str:
    # `PASSWORD=pass` is not the start of `PASSWORD=password`.
    return re.escape(secret.text) + (r"(?!\w)" if secret.before and not secret.after else "")


def _known() -> list[_Secret]:
    """Every secret, each value under a name that no other value has."""
    global _scanned
    # `os.environ` decodes every name that is read. The bytes under it show at once if any changed.
    if _scanned[0] != posix.environ or _scanned[1] != len(_remembered):
        environment, remembered = dict(posix.environ), list(_remembered)
        values = {name: os.environ.get(name, "").strip() for name in filter(is_secret_variable, os.environ)}
        secrets = [_Secret(name, value) for name, value in values.items() if is_distinct(value)]
        names: dict[str, str] = {}
        uses: dict[str, int] = {}
        for name, value, _, _ in secrets + remembered:
            if value not in names:
                uses[name] = uses.get(name, 0) + 1
                names[value] = name if uses[name] == 1 else f"{name}__{uses[name]}"
        known = [secret._replace(name=names[secret.value]) for secret in secrets + remembered]
        _scanned = environment, len(remembered), _in_every_spelling(known)
    return _scanned[2]


def _in_every_spelling(secrets: list[_Secret]) -> list[_Secret]:
    by_text = {secret.text: secret for secret in secrets}
    for name, value, before, after in secrets:
        for kind, spell in _SPELLINGS.items():
            own_name = name if spell(value) == value else f"{name}__{kind}"
            spelt = _Secret(own_name, spell(value), spell(before), spell(after))
            by_text.setdefault(spelt.text, spelt)
    return list(by_text.values())
