"""Commands that may reach only some hosts. Every server is on loopback, and so is every name."""

import asyncio
import contextlib
import io
import json
import os
import socket
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.needs import program
from support.sandbox import git, output, put_on_path
from support.toolkit import call, loopback_site, tarball

from harness.confinement import network
from harness.confinement.hosts import Host
from harness.confinement.policy import Permissions
from harness.confinement.process.proxy import Proxy
from harness.errors import Refused
from harness.sandbox import broker
from harness.tools.shell import shell_tool

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def looked_up(monkeypatch):
    names, look_up = [], socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda name, *a, **k: names.append(name) or look_up("127.0.0.1", *a, **k)
    )
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    program("curl")
    return names


@pytest.fixture
def site():
    with loopback_site() as site:
        site.pages["/"] = 200, {}, b"hello"
        site.named = f"http://index.test:{site.port}"
        yield site


@pytest.fixture
def other():
    with loopback_site() as site:
        yield site


@pytest.fixture
def box(project, mechanism, opened, site):
    return opened(project, hosts=(f"index.test:{site.port}", "*.wild.test"))


async def test_only_allowed_hosts_are_reached_or_even_looked_up(box, site, other, looked_up):
    assert await output(box, f"curl -sf -H 'Host: other.test' -d x {site.named}/?a=1") == "hello"
    (request,) = site.requests
    assert (request.path, request.body, request.headers["Host"]) == ("/?a=1", b"x", site.named[7:])
    for host in (f"other.test:{site.port}", f"index.test:{other.port}", f"wild.test:{site.port}"):
        done = await box.run(f"curl -sf http://{host}/ || curl -sf -p http://{host}/")
        assert (
            done.code and f"--allow-host {host}" in done.notes[0] and f"--allow-host {host}" in box.refusals
        )
    assert looked_up == ["index.test"] and not other.requests
    assert (await box.run(f"curl -sf --noproxy '*' {site.url}")).code and len(site.requests) == 1


async def test_a_wildcard_reaches_only_public_addresses(box, site, monkeypatch):
    line = f"curl -sf http://a.b.wild.test:{site.port}/"
    assert "not a public address" in (await box.run(line)).notes[0] and not site.requests
    monkeypatch.setattr(network, "is_public", lambda _: True)
    assert await output(box, line) == "hello"


async def test_net_only_narrows(project, mechanism, opened, site):
    line = f"curl -sf {site.named}/"
    whole = opened(project, net=True, hosts=("index.test",))
    assert await output(whole.narrow(net=["index.test"]), line) == "hello"
    narrowed = whole.narrow(net=["other.test"])
    assert (await narrowed.run(line)).code and (await narrowed.run(f"curl -sf {site.url}")).code
    with pytest.raises(Refused, match=r"allowed hosts are: other\.test"):
        await call(narrowed, "web_fetch", url=site.named)
    with pytest.raises(Refused, match="only narrows"):
        narrowed.narrow(net=["index.test"])
    with pytest.raises(Refused, match="--unconfined"):
        await opened(project, unconfined=True).narrow(net=["index.test"]).run("true")
    assert len(site.requests) == 1 and not whole.refusals


async def test_a_sandbox_that_cannot_check_addresses_gives_no_network(box, mechanism, site, monkeypatch):
    monkeypatch.setattr(broker, "can_check_addresses", lambda: False)
    done = await box.run(f"curl -sSf {site.named}/")
    if mechanism == "landlock":
        assert done.code and "onyx doctor" in done.notes[0] and not site.requests
    else:
        assert done.stdout == "hello"


