"""Packing consecutive rows of a journal into one compressed row of the same table.

A block has the id and the time of its last row, the kind `BLOCK`, and as its source the kinds that it holds.
Its rows are compressed together, so a text that two of them hold, such as a function's reply and the tool
result made of it, is stored once.
"""

import sys
from collections.abc import Iterable, Sequence, Set
from itertools import compress

import msgspec

from onyx_vm.model.records import Row

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = "block"
BLOCK_ROWS = 1000
BLOCK_BYTES = 1_000_000
"""With `BLOCK_ROWS`, this bounds what must be read to get at one row."""

Stored = tuple[int, float, str, str, str, bytes]
"""The columns of the journal's table."""

_encode = msgspec.msgpack.encode
# The labels are compressed apart, so that a search for one step need not unpack the text of the others.
_decode_parts = msgspec.msgpack.Decoder(tuple[memoryview, memoryview]).decode
_decode_labels = msgspec.msgpack.Decoder(tuple[list[str], list[str]]).decode
_decode_contents = msgspec.msgpack.Decoder(tuple[list[float], list[str], list[bytes]]).decode
_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


def pack(rows: Sequence[Stored]) -> Stored:
    ids, times, kinds, steps, sources, data = zip(*rows, strict=True)
    labels = zstd.compress(_encode((kinds, steps)), options=_OPTIONS)
    contents = zstd.compress(_encode((times, sources, data)), options=_OPTIONS)
    return ids[-1], times[-1], BLOCK, "", " ".join(sorted(set(kinds))), _encode((labels, contents))


def unpack(
    last_seq: int, block: bytes, kinds: Set[str] = frozenset(), steps: Set[str] = frozenset()
) -> list[Row]:
    """`kinds` and `steps` keep only those, if given. Raises ValueError if the block is damaged."""
    try:
        labels, contents = _decode_parts(block)
        its_kinds, its_steps = _decode_labels(zstd.decompress(labels))
        if steps and steps.isdisjoint(its_steps):
            return []
        times, sources, data = _decode_contents(zstd.decompress(contents))
    except zstd.ZstdError as error:
        raise ValueError(error) from None
    seqs = range(last_seq - len(times) + 1, last_seq + 1)
    rows: Iterable[Row] = map(Row, seqs, times, its_kinds, its_steps, sources, data)
    if kinds:
        rows = compress(rows, map(kinds.__contains__, its_kinds))
    return [row for row in rows if row.step in steps] if steps else list(rows)
