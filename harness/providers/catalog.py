"""From a model's name to a model that can be called, or to an error that says what to set up."""

import os
import re
from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from harness.config import ModelSettings, ProviderSettings, Settings, onyx_home
from harness.errors import ConfigError
from harness.prices import Price
from harness.providers.auth.keys import EnvironmentKey, Key, configured_headers
from harness.providers.base import Endpoint, Model
from harness.providers.clouds import located, serving
from harness.providers.vendors import VENDORS, Vendor, bare_name, is_loopback, output_limit, usual_window
from harness.redaction import remember

if TYPE_CHECKING:
    from harness.providers.local import LocalProvider
    from harness.providers.price_list import Listing
    from harness.providers.remote import Server

LOCAL, OLLAMA = "local", "ollama"
TINY_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = ("fast", "deep")
FAMILIES = (
    *("sonnet", "opus", "haiku", "fable", "llama", "qwen"),
    *(prefix[:-1] for vendor in VENDORS.values() for prefix in vendor.prefixes if prefix.endswith("-")),
)
"""What people call a model for short. Such a name is no role, unless config.toml makes it one."""
CACHE_WRITE_MARKUP, CLAUDE_CACHE_READ = Decimal("1.25"), Decimal("0.1")
USUAL_TIERS = ("auto", "default", "standard", "standard_only", "on_demand")
UNLIMITED_REASONING = 128_000
"""xAI's output limit leaves reasoning out, so a reservation allows for this many tokens of it."""