async def test_https_and_a_large_download(project, mechanism, opened):
    make = "req -x509 -newkey ed25519 -nodes -subj /CN=index.test -addext subjectAltName=DNS:index.test"
    subprocess.run(
        [program("openssl"), *make.split(), "-keyout", "key", "-out", "cert"], cwd=project, check=True
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(project / "cert", project / "key")
    with loopback_site(tls) as site:
        site.pages["/"] = 200, {"Content-Length": "20000000"}, bytes(20_000_000)
        line = f"curl -sSf --cacert cert https://index.test:{site.port}/ | wc -c"
        assert await output(opened(project, hosts=("index.test",)), line) == "20000000"


@pytest.mark.parametrize("installer", ["pip", "uv pip"])
async def test_python_installers(box, site, installer, monkeypatch):
    put_on_path(monkeypatch, Path(sys.executable).parent)
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr(
            "tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr("tiny-1.dist-info/RECORD", "")
    name = "/tiny-1-py3-none-any.whl"
    site.pages["/simple/tiny/"] = (
        200,
        {"Content-Type": "text/html"},
        f'<a href="{name}" data-core-metadata="true">{name[1:]}</a>'.encode(),
    )
    site.pages[name] = 200, {"Content-Length": str(len(wheel.getvalue()))}, wheel.getvalue()
    site.pages[f"{name}.metadata"] = 200, {}, zipfile.ZipFile(wheel).read("tiny-1.dist-info/METADATA")
    if installer == "pip":
        bundled = await output(box, "python -c 'import ensurepip; print(*ensurepip.__path__)'")
        found = [*Path(bundled).glob("_bundled/pip*.whl"), *Path("/usr/share/python-wheels").glob("pip*.whl")]
        installer = f"python -S {found[0]}/pip --disable-pip-version-check"
    await output(box, f"{installer} install --target t --trusted-host index.test -i {site.named}/simple tiny")
    assert (box.root / "t/tiny.py").exists()


async def test_npm(box, site):
    program("npm")
    package = {"name": "tiny", "version": "1.0.0"}
    site.pages["/t.tgz"] = 200, {}, tarball({"package/package.json": json.dumps(package)})
    versions = {"1.0.0": package | {"dist": {"tarball": f"{site.named}/t.tgz"}}}
    site.pages["/tiny"] = (
        200,
        {},
        json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode(),
    )
    await output(box, f"npm install --no-audit --no-update-notifier --prefix . --registry {site.named} tiny")
    assert (box.root / "node_modules/tiny/package.json").exists()


async def test_git(box, site, tmp_path):
    git(tmp_path, "clone", "-q", "--bare", box.root, bare := tmp_path / "bare")
    git(bare, "update-server-info")
    site.pages |= {
        f"/r/{p.relative_to(bare)}": (200, {}, p.read_bytes()) for p in bare.rglob("*") if p.is_file()
    }
    assert await output(box, f"git clone -q {site.named}/r copy && cat copy/src/a.txt") == "a"


async def test_a_named_host_is_reached_through_the_user_s_own_proxy(box, site, monkeypatch, looked_up):
    heads = []

    async def corporate(reader, writer):
        heads.append(await reader.readuntil(b"\r\n\r\n"))
        if heads[-1].startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.0 200 OK\r\n\r\nproxied")
        writer.close()

    async with await asyncio.start_server(corporate, "127.0.0.1") as server:
        monkeypatch.setenv("ALL_PROXY", f"http://me:pw@127.0.0.1:{server.sockets[0].getsockname()[1]}")
        assert await output(box, f"curl -sSf -p {site.named}/") == "proxied"
        assert await call(box, "web_fetch", url=site.named) == "proxied"
        assert (await box.run(f"curl -sSf -p http://other.test:{site.port}/")).code
    assert (
        len(heads) == 2 and all(b"Basic bWU6cHc=" in head for head in heads) and "index.test" not in looked_up
    )


def test_what_a_grant_covers():
    granted = Permissions(hosts=("*.a.test", "B.test:8443"), secrets=("ONE", "TWO@x.a.test"))
    covered = ["net:x.a.test:80", "net:*.y.a.test", "net:b.test.:8443", "secret:ONE@x.a.test"]
    assert granted.lacks(Permissions.of(covered, Path())).flags() == []
    lacking = ["net:a.test", "net:xa.test", "net:b.test", "secret:ONE@c.test", "secret:TWO@y.a.test", "net"]
    assert all(granted.lacks(Permissions.of([need], Path())).flags() for need in lacking)
    assert Host.parse("Bücher.test") == Host("xn--bcher-kva.test")
    for wrong in ("*", "a.test/x", "a.test:0", "a.*.test", "", "https://a.test"):
        with pytest.raises(ValueError, match="is not a host"):
            Host.parse(wrong)


async def test_a_long_command_keeps_its_proxy_port_to_itself(project, opened):
    box = opened(project, hosts=("index.test",))
    with contextlib.closing(Proxy(box, private_network=True)) as background:
        for _ in range(3000):
            with contextlib.closing(Proxy(box, private_network=True)) as later:
                assert later.port != background.port


async def test_a_background_server_and_an_allowed_host_are_both_reached(box, site):
    serve = f"curl -sf {site.named} > index.html && exec {sys.executable} -m http.server 18471 -b 127.0.0.1"
    own = "curl -sf --retry 30 --retry-delay 1 --retry-connrefused 127.0.0.1:18471"
    async with box.session() as session:
        shell = shell_tool(session).function
        await shell({"command": serve, "background": True})
        assert (await shell({"command": f"curl -sf {site.named} && {own}"})).text == "hellohello"
