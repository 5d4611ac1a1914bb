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
# Compressed in parts, so that a search for one step need not unpack the text of the others.
_decode_parts = msgspec.msgpack.Decoder(tuple[memoryview, memoryview, memoryview]).decode
_decode_labels = msgspec.msgpack.Decoder(tuple[list[str], list[str]]).decode
_decode_origins = msgspec.msgpack.Decoder(tuple[list[float], list[str]]).decode
_decode_data = msgspec.msgpack.Decoder(list[bytes]).decode
_OPTIONS: dict[int, int] = {zstd.CompressionParameter.checksum_flag: 1}


def pack(rows: Sequence[Stored]) -> Stored:
    ids, times, kinds, steps, sources, data = zip(*rows, strict=True)
    # A row that is alone may be huge, so it is not copied into a list.
    parts = _encode((kinds, steps)), _encode((times, sources)), _encode(data) if len(data) > 1 else data[0]
    block = _encode([zstd.compress(part, options=_OPTIONS) for part in parts])
    return ids[-1], times[-1], BLOCK, "", " ".join(sorted(set(kinds))), block


def unpack(
    last_seq: int, block: bytes, kinds: Set[str] = frozenset(), steps: Set[str] = frozenset()
) -> list[Row]:
    """`kinds` and `steps` keep only those, if given. Raises ValueError if the block is damaged."""
    try:
        labels, origins, text = _decode_parts(block)
        its_kinds, its_steps = _decode_labels(zstd.decompress(labels))
        if steps and steps.isdisjoint(its_steps):
            return []
        times, sources = _decode_origins(zstd.decompress(origins))
        data = _decode_data(zstd.decompress(text)) if len(times) > 1 else [zstd.decompress(text)]
    except zstd.ZstdError as error:
        raise ValueError(error) from None
    seqs = range(last_seq - len(times) + 1, last_seq + 1)
    rows: Iterable[Row] = map(Row, seqs, times, its_kinds, its_steps, sources, data)
    if kinds:
        rows = compress(rows, map(kinds.__contains__, its_kinds))
    return [row for row in rows if row.step in steps] if steps else list(rows)
