"""`$ONYX_HOME/config.toml`: the only place that names endpoints, keys and permissions."""

import os
import tomllib
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from harness.errors import ConfigError

MAX_CONFIG_BYTES = 1_000_000

T = TypeVar("T")
Positive = Annotated[int, Meta(gt=0)]


def onyx_home() -> Path:
    return Path(os.environ.get("ONYX_HOME") or "~/.onyx").expanduser().absolute()


class ProviderSettings(Struct, forbid_unknown_fields=True):
    api: Literal["openai-chat", "openai-responses", "anthropic"] | None = None
    base_url: str | None = None
    api_key_env: str | None = None


class ModelSettings(Struct, forbid_unknown_fields=True):
    """Prices are dollars for a million tokens."""

    input_price: Decimal | None = None
    output_price: Decimal | None = None
    cache_read_price: Decimal | None = None
    cache_write_price: Decimal | None = None
    context: Positive | None = None
    max_output: Positive | None = None


class Settings(Struct, forbid_unknown_fields=True):
    """The file's content. A feature reads its own table with `section`, so none is imported early."""

    model: str | None = None
    roles: dict[str, str] = {}
    providers: dict[str, ProviderSettings] = {}
    models: dict[str, ModelSettings] = {}
    permissions: dict[str, Any] = {}
    mcp: dict[str, Any] = {}
    web: dict[str, Any] = {}
    images: dict[str, Any] = {}
    knowledge: dict[str, Any] = {}
    learning: dict[str, Any] = {}

    @classmethod
    def load(cls) -> Self:
        path = onyx_home() / "config.toml"
        if not path.exists():
            return cls()
        try:
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise ValueError(f"the file is over the limit of {MAX_CONFIG_BYTES:,} bytes")
            return msgspec.convert(tomllib.loads(path.read_text("utf-8-sig")), cls)
        except (OSError, ValueError, RecursionError) as error:
            raise _broken(error) from None

    def section(self, name: str, shape: type[T]) -> T:
        try:
            return msgspec.convert(getattr(self, name), shape)
        except msgspec.ValidationError as error:
            raise _broken(f"in [{name}]: {error}") from None


def _broken(cause: object) -> ConfigError:
    return ConfigError(
        f"{onyx_home() / 'config.toml'}: {cause}\n"
        "Correct the file (UTF-8 TOML); docs/configuration.md lists every setting."
    )