class Models:
    def __init__(self, settings: Settings, default: str | None = None) -> None:
        self._settings = settings
        self._default = default
        self._roles = list(dict.fromkeys([*ROLES, *settings.roles]))
        self._models: dict[str | None, Model] = {}
        self._servers: dict[tuple[str, str], Server] = {}
        self._keys: dict[str, Key] = {}
        self._embedded: list[LocalProvider] = []
        self.vendors = {name: _behind_its_gateway(vendor) for name, vendor in VENDORS.items()}
        self.vendors |= {name: _configured(name, table) for name, table in settings.providers.items()}
        for variable in self.key_variables():
            remember(os.environ.get(variable, "").strip())

    def get(self, name: str | None = None) -> Model:
        """`name` is "provider/model", a bare name, a role, or None for the default. Makes no request.

        With commas between several, it is the first, and the others are its fallbacks.
        """
        if name not in self._models:
            names = self.resolve_all(name)
            self._models |= {each: self._make(each) for each in names if each not in self._models}
            first, *others = (self._models[each] for each in names)
            self._models[name] = replace(first, fallbacks=tuple(others)) if others else first
        return self._models[name]

    def without_unset_roles(self, name: str | None) -> str | None:
        """A program may ask for any role, and gets the default for one that is not configured."""
        unset = self.unset_roles(name)
        return ",".join(each for each in _members(name) if each not in unset) or None if unset else name

    def unset_roles(self, name: str | None) -> list[str]:
        """A role is made of letters. Any other name, or a slip for a known one, is left to `get`."""
        words = [each for each in _members(name) if re.fullmatch(r"[^\W\d]+([ -][^\W\d]+)*", each)]
        unknown = [word for word in words if word not in self._roles and not self._owners(word)]
        return [word for word in unknown if not self.probably_meant(word)]

    def probably_meant(self, name: str) -> str | None:
        """The role, model or family of models for which an unknown name is a slip or a nickname."""
        bare = [full.partition("/")[2] for full in self._named()]
        if name in self._roles or self._owners(name):
            return None
        return next((known for known in (*self._roles, *bare, *FAMILIES) if _is_slip(name, known)), None)

    def resolve(self, name: str | list[str] | None = None) -> str:
        """The "provider/model" that `name` stands for."""
        return self.resolve_all(name)[0]

    def resolve_all(self, name: str | list[str] | None = None) -> list[str]:
        """That, and then its fallbacks."""
        roles = self._settings.roles
        for choice in (name, self._default, self._settings.model):
            named = [model for each in _members(choice) for model in _members(roles.get(each, each))]
            if found := [self._qualify(model) for model in named if model not in ROLES]:
                return list(dict.fromkeys(found))
        for vendor in self.vendors.values():
            if vendor.default_model and self.is_set_up(vendor):
                return [f"{vendor.name}/{vendor.default_model}"]
        raise ConfigError(
            "No model is set up. Export a key (ANTHROPIC_API_KEY, OPENAI_API_KEY, GEMINI_API_KEY, …),\n"
            "or use a ChatGPT subscription: onyx login openai\n"
            f"or run one here: --model ollama/NAME, or --model {TINY_MODEL}"
        )

    def configured(self) -> list[str]:
        """The default model, those of the roles, and all their fallbacks."""
        return list(
            dict.fromkeys(name for role in (None, *self._settings.roles) for name in self.resolve_all(role))
        )

    def is_set_up(self, vendor: Vendor) -> bool:
        if vendor.cloud and vendor.name in self._settings.providers:
            return True
        if vendor.api_key_env:
            return bool(os.environ.get(vendor.api_key_env, "").strip())
        if vendor.login:
            from harness.providers.auth.credentials import path_of

            return path_of(vendor).exists()
        return vendor.name in self._settings.providers

    async def validate_auth(self, vendor: Vendor) -> None:
        """Raises unless the provider answers and takes its key. It needs no model, and costs nothing."""
        server = self._server(vendor, "")
        from harness.providers.remote import RemoteProvider

        await RemoteProvider(server, vendor.default_model or "").validate_auth()

    def key_variables(self) -> set[str]:
        vendors = (*VENDORS.values(), *self.vendors.values())
        return {vendor.api_key_env for vendor in vendors if vendor.api_key_env}

    def endpoint(self, name: str) -> Endpoint:
        """Where a "provider/model" is served, for calls other than chat. It needs no price."""
        provider, _, model = name.partition("/")
        server = self._server(self._vendor(provider, name), model)
        return _endpoint(server.vendor, model, server.key)

    async def aclose(self) -> None:
        for server in self._servers.values():
            await server.transport.aclose()
        for provider in self._embedded:
            await provider.aclose()

    def _qualify(self, name: str) -> str:
        provider, slash, model = name.strip().partition("/")
        if slash and model:
            return f"{provider}/{model}"
        if len(owners := self._owners(name)) != 1:
            raise self.unknown(name)
        return f"{owners.pop()}/{name}"

    def _named(self) -> list[str]:
        lists = (self._default, self._settings.model, *self._settings.models, *self._settings.roles.values())
        return [full for each in lists for full in _members(each)]

    def _owners(self, bare: str) -> set[str]:
        named = [full.partition("/") for full in self._named()]
        owners = {provider for provider, _, model in named if model == bare}
        return owners or {vendor.name for vendor in VENDORS.values() if bare.startswith(vendor.prefixes)}

    def _vendor(self, provider: str, name: str) -> Vendor:
        if provider not in self.vendors:
            raise self.unknown(name)
        return self.vendors[provider]

    def unknown(self, name: str) -> ConfigError:
        hint = ""
        if meant := self.probably_meant(name):
            what = (
                f"a model of the {meant} family"
                if meant in FAMILIES and meant not in self._roles
                else repr(meant)
            )
            hint = f" Did you mean {what}? If it is a role, add it to [roles]."
        return ConfigError(
            f"Unknown model {name!r}. Write provider/model, or a role ({', '.join(self._roles)}).{hint}\n"
            f"Providers: {', '.join([*self.vendors, LOCAL])}.\n"
            f"`onyx models` lists what can be used here; add a provider in {onyx_home() / 'config.toml'}."
        )

    def _make(self, name: str) -> Model:
        provider, _, model = name.partition("/")
        given = self._settings.models.get(name) or self._settings.models.get(model) or ModelSettings()
        if provider == LOCAL and LOCAL not in self.vendors:
            from harness.providers.local import LocalProvider

            self._embedded.append(embedded := LocalProvider(model, given.context))
            limit = given.max_output or output_limit(model, embedded.context)
            return Model(name, embedded, embedded.context, limit, _given_price(given, model, None) or Price())
        server = self._server(self._vendor(provider, name), model)
        vendor = server.vendor
        price, context = _price_and_window(vendor, model, given)
        if not price.free and "max_output_tokens" in vendor.omits:
            raise ConfigError(
                f"{name} takes no output limit, so no budget could hold its cost. "
                f'Remove the price from [models."{name}"] in config.toml.'
            )
        from harness.providers.caching import PromptCache
        from harness.providers.remote import RemoteProvider

        limit = given.max_output or output_limit(model, context)
        endpoint = _endpoint(vendor, model, server.key)
        if provider == OLLAMA:
            from harness.providers.ollama import OllamaProvider

            # The window may prove larger than was guessed, and the loop keeps a reply within it.
            ollama = OllamaProvider(server, model, given.context)
            limit = given.max_output or output_limit(model, given.context or Model.context)
            return Model(
                name, ollama, context, limit, price, server.throttle, endpoint, ask_window=ollama.window
            )
        cache = PromptCache(vendor, model) if price.rate().cache_read < price.rate().input else None
        remote, route = RemoteProvider(server, model, cache), cache.route if cache else None
        return Model(name, remote, context, limit, price, server.throttle, endpoint, route)

    def _server(self, vendor: Vendor, model: str) -> "Server":
        place = (vendor.name, model if vendor.cloud else "")
        if place not in self._servers:
            vendor = serving(_reachable(vendor), model)
            key = self._keys[vendor.name] = self._keys.get(vendor.name) or _key(vendor)
            from harness.providers.remote import Server

            self._servers[place] = Server(vendor, key)
        return self._servers[place]


