"""The way into the branch for a swarm's tasks: one at a time, each checked on top of all that came before."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from onyx_vm import CommandFailed, Worktree, sh, worktree
from stdlib_programs.checks import Checked, git, run_check
from stdlib_programs.failures import named_failures, passed_count
from stdlib_programs.prompts import bullets

NOT_RUNNABLE = (126, 127)
# A squash commits nothing, but git wants a name all the same.
APPLY = """
git reset -q --hard
git -c user.name=Onyx -c user.email=onyx@localhost -c core.hooksPath=/dev/null merge --squash --ff "$1" >&2 ||
    git -c core.quotePath=false diff --name-only --diff-filter=U | grep ."""


class Stopped(Exception):
    """Why work may not merge."""


class Undecided(Stopped):
    """The check fails with the work and without it, and its output does not show that none was added."""


@dataclass(frozen=True)
class Work:
    commit: str
    title: str


@dataclass
class Gate:
    check: str | None
    setup: str | None
    head: str = ""
    now: Checked = field(default_factory=Checked)
    """The check's result at `head`."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def try_out(self) -> None:
        """Raises if the check cannot work in a worktree, where it would stop every task."""
        await self.refresh()
        if not self.now.failure:
            return
        here = await run_check(self.check)
        is_worse = not here.failure or self.added_failures(here, self.now)
        if is_worse or self.now.code in NOT_RUNNABLE:
            why = "it does better in your checkout" if is_worse else "its command cannot be run"
            raise CommandFailed(
                f"The check cannot judge tasks: it fails in an empty worktree, and {why}. Nothing was spent. "
                f"Commit what it needs, or give a setup= command that prepares it.\n{self.now.failure}"
            )

    async def refresh(self) -> None:
        head = await git("rev-parse", "HEAD")
        if head != self.head:
            self.head, self.now = head, await self.check_at(head)

    async def merge(self, tree: Worktree, works: list[Work]) -> None:
        """Raises Stopped unless they are merged. Then the worktree is back at the first of them."""
        async with self.lock:
            await self.refresh()
            try:
                await git("reset", "-q", "--hard", self.head, cwd=tree.path)
                for work in works:
                    if conflicts := await apply(tree, work.commit):
                        raise Stopped(f"It conflicts with work merged meanwhile, in {', '.join(conflicts)}.")
                    checked = await tree.commit(work.title)
                try:
                    after = await self.check_at(checked)
                except CommandFailed as error:
                    raise Stopped(f"A fresh worktree with this work could not be set up: {error}") from None
                self.judge(after)
            except Stopped:
                await git("reset", "-q", "--hard", works[0].commit, cwd=tree.path)
                raise
            await tree.merge()
            self.head, self.now = checked, after

    async def check_at(self, commit: str) -> Checked:
        """In a fresh worktree, since a worker's own may pass only by files that no commit holds."""
        if not (self.check or self.setup):
            return Checked()
        async with worktree("check", base=commit, setup=self.setup) as tree:
            try:
                return await run_check(self.check, tree.path)
            finally:
                await tree.discard()

    def judge(self, after: Checked) -> None:
        if not after.failure:
            return
        if not self.now.failure:
            raise Stopped(after.failure)
        if added := self.added_failures(self.now, after):
            raise Stopped(f"It adds these failures:\n{bullets(added)}\n{after.failure}")
        if not (self.failures(self.now) and self.failures(after)):
            raise Undecided(
                "The check failed before too, and its output does not show that this adds no failure. "
                f"So it merges only once the check passes.\n{after.failure}"
            )
        if passed_count(after.output) < passed_count(self.now.output):
            raise Stopped(f"Fewer tests pass than before.\n{after.failure}")

    def failures(self, checked: Checked) -> Counter[str] | None:
        return named_failures(self.check or "", checked.output)

    def added_failures(self, before: Checked, after: Checked) -> list[str]:
        old, new = self.failures(before), self.failures(after)
        return list(new - old) if old and new else []


async def apply(tree: Worktree, commit: str) -> list[str]:
    """Put a commit's work on top of the worktree's, uncommitted. Returns the files with conflicts."""
    script = ["sh", "-ec", APPLY, "sh", commit]
    done = await sh(script, cwd=tree.path, check=False, rerun=True, name="git", quiet=True)
    if done.code:
        raise Stopped(f"It could not be put on top of the branch: {done.stderr.strip()}")
    return done.stdout.splitlines()
