"""Undoes what a command left for git to run later, outside the sandbox.

No sandbox can forbid this and leave git working: a checkout of a remote branch writes `.git/config`. So a
baseline is taken before a command and compared after it. Commands that overlap, in any process, share one
baseline, or the second would mistake the first one's changes for the user's. The baseline is kept on disk
while any of them holds a lease, so that it can be restored after a crash of the host or the machine.
"""

import contextlib
import fcntl
import json
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from typing import TypedDict

from harness.confinement.git import config as git_config
from harness.confinement.git import saved_files
from harness.confinement.git.config import Setting
from harness.confinement.git.repository import CONFIGS, checked_out_at, hooks_and_includes, pointed_at
from harness.confinement.git.saved_files import Snapshot
from harness.confinement.git.survey import DEPTH, Survey, affordable_depth, local_path, make_usable, survey
from harness.confinement.paths import digest, home, read_text, real, within

VERSION = 1
MAX_NAMED = 5
MAX_ROUNDS = 4

HARMLESS = re.compile(
    r"core\.(repositoryformatversion|filemode|logallrefupdates|ignorecase|symlinks|precomposeunicode"
    r"|autocrlf|safecrlf|eol|quotepath|abbrev|sparsecheckout|sparsecheckoutcone|sharedrepository)"
    r"|extensions\.(worktreeconfig|objectformat|refstorage|relativeworktrees)|index\.sparse"
    r"|(user|author|committer)\.(name|email)|init\.defaultbranch|(commit|tag)\.gpgsign|gc\.auto"
    r"|branch\.\*\.(merge|rebase|description|vscode-merge-base|gh-merge-base)|submodule\.(\*\.)?(active|branch)"
    r"|remote\.\*\.(fetch|push|tagopt|mirror|prune|promisor|partialclonefilter|gh-resolved)"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|fetch\.prune|merge\.(ff|conflictstyle)"
    r"|rebase\.(autostash|autosquash)|rerere\.enabled|(advice|color)\.\w+|receive\.denynonfastforwards"
    r"|lfs\.(repositoryformatversion|\*\.(access|locksverify))"
)
ADDRESSES = re.compile(
    r"remote\.\*\.(push)?url|submodule\.\*\.url|branch\.\*\.(push)?remote|remote\.pushdefault"
)
REMOTE = re.compile(r"(https?|ssh|git)://(?!-)\S+|\w[\w.@-]*:(?!:|//)\S*")

STARTUP_FILES = (
    *(".bashrc", ".bash_profile", ".bash_login", ".bash_logout", ".bash_aliases", ".profile", ".zshenv"),
    *(".zshrc", ".zprofile", ".zlogin", ".ssh", ".config", ".local", ".pam_environment", ".xprofile"),
    ".gitconfig",
)


class Baseline(TypedDict):
    version: int
    roots: dict[str, int]
    """The guarded folders, and how deep each is searched."""
    loose: list[str]
    """Folders that commands can write and that the guard does not search."""
    files: dict[str, Snapshot]
    targets: dict[str, str]
    """Where each `.git` or `commondir` file led."""
    pinned: dict[str, str]
    """Files outside git's own folders that must not change, and the checkout that obeys each."""


