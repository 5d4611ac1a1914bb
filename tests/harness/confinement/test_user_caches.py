"""Real package managers: through the proxy, and offline from what the user has downloaded."""

import base64
import contextlib
import hashlib
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from support.needs import program
from support.sandbox import git, output, put_on_path, script
from support.toolkit import loopback_site, tarball

pytestmark = pytest.mark.anyio

RUSTUP_HOME = os.environ.get("RUSTUP_HOME") or os.path.expanduser("~/.rustup")


def as_user(folder, *words):
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_an_agent_can_commit_with_pre_commit_hooks(project, mechanism, opened, user, monkeypatch):
    put_on_path(monkeypatch, Path(sys.executable).parent)
    script((hooks := user / "hooks") / "check", 'echo "$@" > checked.log')
    (hooks / ".pre-commit-hooks.yaml").write_text(
        "- {id: check, name: check, entry: check, language: script}"
    )
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "hook"]):
        git(hooks, *words)
    config = {
        "repos": [{"repo": str(hooks), "rev": git(hooks, "rev-parse", "HEAD"), "hooks": [{"id": "check"}]}]
    }
    (project / ".pre-commit-config.yaml").write_text(json.dumps(config))
    as_user(project, "pre-commit", "install", "--install-hooks")
    store = user / ".cache/pre-commit"
    (store / "patch1").write_text("another project's changes")
    box = opened(project)
    await output(box, "git add . && git commit -qm second")
    assert (project / "checked.log").read_text() == ".pre-commit-config.yaml\n"
    assert (await box.run(f"cat {store}/patch1 || touch {next(store.glob('repo*'))}/new")).code


async def test_another_project_s_hooks_cannot_be_asked_for(project, opened, user):
    (store := user / ".cache/pre-commit/repo1").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(store.parent / "db.db")) as table, table:
        table.execute("CREATE TABLE repos (repo, ref, path)")
        table.execute("INSERT INTO repos VALUES ('https://me:pw@git.test/a', 'v1', ?)", [str(store)])
    (project / ".pre-commit-config.yaml").write_text("[{repo: https, rev: v1}, {repo: 'https://me'}]")
    assert (await opened(project).run(f"ls {store} || grep pw@ $PRE_COMMIT_HOME/db.db")).code


async def test_the_model_cache_shows_no_token_and_nothing_hidden(
    project, mechanism, opened, user, monkeypatch
):
    (blob := user / "hf/datasets--a--b/blobs/1").parent.mkdir(parents=True)
    blob.write_text("answers")
    (user / "hf/token").write_text("hf_private")
    for name in ("HF_HOME", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, str(user / "hf"))
    box, read = opened(project), "cat $HF_HUB_CACHE/*/blobs/1"
    assert (await box.run(f"{read} {user}/hf/token")).stdout == "answers"
    assert (await box.narrow(hidden=[str(user / "hf")]).run(read)).code


async def test_cargo(project, mechanism, opened, user, monkeypatch):
    program("cargo")
    monkeypatch.delenv("CARGO_HOME", raising=False)
    monkeypatch.setenv("RUSTUP_HOME", RUSTUP_HOME)
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\nedition = "2021"\n'
    crate = tarball({"tiny-1.0.0/Cargo.toml": manifest.format("tiny"), "tiny-1.0.0/src/lib.rs": ""})
    entry = {
        "name": "tiny",
        "vers": "1.0.0",
        "deps": [],
        "features": {},
        "cksum": hashlib.sha256(crate).hexdigest(),
    }
    (project / "Cargo.toml").write_text(manifest.format("app") + '[dependencies]\ntiny = "1"\n')
    (project / "src/lib.rs").write_text("")
    (project / ".cargo").mkdir()
    with loopback_site() as site:
        site.pages["/config.json"] = 200, {}, json.dumps({"dl": f"{site.url}/dl"}).encode()
        site.pages["/ti/ny/tiny"] = 200, {"ETag": "1"}, json.dumps(entry).encode()
        site.pages["/dl/tiny/1.0.0/download"] = 200, {}, crate
        sources = f'source.crates-io.replace-with = "mock"\nsource.mock.registry = "sparse+{site.url}/"\n'
        (project / ".cargo/config.toml").write_text(sources)
        await output(opened(project, hosts=(site.host,)), "CARGO_HOME=$TMPDIR/cargo cargo fetch")
        assert site.requests[-1].path.endswith("/download")
        as_user(project, "cargo", "fetch")
    (user / ".cargo/credentials.toml").write_text("token")
    box = opened(project)
    assert "tiny v1.0.0" in await output(box, "cargo tree")
    assert (await box.run(f"cat {user}/.cargo/credentials.toml")).code


async def test_npm_installs_locked_packages_offline(project, mechanism, opened, user, monkeypatch):
    program("npm")
    monkeypatch.delenv("npm_config_cache", raising=False)
    package = tarball({"package/package.json": '{"name": "tiny", "version": "1.0.0"}'})
    (project / "package.json").write_text("{}")
    quiet = "--no-audit --no-update-notifier --registry"
    with loopback_site() as site:
        site.pages["/t.tgz"] = 200, {}, package
        dist = {
            "tarball": f"{site.url}/t.tgz",
            "integrity": f"sha512-{base64.b64encode(hashlib.sha512(package).digest()).decode()}",
        }
        versions = {"1.0.0": {"name": "tiny", "version": "1.0.0", "dist": dist}}
        site.pages["/tiny"] = (
            200,
            {},
            json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode(),
        )
        as_user(project, "npm", "install", *quiet.split(), site.url, "tiny")
    await output(opened(project), f"rm -r node_modules && npm ci --offline {quiet} {site.url}")
    assert (project / "node_modules/tiny/package.json").exists()
