"""A provider's embedding model, behind an OpenAI-compatible /embeddings endpoint."""

import asyncio
from collections.abc import Sequence

import msgspec

from harness.config import Settings
from harness.errors import ConfigError, ProviderError, ToolError
from harness.messages import Usage
from harness.meter import Meter
from harness.providers.base import Endpoint, Model
from harness.providers.failures import ServerFailure
from harness.redaction import redact

ATTEMPTS = 4
TIMEOUT_SECONDS = 120
LONGEST_WAIT_SECONDS = 60
MAX_ANSWER_BYTES = 50_000_000
FRAMING_TOKENS = 8


class _Embedding(msgspec.Struct):
    embedding: list[float]
    index: int = 0


class _Tokens(msgspec.Struct):
    prompt_tokens: int = 0


class _Answer(msgspec.Struct):
    data: list[_Embedding]
    usage: _Tokens | None = None


class HostedEmbedder:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name = name
        self._settings = settings
        self._model: Model | None = None

    async def identity(self) -> str:
        model, endpoint = await self._resolve()
        return f"{model.name} at {endpoint.base_url}"

    async def embed(self, texts: Sequence[str], meter: Meter | None = None) -> Sequence[Sequence[float]]:
        for attempt in range(ATTEMPTS - 1):
            try:
                return await self._attempt(texts, meter)
            except ProviderError as error:
                if error.kind != "retry":
                    raise
                wait = 0.25 * 2**attempt if error.retry_after is None else error.retry_after
                await asyncio.sleep(min(wait, LONGEST_WAIT_SECONDS))
        return await self._attempt(texts, meter)

    async def _resolve(self) -> tuple[Model, Endpoint]:
        if self._model is None:
            from harness.providers.catalog import Models

            models = Models(self._settings)
            self._model = models.get(self._name)
            await models.aclose()
        if not self._model.endpoint or self._model.endpoint.api == "anthropic":
            raise ConfigError(
                f"{self._model.name} has no /embeddings endpoint. "
                'Set [knowledge] embedder to "local", or to an OpenAI-compatible provider\'s embedding model.'
            )
        return self._model, self._model.endpoint

    async def _attempt(self, texts: Sequence[str], meter: Meter | None) -> list[list[float]]:
        model, endpoint = await self._resolve()
        most_tokens = sum(len(text.encode()) + FRAMING_TOKENS for text in texts)
        reservation = await meter.reserve(model, most_tokens, 0, "embedding") if meter else None
        usage = None  # A request that was cut off may still be billed.
        try:
            answer = await _request(model, endpoint, texts)
            if answer.usage and answer.usage.prompt_tokens > 0:
                usage = Usage(input=answer.usage.prompt_tokens)
        except ProviderError as error:
            usage = Usage() if error.rejected else None
            raise
        finally:
            if reservation:
                reservation.settle(usage)
        if len(answer.data) != len(texts):
            raise ProviderError(
                "bad_request",
                f"The embedder {model.name} gave {len(answer.data)} vectors for {len(texts)} texts.",
            )
        return [item.embedding for item in sorted(answer.data, key=lambda item: item.index)]


async def _request(model: Model, endpoint: Endpoint, texts: Sequence[str]) -> _Answer:
    from harness.tools.http import Rejected, bounded, exchange, read_body

    what = f"The embedder {model.name}"
    url, request = f"{endpoint.base_url}/embeddings", {"model": endpoint.model, "input": texts}
    headers = await endpoint.headers()
    try:
        async with (
            bounded(what, TIMEOUT_SECONDS),
            exchange(url, method="POST", headers=headers, json=request) as response,
        ):
            body = await read_body(response, MAX_ANSWER_BYTES)
    except ToolError as error:
        raise ProviderError("retry", redact(str(error)), rejected=isinstance(error, Rejected)) from None
    if not response.is_success:
        failure = ServerFailure(body.decode(errors="replace"), response.status_code, response.headers)
        message = f"{what} answered HTTP {failure.status}: {redact(failure.message)[:500]}"
        raise ProviderError(failure.kind, message, retry_after=failure.retry_after)
    try:
        return msgspec.json.decode(body, type=_Answer)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ProviderError(
            "bad_request", f"{what} did not send embeddings: {error}", rejected=False
        ) from None
