"""The git side of autoresearch.

The branch only moves forward, to a commit that won. A trial is a commit off the branch, whose files are
checked out while it is measured. Names and model output are passed as arguments, never as code.
"""

import hashlib
import posixpath
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from datetime import datetime

from autoresearch_combine_sh import SCRIPT as COMBINE
from autoresearch_commit_sh import SCRIPT as COMMIT
from autoresearch_prelude_sh import SCRIPT as PRELUDE
from autoresearch_records import FOLDER, WITHHELD, one_line
from autoresearch_show_sh import SCRIPT as SHOW
from autoresearch_unlock_sh import SCRIPT as UNLOCK
from autoresearch_written_sh import SCRIPT as WRITTEN

from onyx_vm import CommandFailed, CommandInterrupted, InvalidProgram, Worktree, files, sh, worktree

NAME_TAKEN_STATUS = 43

MARK = f"{WITHHELD}/began"
MAX_HIDDEN = 200
PACKAGES = (".venv", "venv", "node_modules")
"""A worktree gets its own of these. A plain copy would run the checkout's code, and not the trial's."""


class Outage(Exception):
    """A failure that is not the experiment's: git, the disk, the network or the device."""


class NameTaken(Exception):
    """A trial adds a file where the user has an untracked one."""


async def git(script: str, *arguments: str, cwd: str | None = None) -> str:
    """Run a script that is safe to repeat. After a crash, it first clears the locks that its git left."""
    unlock = ""
    while True:
        try:
            done = await sh(
                ["sh", "-es", "--", *arguments],
                input=PRELUDE + unlock + script,
                cwd=cwd,
                name="git",
                quiet=True,
            )
        except CommandInterrupted:
            unlock = UNLOCK
        except CommandFailed as error:
            if error.code == NAME_TAKEN_STATUS:
                raise NameTaken(f"the untracked {error.stdout.splitlines()[-1]}") from None
            raise Outage(f"git failed: {error.stderr.strip() or error}") from None
        else:
            return done.stdout.rstrip("\n")


@dataclass
class Checkout:
    """A folder that the command runs in: the user's own, or a worktree."""

    path: str
    branch: str
    head: str
    shown: str
    """The commit whose files are in it."""
    outputs: list[str]
    """Tracked files that the command itself writes, such as a lock file."""

    async def show(self, commit: str, advance: bool = False) -> list[str] | None:
        """Check out the commit's files. Returns those here that had been changed, unless a kill hid that.

        The changes may be the user's, so they are stashed.
        """
        arguments = (self.branch, self.head, self.shown, commit, "yes" if advance else "")
        printed = await git(SHOW, *arguments, *excluding(self.outputs), cwd=self.path)
        events, *changed = printed.split("\n")
        if "stashed" in events:
            print("Changes to tracked files were undone. `git stash list` has them.")
        self.shown, self.head = commit, commit if advance else self.head
        return None if "killed" in events else changed


def excluding(paths: list[str]) -> list[str]:
    return [f":(exclude,literal){path}" for path in paths]


@dataclass
class Repository:
    folder: str
    name: str
    """A hash of the host name and the folder, which names its copy on a remote machine."""
    tag: str
    editable: list[str]
    editable_files: list[str]
    python_folders: list[str]
    tracks_results: bool
    checkout: Checkout
    baseline: str
    holdout_files: list[str] = field(default_factory=list)
    """Those inside the repository, relative to the folder."""
    hidden: list[str] = field(default_factory=list)
    """What no agent may read."""
    hides_git: bool = False

    @property
    def best(self) -> str:
        return self.checkout.head

    @property
    def branch(self) -> str:
        return self.checkout.branch

    async def hide(self, patterns: list[str]) -> None:
        """Keep these files and all logs from agents. If git has ever had one, that takes hiding git too."""
        # Earlier runs have logs and reports there too.
        earlier = (await git(f"[ ! -d {FOLDER} ] || ls {FOLDER}")).splitlines()
        logs = dict.fromkeys([posixpath.basename(WITHHELD), "run.log", "check.log", "holdout.log", *earlier])
        self.hidden += [f"{self.folder}/{FOLDER}/{name}" for name in logs]
        paths = await self.places_of(patterns)
        self.hidden += paths
        script = "git rev-parse --show-toplevel; git worktree list --porcelain | sed -n 's/^worktree //p'"
        top, *worktrees = (await git(script)).splitlines()
        to_top = "../" * self.folder.removeprefix(top).count("/")
        for path in paths:
            if path.startswith(f"{top}/"):
                self.holdout_files.append(to_top + path.removeprefix(f"{top}/"))
                self.hidden += [other + path.removeprefix(top) for other in worktrees if other != top]
        script = 'git --literal-pathspecs rev-list -1 --all -- "$@"'
        if self.holdout_files and await git(script, *self.holdout_files):
            self.hidden.append(await git('cd "$(git rev-parse --git-path objects)"; pwd -P'))
            self.hides_git = True

    async def places_of(self, patterns: list[str]) -> list[str]:
        """The absolute paths of these files, of their links' targets and of their compiled Python."""
        paths = []
        for pattern in patterns:
            if not (found := [pattern] if await files.exists(pattern) else await files.glob(pattern)):
                raise InvalidProgram(f"holdout_files={pattern} matches no file.")
            paths += [posixpath.normpath(posixpath.join(self.folder, each)) for each in found]
        paths += (await git('for path; do readlink -f "$path"; done', *paths)).splitlines()
        paths += [f"{posixpath.dirname(path)}/__pycache__" for path in paths if path.endswith(".py")]
        return list(dict.fromkeys(paths))

    async def watch_outputs(self) -> None:
        """From now on, a file that a command writes in the checkout may hold something of the holdout."""
        if self.hidden:
            await git(f"mkdir -p {WITHHELD}; : >{MARK}")

    async def hidden_now(self) -> list[str]:
        """With the untracked files and folders that were written since."""
        written = (await git(WRITTEN, MARK)).splitlines() if self.hidden else []
        if len(written) > MAX_HIDDEN:
            written = sorted({path.partition("/")[0] for path in written})
        return [*self.hidden, *(f"{self.folder}/{name}" for name in written)]

    async def undo_setup(self) -> None:
        await git('git symbolic-ref HEAD "refs/heads/$1"; git update-ref HEAD "$2"', self.branch, self.best)
        await self.checkout.show(self.best)

    async def untracked(self, ignored_too: bool) -> list[str]:
        script = f"git ls-files --others --directory {'' if ignored_too else '--exclude-standard'}"
        names = (await git(script)).splitlines()
        return [name for name in names if not name.startswith(".onyx/") and "__pycache__" not in name]