def unset_role_note(role: str) -> str:
    return f"The role {role!r} is not under [roles] in config.toml, so the next choice of model runs."


def _members(names: str | list[str] | None) -> list[str]:
    listed = names if isinstance(names, list) else (names or "").split(",")
    return [name.strip() for name in listed if name.strip()]


def _is_slip(typed: str, known: str) -> bool:
    """About one letter added, lost, changed or moved. "fact" is another word than "fast", and passes."""
    import difflib

    typed, known = typed.lower(), known.lower()
    if typed[:1] != known[:1] or abs(len(typed) - len(known)) > 1:
        return False
    return sorted(typed) == sorted(known) or difflib.SequenceMatcher(None, typed, known).ratio() >= 0.8


def _behind_its_gateway(vendor: Vendor) -> Vendor:
    url = os.environ.get(vendor.base_url_env or "", "").strip().rstrip("/")
    if url and vendor.api == "anthropic":  # Its SDK adds the version, and OpenAI's does not.
        url = url.removesuffix("/v1") + "/v1"
    return _at(vendor, url) if url else vendor


def _at(vendor: Vendor, url: str) -> Vendor:
    """A gateway may go on reading, and paying for, a reply that we have left."""
    stops = vendor.stops_at_disconnect and _host(url) == _host(vendor.base_url)
    return replace(vendor, base_url=url, stops_at_disconnect=stops)


def _reachable(vendor: Vendor) -> Vendor:
    vendor = located(vendor) if vendor.cloud else vendor
    if not _host(vendor.base_url):
        variable = vendor.base_url_env or f"The address of {vendor.name}"
        raise ConfigError(f"{variable} must start with http:// or https://. Correct it, or unset it.")
    return vendor


