"""The inputs of autoresearch, and its record of trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from autoresearch_chart import chart
from pydantic import BaseModel, field_validator

from onyx_vm import RunSummary, State, checkpoint, files, sh

FOLDER = ".onyx/autoresearch"
WITHHELD = f"{FOLDER}/withheld"
"""With a holdout, logs go here and no agent reads them: changed code could print what is held out."""
MAX_LINE = 200
SAVE = 'mkdir -p "${1%/*}" "${2%/*}"; cat >"$1"; exec git diff --no-ext-diff --no-color "$3^" "$3" -- >"$2"'

Status = Literal["keep", "discard", "crash", "timeout", "void", "unchanged", "agent_error"]
Gate = Literal["check", "holdout", "review"]
Ending = Literal["finished", "budget", "infrastructure", "not_ready"]


@dataclass(frozen=True)
class Problem:
    command: str
    metric: str
    lower_is_better: bool
    min_gain: float
    timeout: float
    goal: str
    remote: str | None
    pool: str | None
    check: str | None
    holdout: str | None
    review: bool
    withholds_logs: bool
    step: str = "measure"
    """What the command is called in the trace."""
    log: str = "run.log"


def listed(given: Sequence[int | str] | str) -> list[str]:
    """A list, or one text with commas."""
    parts = given.split(",") if isinstance(given, str) else given
    return [str(part).strip() for part in parts if str(part).strip()]


def one_line(text: str) -> str:
    if not text.isprintable():
        text = "".join(each if each.isprintable() else " " for each in text[: 10 * MAX_LINE])
    return " ".join(text.split())[:MAX_LINE]


class Trial(BaseModel):
    idea: str
    status: Status
    value: float | None = None
    """Only a run that ended well, with a finite metric, has one."""
    memory_gb: float = 0
    commit: str = ""
    note: str = ""
    number: int = 0
    tag: str = ""
    log: str = ""
    """The end of its output. It goes to a file for later agents, and not into the history."""
    metric_lines: int = 0
    gain: float | None = None
    """Over the best version of its time."""
    pairs: list[tuple[float, float]] = []
    """The fresh runs of that version and of this one, if it looked better."""
    near_miss: bool = False
    rejected_by: Gate | None = None
    doubts: list[str] = []
    review: str = ""
    cost_usd: float = 0

    @field_validator("idea", "note")
    @classmethod
    def shorten(cls, text: str) -> str:
        return one_line(text)

    def describe(self) -> str:
        value = "" if self.value is None else f" {self.value:.7g}"
        status = "near miss" if self.near_miss else "rejected" if self.rejected_by else self.status
        return f"{status}{value}: {self.idea}" + (f" ({self.note})" if self.note else "")


class History(BaseModel):
    """Every trial of every run in this project, by what was measured: "METRIC of COMMAND"."""

    trials: dict[str, list[Trial]] = {}


class Summary(BaseModel):
    status: Ending
    reason: str
    metric: str
    baseline: float | None
    best: float | None
    gain: float | None
    interval: tuple[float, float] | None
    """Of the gain, with 95% confidence. None unless fresh runs measured it."""
    noise: float | None
    baseline_commit: str
    commit: str
    branch: str
    counts: dict[Status, int]
    results: str
    chart: str | None
    report: str
    checked: list[str]
    doubts: list[str]
    history: list[Trial]

    @property
    def has_gain(self) -> bool:
        return self.interval is not None and self.interval[0] > 0

    def outcome(self) -> str:
        if self.status == "not_ready":
            return f"No experiment could begin. {self.reason}"
        tried, kept = len(self.history[1:]), self.counts.get("keep", 0)
        text = f"{kept} of {tried} changes were kept."
        if kept and self.gain is not None and self.baseline is not None:
            text = (
                f"{self.metric} went from {self.baseline:.6g} to {self.best:.6g}, {self.gain_text()}. {text}"
            )
        return text if self.status == "finished" else f"{text} It stopped early: {self.reason}"

    def gain_text(self) -> str:
        def shown(gain: float) -> str:
            return f"{gain / abs(self.baseline):.1%}" if self.baseline else f"{gain:.4g}"

        text = f"a gain of {shown(self.gain or 0)}"
        if self.interval is None:
            return f"{text} that fresh runs have not confirmed"
        low, high = self.interval
        return text if low == high else f"{text} (95% interval: {shown(low)} to {shown(high)})"

    def run_summary(self) -> RunSummary:
        only_measured = self.status == "finished" and len(self.history) == 1
        return RunSummary(
            self.outcome(),
            fell_short=not (self.has_gain or only_measured),
            branch=self.branch,
            checked=self.checked,
            doubts=self.doubts,
            next_command=f"less {self.report}",
        )


@dataclass
class Results:
    problem: Problem
    tag: str
    history: State[History]
    table: str
    earlier: list[Trial] = field(default_factory=list)
    """From the runs before this one."""
    trials: list[Trial] = field(default_factory=list)
    best: float | None = None
    last_log: str = ""
    crashes_in_a_row: int = 0

    @classmethod
    async def open(
        cls, problem: Problem, tag: str, history: State[History], table_is_tracked: bool
    ) -> "Results":
        """It adds to a results.tsv that has the same columns, and leaves any other alone."""
        header = f"commit\t{problem.metric}\tmemory_gb\tstatus\tdescription"
        table = "results.tsv"
        text = await files.read(table) if await files.glob(table) else ""
        if table_is_tracked or text.lstrip("\ufeff").splitlines()[:1] not in ([], [header]):
            table, text = f"{FOLDER}/{tag}/results.tsv", ""
        if not text.endswith("\n"):
            await files.append(table, "\n" if text.lstrip("\ufeff") else f"{header}\n")
        results = cls(problem, tag, history, table)
        results.earlier = (await history.get()).trials.get(results.subject, [])
        return results

    @property
    def subject(self) -> str:
        return f"{self.problem.metric} of {self.problem.command}"

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{self.tag}"

    @property
    def chart(self) -> str:
        return f"{self.folder}/progress.svg"

    def files_of(self, trial: Trial) -> dict[str, str]:
        logs = f"{WITHHELD}/{self.tag}" if self.problem.withholds_logs else self.folder
        return {"log": f"{logs}/{trial.number}.log", "diff": f"{self.folder}/{trial.number}.diff"}

    def rank(self, trial: Trial) -> float:
        """Lower is better."""
        if trial.value is None:
            return float("inf")
        return trial.value if self.problem.lower_is_better else -trial.value

    async def add(self, trial: Trial) -> None:
        trial.number, trial.tag, trial.note = len(self.trials), self.tag, one_line(trial.note)
        if trial.commit and trial.number:
            save = ["sh", "-c", SAVE, "sh", *self.files_of(trial).values(), trial.commit]
            await sh(save, input=trial.log, check=False, rerun=True, name="save", quiet=True)
        has_failed = trial.value is None or trial.rejected_by == "check"
        self.last_log, trial.log = trial.log if has_failed else "", ""
        self.trials.append(trial)
        self.best = trial.value if trial.status == "keep" else self.best
        self.crashes_in_a_row = self.crashes_in_a_row + 1 if trial.status in ("crash", "timeout") else 0
        await files.append(self.table, row(trial))
        await self.history.update(lambda history: history.trials.setdefault(self.subject, []).append(trial))
        points = [(each.number, each.value, each.status == "keep") for each in self.trials]
        await files.write(self.chart, chart(self.problem.metric, points))
        shown = {"idea", "status", "value", "memory_gb", "commit", "note", "number", "tag"}
        data = {**trial.model_dump(include=shown), "best": self.best, "metric": self.problem.metric}
        if trial.commit and trial.number:
            data |= self.files_of(trial)
        await checkpoint(f"#{trial.number} {trial.describe()}", name="experiment", data=data)


def row(trial: Trial) -> str:
    """The format knows three statuses, and writes a zero where there is no number."""
    value = trial.value or 0
    number = f"{value:.6e}" if 0 < abs(value) < 0.001 else f"{value:.6f}"
    status = "crash" if trial.value is None else trial.status
    # A reader would take a quote for the start of a field, and a spreadsheet these signs for a formula.
    text = (f"{trial.idea} ({trial.note})" if trial.note else trial.idea).replace('"', "'").strip()
    text = f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
    return f"{trial.commit[:7] or '0000000'}\t{number}\t{trial.memory_gb:.1f}\t{status}\t{text}\n"
