"""generate_image, through an OpenAI-compatible images endpoint, under the budget."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from msgspec import Meta, Struct

from harness.errors import ConfigError, ToolError
from harness.messages import Usage
from harness.prices import Price
from harness.providers.base import Model, Provider, Request
from harness.tools.access import locate
from harness.tools.base import Tool, ToolOutput, tool
from harness.tools.pictures import as_image, image_type

if TYPE_CHECKING:
    from harness.confinement.workspace import Workspace
    from harness.meter import Meter
    from harness.providers.catalog import Models
    from harness.tools.settings import ImageSettings

TIMEOUT_SECONDS = 300
MAX_ANSWER_BYTES = 50_000_000

_FORMATS = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}

Destination = Annotated[str, Meta(description="Where to save it: a .png, .jpg or .webp file.")]
Size = Annotated[str, Meta(description="Such as 1024x1024, 1536x1024 or 1024x1536.")]


class _Picture(Struct):
    b64_json: bytes


class _Answer(Struct):
    data: Annotated[list[_Picture], Meta(min_length=1)]


class _ImagesOnly(Provider):
    """A placeholder provider: the meter needs a Model to price, and an image model has no chat API."""

    def stream(self, request: Request) -> NoReturn:
        raise ConfigError("An image model cannot run an agent.")

    async def validate_auth(self) -> None:
        pass


def image_tool(workspace: Workspace, settings: ImageSettings, models: Models, meter: Meter) -> Tool:
    @tool
    async def generate_image(prompt: str, path: Destination, size: Size = "1024x1024") -> ToolOutput:
        """Make an image from a description, and save it in the workspace. Each call costs money."""
        # Check everything that can be checked before paying for the image.
        if not (wanted := _FORMATS.get(Path(path).suffix.lower())):
            raise ToolError(f"{path} must end in one of: {', '.join(_FORMATS)}.")
        assert settings.model and settings.price is not None
        endpoint = models.endpoint(settings.model)
        model = Model(settings.model, _ImagesOnly(), price=Price(fee=settings.price), endpoint=endpoint)
        await asyncio.to_thread(check, path)
        options = {"size": size} if wanted == "png" else {"size": size, "output_format": wanted}
        content = await _generate(model, meter, {"prompt": prompt, **options})
        if not (kind := image_type(content)):
            raise ToolError(f"{model.name} answered with something that is not an image.")
        await asyncio.to_thread(save, path, content)
        shown = (await asyncio.to_thread(as_image, content, f"{path}, which is saved,"),)
        return ToolOutput(f"Saved {path} ({kind}, {len(content):,} bytes).", shown)

    def check(path: str) -> None:
        with locate(workspace, path, write=True, create=True) as place:
            place.check_replaceable()

    def save(path: str, content: bytes) -> None:
        with locate(workspace, path, write=True, create=True) as place:
            place.replace(content)

    return generate_image


async def _generate(model: Model, meter: Meter, request: dict[str, str]) -> bytes:
    from harness.tools.http import Rejected, call_api

    assert model.endpoint
    headers = await model.endpoint.headers()
    reservation = await meter.reserve(model, 0, 1, "image")
    usage = None  # A request that was cut off may still be billed.
    try:
        answer = await call_api(
            f"The image model {model.name}",
            _Answer,
            seconds=TIMEOUT_SECONDS,
            limit=MAX_ANSWER_BYTES,
            method="POST",
            url=f"{model.endpoint.base_url}/images/generations",
            headers=headers,
            json={"model": model.endpoint.model, **request},
        )
        usage = Usage(output=1)
    except Rejected:
        usage = Usage()
        raise
    finally:
        reservation.settle(usage)
    return answer.data[0].b64_json
