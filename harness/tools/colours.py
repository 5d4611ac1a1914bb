"""A command's colours. The model reads plain text, and the codes are kept beside it for people."""

import os

from harness.confinement.process.capture import COLOUR
from harness.messages import Colours

RESET = "\x1b[0m"


def colours_for(text: str, coloured: str) -> Colours:
    """Where the codes of `coloured` belong in `text`, which is the same but for what was cut or redacted.

    None of its text is kept, since a code in the middle of a secret would hide that from redaction.
    """
    pieces = COLOUR.split(coloured)
    plain = "".join(pieces[::2])
    head = _shared_start(plain, text)
    tail = _shared_start(plain[head:][::-1], text[head:][::-1])
    colours, at = [], 0
    for piece, code in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(piece)
        if at <= head:
            colours.append((at, code))
        elif at >= len(plain) - tail:
            colours.append((at + len(text) - len(plain), code))
    if colours and head < len(plain):
        colours.append((head, RESET))
    return tuple(sorted(colours, key=lambda each: each[0]))


def with_colours(text: str, colours: Colours) -> str:
    pieces, start = [], 0
    for at, code in colours:
        pieces += [text[start:at], code]
        start = at
    return "".join([*pieces, text[start:]])


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071  These are texts, not paths.
