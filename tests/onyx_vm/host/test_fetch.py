"""`fetch`, `secret` and their grants, against servers on loopback."""

import base64
import json
import threading
from urllib.parse import parse_qs

import pytest
from support.journals import stored_bytes
from support.project import wait_until
from support.toolkit import loopback_site

from onyx_vm.testing import replay, run_program, save_run

TOKEN = 'tok/"9f3a&71c2e'


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setenv("CRM", TOKEN)
    with loopback_site() as site:
        site.pages["/"] = 200, {"X-Id": "7"}, b'{"ok": true}'
        yield site


def source(body, needs=()):
    return (
        "; import base64; from onyx_vm import fetch, secret, FetchFailed, ToolFailed\n"
        "async def failure(work):\n"
        "    try:\n        return await work\n"
        "    except OrchestrationError as error:\n        return f'{type(error).__name__}: {error}'\n"
        f"@program(needs={list(needs)})\nasync def main(url: str) -> object:\n"
        + "".join(f"    {line}\n" for line in body.strip().splitlines())
    )


def run(project, site, body, *flags):
    return project.run(source(body), f"url={site.url}", "--allow-host", site.host, *flags)


def test_a_secret_arrives_in_every_part_of_a_request_and_is_stored_nowhere(project, site, home):
    site.pages["/echo"] = 200, {"X-Seen": TOKEN}, json.dumps({"seen": TOKEN}).encode()
    body = """
key = secret("CRM")
query = {"k": key, "n": [1, 2], "x": None}
first = await fetch(url, headers={"Authorization": f"Bearer {key}"}, params=query)
await fetch(url, json={"k": key})
await fetch(url, data={"k": key})
await fetch(url, headers={"Authorization": "Basic " + base64.b64encode(f"me:{key}".encode()).decode()})
echo = await fetch(url + "/echo")
said = await sh('test "${#K}" = 15 && echo "$K"', env={"K": key})
return [first.status, first.headers["X-ID"], first.json(), echo.json(), echo.headers["x-seen"], said.stdout]
"""
    result = run(project, site, body, "--allow-secret", "CRM").result
    bearer, as_json, form, basic, _ = site.requests
    assert bearer.headers["Authorization"] == f"Bearer {TOKEN}"
    assert parse_qs(bearer.path.partition("?")[2]) == {"k": [TOKEN], "n": ["1", "2"]}
    assert (json.loads(as_json.body), as_json.headers["Content-Type"]) == ({"k": TOKEN}, "application/json")
    assert parse_qs(form.body.decode()) == {"k": [TOKEN]}
    assert base64.b64decode(basic.headers["Authorization"][6:]).decode() == f"me:{TOKEN}"
    hidden = result[3]["seen"]
    assert result == [200, "7", {"ok": True}, {"seen": hidden}, "[redacted:CRM]", "[redacted:CRM]\n"]
    assert hidden.startswith("[redacted:CRM") and b"71c2e" not in stored_bytes(home)


def test_a_secret_goes_only_to_its_host_also_after_a_redirect(project, site):
    with loopback_site() as other, loopback_site() as unnamed:
        other.pages["/"] = 200, {}, b"other"
        site.pages["/away"] = 307, {"Location": other.url}, b""
        site.pages["/echo"] = 302, {"Location": f"{other.url}/?k=tok%2F%229f3a%2671c2e"}, b""
        site.pages["/out"] = 302, {"Location": unnamed.url}, b""
        body = f"""
key = {{"X-Key": secret("CRM")}}
return [
    (await fetch(url + "/away", headers=key)).text,
    await failure(fetch(url + "/away", json=key)),
    await failure(fetch(url + "/echo", headers=key)),
    await failure(fetch("{other.url}", headers=key)),
    await failure(fetch(url + "/out")),
    await failure(fetch(url, headers={{"X-Key": secret("HOME")}})),
]
"""
        flags = ["--allow-host", other.host, "--allow-secret", f"CRM@{site.host}"]
        text, *refused, out, ungranted = run(project, site, body, *flags).result
        assert text == "other" and [dict(each.headers).get("X-Key") for each in other.requests] == [None]
        assert all(f"--allow-secret CRM@{other.host}" in each for each in refused)
        assert f"--allow-host {unnamed.host}" in out and not unnamed.requests
        assert "--allow-secret HOME@" in ungranted


