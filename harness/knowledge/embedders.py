"""What turns text into vectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from harness.config import Settings

if TYPE_CHECKING:
    from harness.meter import Meter

DEFAULT_LOCAL_MODEL = "Xenova/all-MiniLM-L6-v2"


class Embedder(Protocol):
    """Both methods raise ConfigError or ProviderError."""

    async def identity(self) -> str:
        """Vectors are only ever compared with those stored under the same identity."""

    async def embed(self, texts: Sequence[str], meter: Meter | None = None) -> Sequence[Sequence[float]]:
        """One vector for each text, in order. An embedder that costs money asks `meter` first."""


def embedder_for(name: str, settings: Settings) -> Embedder:
    """Cheap: a model is loaded, or a key looked for, only on first use."""
    provider, _, model = name.partition("/")
    if provider == "local" and provider not in settings.providers:
        from harness.knowledge.local import LocalEmbedder

        return LocalEmbedder(model or DEFAULT_LOCAL_MODEL)
    from harness.knowledge.hosted import HostedEmbedder

    return HostedEmbedder(name, settings)
