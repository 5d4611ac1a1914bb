"""Fixtures for tests of confinement: a made-up user, a repository, and each mechanism in turn."""

import os
import subprocess
from pathlib import Path

import pytest

from harness.confinement.backends.mechanism import in_force
from harness.confinement.policy import Permissions
from harness.confinement.toolchains import managers
from harness.confinement.workspace import Workspace
from harness.errors import ConfigError
from support.needs import missing


def git(folder, *arguments):
    """The user's own git, outside any sandbox."""
    done = subprocess.run(["git", *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def put_on_path(monkeypatch, folder):
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


def running(marker):
    """The processes whose command line holds `marker`."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file.parent.name] * (marker.encode() in file.read_bytes())
        except OSError:
            continue
    return found


def choose(name, folder, monkeypatch):
    if name == "landlock":
        script(folder / "broken" / "bwrap", "echo 'No permissions to create a namespace' >&2; exit 1")
        put_on_path(monkeypatch, folder / "broken")
    try:
        if in_force().name == name:
            return name
    except ConfigError:
        pass
    how = "On Debian: sudo apt install bubblewrap" if name == "bubblewrap" else "It needs a newer kernel."
    return missing(f"{name} does not work here. {how}")


def require_bubblewrap():
    if in_force().name != "bubblewrap":
        missing("bubblewrap does not work here. On Debian: sudo apt install bubblewrap")


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home folder with an identity and a secret."""
    for name, place in managers().items():
        monkeypatch.setenv(name, place)
    folder = tmp_path / "user"
    (folder / ".ssh").mkdir(parents=True, mode=0o700)
    (folder / ".ssh" / "secret").write_text("private key")
    (folder / "diary.txt").write_text("private thoughts")
    (folder / ".gitconfig").write_text(
        "[user]\nname = Test User\nemail = user@example.com\n[init]\ndefaultBranch = main\n"
    )
    monkeypatch.setenv("HOME", str(folder))
    for name in list(os.environ):
        if name.startswith(("XDG_", "GIT_AUTHOR", "GIT_COMMITTER", "GIT_CONFIG", "GH_", "GITHUB_", "SSH_")):
            monkeypatch.delenv(name)
    return folder


@pytest.fixture
def project(user):
    folder = user / "project"
    (folder / "src").mkdir(parents=True)
    (folder / "src" / "a.txt").write_text("a\n")
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "first")
    return folder


@pytest.fixture(params=["bubblewrap", "landlock"])
def mechanism(request, tmp_path, monkeypatch):
    return choose(request.param, tmp_path, monkeypatch)


@pytest.fixture
def opened():
    """Makes workspaces, and closes them after the test."""
    made = []

    def make(root, **permissions):
        made.append(Workspace(root, Permissions(**permissions)))
        return made[-1]

    yield make
    for workspace in made:
        workspace.close()


@pytest.fixture
def box(project, mechanism, opened):
    return opened(project)


async def output(workspace, command, **options):
    done = await workspace.run(command, **options)
    assert done.code == 0, done
    return done.stdout.strip()
