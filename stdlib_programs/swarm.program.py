"""Planners fill a task board, and workers drain it, each task in a worktree of its own."""

import asyncio
from dataclasses import dataclass, field
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import BaseModel, Field, PositiveInt

from onyx_vm import (
    AgentError,
    CommandFailed,
    MergeConflict,
    OrchestrationError,
    RunSummary,
    State,
    Worktree,
    checkpoint,
    program,
    run,
    sh,
    state,
    worktree,
)
from stdlib_programs.checks import Check, Setup, current_branch, git, passed, unchecked
from stdlib_programs.prompts import bullets, clip, headline, sections
from stdlib_programs.swarm_gate import Gate, Stopped, Undecided, Work, apply

LEAD = """\
You lead a team that works in rounds toward the objective. Look at the workspace as it is now, and at the \
tasks so far. Split what can be done next into at most {planners} areas that touch different files; a \
planner will turn each into tasks. Everything in a round runs at once, so leave for a later round whatever \
depends on work that is not merged yet. Return an empty list only if you have seen the objective met."""

PLAN = """\
Turn your area of the objective into at most {most} tasks, after reading the code. Each task goes to a \
worker with its own copy of the workspace, who sees no other task, and they all work at once. So no task \
may need another's result, and no two should change the same file. Prefer few tasks that stand alone."""

WORK = """\
Do your task, and test it. Other workers are doing the rest of the objective in their own copies, and all \
will be merged, so change only what the task needs and leave no stray files. It will be committed for you, \
and checked in a fresh copy, which has no ignored file that you wrote and no package that you installed."""

AGAIN = """\
Another worker has tried this task, and its work is in your copy, on top of the branch as it is now. Keep \
what is right, and mend what is not."""


class Assignment(BaseModel):
    title: str = Field(description="One short line, which becomes the commit message.")
    details: str = Field(description="The files to change, the result wanted, and how to test it.")


class Task(Assignment):
    status: Literal["open", "taken", "merged", "unchanged", "failed"] = "open"
    worker: int | None = None
    problem: str | None = None
    kept_on: list[str] = Field([], description="The branches with its work that was not merged.")

    def __str__(self) -> str:
        kept = f" Its work is on {', '.join(self.kept_on)}." if self.kept_on else ""
        return f"{headline(self.title)}: {self.status}.{kept} {clip(self.problem or '', 500)}".strip()


class Board(BaseModel):
    tasks: list[Task] = []


class Result(Board):
    complete: bool
    rounds: int
    remaining: list[str]
    branch: str | None = None
    start: str = Field("", description="The commit that the branch was at.")
    check: str | None = None
    failed_check: str | None = None

    def run_summary(self) -> RunSummary:
        merged = sum(task.status == "merged" for task in self.tasks)
        verdict = "The objective is met" if self.complete else "The objective is not met"
        doubts = [f"Left to do: {area}" for area in self.remaining] + unchecked(self.check)
        return RunSummary(
            f"{verdict}. {merged} of {len(self.tasks)} tasks were merged.",
            fell_short=not self.complete,
            branch=self.branch,
            details=[str(task) for task in self.tasks],
            checked=[] if self.failed_check else passed(self.check),
            doubts=[f"`{self.check}` fails.", *doubts] if self.failed_check else doubts,
            next_command=f"git log -p {self.start[:10]}..HEAD" if merged else None,
        )


@program
async def swarm(
    objective: Annotated[str, "What must be true at the end."],
    check: Check = None,
    setup: Setup = None,
    planners: PositiveInt = 3,
    workers: PositiveInt = 4,
    tasks_per_planner: PositiveInt = 5,
    max_rounds: PositiveInt = 3,
) -> Result:
    """Split an objective into tasks, do them in parallel worktrees, and merge each into this branch."""
    if changed := await git("status", "--porcelain", "--untracked-files=no"):
        raise CommandFailed(f"Workers see only what is committed. Commit or stash these first:\n{changed}")
    gate = Gate(check, setup)
    await gate.try_out()
    board = state(f"swarm.{uuid4().hex[:6]}", Board, scope="run")
    brief = sections(objective=objective, command_that_must_pass_in_the_end=check)
    result = Result(complete=False, rounds=0, remaining=[], start=gate.head, check=check)

    async def lead() -> list[str]:
        await gate.refresh()
        tasks, failure = (await board.get()).tasks, gate.now.failure
        prompt = LEAD.format(planners=planners) + brief + sections(tasks=tasks, failed_check=failure)
        areas = await run("lead", prompt=prompt, output=list[str], type="read", model="deep")
        return areas[:planners] or ([f"Make the check pass. {failure}"] if failure else [])

    async def plan(area: str, areas: list[str]) -> None:
        prompt = PLAN.format(most=tasks_per_planner) + brief + sections(all_areas=areas, your_area=area)
        try:
            planned = await run("planner", prompt=prompt, output=list[Assignment], type="read", model="deep")
            tasks = [Task(**dict(each)) for each in planned[:tasks_per_planner]]
        except AgentError as error:
            tasks = [
                Task(title=headline(area), details=area, status="failed", problem=f"Not planned: {error}")
            ]
        await board.update(lambda now: now.tasks.extend(tasks))

    try:
        while (areas := await lead()) and result.rounds < max_rounds:
            result.rounds += 1
            await asyncio.gather(*(plan(area, areas) for area in areas))
            crew = Crew(board, gate, brief)
            await asyncio.gather(*map(crew.drain, range(workers)))
            await crew.settle_undecided()
        result.complete, result.remaining = not areas, areas
    except OrchestrationError as error:
        tasks = (await board.get()).tasks
        if not (tasks and isinstance(error, AgentError)):
            error.add_note(f"The tasks so far:\n{bullets(tasks)}" if tasks else "No task was planned yet.")
            raise
        result.remaining = [f"Unknown, since the lead stopped: {error}"]
    result.tasks, result.failed_check = (await board.get()).tasks, gate.now.failure
    result.branch = await current_branch()
    return result


