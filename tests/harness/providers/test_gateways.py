"""Base URLs from the environment, headers, extra fields, lists of models, and windows."""

import asyncio
from contextlib import aclosing

import msgspec
import pytest
from support.server import ModelServer

from harness import Agent
from harness.config import Settings
from harness.errors import ConfigError
from harness.providers.catalog import Models
from harness.redaction import redact

pytestmark = pytest.mark.anyio


def models_of(text=""):
    return Models(msgspec.toml.decode(text, type=Settings))


@pytest.mark.parametrize(
    ("name", "given", "path"),
    [
        ("openai/gpt-5", "/team/v1/", "/team/v1/responses"),
        ("anthropic/claude-haiku-4-5", "/team", "/team/v1/messages"),
        ("anthropic/claude-haiku-4-5", "/team/v1", "/team/v1/messages"),
    ],
)
async def test_a_gateways_key_goes_to_the_gateway(monkeypatch, name, given, path):
    vendor = name.partition("/")[0]
    with ModelServer() as server:
        monkeypatch.setenv(f"{vendor.upper()}_API_KEY", "gateway-key-1")
        monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", server.origin + given)
        model = models_of().get(name)
        assert model.endpoint.base_url.startswith(server.origin)
        await Agent(model).run("Hello")
        assert server.requests[0].path == path and not model.price.free
    assert models_of().vendors["codex"].base_url == "https://api.openai.com/v1"
    in_file = models_of(f'[providers.{vendor}]\nbase_url = "http://127.0.0.1:9/v1"')
    assert in_file.vendors[vendor].base_url == "http://127.0.0.1:9/v1"
    monkeypatch.setenv(f"{vendor.upper()}_BASE_URL", "gateway.example")
    with pytest.raises(ConfigError, match="_BASE_URL"):
        models_of().get(name)


async def test_headers_and_extra_fields(monkeypatch, api):
    monkeypatch.setenv("TEAM", "pass-0123456789")
    table = (
        'headers = { X-Team = "id ${TEAM}", User-Agent = "mine" }\nextra_body = { top_k = 5, a = { b = 1 } }'
    )
    with ModelServer(api=api) as server:
        await Agent(server.model(provider=table)).run("Hello")
    [sent] = server.requests
    assert (sent.headers["x-team"], sent.headers["user-agent"]) == ("id pass-0123456789", "mine")
    assert (sent.body["top_k"], sent.body["a"]) == (5, {"b": 1})
    assert redact("pass-0123456789") == "[redacted]"


@pytest.mark.parametrize(
    ("line", "said"),
    [("extra_body = { max_tokens = 9 }", "max_tokens"), ('headers = { a = "${NOT_SET_1}" }', "NOT_SET_1")],
)
def test_a_table_that_cannot_work(line, said):
    with pytest.raises((ConfigError, msgspec.ValidationError), match=said):
        models_of(f'[providers.x]\nbase_url = "http://127.0.0.1:9"\n{line}').get("x/m")


def test_lists_of_models_and_roles():
    models = models_of(
        'model = ["ollama/a", "ollama/b"]\n[roles]\nfast = ["ollama/c", "ollama/a"]\ncritic = "ollama/d"'
    )

    def chain(name):
        model = models.get(name)
        return "".join(each.id for each in (model, *model.fallbacks))

    assert [chain(name) for name in (None, "deep", "fast", "critic, fast,a", "b")] == [
        "ab",
        "ab",
        "ca",
        "dca",
        "b",
    ]
    assert models.get("fast").fallbacks[0].health is models.get().health
    names = ("judge", "judge,critic", "fast", "b", "gpt4", "gpt-mini")
    assert list(map(models.without_unset_roles, names)) == [None, "critic", "fast", "b", "gpt4", "gpt-mini"]


def test_a_slip_is_no_role():
    models = models_of('model = "ollama/large"\n[roles]\ncritic = "large"\nhaiku = "large"')
    slips = {"critc": "'critic'", "Deep": "'deep'", "fsat": "'fast'", "larg": "'large'", "hiaku": "'haiku'"}
    for slip, meant in (slips | {"opus": "opus family", "gemeni": "gemini family"}).items():
        with pytest.raises(ConfigError, match=f"Did you mean .*{meant}"):
            models.get(models.without_unset_roles(f"fast,{slip}"))
    roles = ["fact", "code", "table", "critique", "judge", "cheap", "group", "local"]
    assert models.unset_roles(",".join([*roles, "haiku", "large"])) == roles


@pytest.mark.parametrize(
    ("name", "window"),
    [("gemini/gemini-2.5-pro", 1_000_000), ("xai/grok-4.7", 500_000), ("mistral/mistral-large-4", 1_048_576)],
)
def test_windows(monkeypatch, name, window):
    monkeypatch.setenv(f"{name.partition('/')[0].upper()}_API_KEY", "key-0123456789")
    assert models_of().get(name).context == window
    assert models_of(f'[models."{name}"]\ninput_price = 1\noutput_price = 2').get(name).context == window


async def test_a_socks_proxy(monkeypatch):
    asked = []

    async def copy(source, target):
        while data := await source.read(65536):
            target.write(data)
        target.close()

    async def relay(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\x05\x00")
        asked.append(await reader.read(300))
        writer.write(b"\x05\x00\x00\x01" + bytes(6))
        from_server, to_server = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy(reader, to_server), copy(from_server, writer))

    with ModelServer() as server:
        async with await asyncio.start_server(relay, "127.0.0.1", 0) as proxy:
            monkeypatch.setenv("http_proxy", f"socks5h://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
            monkeypatch.setenv("no_proxy", "")
            server.url = "http://models.invalid/v1"  # Only the proxy ever hears this name.
            async with aclosing(server.models()) as models:
                assert [await Agent(models.get()).run("Hello") for _ in range(2)] == ["ok", "ok"]
    assert len(asked) == 1 and b"models.invalid" in asked[0]