def test_a_whole_address_can_be_a_secret_from_a_file(project, site, home, tmp_path):
    site.pages["/hooks/T0KEN12345"] = 500, {}, b"no"
    (tmp_path / "keys").write_bytes(f'\ufeff# hook\r\nexport HOOK="{site.url}/hooks/T0KEN12345"\r\n'.encode())
    flags = ["--allow-secret", "HOOK", "--env-file", tmp_path / "keys"]
    done = run(project, site, 'await fetch(secret("HOOK"), json={"text": "hi"})', *flags)
    assert done.error["type"] == "FetchFailed" and [each.path for each in site.requests] == [
        "/hooks/T0KEN12345"
    ]
    assert "T0KEN" not in done.out + done.err and b"T0KEN" not in stored_bytes(home)


def test_a_stand_in_is_refused_elsewhere_and_cannot_be_forged(project, site, server):
    body = """
key, notes = secret("CRM"), state("notes", list[str], [])
await fetch(url, data="onyx-secret-CRM-" + "0" * 32)
works = [run(prompt=key), files.write("a", key), notes.set([key]), sh(f"echo {key}"), sh("cat", input=key)]
return [await failure(each) for each in works] + [await notes.get()]
"""
    *refused, notes = run(project, site, body, "--allow-secret", "CRM").result
    assert all(each.startswith('InvalidProgram: secret("CRM") cannot be used') for each in refused)
    assert (notes, server.requests, site.requests[0].body[:15]) == ([], [], b"onyx-secret-CRM")


def test_what_is_missing_stops_the_launch(project, site):
    needs = [f"net:{site.host}", f"secret:ABSENT@{site.host}"]
    project.write("main", source("await fetch(url)", needs))
    done = project.onyx("run", "main", f"url={site.url}")
    assert f"--allow-host {site.host} --allow-secret ABSENT@{site.host}" in done.err
    done = project.onyx(
        "run", "main", f"url={site.url}", "--allow-host", site.host, "--allow-secret", "ABSENT"
    )
    assert done.code == 2 and "ABSENT has no value" in done.err and not site.requests
    assert "is not a host" in project.onyx("run", "main", "--allow-host", "https://x.test/a").err


def test_a_private_address_needs_naming(project, site):
    done = project.run(source("await fetch(url)"), f"url={site.url}", "--allow-net")
    assert f"--allow-host {site.host}" in done.error["message"] and not site.requests


def test_only_a_get_is_retried(project, site):
    class Flaky(dict):
        def get(self, path, _):
            return (200, {}, b"up") if len(site.requests) == 2 else (503, {"Retry-After": "0"}, b"down")

    site.pages = Flaky()
    body = """
got = await fetch(url)
try:
    await fetch(url, data="x")
except FetchFailed as error:
    return [got.text, error.status, error.text, (await fetch(url, data="x", check=False)).status]
"""
    assert run(project, site, body).result == ["up", 503, "down", 503]
    assert len(site.requests) == 4


def test_a_post_is_not_repeated_by_a_resume_or_a_retry(project, site):
    release = threading.Event()
    site.pages["/slow"] = 200, {}, (b"" for _ in [0] if release.wait(60))
    body = """
await fetch(url, data=secret("CRM"))
late = await failure(fetch(url + "/slow", data="x"))
await fetch(url, data=secret("CRM") + "!")
return late
"""
    project.write("main", source(body))
    process = project.start(
        "run", "main", f"url={site.url}", "--allow-host", site.host, "--allow-secret", "CRM"
    )
    wait_until(lambda: len(site.requests) == 2)
    process.kill()
    process.wait()
    release.set()
    assert project.onyx("resume", "last", "--json").result.startswith("CommandInterrupted")
    assert [each.body.decode() for each in site.requests] == [TOKEN, "x", f"{TOKEN}!"]
    site.pages["/slow"] = 200, {}, b""
    project.onyx("retry", "last")
    assert [each.body.decode() for each in site.requests].count(TOKEN) == 1


def test_a_program_with_a_secret_is_tested_and_replayed_without_it(project, site, monkeypatch):
    needs = [f"net:{site.host}", f"secret:CRM@{site.host}"]
    path = project.write("main", source('return (await fetch(url, json=secret("CRM"))).json()', needs))
    assert (
        project.onyx(
            "run", "main", f"url={site.url}", "--allow-host", site.host, "--allow-secret", "CRM"
        ).code
        == 0
    )
    monkeypatch.delenv("CRM")
    monkeypatch.chdir(project.path)
    save_run("last", "saved.json")
    assert replay("saved.json").result == {"ok": True}
    assert run_program(path, {"url": site.url}, allow=needs, fetches={"POST *": [1]}).result == [1]
    assert len(site.requests) == 1
