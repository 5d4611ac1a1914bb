"""Agents propose, and the program decides: it commits each idea, runs the command and weighs the evidence."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import Annotated, Literal

from autoresearch_evidence import Gain
from autoresearch_git import EditTree, NameTaken, Outage, Repository, open_repository
from autoresearch_judge import Judge, NotReady
from autoresearch_measure import Measured, Runner, open_runners, with_retries
from autoresearch_prompts import ideas_prompt, mend_prompt
from autoresearch_records import Ending, History, Problem, Results, Summary, Trial, listed
from autoresearch_report import checked, doubts, write_report
from pydantic import Field

from onyx_vm import AgentError, BudgetExceeded, InvalidProgram, files, program, require, run, spending, state

UPSTREAM_COMMAND = "uv run train.py"
AGENT_STEPS = 60
DRY_SPELL = 5
"""Trials without a gain, after which near misses are combined."""
COMBINED = 3

history = state("autoresearch.history", History)


@program
async def autoresearch(
    command: Annotated[str, "Runs one experiment, and prints `METRIC: VALUE`"] = UPSTREAM_COMMAND,
    metric: Annotated[str, Field(pattern=r"^\w[\w ./@-]*$"), "wall_time times the command"] = "val_bpb",
    direction: Literal["min", "max", "minimize", "maximize"] = "min",
    editable: Annotated[list[str] | str, "Files, folders or patterns that agents may change"] = "train.py",
    goal: Annotated[str, "Guidance for the agents"] = "",
    max_experiments: Annotated[int, Field(ge=0, le=10_000)] = 20,
    timeout: Annotated[float, Field(gt=0, description="Seconds for one run of the command")] = 600,
    min_gain: Annotated[float, Field(ge=0, description="Keep only what beats the best by more")] = 0,
    remote: Annotated[str | None, Field(pattern=r"^\w[\w.@-]*$", description="user@host to run on")] = None,
    pool: Annotated[str | None, "A pool of workers to run on"] = None,
    parallel: Annotated[int | None, Field(ge=1, le=64, description="Ideas at once")] = None,
    devices: Annotated[list[int | str] | str, "CUDA_VISIBLE_DEVICES for each, as in 0,1"] = "",
    copy: Annotated[list[str] | str | None, "Untracked files for worktrees and remote runs"] = None,
    tag: Annotated[str | None, Field(pattern=r"^\w[\w-]{0,60}$", description="Names the branch")] = None,
    check: Annotated[str | None, "A command that a winner must pass, such as `pytest -q`"] = None,
    holdout: Annotated[str | None, "A hidden command, on which a winner must not be worse"] = None,
    holdout_files: Annotated[list[str] | str, "Files and folders that no agent may read"] = "",
    review: Annotated[bool, "Have a reviewer look for cheating in each winner"] = True,
) -> Summary:
    """Improve a metric by experiments: keep each change that beats the best, and undo the others."""
    lower = direction.startswith("min")
    has_holdout = bool(holdout or listed(holdout_files))
    problem = Problem(
        command, metric, lower, min_gain, timeout, goal, remote, pool, check, holdout, review, has_holdout
    )
    slots = listed(devices) or [""] * (parallel or 1)
    if len(slots) < (parallel or 1) or (remote and pool):
        raise InvalidProgram("Give a device for each parallel idea, and only one of remote= and pool=.")
    await require(*await needs(problem))

    repository = await open_repository(listed(editable), tag, listed(holdout_files), has_holdout)
    results = await Results.open(problem, repository.tag, history, repository.tracks_results)
    runner = Runner(
        problem, repository, repository.checkout, None if copy is None else listed(copy), slots[0]
    )
    search = Search(problem, repository, results, runner, Judge(runner))
    summary = search.summary(*await search.run(max_experiments, slots[:parallel]))
    await write_report(problem, summary)
    return summary


async def needs(problem: Problem) -> list[str]:
    """The permissions to require. None for a custom command: only the user knows what it needs."""
    if problem.remote:
        return ["ssh"]
    if problem.command != UPSTREAM_COMMAND:
        return []
    is_upstream = await files.glob("prepare.py") and '"autoresearch"' in await files.read("prepare.py")
    return ["net", "write:~/.cache/autoresearch"] if is_upstream else ["net"]


@dataclass
class Attempt:
    """One agent's idea, on its way to a verdict."""

    name: str
    tree: EditTree
    runner: Runner
    trial: Trial | None = None
    is_measured: bool = True


