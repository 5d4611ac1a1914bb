"""Search time in a knowledge base of 100,000 chunks on disk.

Chunks are 150 words drawn by Zipf's law from 50,000, and queries are 2 to 10 words drawn the same way, less
the 50 most frequent, which stand for stop words. Vectors are random, with the local model's 384 dimensions,
so the time to embed a query is not included.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from harness.knowledge.base import KnowledgeBase
from harness.knowledge.settings import KnowledgeSettings

CHUNKS = int(sys.argv[1]) if len(sys.argv) > 1 else 100_000
VOCABULARY, STOP_WORDS = 50_000, 50

random = np.random.default_rng(1)
words = np.array(["".join(random.choice(list("bcdfghklmnprtvaiou"), 6)) for _ in range(VOCABULARY)], object)
frequency = 1 / np.arange(1, VOCABULARY + 1)


class RandomEmbedder:
    async def identity(self):
        return "random"

    async def embed(self, texts, meter=None):
        return random.standard_normal((len(texts), 384))


def draw(shape, skip=0):
    return random.choice(words[skip:], shape, p=frequency[skip:] / frequency[skip:].sum())


async def measure(label, base, queries):
    wall, cpu = [], []
    for query in queries:
        started = time.perf_counter(), time.process_time()
        found = await base.search(query)
        wall.append(1000 * (time.perf_counter() - started[0]))
        cpu.append(1000 * (time.process_time() - started[1]))
        assert len(found.hits) == 10 and not found.warning, found
    for kind, times in (("", wall), (", CPU", cpu)):
        print(f"{label}, median{kind}: {statistics.median(times):.1f} ms")
        if len(times) > 20:
            print(f"{label}, 95th percentile{kind}: {statistics.quantiles(times, n=20)[-1]:.1f} ms")


async def main(file):
    base = KnowledgeBase(file, embedder=RandomEmbedder(), settings=KnowledgeSettings(min_similarity=-1))
    started = time.process_time()
    for number in range(CHUNKS // 1000):
        base.index.put(f"{number}.txt", "\n".join(map(" ".join, draw((1000, 150)))))
    assert await base.embed() == CHUNKS
    print(f"indexing {CHUNKS:,} chunks, CPU: {time.process_time() - started:.1f} s")
    print(f"size on disk: {file.stat().st_size / 1e6:.0f} MB")

    queries = [" ".join(draw(random.integers(2, 11), STOP_WORDS)) for _ in range(100)]
    await measure("first search, which loads the vectors", base, queries[:1])
    await measure(f"search of {CHUNKS:,} chunks", base, queries)
    await measure("search for a word that is in every chunk", base, [words[0]] * 3)
    base.embedder = None
    await measure("search by keywords only", base, queries)
    base.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder, "knowledge.sqlite")))
