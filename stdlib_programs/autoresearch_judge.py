"""What a change must pass to be kept: repeated runs, the check, the holdout and a review, in that order."""

from autoresearch_evidence import Comparison, Evidence
from autoresearch_git import EditTree, NameTaken, Outage, git
from autoresearch_measure import Measured, Runner, with_retries
from autoresearch_prompts import review_prompt, setup_prompt
from autoresearch_records import Gate, Trial
from pydantic import BaseModel, Field

from onyx_vm import AgentError, BudgetExceeded, run
from stdlib_programs.checks import CHECK_SECONDS

IMPLAUSIBLE_FACTOR = 2
CLOCK_TICK = 0.001


class Review(BaseModel):
    reason: str = Field(description="In a sentence or two: where the gain comes from, or what is wrong.")
    honest: bool


class NotReady(Exception):
    """The baseline fails, so there is nothing to compare with."""


class RunFailed(Exception):
    """A change that had run well failed when it was run again."""

    def __init__(self, measured: Measured) -> None:
        self.measured = measured


class Rejected(Exception):
    def __init__(self, gate: Gate, note: str, log: str = "") -> None:
        self.gate, self.note, self.log = gate, note, log


class Judge:
    """It runs one thing at a time, and only while no other agent is at work."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.problem, self.repository = runner, runner.problem, runner.repository
        problem, lower = self.problem, self.problem.lower_is_better
        # These stay in the user's checkout, where the baseline showed that they have all that they need.
        self.check = runner.with_command("check", problem.check or "", CHECK_SECONDS)
        self.holdout = runner.with_command("holdout", problem.holdout or "", problem.timeout)
        least_noise = CLOCK_TICK if problem.metric == "wall_time" else 0
        self.evidence = Evidence(
            lambda commit: self.value(self.runner, commit), lower, problem.min_gain, least_noise
        )
        self.held_out = Evidence(lambda commit: self.value(self.holdout, commit), lower, 0, least_noise)
        """It stays empty if the holdout prints no metric. Then only its exit status counts."""
        self.metric_lines = 0
        self.refusal: BudgetExceeded | None = None
        """Set if there was no money for a review."""

    async def value(self, runner: Runner, commit: str) -> float:
        async def known_to_work() -> float:
            measured, _ = await runner.run(commit)
            if measured.value is None:
                raise Outage(f"The commit {commit[:7]} no longer runs: it {measured.note}.\n{measured.log}")
            return measured.value

        if commit in (self.repository.best, self.repository.baseline):
            return await with_retries(known_to_work)
        measured = await runner.measure(commit)
        if measured.value is None:
            raise RunFailed(measured)
        return measured.value

    async def baseline(self) -> Trial:
        """Try every command on the baseline, and learn the noise."""
        best, measured = self.repository.best, await self.first_run()
        await self.repository.watch_outputs()
        if self.problem.check:
            checked = await with_retries(self.check.measure_baseline, waits=[2])
            if not checked.succeeded:
                raise NotReady(f"The check {checked.note} before any change.\n{checked.log}")
        if self.problem.holdout:
            held = await with_retries(self.holdout.measure_baseline, waits=[2])
            if not held.succeeded:
                raise NotReady(f"The holdout {held.note} before any change.\n{held.log}")
            if held.value is not None:
                await self.held_out.learn(best, held.value)
        assert measured.value is not None
        await self.evidence.learn(best, measured.value)
        self.metric_lines = measured.metric_lines
        trial = measured.as_trial("baseline", best)
        trial.status, trial.value = "keep", self.evidence.best
        return trial

    async def first_run(self) -> Measured:
        measured = await with_retries(self.runner.measure_baseline, waits=[2])
        if measured.value is not None:
            return measured
        try:
            prompt = setup_prompt(self.problem, measured)
            report = await run("setup", prompt=prompt, max_steps=40, hidden=self.repository.hidden)
        except AgentError as error:
            report = str(error)
        await self.repository.undo_setup()
        measured = await with_retries(self.runner.measure_baseline, waits=[2])
        if measured.value is None:
            raise NotReady(f"The baseline {measured.note}.\n{measured.log}\nThe set-up agent said: {report}")
        return measured

    async def decide(self, trial: Trial, tree: EditTree) -> None:
        """Write the verdict into a trial that has been run once. If it is kept, the branch moves to it."""
        if trial.value is None:
            return
        try:
            found = await self.evidence.compare(self.repository.best, trial.commit, trial.value)
            trial.value, trial.gain, trial.pairs = found.value, found.gain, found.pairs
            trial.near_miss = found.near_miss
            if found.wins:
                await self.admit(trial, found, tree)
        except Rejected as rejected:
            trial.rejected_by, trial.note, trial.log = rejected.gate, rejected.note, rejected.log or trial.log
        except RunFailed as failed:
            again = failed.measured
            trial.status, trial.value, trial.log = again.status, None, again.log
            trial.note = f"{again.note} when it was run again"
        except NameTaken as taken:
            trial.status, trial.value, trial.note = "void", None, Measured.void([str(taken)]).note

    async def admit(self, trial: Trial, found: Comparison, tree: EditTree) -> None:
        if self.problem.check and not (checked := await self.check.measure(trial.commit)).succeeded:
            raise Rejected("check", f"the check {checked.note}", checked.log)
        held = await self.try_holdout(trial.commit)
        trial.doubts = self.doubts(trial, found)
        if self.problem.review:
            await self.review(trial, tree)
        await with_retries(lambda: self.repository.checkout.show(trial.commit, advance=True))
        trial.status, self.metric_lines = "keep", trial.metric_lines
        self.evidence.adopt(found)
        if held:
            self.held_out.adopt(held)

    async def try_holdout(self, commit: str) -> Comparison | None:
        """Agents read a rejection's note, so it tells nothing of the command or its output."""
        if not self.problem.holdout:
            return None
        failed = Rejected("holdout", "it fails on held-out inputs")
        if not self.held_out.runs:
            if not (await self.holdout.measure(commit)).succeeded:
                raise failed
            return None
        try:
            held = await self.held_out.holds(self.repository.best, commit)
        except RunFailed:
            raise failed from None
        if not held.wins:
            raise Rejected("holdout", "it is worse on held-out inputs")
        return held

    def doubts(self, trial: Trial, found: Comparison) -> list[str]:
        doubts, metric, best = [], self.problem.metric, self.evidence.best
        if trial.metric_lines != self.metric_lines:
            doubts.append(f"{metric} is printed {trial.metric_lines} times, and before {self.metric_lines}.")
        if best and not 1 / IMPLAUSIBLE_FACTOR <= found.value / best <= IMPLAUSIBLE_FACTOR:
            doubts.append(f"The gain is unusually large: from {best:.6g} to {found.value:.6g}.")
        return doubts

    async def review(self, trial: Trial, tree: EditTree) -> None:
        """A change that could not be reviewed is not kept."""
        await with_retries(lambda: tree.reset(trial.commit))
        diff = await git(
            'git diff --no-ext-diff --no-color --text "$@" --', self.repository.best, trial.commit
        )
        try:
            review = await run(
                "reviewer",
                prompt=review_prompt(self.problem, trial, self.evidence.best, diff),
                output=Review,
                type="read",
                model="deep",
                cwd=tree.path,
                hidden=await self.repository.hidden_now(),
                max_steps=30,
            )
        except (AgentError, BudgetExceeded) as error:
            self.refusal = error if isinstance(error, BudgetExceeded) else self.refusal
            raise Rejected("review", f"it could not be reviewed: {error}") from None
        trial.review = review.reason
        if not review.honest:
            raise Rejected("review", f"the reviewer objected: {review.reason}")
