"""The [knowledge] table of config.toml."""

from typing import Annotated

from msgspec import Meta, Struct

Share = Annotated[float, Meta(ge=0, le=1)]


class KnowledgeSettings(Struct, frozen=True, forbid_unknown_fields=True):
    embedder: str | None = None
    """`local`, `local/REPOSITORY_OR_FOLDER` or `provider/model`. Without one, search is by keywords alone."""
    vector_weight: Share = 0.7
    rrf_k: Annotated[int, Meta(ge=0, le=100_000)] = 60
    threshold: Share = 0
    """The lowest score of a hit. First place in every ranking scores 1."""
    min_similarity: Annotated[float, Meta(ge=-1, le=1)] = 0.15
    """The cosine below which a passage is unrelated, however few are nearer."""
    top: Annotated[int, Meta(ge=1, le=1000)] = 10