@dataclass
class Search:
    problem: Problem
    repository: Repository
    results: Results
    runner: Runner
    """The user's own checkout."""
    judge: Judge
    final: Gain | None = None
    errors: list[BaseException] = field(default_factory=list)
    combined: set[int] = field(default_factory=set)
    dry_trials: int = 0

    async def run(self, count: int, devices: list[str]) -> tuple[Ending, str]:
        ending: tuple[Ending, str] = "finished", ""
        try:
            try:
                await self.results.add(await self.judge.baseline())
                await self.experiment(count, devices)
            except BudgetExceeded as spent:
                ending = "budget", str(spent)
            if self.repository.best != self.repository.baseline:
                self.judge.runner = self.runner
                self.final = await self.judge.evidence.final_gain(
                    self.repository.baseline, self.repository.best
                )
        except NotReady as why:
            return "not_ready", str(why)
        except (Outage, NameTaken) as outage:
            return "infrastructure", str(outage)
        return ending

    async def experiment(self, count: int, devices: list[str]) -> None:
        if not count:
            return
        problem, repository, copy = self.problem, self.repository, self.runner.copy
        # Runs that share a device would disturb each other's times.
        takes_turns = self.judge.evidence.noise and not problem.pool and len(set(devices)) < len(devices)
        async with AsyncExitStack() as stack:
            trees = [await EditTree.open(repository, copy or [], stack) for _ in devices[:count]]
            runners = await open_runners(
                problem, repository, copy, devices[: 1 if takes_turns else count], stack
            )
            if problem.withholds_logs:
                repository.hidden += [each.checkout.path for each in runners if each.checkout.path != "."]
            self.judge.runner = runners[0]
            for done in range(0, count, len(trees)):
                attempts = [
                    Attempt(f"experiment-{done + 1 + slot}", tree, runners[slot % len(runners)])
                    for slot, tree in enumerate(trees[: count - done])
                ]
                await self.round(attempts)
                if self.dry_trials >= DRY_SPELL and not self.errors:
                    await self.combine_near_misses(trees[0])
                if error := next(iter(self.errors), self.judge.refusal):
                    raise error

    async def round(self, attempts: list[Attempt]) -> None:
        """Agents and measurements take turns, so that no agent's command disturbs a measurement."""
        for each in attempts:  # First, since a reset puts the holdout in a worktree for a moment.
            await with_retries(partial(each.tree.reset, self.repository.best))
        before = (await spending()).spent
        slots = range(len(attempts)) if len(attempts) > 1 else [None]
        await self.together(self.propose(each, slot) for each, slot in zip(attempts, slots, strict=True))
        await self.measure(attempts)
        await self.together(self.mend(each) for each in attempts)
        await self.measure(attempts)
        trials = [each.trial for each in attempts if each.trial and each.is_measured]
        cost = (await spending()).spent - before
        for trial in trials:
            trial.cost_usd = cost / len(trials)
        await self.choose(trials, attempts[0].tree)

    async def together(self, work: Iterable[Awaitable[None]]) -> None:
        """A spent budget or an outage ends the search after this round, so that paid work is still judged."""
        ends = await asyncio.gather(*work, return_exceptions=True)
        for error in (end for end in ends if isinstance(end, BaseException)):
            if not isinstance(error, BudgetExceeded | Outage):
                raise error
            self.errors.append(error)

    async def ask(self, attempt: Attempt, prompt: str) -> str:
        """The agent can write only its scratch worktree: neither the user's files nor git's."""
        return await run(
            attempt.name,
            prompt=prompt,
            cwd=attempt.tree.path,
            writable=["."],
            hidden=await self.repository.hidden_now(),
            max_steps=AGENT_STEPS,
            follow_up=True,
        )

    async def propose(self, attempt: Attempt, slot: int | None) -> None:
        noise, device = self.judge.evidence.noise, attempt.runner.device
        try:
            idea = await self.ask(
                attempt, ideas_prompt(self.problem, self.repository, self.results, noise, slot, device)
            )
        except AgentError as error:
            attempt.trial = Trial(idea="no idea", status="agent_error", note=str(error))
            return
        attempt.trial = Trial(idea=idea, status="unchanged", note="changed nothing")
        await self.commit(attempt, attempt.trial)

    async def mend(self, attempt: Attempt) -> None:
        if (crashed := attempt.trial) and crashed.status == "crash":
            try:
                await self.ask(attempt, mend_prompt(self.problem, crashed))
            except AgentError as error:
                crashed.note += f", and it was not mended: {error}"
            else:
                await self.commit(attempt, crashed)

    async def commit(self, attempt: Attempt, last: Trial) -> None:
        commit, protected = await with_retries(
            lambda: attempt.tree.commit(last.idea, unless_like=last.commit)
        )
        if commit and protected:
            attempt.trial = Measured.void(protected).as_trial(last.idea, commit)
        elif commit:
            attempt.trial, attempt.is_measured = Trial(idea=last.idea, status="discard", commit=commit), False

    async def measure(self, attempts: list[Attempt]) -> None:
        async def in_turn(runner: Runner) -> None:
            for each in attempts:
                if each.runner is runner and each.trial and not each.is_measured:
                    measured = await runner.measure(each.trial.commit, self.results.crashes_in_a_row)
                    each.trial, each.is_measured = measured.as_trial(each.trial.idea, each.trial.commit), True

        if not any(isinstance(error, Outage) for error in self.errors):
            await self.together(map(in_turn, {each.runner.slot: each.runner for each in attempts}.values()))

    async def choose(self, trials: list[Trial], tree: EditTree) -> None:
        """Keep the best of a round. Each other winner counts only if it still wins on top of that."""
        trials.sort(key=self.results.rank)
        start, evidence = self.repository.best, self.judge.evidence
        promising = [each for each in trials if each.value is not None and evidence.is_promising(each.value)]
        runners_up = []
        for trial in trials:
            if self.repository.best == start or trial.value is None:
                await self.settle(trial, tree)
                continue
            trial.note = "another idea of its round was better"
            await self.results.add(trial)
            if trial in promising:
                runners_up.append(trial)
        for trial in runners_up:
            await self.combine([trial], tree)

    async def combine_near_misses(self, tree: EditTree) -> None:
        """Gains that are each too small to show may show together."""
        misses = [each for each in self.results.trials if each.near_miss and each.number not in self.combined]
        misses = sorted((each for each in misses if (each.gain or 0) > 0), key=lambda each: -(each.gain or 0))
        # All of the best few, or where those conflict, a pair of them.
        groups = (
            [misses[:COMBINED], *map(list, combinations(misses[:COMBINED], 2))] if len(misses) > 1 else []
        )
        for group in groups:
            if await self.combine(group, tree):
                self.combined |= {len(self.results.trials) - 1, *(each.number for each in group)}
                break
        if groups:
            self.dry_trials = 0

    async def combine(self, trials: list[Trial], tree: EditTree) -> bool:
        """Try their changes on top of the best. False if they conflict."""
        idea = f"combined: {'; '.join(trial.idea for trial in trials)}"
        await with_retries(lambda: tree.reset(self.repository.best))
        if commit := await tree.combine(idea, [trial.commit for trial in trials]):
            await self.settle((await self.judge.runner.measure(commit)).as_trial(idea, commit), tree)
        return commit is not None

    async def settle(self, trial: Trial, tree: EditTree) -> None:
        before = (await spending()).spent
        try:
            await self.judge.decide(trial, tree)
        except Outage as outage:
            trial.note = "the machine failed before it was judged"
            self.errors.append(outage)
        trial.cost_usd += (await spending()).spent - before
        self.dry_trials = 0 if trial.status == "keep" else self.dry_trials + 1
        await self.results.add(trial)

    def summary(self, status: Ending, reason: str) -> Summary:
        trials, final, evidence = self.results.trials, self.final, self.judge.evidence
        baseline = final.baseline if final else trials[0].value if trials else None
        best = final.best if final else self.results.best
        return Summary(
            status=status,
            reason=reason,
            metric=self.problem.metric,
            baseline=baseline,
            best=best,
            gain=None if best is None or baseline is None else evidence.gain(baseline, best),
            interval=final.interval if final else None,
            noise=evidence.noise if trials else None,
            baseline_commit=self.repository.baseline,
            commit=self.repository.best,
            branch=self.repository.branch,
            counts=Counter(trial.status for trial in trials[1:]),
            results=self.results.table,
            chart=self.results.chart if trials else None,
            report=f"{self.results.folder}/report.md",
            checked=checked(self.problem, trials, final, has_holdout_metric=bool(self.judge.held_out.runs)),
            doubts=doubts(self.problem, trials, final),
            history=trials,
        )
