"""Lets commands use what the user has already downloaded, without the credentials beside it.

Tools write to their caches even when they only read from them. So a command keeps its project's own cache,
which gets links into the user's, and only the folders that those lead to become readable.
"""

import base64
import contextlib
import os
import re
import sqlite3
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from harness.confinement.grants import Grants
from harness.confinement.paths import home, read_text, within
from harness.confinement.process import python_caches
from harness.confinement.process.cache_links import Entries, fill, matching
from harness.confinement.rules import Access, Rules

PIP_WITH_LINKS = "pip-shared"
"""A cache of its own, since only a command that names pip can read what its links lead to."""


@dataclass
class UserCaches:
    readable: list[str] = field(default_factory=list)
    entries: Entries = field(default_factory=Entries)
    hooks: list[tuple[str, str, str]] = field(default_factory=list)
    """The rows of pre-commit's table of repositories that this project uses."""
    env: dict[str, str] = field(default_factory=dict)
    uv: str | None = None
    pip: str | None = None
    _filled: set[str] = field(default_factory=set)

    def fill(self, cache: str, line: str, folders: Collection[str]) -> tuple[Rules, dict[str, str]]:
        """The rules and variables with which the command `line`, run in `folders`, can use the links.

        Python's caches take long to go through, so that is done only for a command that may use them.
        """
        if cache not in self._filled:
            self._filled.add(cache)
            fill(cache, "common", self.entries)
        if self.uv and (words := python_caches.uv_words(line, folders)):
            fill(cache, "common", python_caches.uv_entries(self.uv, words))
        rules = Rules(dict.fromkeys(self.readable, Access.READ))
        if not (self.pip and re.search(r"(?<!uv )\bpip3?\b", line)):
            return rules, {}
        folders, hidden = python_caches.fill_pip(self.pip, cache, PIP_WITH_LINKS)
        rules.update(dict.fromkeys(folders, Access.READ) | dict.fromkeys(hidden, Access.NONE))
        return rules, {"PIP_CACHE_DIR": f"{cache}/{PIP_WITH_LINKS}"}

    def fill_home(self, home: str) -> None:
        """For a new home folder, which no command has seen."""
        if self.hooks:
            os.mkdir(f"{home}/.pre-commit")
            with contextlib.closing(sqlite3.connect(f"{home}/.pre-commit/db.db")) as table, table:
                table.execute("PRAGMA synchronous = OFF")
                table.execute("CREATE TABLE repos (repo TEXT, ref TEXT, path TEXT, PRIMARY KEY (repo, ref))")
                table.executemany("INSERT INTO repos VALUES (?, ?, ?)", self.hooks)

    def variables(self, home: str, cache: str, rules: Rules) -> dict[str, str]:
        env = self.env | ({"PRE_COMMIT_HOME": f"{home}/.pre-commit"} if self.hooks else {})
        if rules.access(os.path.realpath(models := _hugging_face())) is Access.WRITE:
            return env | {"HF_HOME": models}
        parts = ("hub", "datasets", "modules", "xet", "assets")
        env |= {f"HF_{part.upper()}_CACHE": f"{cache}/huggingface/{part}" for part in parts}
        return env | {"HF_TOKEN_PATH": f"{home}/.huggingface-token"}