class Guard:
    """One command's part in guarding a project. Its methods block, and return what they undid."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.restored: dict[str, Snapshot] = {}
        """Each path that it put back, and what was there."""
        self._file = f"{folder}/baseline.json"
        os.makedirs(folder, mode=0o700, exist_ok=True)
        self.lease = os.open(f"{folder}/lease", os.O_RDWR | os.O_CREAT, 0o600)

    def enter(
        self, root: str, others: dict[str, int], loose: list[str], pinned: Sequence[str] = ()
    ) -> list[str]:
        """`others` are further folders to guard, each with how deep it is searched.

        `pinned` are paths that must stay as they are, or absent, whatever git does.
        """
        with self._locked():
            baseline = self._load()
            notes = self._untold() + (self._restore(baseline) if baseline else [])
            if baseline is None or self._is_only_command():
                baseline = Baseline(version=VERSION, roots={}, loose=[], files={}, targets={}, pinned={})
            new = {path: depth for path, depth in others.items() if path not in baseline["roots"]}
            if not baseline["roots"].get(root):
                new[root] = self._depth(root)
            if new or not (set(loose) <= set(baseline["loose"]) and set(pinned) <= baseline["files"].keys()):
                baseline["roots"] |= new
                baseline["loose"] = sorted({*baseline["loose"], *loose})
                _record(baseline, pinned)
                with open(f"{self._file}.new", "w") as file:
                    file.write(json.dumps(baseline))
                os.replace(file.name, self._file)
            fcntl.flock(self.lease, fcntl.LOCK_SH)
            return notes

    def leave(self) -> list[str]:
        with self._locked():
            try:
                baseline = self._load()
                notes = self._restore(baseline) if baseline else []
                if baseline and self._is_only_command():
                    os.unlink(self._file)
                return notes
            finally:
                fcntl.flock(self.lease, fcntl.LOCK_UN)  # The supervisor has a copy, so closing is not enough.
                os.close(self.lease)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with open(f"{self.folder}/turn", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _untold(self) -> list[str]:
        """What was undone after a host had died."""
        notes = read_text(path := f"{self.folder}/untold").splitlines()
        if notes:
            os.unlink(path)
        return notes

    def _depth(self, root: str) -> int:
        """The search depth. It never grows, or a baseline would accept what an earlier search missed."""
        markers = [f"{self.folder}/depth-{depth}-{digest(root)}" for depth in range(1, DEPTH)]
        limit = next((depth for depth, marker in enumerate(markers, 1) if os.path.exists(marker)), DEPTH)
        depth = affordable_depth(root, limit)
        if depth < limit:
            open(markers[depth - 1], "w").close()
        return depth

    def _is_only_command(self) -> bool:
        try:
            fcntl.flock(self.lease, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _load(self) -> Baseline | None:
        try:
            with open(self._file) as file:
                baseline: Baseline = json.load(file)
        except (FileNotFoundError, ValueError):  # A power cut can leave it empty.
            return None
        return baseline if baseline["version"] == VERSION else None

    def _restore(self, baseline: Baseline) -> list[str]:
        undone: list[str] = []
        failed: list[str] = []
        kept = f"{self.folder}/undone/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        # Restoring a `.git` file changes where git looks, so repeat until nothing differs.
        for _ in range(MAX_ROUNDS):
            changes = [change for change in _changes_to_undo(baseline) if change[0] not in undone + failed]
            for path, wanted, found in changes:
                try:
                    make_usable(os.path.dirname(path))
                    saved_files.put(path, wanted)
                except (FileNotFoundError, NotADirectoryError):
                    continue
                except (OSError, RecursionError):
                    failed.append(path)
                    continue
                undone.append(path)
                self.restored[path] = found
                if found:  # The change may have been the user's own, made while a command ran.
                    with contextlib.suppress(OSError):
                        os.makedirs(os.path.dirname(kept + path), exist_ok=True)
                        saved_files.put(real(kept) + path, found)
            if not changes:
                break
        notes = []
        if undone:
            redo = " && ".join(_redo(path, kept, self.restored[path]) for path in undone[:MAX_NAMED])
            notes.append(
                f"A change to {_list(undone)} was undone, because it could run code outside the sandbox. "
                f"If the user made it, they can restore it with: {redo}\nWhat was there is kept in {kept}."
            )
        if failed:
            notes.append(f"A change to {_list(failed)} could NOT be undone. Look at it before you run git.")
        return notes


def restore_after_crash(folder: str) -> None:
    """Run by a command's supervisor when the host has died."""
    if notes := Guard(folder).leave():
        with open(f"{folder}/untold", "ab") as file:
            file.write(os.fsencode("".join(f"{note}\n" for note in notes)))


def _redo(path: str, kept: str, found: Snapshot) -> str:
    return shlex.join(["cp", "-RPp", kept + path, os.path.dirname(path)] if found else ["rm", "-r", path])


def _list(paths: list[str]) -> str:
    named = ", ".join(paths[:MAX_NAMED])
    return f"{named} and {len(paths) - MAX_NAMED} more" if len(paths) > MAX_NAMED else named


def _pointers(found: Survey) -> list[str]:
    """The `.git` files and links, and the `commondir` files: those that send git to another folder."""
    markers = [f"{top}/.git" for top in found.checkouts]
    files = [marker for marker in markers if os.path.islink(marker) or not os.path.isdir(marker)]
    return files + list(filter(os.path.lexists, (f"{folder}/commondir" for folder in found.git_folders)))