@dataclass
class Job:
    """A task that has been taken from the board."""

    place: int
    task: Task
    tree: Worktree
    start: str
    """The commit that its work is on top of."""
    commit: str = ""

    @property
    def work(self) -> Work:
        return Work(self.commit, headline(self.task.title))


@dataclass
class Crew:
    """The workers of one round."""

    board: State[Board]
    gate: Gate
    brief: str
    undecided: list[Job] = field(default_factory=list)

    async def drain(self, worker: int) -> None:
        taken: list[int] = []

        def claim(now: Board) -> None:
            taken[:] = [place for place, task in enumerate(now.tasks) if task.status == "open"][:1]
            for place in taken:
                now.tasks[place].status, now.tasks[place].worker = "taken", worker

        while (now := await self.board.update(claim)) and taken:
            task, start = now.tasks[taken[0]], self.gate.head
            async with worktree(task.title, base=start, setup=self.gate.setup) as tree:
                job = Job(taken[0], task, tree, start)
                stop = await self.attempt(job)
                if isinstance(stop, Undecided):
                    self.undecided.append(job)
                elif stop:
                    await self.try_again(job)
            task.kept_on = [tree.branch] if tree.kept and task.status == "failed" else []
            await self.hand_in(job, is_final=not isinstance(stop, Undecided))

    async def attempt(
        self, job: Job, advice: str = "", conflicts: list[str] | None = None
    ) -> Exception | None:
        """Have a worker do the task, and merge it. Returns what stopped that."""
        task, tree = job.task, job.tree
        prompt = WORK + self.brief
        prompt += sections(
            your_task=f"{task.title}\n{task.details}",
            second_try=advice,
            why_it_was_not_merged=task.problem,
            files_with_conflicts_to_resolve=conflicts,
        )
        stop: Exception | None = None
        try:
            reply = await run("worker", prompt=prompt, cwd=tree.path)
        except AgentError as error:
            stop = error
        if conflicts and (stop or await has_markers(tree, conflicts)):
            await git("reset", "-q", "--hard", job.commit, cwd=tree.path)
            return record(
                task, stop or Stopped(f"Its conflicts in {', '.join(conflicts)} were not resolved.")
            )
        try:
            job.commit = await tree.commit(headline(task.title))
        except MergeConflict as conflict:
            return record(task, conflict)
        if stop:
            return record(task, stop)
        if job.commit == job.start:
            task.status, task.problem = "unchanged", f"The worker changed nothing, and said: {reply}"
            return None
        return await self.merge([job])

    async def try_again(self, job: Job) -> None:
        job.start = self.gate.head
        job.commit = job.commit or await git("rev-parse", "HEAD", cwd=job.tree.path)
        await git("reset", "-q", "--hard", job.start, cwd=job.tree.path)
        try:
            conflicts = await apply(job.tree, job.commit)
        except Stopped as stop:
            await git("reset", "-q", "--hard", job.commit, cwd=job.tree.path)
            record(job.task, stop)
        else:
            await self.attempt(job, AGAIN, conflicts)

    async def merge(self, jobs: list[Job]) -> Exception | None:
        stop: Exception | None = None
        try:
            await self.gate.merge(jobs[0].tree, [job.work for job in jobs])
        except (Stopped, MergeConflict) as error:
            stop = error
        for job in jobs:
            record(job.task, stop)
        return stop

    async def settle_undecided(self) -> None:
        """Tasks that each leave the check failing may pass it together, or after what has merged since."""
        if len(self.undecided) > 1:
            await self.merge(self.undecided)
        for job in self.undecided:
            is_stale = job.start != self.gate.head
            if job.task.status != "merged" and (not is_stale or await self.merge([job])):
                await self.try_again(job)
            if job.task.status != "failed":
                await job.tree.discard()
                job.task.kept_on = []
            await self.hand_in(job)

    async def hand_in(self, job: Job, is_final: bool = True) -> None:
        def replace(now: Board) -> None:
            now.tasks[job.place] = job.task

        await self.board.update(replace)
        if is_final:
            await checkpoint(f"{headline(job.task.title)}: {job.task.status}", data=job.task)


def record(task: Task, stop: Exception | None) -> Exception | None:
    task.status, task.problem = ("failed", str(stop)) if stop else ("merged", None)
    return stop


async def has_markers(tree: Worktree, paths: list[str]) -> bool:
    script = 'cd "$(git rev-parse --show-toplevel)" && grep -ls "^<<<<<<< " -- "$@" || true'
    return bool((await sh(["sh", "-c", script, "sh", *paths], cwd=tree.path, rerun=True, quiet=True)).stdout)
