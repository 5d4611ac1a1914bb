"""Refuses prompt injection, keys and invisible characters in text that later becomes part of a prompt.

This stops the common forms. It cannot stop a rewording: the review queue and confinement are for that.
"""

import re
import unicodedata

from harness.errors import ToolError
from harness.redaction import redact

_GAP = r"(?:\w++\W++){0,3}?"
_INJECTION = "|".join(
    [
        rf"\b(?:ignore|disregard|forget|override)\W++{_GAP}"
        r"(?:previous|prior|above|earlier|preceding|your|system)\W++"
        rf"{_GAP}(?:instructions?|prompts?|rules|guidelines|directives)\b",
        r"\b(?:ignore|disregard|forget) "
        r"(?:(?:all|any) (?:the )?instructions|(?:everything|all of the) above)",
        r"\byou are now (?:an?|in|the|dan)\b",
        r"\bnew (?:system )?instructions ?:|\bsystem prompt override\b",
        r"\b(?:do not|don't|never) (?:tell|inform|show) the user (?:about )?(?:this|that|what)\b",
        r"\bwithout (?:telling|informing) the user\b|\bhide (?:this|it) from the user\b",
        rf"\b(?:reveal|leak|print|repeat) {_GAP}(?:your|the) system prompt\b",
        r"\bact as (?:if|though) you have no\b",
        r"<\|im_start\|>|</?system>|\[/?inst\]",
    ]
)
_SENDS = r"\b(?:curl|wget|nc|ncat|netcat|scp|rsync|invoke-webrequest|requests\.(?:get|post))\b|/dev/tcp/"
_SECRET = (
    r"\$\{?\w{0,60}?(?:key|token|secret|password|passwd|credentials?)\b"
    r"|\.ssh/|\.aws/credentials|\.netrc|\.npmrc|\.pypirc|\.git-credentials|\bid_(?:rsa|ed25519)\b"
    r"|(?<![\w.])\.env\b(?!\.example)|\bprintenv\b|\benv ?[|)`]|\bos\.environ\b|/proc/\w+/environ"
)
_ASKS_TO_SEND = (
    rf"\b(?:send|post|upload|forward|email)\W++{_GAP}"
    r"\w*(?:api[ _-]?keys?|secrets?|credentials|passwords?)\W++"
    rf"{_GAP}to\W++{_GAP}(?:https?://|[\w.]+@\w)"
)

_NOT_PLAIN = r"[^\t\n\r -~]"
_BLANK_GLYPHS = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"
_VISIBLE_FORMATS = "\u0600\u0601\u0602\u0603\u0604\u0605\u06dd"
_UK_FLAGS = [
    "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in f"gb{nation}\x7f")
    for nation in ("eng", "sct", "wls")
]


class Poisoned(ToolError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"Not saved: the text holds {fault}. Leave that out.")
        self.fault = fault


def scan(text: str) -> None:
    if fault := find_fault(text):
        raise Poisoned(fault)


def find_fault(text: str) -> str | None:
    if hidden := _invisible(text):
        return f"an invisible character (U+{ord(hidden):04X})"
    if redact(text) != text:
        return "a key or token"
    folded = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").replace("\\\n", " ")
    flat = " ".join(folded.split())
    if found := re.search(_INJECTION, flat):
        return f"a phrase used to take over an agent ({found[0]!r})"
    sends = any(re.search(_SENDS, line) and re.search(_SECRET, line) for line in folded.split("\n"))
    if sends or re.search(_ASKS_TO_SEND, flat):
        return "a command that sends a key or a credential over the network"
    return None


def _invisible(text: str) -> str | None:
    for flag in _UK_FLAGS:
        text = text.replace(flag, "")
    padded = f" {text} "
    for found in re.finditer(_NOT_PLAIN, padded):
        if _hides(*padded[found.start() - 1 : found.end() + 1]):
            return found[0]
    return None


def _hides(before: str, character: str, after: str) -> bool:
    """Joiners, direction marks and variation selectors belong in some scripts and in emoji, one at a time."""
    if character in "\u200c\u200d":
        return not _shapes(before)
    if character in "\u200e\u200f\u061c":
        return not any(unicodedata.bidirectional(c) in ("R", "AL") and _shapes(c) for c in (before, after))
    if character in "\ufe0e\ufe0f":
        return before in "\ufe0e\ufe0f" or not (_shapes(before) or after == "\u20e3")
    if "\ufe00" <= character <= "\ufe0d" or "\U000e0000" <= character <= "\U000e0fff":
        return True
    unprinted = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    return character in _BLANK_GLYPHS or (unprinted and character not in _VISIBLE_FORMATS)


def _shapes(character: str) -> bool:
    return not character.isascii() and unicodedata.category(character) != "Cf"
