"""The makers' own auth libraries, each given credentials that it finds without leaving this machine."""

import base64
import io
import json
import os
from contextlib import closing
from decimal import Decimal

import PIL.Image
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from support.server import Failure, ModelServer, Raw, Reply
from support.wire import anthropic

from harness import Agent
from harness.config import ModelSettings, ProviderSettings, Settings
from harness.confinement.workspace import Workspace
from harness.errors import ConfigError, ProviderError
from harness.knowledge.hosted import HostedEmbedder
from harness.meter import unmetered
from harness.providers.catalog import Models
from harness.tools.images import image_tool
from harness.tools.settings import ImageSettings

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_account(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "CLOUD_ML_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-keys"))
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


def model_at(server, name):
    return Models(Settings(providers={name.partition("/")[0]: ProviderSettings(base_url=server.origin)})).get(
        name
    )


def test_addresses_come_from_the_usual_places(monkeypatch, tmp_path):
    cases = [
        ("azure/gpt-5", "AZURE_OPENAI_ENDPOINT", "https://a.example/", "https://a.example/openai/v1"),
        ("bedrock/openai.gpt-6.2-sol", "AWS_REGION", "r-1", "https://bedrock-mantle.r-1.api.aws/openai/v1"),
        (
            "vertex/gemini-2.5-pro",
            "GOOGLE_CLOUD_PROJECT",
            "p",
            "/v1/projects/p/locations/global/endpoints/openapi",
        ),
    ]
    for name, variable, value, url in cases:
        with pytest.raises(ConfigError, match=f"export {variable}="):
            Models(Settings()).get(name)
        with monkeypatch.context() as patch:
            patch.setenv(variable, value)
            assert Models(Settings()).get(name).endpoint.base_url.endswith(url)
    (tmp_path / "aws").write_text("[default]\nregion = eu-west-1\n")
    assert "eu-west-1" in Models(Settings()).get("bedrock/openai.gpt-6.2-sol").endpoint.base_url


def sign_in_to_azure(monkeypatch, tmp_path):
    (az := tmp_path / "az").write_text(
        """#!/bin/sh\necho '{"accessToken": "entra-1", "expires_on": 9999999999}'"""
    )
    az.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


async def test_azure_with_a_key_or_the_signed_in_account(server, monkeypatch, tmp_path):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.origin)
    sign_in_to_azure(monkeypatch, tmp_path)
    await Agent(Models(Settings()).get("azure/gpt-5")).run("Hello")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key-1")
    await Agent(Models(Settings()).get("azure/gpt-5")).run("Hello")
    assert [each.headers["authorization"] for each in server.requests] == [
        "Bearer entra-1",
        "Bearer azure-key-1",
    ]
    assert server.requests[0].path == "/openai/v1/responses"


@pytest.mark.parametrize(
    ("model", "path"),
    [("anthropic.claude-sonnet-5-6", "/anthropic/v1/messages"), ("qwen.qwen3-32b", "/v1/chat/completions")],
)
async def test_bedrock_with_access_keys(server, monkeypatch, model, path):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    with pytest.raises(ProviderError, match="aws sso login") as caught:
        await Agent(model_at(server, f"bedrock/{model}")).run("Hello")
    assert caught.value.kind == "auth"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKIDTEST")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret-0123456789")
    await Agent(model_at(server, f"bedrock/{model}")).run("Hello")
    [sent] = server.requests
    signed = base64.b64decode(sent.headers["authorization"].removeprefix("Bearer bedrock-api-key-"))
    assert sent.path == path and b"AKIDTEST" in signed and b"eu-west-1" in signed


def sign_in_to_google(server, tmp_path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "p", "client_email": "a@p.example"}
    account |= {"private_key": key.decode(), "token_uri": f"{server.origin}/token"}
    (tmp_path / "google.json").write_text(json.dumps(account))
    tokens = iter(["google-1", "google-2", "google-3"])
    server.routes["/token"] = lambda _: Raw(json.dumps({"access_token": next(tokens)}).encode())


async def test_vertex_with_a_service_account(server, tmp_path):
    sign_in_to_google(server, tmp_path)
    server.script = [Failure(401), "ok"]
    await Agent(model_at(server, "vertex/gemini-2.5-pro")).run("Hello")
    assert [each.headers["authorization"] for each in server.requests] == [
        "Bearer google-1",
        "Bearer google-2",
    ]
    assert server.requests[1].model == "google/gemini-2.5-pro"

    def claude(seen):
        assert "model" not in seen.body and seen.body["anthropic_version"] == "vertex-2023-10-16"
        assert seen.headers["authorization"] == "Bearer google-3"
        start, end = anthropic(Reply("From Claude."), None)
        return Raw(start + end)

    server.routes["/publishers/anthropic/models/claude-sonnet-5-6:streamRawPredict"] = claude
    assert await Agent(model_at(server, "vertex/claude-sonnet-5-6")).run("Hello") == "From Claude."


@pytest.mark.parametrize(
    ("cloud", "path", "model", "token"),
    [
        ("azure", "", "mine", "entra-1"),
        ("bedrock", "/v1", "mine", "bedrock-api-key-"),
        ("vertex", "/endpoints/openapi", "google/mine", "google-"),
    ],
)
async def test_embeddings_and_images_are_signed_too(server, monkeypatch, tmp_path, cloud, path, model, token):
    sign_in_to_azure(monkeypatch, tmp_path)
    sign_in_to_google(server, tmp_path)
    for name in ("AWS_REGION", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "made-up-0123456789")
    PIL.Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "png")
    item, sent = {"embedding": [1.0], "b64_json": base64.b64encode(picture.getvalue()).decode()}, []
    for api in ("embeddings", "images/generations"):
        server.routes[f"{path}/{api}"] = lambda seen: (
            sent.append(seen) or Raw(json.dumps({"data": [item]}).encode())
        )
    name, price = f"{cloud}/mine", Decimal(1)
    settings = Settings(
        providers={cloud: ProviderSettings(base_url=server.origin)},
        models={name: ModelSettings(input_price=price, output_price=price)},
    )
    assert await HostedEmbedder(name, settings).embed(["a"]) == [[1.0]]
    with closing(Workspace(tmp_path)) as workspace:
        draw = image_tool(workspace, ImageSettings(name, price), Models(settings), unmetered)
        await draw.function({"prompt": "A dot", "path": "dot.png"})
    assert [json.loads(each.raw)["model"] for each in sent] == [model, model]
    assert all(each.headers["authorization"].startswith(f"Bearer {token}") for each in sent)
