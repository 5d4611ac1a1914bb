"""A small language model over bytes: counts of what follows each context, mixed from short to long."""

import time
from collections import Counter, defaultdict

from prepare import evaluate_bpb, training_text

ORDER = 1
SMOOTHING = 50.0

started = time.time()
text = training_text()
counts: defaultdict[bytes, Counter[int]] = defaultdict(Counter)
for length in range(ORDER + 1):
    for place in range(length, len(text)):
        counts[text[place - length : place]][text[place]] += 1
    print(f"\rcounted contexts of {length} of {ORDER} bytes", end="", flush=True)
trained = time.time()


def predict(before: bytes) -> list[float]:
    chances = [1 / 256] * 256
    for length in range(min(ORDER, len(before)) + 1):
        seen = counts.get(before[len(before) - length :])
        if not seen:
            break
        total = seen.total() + SMOOTHING
        chances = [chance * SMOOTHING / total for chance in chances]
        for byte, count in seen.items():
            chances[byte] += count / total
    return chances


print("\n---")
print(f"val_bpb:          {evaluate_bpb(predict):.6f}")
print(f"training_seconds: {trained - started:.1f}")
print(f"num_contexts:     {len(counts)}")
