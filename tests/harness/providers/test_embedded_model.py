"""`local/…` with the real engine and a real model."""

import asyncio
import json
import shutil
from contextlib import aclosing
from importlib.util import find_spec

import pytest
from support import llama
from support.agents import echo
from support.needs import missing

from harness.config import Settings
from harness.errors import ConfigError, ProviderError
from harness.messages import User
from harness.providers.base import Request
from harness.providers.catalog import TINY_MODEL, Models
from harness.providers.local_engine import what_is_missing

pytestmark = pytest.mark.anyio

MOOD = {
    "type": "object",
    "properties": {"mood": {"$ref": "#/$defs/Mood"}},
    "required": ["mood"],
    "$defs": {"Mood": {"enum": ["good", "bad"]}},
}


@pytest.fixture
async def models():
    if not find_spec("mistralrs"):
        missing("the extra `local` is not installed")
    async with aclosing(Models(Settings())) as models:
        yield models


async def test_typed_replies_at_once_then_a_cancel_then_overflow(models):
    llama.model_folder()
    model = models.get(TINY_MODEL)
    assert model.price.free and model.context == 8192

    requests = [Request("", [User(f"Good {n}!")], max_output=40, schema=MOOD) for n in range(3)]
    for reply in await asyncio.gather(*map(model.provider.complete, requests)):
        assert json.loads(reply.text) in ({"mood": "good"}, {"mood": "bad"})
        assert reply.stop == "end" and reply.usage.input > 0

    async def different_replies(temperature):
        asked = [
            Request("", [User("Name a thing.")], max_output=5, temperature=temperature) for _ in range(3)
        ]
        return len({reply.text for reply in await asyncio.gather(*map(model.provider.complete, asked))})

    assert await different_replies(0) == 1 and await different_replies(5) > 1

    # As many endless replies as the engine has threads: were they not stopped, nothing else would run.
    endless = Request("", [User("Go")], max_output=8000, schema={"type": "string", "minLength": 50_000})
    streams = [model.provider.stream(endless) for _ in range(8)]
    await asyncio.gather(*map(anext, streams))
    for stream in streams:
        await stream.aclose()

    with pytest.raises(ProviderError, match=r"no place for tools.*tools=\[\]"):
        await model.provider.complete(Request("", [User("Read a file.")], [echo]))

    with pytest.raises(ProviderError) as caught:
        await model.provider.complete(Request("", [User("word " * 9000)]))
    assert caught.value.kind == "overflow"


async def test_a_folder_that_is_no_model_fails_with_the_engines_words(models, tmp_path):
    with pytest.raises(ConfigError, match=r"config\.json"):
        models.get(f"local/{tmp_path}")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ProviderError) as caught:
        await models.get(f"local/{tmp_path}").provider.complete(Request("", [User("Hello")]))
    assert caught.value.kind == "bad_request"


def copy_of_the_model(folder):
    for path in llama.model_folder().iterdir():
        (folder / path.name).symlink_to(path)


def test_half_a_model_is_not_taken_for_a_whole_one(tmp_path):
    copy_of_the_model(tmp_path)
    assert what_is_missing(tmp_path) is None
    first = (tmp_path / "model.safetensors").rename(tmp_path / "model-00001-of-00002.safetensors")
    assert what_is_missing(tmp_path) == "model-00002-of-00002.safetensors"
    with first.open("rb") as file:
        (tmp_path / "model-00002-of-00002.safetensors").write_bytes(file.read(100_000))
    assert what_is_missing(tmp_path) == "the end of model-00002-of-00002.safetensors"
    (tmp_path / "tokenizer.json").unlink()
    assert what_is_missing(tmp_path) == "tokenizer.json"


async def test_a_stopped_download_is_finished_and_its_remains_removed(models, tmp_path, monkeypatch):
    whole = llama.model_folder()
    cached = tmp_path / whole.parents[1].name
    shutil.copytree(whole.parents[1] / "refs", cached / "refs")
    (snapshot := cached / "snapshots" / whole.name).mkdir(parents=True)
    copy_of_the_model(snapshot)
    (snapshot / "tokenizer.json").unlink()
    (blobs := cached / "blobs").mkdir()
    (blobs / f"{(whole / 'tokenizer.json').readlink().name}.1d554ece.incomplete").write_text("{")
    (under_way := blobs / "another.5b90052a.incomplete").touch()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ProviderError, match="no place for tools"):  # Which does not wait for it to load.
        await models.get(TINY_MODEL).provider.complete(Request("", [User("Read a file.")], [echo]))
    assert what_is_missing(snapshot) is None and list(blobs.glob("*.incomplete")) == [under_way]


async def test_a_model_that_it_cannot_run_gets_advice_and_no_backtrace(models, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    copy_of_the_model(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_bytes())
    path.unlink()
    path.write_text(json.dumps(config | {"hidden_size": 72}))
    with pytest.raises(ProviderError, match=r"(?s)cannot run it: .*Serve it with llama") as caught:
        await models.get(f"local/{tmp_path}").provider.complete(Request("", [User("Hello")]))
    assert "candle_core" not in str(caught.value) + capfd.readouterr().err