@lru_cache(maxsize=16)
def user_caches(grants: Grants) -> UserCaches:
    found, untrusted = UserCaches(), grants.untrusted
    project = grants.repository.top if grants.repository else grants.root

    def trusted(folder: str) -> str | None:
        """Its real path, unless it is missing or a command could have made it lead elsewhere."""
        real = os.path.realpath(folder)
        return real if os.path.isdir(real) and not any(within(p, untrusted) for p in (folder, real)) else None

    def offer(folder: str) -> str | None:
        if real := trusted(folder):
            found.readable.append(real)
        return real

    found.pip = trusted(_folder("PIP_CACHE_DIR", _pip_cache()))
    found.uv = trusted(_folder("UV_CACHE_DIR", _folder("XDG_CACHE_HOME", "~/.cache") + "/uv"))
    if found.uv:
        found.readable += matching(found.uv, "archive-v*", "").values()
    if config := read_text(f"{project}/.pre-commit-config.yaml"):
        found.hooks = [
            (repo, ref, real) for repo, ref, path in _hooks(config, untrusted) if (real := offer(path))
        ]
    if hub := trusted(_folder("HF_HUB_CACHE", f"{_hugging_face()}/hub")):
        # People also set it to $HF_HOME itself, where the token is.
        holds_more = any(within(os.path.realpath(path), [hub]) for path in (_hugging_face(), home()))
        for folder in matching(hub, "*s--*", "").values() if holds_more else [hub]:
            offer(folder)
        for pattern in ("*s--*/blobs/*", "*s--*/snapshots/*/*", "*s--*/.no_exist/*/*"):
            found.entries.links |= matching(hub, pattern, "huggingface/hub")
        found.entries.copies |= matching(hub, "*s--*/refs/*", "huggingface/hub")
    locked = read_text(f"{project}/Cargo.lock")
    if locked and (registry := trusted(_folder("CARGO_HOME", "~/.cargo") + "/registry")):
        offer(f"{registry}/cache")  # The git settings of an index may hold a password.
        found.entries.copies |= matching(registry, "index/*/config.json", "cargo/registry")
        for name, version in re.findall(r'(?m)^name = "([\w-]+)"\r?\nversion = "([\w.+-]+)"', locked):
            found.entries.links |= matching(registry, f"cache/*/{name}-{version}.crate", "cargo/registry")
            found.entries.copies |= matching(
                registry, f"index/*/.cache/{_index_path(name)}", "cargo/registry"
            )
    locked = read_text(f"{project}/package-lock.json")
    if locked and (content := offer(_folder("npm_config_cache", "~/.npm") + "/_cacache/content-v2")):
        for integrity in re.findall(r'"sha512-([A-Za-z0-9+/]{86}==)"', locked):
            digest = base64.b64decode(integrity).hex()
            path = f"sha512/{digest[:2]}/{digest[2:4]}/{digest[4:]}"
            found.entries.links |= matching(content, path, "npm/_cacache/content-v2")
    if os.path.exists(f"{project}/go.mod"):
        modules = _folder("GOMODCACHE", _folder("GOPATH", "~/go").partition(":")[0] + "/pkg/mod")
        if downloads := offer(f"{modules}/cache/download"):
            others = os.environ.get("GOPROXY", "")
            if not others or "@" in others:
                others = "https://proxy.golang.org,direct"
            found.env["GOPROXY"] = f"{Path(downloads).as_uri()},{others}"
    return found


def _folder(variable: str, usual: str) -> str:
    return os.path.expanduser(os.environ.get(variable) or usual)


def _pip_cache() -> str:
    return (
        "~/Library/Caches/pip" if sys.platform == "darwin" else _folder("XDG_CACHE_HOME", "~/.cache") + "/pip"
    )


def _hugging_face() -> str:
    return _folder("HF_HOME", _folder("XDG_CACHE_HOME", "~/.cache") + "/huggingface")


def _hooks(config: str, untrusted: tuple[str, ...]) -> Iterator[tuple[str, str, str]]:
    """Only this project's: the store also names other projects' repositories, and keeps their patches."""
    store = os.path.realpath(
        _folder("PRE_COMMIT_HOME", _folder("XDG_CACHE_HOME", "~/.cache") + "/pre-commit")
    )
    if within(store, untrusted):
        return
    named = re.findall(r"""repo["']?:\s*["']?([^\s"',}]+)""", config)
    # An agent can edit the file, and `https` alone would match every address, with its password.
    wanted = [each for each in named if each == "local" or "/" in each.split("://")[-1]]
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(sqlite3.connect(f"{Path(store, 'db.db').as_uri()}?mode=ro", uri=True)) as table,
    ):
        for repo, ref, path in table.execute("SELECT repo, ref, path FROM repos"):
            # A hook's additional dependencies follow the address of its repository.
            is_wanted = any(f"{repo}:".startswith(f"{each}:") for each in wanted)
            if is_wanted and (ref in config or ref == "1"):
                yield repo, ref, path


def _index_path(crate: str) -> str:
    name = crate.lower()
    folder = f"{name[:2]}/{name[2:4]}" if len(name) > 3 else f"3/{name[0]}" if len(name) == 3 else len(name)
    return f"{folder}/{name}"
