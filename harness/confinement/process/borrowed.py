"""For a command in a worktree that uses the checkout's `.venv` or `node_modules`: keep those unchanged."""

import os

from harness.confinement.backends.launch import Launch
from harness.confinement.git.repository import BORROWED, Repository, repository_of
from harness.confinement.paths import read_text, real, within
from harness.confinement.process.editable import worktree_imports
from harness.confinement.rules import Access


def adapt_to_worktree(launch: Launch, checkout: Repository | None) -> None:
    """Does nothing unless the command runs in a linked worktree."""
    tree = repository_of(launch.cwd)
    if tree is None or tree.own == tree.common:
        return
    is_ours = checkout is not None and checkout.common == tree.common and checkout.top != tree.top
    origin = checkout.top if checkout and is_ours else tree.common.removesuffix("/.git")
    launch.env |= worktree_imports(tree.top, origin, launch.env)
    if not is_ours:
        return
    _activate(launch.env, origin, tree.top)
    for folder in read_text(f"{tree.own}/onyx-borrowed").replace("\0", "").splitlines():
        if launch.rules.access(theirs := real(f"{origin}/{folder}")) is Access.WRITE:
            launch.rules[theirs] = Access.READ
            launch.sealed += (theirs,)
        if folder.endswith("venv") and os.path.exists(f"{tree.top}/{folder}/{BORROWED}"):
            launch.env["UV_NO_SYNC"] = "1"  # Or `uv run` would download every package again.
            launch.env["UV_VENV_CLEAR"] = "1"  # Or `uv venv` would refuse to replace it.


def _activate(env: dict[str, str], origin: str, top: str) -> None:
    """Where the user has activated an environment in the checkout, the worktree's comes first."""

    def counterpart(folder: str) -> str | None:
        ours = top + folder.removeprefix(origin)
        return ours if within(folder, [origin]) and os.path.isdir(ours) else None

    folders = env.get("PATH", "").split(os.pathsep)
    env["PATH"] = os.pathsep.join([*filter(None, map(counterpart, folders)), *folders])
    if active := counterpart(env.get("VIRTUAL_ENV", "")):
        env["VIRTUAL_ENV"] = active
