import asyncio
import base64
import gzip
import itertools
import json
import re
import socket
import ssl
import subprocess
import time
from decimal import Decimal
from ipaddress import IPv4Address

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.needs import program
from support.toolkit import PNG, call, loopback_site, toolbox

from harness.confinement.hosts import Host, covered
from harness.confinement.network import is_public
from harness.errors import Refused, ToolError
from harness.tools import http

pytestmark = pytest.mark.anyio

HTML = {"Content-Type": "text/html"}


@pytest.fixture
def fetch(online, site):
    async def fetch(path, config=""):
        box = toolbox(f'[web]\nallow_hosts = ["{site.host}"]\n{config}')
        return await call(online, "web_fetch", box, url=site.url + path)

    return fetch


def test_which_addresses_are_public():
    private = (
        "127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 168.63.129.16 "
        "192.0.0.192 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 "
        "fec0::1 ff0e::1 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2002:7f00:1:: 2001::1"
    )
    assert [address for address in private.split() if is_public(address)] == []
    assert all(map(is_public, ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "64:ff9b::808:808"]))


@given(st.integers(0, 2**32 - 1).map(IPv4Address))
def test_wrapping_an_address_in_ipv6_changes_nothing(ip):
    assert is_public(f"::ffff:{ip}") == is_public(f"64:ff9b::{ip}") == is_public(str(ip))


def test_an_allowed_host_matches_whole_and_by_port():
    allowed = ["Wiki.corp", "localhost:3000", "[::1]:80"]
    assert all(covered(Host(*at), allowed) for at in [("wiki.corp", 443), ("localhost", 3000), ("::1", 80)])
    assert not any(
        covered(Host(*at), allowed) for at in [("a.wiki.corp", 80), ("localhost", 22), ("::1", 81)]
    )


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_however_it_is_spelled(online, site, host):
    with pytest.raises(Refused, match=r"not a public address.* --allow-host"):
        await call(online, "web_fetch", url=f"http://{host}:{site.port}/")
    assert site.requests == []


async def test_each_redirect_is_checked(fetch, site):
    with loopback_site() as other:
        site.pages["/out"] = 302, {"Location": other.url}, b""
        with pytest.raises(Refused):
            await fetch("/out")
        assert other.requests == []
    site.pages["/old"] = 301, {"Location": "new"}, b""
    site.pages["/new"] = 200, {}, b"arrived"
    assert await fetch("/old") == "arrived"


async def test_https_looks_a_name_up_once_and_checks_its_certificate(online, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    make = "req -x509 -newkey ed25519 -nodes -subj /CN=docs.test -addext subjectAltName=DNS:docs.test"
    subprocess.run([program("openssl"), *make.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setattr(http, "_certificates", lambda: ssl.create_default_context(cafile=certificate))
    asked, look_up = [], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *a, **k: asked.append(name) or look_up("127.0.0.1", *a, **k)
    )
    box = toolbox('web.allow_hosts = ["docs.test", "other.test"]')
    with loopback_site(tls) as site:
        site.pages["/"] = 200, {}, b"secure"
        assert await call(online, "web_fetch", box, url=f"https://docs.test:{site.port}/") == "secure"
        assert asked == ["docs.test"]
        assert site.requests[0].headers["Host"] == f"docs.test:{site.port}"
        with pytest.raises(ToolError, match="Hostname mismatch"):
            await call(online, "web_fetch", box, url=f"https://other.test:{site.port}/")


async def test_a_page_becomes_readable_text(fetch, site):
    page = """<meta charset="windows-1252"><style>p {}</style><script>track()</script>
        <h1>Café</h1><p>See <a href="../b">snake_case</a>.<img alt="a cat" src="data:image/png;base64,AAAA">
        <pre>def f():\n    pass</pre>"""
    site.pages["/x/a"] = 200, {**HTML, "Content-Encoding": "gzip"}, gzip.compress(page.encode("cp1252"))
    text = await fetch("/x/a")
    assert text.startswith(f"# Café\n\nSee [snake_case]({site.url}/b). a cat")
    assert "def f():\n    pass" in text
    site.pages["/deep"] = 200, HTML, b"<form>top" + b"<div>" * 50_000 + b"bottom"
    assert re.match(r"top\n\nbottom\n\[.*depth", await fetch("/deep"))
    site.pages["/wide"] = 200, HTML, b"<table>" + b"<tr><td colspan=1000>x" * 10_000
    assert (await fetch("/wide")).startswith("| x |\n| --- |\n| x |\n")
    site.pages["/cat"] = 200, {}, PNG
    assert (await fetch("/cat")).images[0].data == PNG


async def test_a_long_page_comes_in_parts_of_one_download(online, site):
    text = " ".join(map(str, range(20_000)))
    site.pages["/"] = 200, {}, text.encode()
    [tool] = await toolbox(f'web.allow_hosts = ["{site.host}"]').select(online, ["web_fetch"])
    seen, more = "", True
    while more:
        part, _, more = (await tool.function({"url": site.url, "offset": len(seen)})).partition("\n[")
        seen += part
        assert not more or more.endswith(f"offset={len(seen)}.]")
    assert (seen, len(site.requests)) == (text, 1)


@pytest.mark.parametrize(
    ("page", "message"),
    [
        ((404, {}, b""), "HTTP 404"),
        ((302, {"Location": "/"}, b""), "redirected more than 10"),
        ((302, {"Location": "ftp://127.0.0.1/"}, b""), "not a web address"),
        ((200, {}, itertools.repeat(b"x" * 100_000)), "over the limit"),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(20_000_000), 1)), "over the limit"),
        ((200, HTML, b"<base href=/%b/>" % (b"a" * 5000) + b"<a href=b>x</a>" * 3000), "over the limit"),
        ((200, {"Content-Type": "application/pdf"}, b"%PDF"), "not text"),
    ],
)
async def test_a_bad_page_is_a_tool_error(fetch, site, page, message):
    site.pages["/"] = page
    with pytest.raises(ToolError, match=message):
        await fetch("/")