async def open_repository(
    editable: list[str], tag: str | None, holdout_files: list[str], has_holdout: bool
) -> Repository:
    """Refuse a tree that is not clean, and make the run's branch."""
    try:
        head, folder, host = (await git("git rev-parse --verify HEAD; pwd -P; uname -n")).splitlines()
        matched = (await git('git ls-files -- "$@"', *editable)).splitlines() if editable else []
    except Outage as error:
        raise InvalidProgram(f"autoresearch needs a git repository with a commit. {error}") from None
    if changed := await git("git status --short --untracked-files=no"):
        raise InvalidProgram(
            "There are uncommitted changes. Commit or stash them first, or if a stopped run left them, "
            f"resume that run, which `onyx runs` lists.\n{changed[:2000]}"
        )
    if not matched:
        raise InvalidProgram(f"editable={','.join(editable)} matches no tracked file. Name those to work on.")
    script = "git for-each-ref --format='%(refname)' refs/heads/autoresearch; git ls-files results.tsv"
    used = (await git(f"{script}; [ ! -d {FOLDER} ] || ls {FOLDER}")).splitlines()
    used.append(posixpath.basename(WITHHELD))
    today = datetime.now()
    wanted = tag or f"{today:%b}{today.day}".lower()
    tags = [wanted, *(f"{wanted}-{number}" for number in range(2, len(used) + 2))]
    tag = next(each for each in tags if each not in used and f"refs/heads/autoresearch/{each}" not in used)
    branch = f"autoresearch/{tag}"
    repository = Repository(
        folder,
        hashlib.sha256(f"{host} {folder}".encode()).hexdigest()[:12],
        tag,
        editable,
        matched,
        sorted({path.rpartition("/")[0] or "." for path in matched if path.endswith(".py")}),
        "results.tsv" in used,
        Checkout(".", branch, head, head, []),
        head,
    )
    if has_holdout:
        await repository.hide(holdout_files)
    await git(f'git checkout -q -B "$1"; mkdir -p {FOLDER}; echo "*" >{FOLDER}/.gitignore', branch)
    return repository


async def scratch_worktree(name: str, copy: list[str], stack: AsyncExitStack) -> Worktree:
    try:
        tree = await stack.enter_async_context(worktree(name, copy=copy))
    except CommandFailed as error:
        raise Outage(str(error)) from None
    stack.push_async_callback(tree.discard)
    return tree


@dataclass
class EditTree:
    """Where an agent works: a worktree with one commit's files, without those of the holdout."""

    repository: Repository
    path: str
    supplied: list[str]
    """The untracked files and folders that it began with. They stay, and are never committed."""

    @classmethod
    async def open(cls, repository: Repository, copy: list[str], stack: AsyncExitStack) -> "EditTree":
        path = (await scratch_worktree("autoresearch-edit", copy, stack)).path
        supplied = await git("git ls-files --others --directory", cwd=path)
        return cls(repository, path, [name.rstrip("/") for name in supplied.splitlines()])

    async def reset(self, commit: str) -> None:
        script = 'git reset -q --hard "$1"; shift; git clean -qfdx -- . "$@"'
        await git(script, commit, *excluding(self.supplied), cwd=self.path)
        if self.repository.holdout_files:
            script = 'git rm -qrf --ignore-unmatch -- "$@"; git clean -qfdx -- "$@"'
            await git(script, *(f":(literal){path}" for path in self.repository.holdout_files), cwd=self.path)

    async def commit(self, idea: str, unless_like: str = "") -> tuple[str | None, list[str]]:
        """The commit, unless nothing was changed, and the changed files that are not editable."""
        repository = self.repository
        refs = f"refs/autoresearch/{repository.tag}"  # So that git keeps the commits that lost.
        outputs = [path for path in repository.checkout.outputs if path not in repository.editable_files]
        left_alone = excluding([*self.supplied, *repository.holdout_files, *outputs])
        arguments = (repository.best, unless_like or repository.best, one_line(idea) or "Experiment", refs)
        printed = await git(COMMIT, *arguments, "\n".join(repository.editable), *left_alone, cwd=self.path)
        commit, *protected = printed.split("\n")
        return commit or None, protected

    async def combine(self, idea: str, commits: list[str]) -> str | None:
        """The changes of these commits on top of the best, unless they conflict."""
        is_clean = await git(COMBINE, self.repository.best, *commits, cwd=self.path)
        return (await self.commit(idea))[0] if is_clean else None
