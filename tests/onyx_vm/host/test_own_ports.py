"""Onyx's own servers are of no use to a command, whatever network it has."""

import asyncio
from urllib.parse import urlsplit

import pytest
from support.needs import program
from support.sandbox import choose, output
from support.toolkit import loopback_site

from harness.confinement.policy import Permissions
from harness.confinement.process.proxy import Proxy
from harness.confinement.workspace import Workspace
from harness.external.relay import Relay

pytestmark = pytest.mark.anyio


async def test_the_page_the_webhooks_the_relay_and_another_proxy(project, home, tmp_path, monkeypatch):
    program("curl")
    project.write("main", "\n@program\nasync def main() -> None: pass")
    servers = [project.start("serve", "--port", 0), project.start("ui", "--port", 0)]
    pages = [urlsplit(server.stdout.readline().strip()) for server in servers]
    hook = project.onyx("webhook", "add", "hook", "main", "--json").json["address"]
    await (relay := Relay("/v1/messages")).open()
    requests = [f"http://{page.netloc}/api/runs" for page in pages]
    requests += [f"-d {{}} {hook}", f"-d {{}} {relay.origin}/v1/messages"]
    processes = " ".join(f"/proc/{server.pid}/cmdline" for server in servers)
    status = "curl -s -o /dev/null -w '%{http_code} '"
    for mechanism in ("bubblewrap", "landlock"):
        choose(mechanism, tmp_path, monkeypatch)
        local = Workspace(project.path, Permissions(hosts=("127.0.0.1", "localhost")))
        proxy = Proxy(local, private_network=False)
        for request in [*requests, f"-p http://localhost:{proxy.port}/"]:
            assert "belongs to Onyx" in (await local.run(f"{status} {request}")).notes[0]
        proxy.close()
        with loopback_site() as site:
            assert await output(local, f"{status} {site.url}") == "404"
        # No sandbox can close one port of the whole network, so there each needs a token, which is hidden.
        whole = Workspace(project.path, Permissions(net=True))
        assert await output(whole, "; ".join(f"{status} {each}" for each in requests)) == "403 403 401 400"
        seen = (await whole.run(f"cat {home}/* {processes}")).stdout
        assert not [page for page in pages if page.geturl().partition("token=")[2] in seen]
        local.close(), whole.close()
    assert relay.pending.empty() and not project.rows()
    relay.close()
    await asyncio.sleep(0)