def drip():
    while True:
        time.sleep(0.02)
        yield b" "


async def test_the_time_limit_covers_a_server_that_drips(fetch, site):
    site.pages["/"] = 200, {}, drip()
    with pytest.raises(ToolError, match=r"within 0\.3 seconds"):
        await fetch("/", "timeout = 0.3")


RESULT = {"title": "Onyx", "url": "https://example.org/"}


@pytest.mark.parametrize(
    ("service", "answer", "header", "sent"),
    [
        (
            "brave",
            {"web": {"results": [{**RESULT, "description": "<strong>a</strong> &amp; b"}]}},
            {"X-Subscription-Token": "key-1"},
            "/s?q=x%26y&count=3",
        ),
        (
            "tavily",
            {"results": [{**RESULT, "content": "a & b"}]},
            {"Authorization": "Bearer key-1"},
            '/s{"query":"x&y","max_results":3}',
        ),
        ("searxng", {"results": [{**RESULT, "content": "a & b"}]}, {}, "/s?q=x%26y&format=json"),
    ],
)
async def test_each_search_service(online, site, monkeypatch, service, answer, header, sent):
    monkeypatch.setenv(f"{service.upper()}_API_KEY", "key-1")
    site.pages["/s"] = 200, {}, json.dumps(answer).encode()
    box = toolbox(f'[web]\nsearch = "{service}"\nsearch_url = "{site.url}/s"')
    assert await call(online, "web_search", box, query="x&y", count=3) == "Onyx\nhttps://example.org/\na & b"
    [request] = site.requests
    assert request.path + request.body.decode() == sent
    assert {name: request.headers[name] for name in header} == header


async def test_a_service_on_this_machine_is_not_called_through_the_proxy(online, site, monkeypatch):
    site.pages["/s"] = 200, {}, b"{}"
    box = toolbox(f'[web]\nsearch = "searxng"\nsearch_url = "{site.url}/s"')
    with loopback_site() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "example.org")
        assert await call(online, "web_search", box, query="x") == "No results."
    assert proxy.requests == []


async def test_a_search_that_fails_says_why(online, site, monkeypatch):
    box = toolbox(f'[web]\nsearch = "brave"\nsearch_url = "{site.url}/s"')
    with pytest.raises(ToolError, match="must set BRAVE_API_KEY"):
        await call(online, "web_search", box, query="x")
    monkeypatch.setenv("BRAVE_API_KEY", "key-1")
    for page, message in [((429, {}, b"slow down"), "429: slow down"), ((200, {}, b"<p>"), "expected JSON")]:
        site.pages["/s"] = page
        with pytest.raises(ToolError, match=message):
            await call(online, "web_search", box, query="x")


class Budget:
    """Keeps what each call cost; an unknown cost counts in full."""

    def __init__(self, left):
        self.left, self.costs = Decimal(left), []

    async def reserve(self, model, input_tokens, max_output, purpose="turn"):
        self.price, self.held = model.price, model.price.ceiling(input_tokens, max_output)
        if self.held > self.left:
            raise LookupError("over budget")
        return self

    def settle(self, usage):
        self.costs.append(self.held if usage is None else self.price.cost(usage))
        self.left -= self.costs[-1]


@pytest.fixture
def draw(workspace, site, monkeypatch):
    monkeypatch.setenv("ART_KEY", "key-1")
    answer = {"data": [{"b64_json": base64.b64encode(PNG).decode()}]}
    site.pages["/v1/images/generations"] = 200, {}, json.dumps(answer).encode()
    box = toolbox(
        'images = {model = "art/painter", price = 0.04}\n'
        f'providers.art = {{base_url = "{site.url}/v1", api_key_env = "ART_KEY", headers.X-Team = "a"}}'
    )
    return lambda meter, path="art/cat.png": call(
        workspace, "generate_image", box, meter, prompt="a cat", path=path
    )


async def test_an_image_is_saved_shown_and_paid_for_until_the_budget_ends(draw, site, root):
    budget = Budget("0.05")
    assert (await draw(budget)).images[0].data == (root / "art/cat.png").read_bytes() == PNG
    with pytest.raises(LookupError):
        await draw(budget)
    [request] = site.requests
    assert json.loads(request.body) == {"model": "painter", "prompt": "a cat", "size": "1024x1024"}
    assert (request.headers["Authorization"], request.headers["X-Team"]) == ("Bearer key-1", "a")
    assert budget.costs == [Decimal("0.04")]


@pytest.mark.parametrize("path", ["../cat.png", "cat.txt", "folder.png"])
async def test_no_image_is_bought_that_cannot_be_saved(draw, site, root, path):
    (root / "folder.png").mkdir()
    with pytest.raises(ToolError):
        await draw(Budget(1), path)
    assert site.requests == []


async def test_a_rejected_image_is_free_and_a_cancelled_one_is_not(draw, site):
    budget = Budget(1)
    site.pages["/v1/images/generations"] = 400, {}, b"moderation_blocked"
    with pytest.raises(ToolError, match="moderation_blocked"):
        await draw(budget)
    site.pages["/v1/images/generations"] = 200, {}, drip()
    drawing = asyncio.create_task(draw(budget))
    while len(site.requests) < 2:
        await asyncio.sleep(0.01)
    drawing.cancel()
    await asyncio.wait([drawing])
    assert budget.costs == [0, Decimal("0.04")]