def _record(baseline: Baseline, also_pinned: Sequence[str]) -> None:
    roots = baseline["roots"]
    found = survey(roots)
    pinned = dict.fromkeys([*map(real, git_config.user_files()), *also_pinned], "/")
    for repository in filter(None, map(checked_out_at, found.checkouts)):
        pinned |= dict.fromkeys(hooks_and_includes(*repository), repository.top)
    # The sandbox hides those that exist, but a command could create one, or replace a link.
    user = home()
    startup = [f"{user}/{name}" for name in STARTUP_FILES] if within(user, roots) else []
    pinned |= {path: "/" for path in startup if os.path.islink(path) or not os.path.lexists(path)}
    parts = [f"{folder}/{name}" for folder in found.git_folders for name in (*CONFIGS, "hooks")]
    pinned = {path: top for path, top in pinned.items() if within(path, roots) and path not in parts}
    baseline["pinned"] |= pinned
    baseline["targets"] = {path: pointed_at(path) for path in _pointers(found)} | baseline["targets"]
    for path in [*parts, *_pointers(found), *pinned]:
        if path not in baseline["files"]:
            baseline["files"][path] = saved_files.take(path)


def _changes_to_undo(baseline: Baseline) -> Iterator[tuple[str, Snapshot, Snapshot]]:
    """Each path that has to change, with what it should hold and what it does."""
    files, roots = baseline["files"], baseline["roots"]
    found = survey(roots)
    for path in _pointers(found):
        target = pointed_at(path)
        if target != baseline["targets"].get(path) and not within(target, roots):
            now = saved_files.take(path)
            yield path, None if now == files.get(path) else files.get(path), now
    for folder in found.git_folders:
        hooks = f"{folder}/hooks"
        yield from saved_files.differences(hooks, files.get(hooks), saved_files.take(hooks))
        for path in (f"{folder}/{name}" for name in CONFIGS):
            now = saved_files.take(path)
            if (
                now != files.get(path)
                and (repaired := _repair(files.get(path), now, folder, baseline)) != now
            ):
                yield path, repaired, now
    for path, top in baseline["pinned"].items():
        if top == "/" or top in found.checkouts:
            yield from _pinned_changes(path, files[path], roots)


def _pinned_changes(
    path: str, wanted: Snapshot, roots: dict[str, int]
) -> Iterator[tuple[str, Snapshot, Snapshot]]:
    folder, name = os.path.split(path)
    if real(folder) == folder:
        yield from saved_files.differences(path, wanted, saved_files.take(path))
    elif within(folder, roots) and folder not in roots:  # A folder on the way has become a link.
        yield from _pinned_changes(folder, ["folder", {name: wanted}], roots)


def _repair(before: Snapshot, now: Snapshot, git_folder: str, baseline: Baseline) -> Snapshot:
    """A configuration with the harmless changes kept, and every other setting as it was."""
    if before and before[0] != "file":
        return before
    try:
        old = git_config.parse(before[2]) if before else []
        if now and now[0] != "file":
            return before
        new = git_config.parse(now[2]) if now else []
    except ValueError:
        return before

    def harmless(setting: Setting) -> bool:
        value = setting.value or ""
        if setting.key in ("core.worktree", "core.bare"):
            # Either one moves the folder that a relative core.hooksPath starts from.
            free = f"{git_folder}/config" not in baseline["files"] or "/.git/modules/" in git_folder
            return free and within(real(os.path.join(git_folder, value)), baseline["roots"])
        if ADDRESSES.fullmatch(setting.key):
            path = local_path(value, git_folder)
            if path is None:
                return bool(REMOTE.fullmatch(value))
            return not value.startswith("-") and not within(path, baseline["loose"])
        return bool(HARMLESS.fullmatch(setting.key))

    if [s for s in old if not harmless(s)] == [s for s in new if not harmless(s)]:
        return now
    kept = list(filter(harmless, new))
    if kept == list(filter(harmless, old)):
        return before
    text = git_config.render(kept + [s for s in old if not harmless(s)])
    return ["file", before[1] if before else 0o644, text]
