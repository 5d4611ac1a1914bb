"""The data and the score. Agents may not change this file.

The text is the documentation that comes with Python, so there is nothing to download.
"""

import math
from collections.abc import Callable, Sequence
from pydoc_data.topics import topics

TRAIN_BYTES, VALIDATION_BYTES, BLOCK = 200_000, 10_000, 500

Predict = Callable[[bytes], Sequence[float]]
"""From the text so far, a weight for each of the 256 bytes that could come next."""


def _blocks() -> list[bytes]:
    # Topics quote each other, and a line that is in both parts would reward learning by heart.
    lines = dict.fromkeys(line.strip() for name in sorted(topics) for line in topics[name].splitlines())
    text = "\n".join(lines).encode()
    return [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]


def training_text() -> bytes:
    return b"".join(block for number, block in enumerate(_blocks()) if number % 20)[:TRAIN_BYTES]


def evaluate_bpb(predict: Predict) -> float:
    """Bits for each byte of text that training never saw. Lower is better."""
    bits = []
    for block in _blocks()[::20][: VALIDATION_BYTES // BLOCK]:
        for place, byte in enumerate(block):
            weights = predict(block[:place])
            if len(weights) != 256 or min(weights) <= 0:
                raise ValueError("predict must give 256 weights above zero")
            bits.append(-math.log2(weights[byte] / sum(weights)))
    return sum(bits) / len(bits)
