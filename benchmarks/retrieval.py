"""Retrieval quality on the Cranfield collection: nDCG@10 by keywords, by vectors and by both.

    python benchmarks/retrieval.py FOLDER

FOLDER holds cran.all.1400, cran.qry and cranqrel. Needs the embeddings extra, and takes a few minutes.
"""

import argparse
import asyncio
import math
import re
import statistics
from pathlib import Path

from harness.config import Settings
from harness.knowledge.base import KnowledgeBase
from harness.knowledge.embedders import embedder_for
from harness.knowledge.settings import KnowledgeSettings

WEIGHTS = {"keywords": 0, "vectors": 1, "both": KnowledgeSettings().vector_weight}


def texts(file: Path) -> list[str]:
    """The .W field of each record. An abstract begins with its title."""
    records = re.split(r"^\.I .*\n", file.read_text(), flags=re.MULTILINE)[1:]
    return [record.partition(".W\n")[2] for record in records]


def judgements(file: Path) -> dict[int, dict[str, int]]:
    """Gains by query and document. Cleverdon's grades run from 1 (a complete answer) to 4; -1 is not one."""
    gains: dict[int, dict[str, int]] = {}
    for query, document, grade in map(str.split, file.read_text().strip().splitlines()):
        if int(grade) > 0:
            gains.setdefault(int(query), {})[document] = 5 - int(grade)
    return gains


def ndcg(ranking: list[str], gains: dict[str, int]) -> float:
    def dcg(values: list[int]) -> float:
        return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(values[:10], 1))

    return dcg([gains.get(document, 0) for document in ranking]) / dcg(sorted(gains.values(), reverse=True))


async def main(folder: Path) -> None:
    base = KnowledgeBase(embedder=embedder_for("local", Settings()))
    for number, text in enumerate(texts(folder / "cran.all.1400"), 1):
        base.index.put(str(number), text)
    print(f"chunks: {await base.embed()} chunks")
    gains = judgements(folder / "cranqrel")
    scores: dict[str, list[float]] = {}
    for label, weight in WEIGHTS.items():
        base.settings = KnowledgeSettings(vector_weight=weight)
        # The judgements number the queries by position, not by the ids in cran.qry.
        for number, query in enumerate(texts(folder / "cran.qry"), 1):
            found = await base.search(query, 50)
            assert not found.warning, found.warning
            ranking = list(dict.fromkeys(hit.path for hit in found.hits))
            scores.setdefault(label, []).append(ndcg(ranking, gains[number]))
        print(f"Cranfield, {label}: {statistics.mean(scores[label]):.3f} nDCG@10")
    for label in ("keywords", "vectors"):
        leads = [both - one for both, one in zip(scores["both"], scores[label], strict=True)]
        margin = 1.96 * statistics.stdev(leads) / math.sqrt(len(leads))
        print(f"lead of both over {label}: {statistics.mean(leads):.3f} ± {margin:.3f} nDCG@10 (95%)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    asyncio.run(main(parser.parse_args().folder))