def _endpoint(vendor: Vendor, model: str, key: Key) -> Endpoint:
    async def headers() -> dict[str, str]:
        is_subscription = vendor.login and not vendor.api_key_env  # Its token is only for chat.
        value = None if is_subscription else await key.current()
        return ({"authorization": f"Bearer {value}"} if value else {}) | configured_headers(vendor)

    return Endpoint(vendor.api, vendor.base_url.rstrip("/"), vendor.extra_body.get("model", model), headers)


def _configured(name: str, table: ProviderSettings) -> Vendor:
    given = {field: value for field, value in msgspec.structs.asdict(table).items() if value is not None}
    vendor = VENDORS.get(name) or Vendor(name, "openai-chat", "")
    vendor = replace(_at(vendor, table.base_url) if table.base_url else _behind_its_gateway(vendor), **given)
    base_url = table.base_url if name in VENDORS else vendor.base_url
    for field, url in (("base_url", base_url), ("auth_url", vendor.auth_url)):
        if url is not None and not _host(url):
            raise ConfigError(
                f"{onyx_home() / 'config.toml'}: [providers.{name}] needs a {field} that starts with "
                'http:// or https://, such as "http://127.0.0.1:8000/v1".'
            )
    return vendor


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        return (parts.hostname or "") if parts.scheme in ("http", "https") and parts.port != 0 else ""
    except ValueError:
        return ""


def _key(vendor: Vendor) -> Key:
    if vendor.cloud and not os.environ.get(vendor.api_key_env or "", "").strip():
        from harness.providers.auth.cloud import CloudKey

        return CloudKey(vendor)
    if vendor.api_key_env or not vendor.login:
        return EnvironmentKey(vendor)
    from harness.providers.auth.subscription import SubscriptionKey

    return SubscriptionKey(vendor)


def _price_and_window(vendor: Vendor, model: str, given: ModelSettings) -> tuple[Price, int]:
    price = _given_price(given, model, vendor)
    on_this_machine = is_loopback(_host(vendor.base_url))
    listing: Listing | None = None
    if price is None and not vendor.free:
        from harness.providers.price_list import look_up, maker_of

        # A paid vendor, or a hosted model, that is reached through loopback is behind a gateway, and bills.
        if vendor.price_list or not on_this_machine:
            listing = look_up(vendor, model)
        maker = maker_of(bare := bare_name(model))
        if listing is None and maker and on_this_machine:
            listing = look_up(replace(vendor, price_list=maker), bare)
        tier = vendor.extra_body.get("service_tier") or vendor.extra_body.get("speed")
        if tier not in (None, *USUAL_TIERS):
            listing = None  # The list has the prices of the usual one.
        if listing is None and (maker or not on_this_machine):
            what = f"{vendor.name}/{model} ({tier})" if tier else f"{vendor.name}/{model}"
            raise ConfigError(
                f"No price is known for {what}, so no budget could hold it. If the name is "
                f"right (see `onyx models`), add to {onyx_home() / 'config.toml'}:\n\n"
                f'[models."{vendor.name}/{model}"]\n'
                "input_price = 3.0    # its own, in dollars for a million tokens\noutput_price = 15.0"
            )
    elif vendor.price_list and not given.context:
        from harness.providers.price_list import look_up

        listing = look_up(vendor, model)
    price = price or (listing.price if listing else Price())
    if "grok" in model and "non-reasoning" not in model:
        price = msgspec.structs.replace(price, extra_output=UNLIMITED_REASONING)
    return price, given.context or (listing and listing.context) or usual_window(vendor, model)


def _given_price(given: ModelSettings, model: str, vendor: Vendor | None) -> Price | None:
    if given.input_price is None or given.output_price is None:
        return None
    read, written = given.cache_read_price, given.cache_write_price
    if written is None and vendor and (vendor.api == "anthropic" or "claude" in model):
        written = given.input_price * CACHE_WRITE_MARKUP
    if read is None and "claude" in model:
        read = given.input_price * CLAUDE_CACHE_READ
    return Price.of(given.input_price, given.output_price, read, written)
