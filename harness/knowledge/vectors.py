"""Exact nearest neighbours by cosine. A module of its own, so that a keyword search never imports numpy."""

from collections.abc import Sequence

import numpy as np

from harness.errors import ProviderError

_FLOAT = np.dtype("<f4")


def packed(vector: Sequence[float]) -> bytes:
    """At unit length, so that a dot product is the cosine."""
    values = np.asarray(vector, np.float64)
    length = np.linalg.norm(values)
    if not values.size or not np.isfinite(length):
        raise ProviderError("bad_request", "The embedder gave a vector that is empty or not finite.")
    return (values / (length or 1)).astype(_FLOAT).tobytes()


class Vectors:
    def __init__(self, chunks: list[int], data: bytearray) -> None:
        self._chunks = chunks
        self._matrix = np.frombuffer(data, _FLOAT).reshape(len(chunks), -1)
        self.size = len(data) // len(chunks)
        """Bytes in one vector."""

    def nearest(self, query: bytes, limit: int, floor: float) -> list[int]:
        similarity = self._matrix @ np.frombuffer(query, _FLOAT)
        best = np.argpartition(-similarity, min(limit, len(similarity)) - 1)[:limit]
        best = best[np.lexsort((best, -similarity[best]))]
        return [self._chunks[row] for row in best[similarity[best] >= floor]]
