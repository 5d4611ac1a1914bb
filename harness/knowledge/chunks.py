"""Cutting a document into overlapping passages."""

from collections.abc import Iterator
from typing import NamedTuple

# About 256 tokens, which is all that a small embedding model reads.
CHUNK_CHARS = 1200
OVERLAP_CHARS = 200


class Chunk(NamedTuple):
    line: int
    """Where it starts, from 1."""
    text: str


def cut(text: str) -> Iterator[Chunk]:
    """Whole lines, each chunk repeating the last few of the one before. Only an overlong line is split."""
    held: list[Chunk] = []
    size = 0
    # Not splitlines(): it also breaks at form feeds and the like, where no editor counts a line.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if size + len(line) > CHUNK_CHARS:
            yield from _joined(held)
            held = _tail(held[1:], min(OVERLAP_CHARS, CHUNK_CHARS - len(line)))
            size = sum(len(kept.text) + 1 for kept in held)
        if len(line) > CHUNK_CHARS:
            yield from (Chunk(number, piece) for piece in _pieces(line) if piece.strip())
        elif held or line.strip():
            held.append(Chunk(number, line))
            size += len(line) + 1
    yield from _joined(held)


def _joined(lines: list[Chunk]) -> Iterator[Chunk]:
    if lines:
        yield Chunk(lines[0].line, "\n".join(line.text for line in lines).rstrip())


def _tail(lines: list[Chunk], room: int) -> list[Chunk]:
    """The last lines that fit in `room`, starting at one that is not blank."""
    start = len(lines)
    for at in reversed(range(len(lines))):
        room -= len(lines[at].text) + 1
        if room < 0:
            break
        if lines[at].text.strip():
            start = at
    return lines[start:]


def _pieces(line: str) -> Iterator[str]:
    """A word that one piece cuts in two is whole in its neighbour, thanks to the overlap."""
    for start in range(0, len(line) - OVERLAP_CHARS, CHUNK_CHARS - OVERLAP_CHARS):
        yield line[start : start + CHUNK_CHARS]
