"""Names, prices and the messages for a set-up that is wrong. Nothing here makes a request."""

import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import genai_prices
import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from harness.config import Settings
from harness.errors import ConfigError
from harness.messages import Usage
from harness.prices import Price
from harness.providers.catalog import Models
from harness.providers.price_list import listed_models
from harness.providers.vendors import VENDORS
from harness.testing import example

ACME = '[providers.acme]\nbase_url = "https://models.invalid/v1"\n'
PAID = [vendor for vendor in VENDORS.values() if vendor.price_list and not vendor.cloud]


@pytest.fixture
def configured(home):
    def configured(text="", default=None):
        (home / "config.toml").write_text(text)
        return Models(Settings.load(), default)

    return configured


def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)


@pytest.mark.parametrize("vendor", PAID, ids=lambda vendor: vendor.name)
def test_a_key_alone_gives_a_model_with_a_price(configured, monkeypatch, vendor):
    monkeypatch.setenv(vendor.api_key_env, " a-key-12345\n")
    model = configured().get("fast")
    assert model.name.startswith(f"{vendor.name}/") and not model.price.free
    assert model.endpoint.api == vendor.api
    assert asyncio.run(model.endpoint.headers()) == {"authorization": "Bearer a-key-12345"}


def test_roles_bare_names_and_the_default(configured):
    text = 'model = "large"\nbudget = 5\n[roles]\nfast = "claude-haiku-4-5"\n[models."acme/large"]\n' + ACME
    resolve = configured(text).resolve
    assert resolve() == resolve("deep") == "acme/large"
    assert (resolve("fast"), resolve("gpt-5.5")) == ("anthropic/claude-haiku-4-5", "openai/gpt-5.5")
    assert configured(text, "ollama/x").resolve("deep") == "ollama/x"
    assert configured(text, "fast").resolve() == "anthropic/claude-haiku-4-5"


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", None, r"^No model is set up.*\n.*\n.*local/.*$"),
        ("", "nonsense", r"^Unknown model 'nonsense'.*\n.*\n.*$"),
        ("", "nobody/large", "Unknown model"),
        ("", "anthropic/", "Unknown model"),
        ("", "claude-haiku-4-5", "export ANTHROPIC_API_KEY="),
        ("", "codex/gpt-6.2-sol", "onyx login openai"),
        (ACME, "acme/large", r'\[models."acme/large"\]\ninput_price = '),
        (ACME + 'api_key_env = "sk-abc123"', "acme/large", r"^(?!.*abc123).*not the key itself"),
        ('[providers.acme]\nbase_url = "localhost:8000"', "acme/large", "needs a base_url"),
        ('[providers.acme]\nbase_url = "http://localhost:port"', "acme/large", "needs a base_url"),
        ('[models."a/b"]\ninput_price = 3', "a/b", "both `input_price` and `output_price`"),
        ('[models."a/b"]\ninput_price = -3\noutput_price = 1', "a/b", "zero or more"),
        ('[models."a/b"]\ninput_price = nan\noutput_price = 1', "a/b", "zero or more"),
        ("model = ", None, r"config\.toml: "),
    ],
)
def test_a_wrong_set_up_says_what_to_do(configured, text, name, message):
    with pytest.raises(ConfigError, match=message):
        configured(text).get(name)


def test_what_is_free_and_what_is_not(configured, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-12345")
    text = '[providers.mine]\nbase_url = "http://localhost:1/v1"\n'
    text += '[providers.anthropic]\nbase_url = "http://127.0.0.1:1/v1"\n'
    text += '[models."mine/paid"]\ninput_price = 3.0\noutput_price = 15\ncache_read_price = 0.3\n'
    models = configured(text)
    assert models.get("mine/any").price.free and models.get("ollama/any").price.free
    assert not models.get("anthropic/claude-haiku-4-5").price.free
    assert models.get("mine/paid").price.cost(Usage(1000, 0, cache_read=900)) == Decimal("0.00057")


def test_a_flat_fee_is_not_charged_for_a_rejected_call():
    price = Price(fee=Decimal("0.04"))
    assert (price.ceiling(0, 0), price.cost(Usage(output=1)), price.cost(Usage())) == (
        price.fee,
        price.fee,
        0,
    )


LISTED = [(vendor, name, listing.price) for vendor in PAID for name, listing in listed_models(vendor).items()]
CONDITIONAL = [entry for entry in LISTED if len(entry[2].rates) > 1]
COUNTS = st.integers(0, 400_000)


@settings(max_examples=400)
@given(
    st.sampled_from(LISTED) | st.sampled_from(CONDITIONAL),
    COUNTS,
    COUNTS,
    COUNTS,
    COUNTS,
    st.integers(0, 9000),
)
def test_cost_agrees_with_the_library_and_never_passes_the_ceiling(
    entry, fresh, output, read, written, hours
):
    vendor, name, price = entry
    usage, when = (
        Usage(1 + fresh + read + written, output, read, written),
        datetime.now(UTC) + timedelta(hours=hours),
    )
    counts = genai_prices.Usage(
        input_tokens=usage.input, output_tokens=output, cache_read_tokens=read, cache_write_tokens=written
    )
    theirs = genai_prices.calc_price(
        counts, name, provider_id=vendor.price_list, genai_request_timestamp=when
    )
    if theirs.model.id == name and not theirs.model_price.output_reasoning_mtok:
        assert price.cost(usage, when) == pytest.approx(theirs.total_price)
    assert (
        price.cost(usage, when)
        <= price.ceiling(usage.input, output)
        <= price.ceiling(usage.input * 2, output)
    )


def test_the_price_library_is_imported_once_and_a_broken_cache_is_rebuilt(home, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "a-key-12345")
    code = (
        "import sys; from harness.config import Settings; from harness.providers.catalog import Models;"
        "print(Models(Settings()).get().price);"
        "print(sorted({'genai_prices', 'pydantic', 'rich', 'httpcore'} & set(sys.modules)))"
    )
    (home / "cache").mkdir()
    (home / "cache" / "prices.json").write_text("{")
    first, second = (python("-c", code).stdout.splitlines() for _ in range(2))
    assert "genai_prices" in first[1] and second == [first[0], "[]"]


def test_onyx_models(configured, monkeypatch):
    assert "No model is set up" in python("-m", "onyx_vm", "models").stderr
    monkeypatch.setenv("ANTHROPIC_API_KEY", "a-key-12345")
    configured('[roles]\ndeep = "acme/large"\n' + ACME)
    rows = {row["name"]: row for row in json.loads(python("-m", "onyx_vm", "models", "--json").stdout)}
    assert rows["anthropic/claude-sonnet-5-6"]["roles"] == ["default"]
    assert rows["anthropic/claude-haiku-4-5"]["context"] == 200_000
    assert rows["acme/large"]["input_price"] is None and "No price" in rows["acme/large"]["problem"]
    assert "needs OPENAI_API_KEY" in python("-m", "onyx_vm", "models", "--all", "gpt-5").stdout


class Tree(BaseModel):
    children: list["Tree"]
    parent: "Tree | None"
    score: float = Field(gt=0, lt=1)
    stars: int = Field(ge=3, le=5)
    pair: tuple[int, str]
    name: str = Field(min_length=5)
    when: datetime


def test_the_scripted_models_default_answer_fits_its_schema():
    value = example(Tree.model_json_schema())
    jsonschema.validate(value, Tree.model_json_schema())
    assert Tree.model_validate(value).stars == 3
