"""Planners fill a task board, and workers drain it, each task in a worktree of its own."""

import asyncio
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import BaseModel, Field, PositiveInt

from onyx_vm import (
    AgentError,
    CommandFailed,
    MergeConflict,
    State,
    checkpoint,
    program,
    run,
    sh,
    state,
    worktree,
)
from stdlib_programs.checks import Check, Setup, check_failure
from stdlib_programs.prompts import clip, headline, sections

MAX_ATTEMPTS = 2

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
will be merged, so change only what the task needs and leave no stray files. It will be committed for you."""


class Assignment(BaseModel):
    title: str = Field(description="One short line, which becomes the commit message.")
    details: str = Field(description="The files to change, the result wanted, and how to test it.")


class Task(Assignment):
    status: Literal["open", "taken", "merged", "failed"] = "open"
    worker: int | None = None
    problem: str | None = None
    kept_on: list[str] = Field([], description="The branches with its work that was not merged.")


class Board(BaseModel):
    tasks: list[Task] = []


class Result(Board):
    complete: bool
    rounds: int
    remaining: list[str]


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
    if changed := (await sh(["git", "status", "--porcelain", "--untracked-files=no"], rerun=True)).stdout:
        raise CommandFailed(f"Workers see only what is committed. Commit or stash these first:\n{changed}")
    board = state(f"swarm.{uuid4().hex[:6]}", Board, scope="run")
    brief = sections(objective=objective, command_that_must_pass_in_the_end=check)

    async def plan(area: str, areas: list[str]) -> None:
        others = [other for other in areas if other != area]
        prompt = PLAN.format(most=tasks_per_planner) + brief + sections(your_area=area, other_areas=others)
        try:
            planned = await run("planner", prompt=prompt, output=list[Assignment], type="read", model="deep")
            tasks = [Task(**dict(each)) for each in planned[:tasks_per_planner]]
        except AgentError as error:
            tasks = [
                Task(title=headline(area), details=area, status="failed", problem=f"Not planned: {error}")
            ]
        await board.update(lambda now: now.tasks.extend(tasks))

    rounds = 0
    while True:
        tasks, failure = (await board.get()).tasks, await check_failure(check)
        history = [f"{task.title}: {task.status}. {clip(task.problem or '', 500)}" for task in tasks]
        prompt = LEAD.format(planners=planners) + brief + sections(tasks=history, failed_check=failure)
        areas = await run("lead", prompt=prompt, output=list[str], type="read", model="deep")
        areas = areas[:planners] or ([f"Make the check pass. {failure}"] if failure else [])
        if not areas or rounds == max_rounds:
            return Result(tasks=tasks, complete=not areas, rounds=rounds, remaining=areas)
        rounds += 1
        await asyncio.gather(*(plan(area, areas) for area in areas))
        # While the check fails on the branch itself, it says nothing about a single task.
        gate = None if failure else check
        await asyncio.gather(*(drain(board, worker, brief, gate, setup) for worker in range(workers)))


async def drain(board: State[Board], worker: int, brief: str, check: str | None, setup: str | None) -> None:
    def claim(now: Board) -> None:
        if task := next((task for task in now.tasks if task.status == "open"), None):
            task.status, task.worker = "taken", worker

    def mine(now: Board) -> Task | None:
        return next((task for task in now.tasks if task.status == "taken" and task.worker == worker), None)

    async def hand_in(done: Task) -> None:
        await board.update(
            lambda now: Board(tasks=[done if each is mine(now) else each for each in now.tasks])
        )
        await checkpoint(f"{headline(done.title)}: {done.status}", data=done)

    while task := mine(await board.update(claim)):
        for _ in range(MAX_ATTEMPTS):
            await attempt(task, brief, check, setup)
            if task.status == "merged":
                break
        await hand_in(task)


async def attempt(task: Task, brief: str, check: str | None, setup: str | None) -> None:
    """Starts from the branch as it is now, so a second attempt has what the first conflicted with."""
    prompt = (
        WORK + brief + sections(your_task=f"{task.title}\n{task.details}", last_attempt_failed=task.problem)
    )
    async with worktree(task.title, setup=setup) as tree:
        try:
            await run("worker", prompt=prompt, cwd=tree.path)
            await tree.commit(headline(task.title))
            task.problem = await check_failure(check, tree.path)
            if not task.problem:
                await tree.merge()
        except (AgentError, MergeConflict) as error:
            task.problem = str(error)
    task.status = "failed" if task.problem else "merged"
    task.kept_on += [tree.branch] if tree.kept else []
