"""Keeps keys and tokens out of errors, logs, tool results and the journal."""

import os
import re
from functools import cache

REDACTED = "[redacted]"

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:API_?KEY|ACCESS_KEY|SECRET_KEY|PRIVATE_KEY|TOKEN|SECRET|PASSWORD)$", re.I
)
_remembered: set[str] = set()


def remember(secret: str) -> None:
    """Have `redact` remove a secret that is not in a variable with a telling name."""
    _remembered.add(secret)


@cache
def is_secret_variable(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact(text: str) -> str:
    in_environment = [os.environ.get(name, "").strip() for name in filter(is_secret_variable, os.environ)]
    found = [secret for secret in (*_remembered, *in_environment) if _is_distinct(secret) and secret in text]
    for secret in sorted(found, key=len, reverse=True):  # One secret may contain another.
        text = text.replace(secret, REDACTED)
    return text


def _is_distinct(value: str) -> bool:
    """A placeholder such as "ollama" or "postgres" is also a word, and removing it would corrupt files."""
    return len(value) >= (12 if value.isalpha() else 8)
