"""Telling the user how a run ended and what to do next, and choosing the exit status."""

import contextlib
import os
import shlex
import sys
from collections.abc import Sequence

from harness.errors import HarnessError
from onyx_vm.console import plain, print_json, say
from onyx_vm.model.answers import answer_command
from onyx_vm.model.protocol import Failure
from onyx_vm.model.records import RESUMABLE, Outcome, StopReason
from onyx_vm.model.runs import NotStarted
from onyx_vm.model.summary import RunSummary
from onyx_vm.snapshots.interruptions import warnings
from onyx_vm.source.loader import SourceError
from onyx_vm.trace.questions import Question
from onyx_vm.trace.words import files_changed, spent

EXIT = {"completed": 0, "failed": 1, "cancelled": 1, "suspended": 3, "interrupted": 130}
NOTHING_RAN = 2
FELL_SHORT = 4
MAX_LINES = 20
MAX_LINE = 300


def not_started(error: HarnessError) -> Outcome:
    failure = Failure(type(error).__name__, str(error))
    if isinstance(error, NotStarted):
        failure = error.failure
        if failure.type != "InvalidProgram":
            failure.type, failure.message = "InvalidProgram", f"{failure.type}: {failure.message}"
    elif isinstance(error, SourceError):
        first = error.problems[0]
        failure = Failure("InvalidProgram", str(error), first.path if first.line else None, first.line)
    return Outcome(None, "failed", error=failure, began_work=False)


def report(
    outcome: Outcome,
    as_json: bool,
    questions: Sequence[Question] = (),
    *,
    quiet: bool = False,
    was_asked: bool = False,
) -> int:
    """Print the outcome of a run and its result, and return the exit status.

    `was_asked` says that the question which suspended the run has been printed already.
    """
    try:
        _print_result(outcome, as_json)
    finally:
        # Last, so that a long result does not push it off the screen.
        went_well = outcome.status == "completed" and not (
            outcome.run_summary and outcome.run_summary.fell_short
        )
        if was_asked:
            waiting = f"The run waits for an answer to {questions[0].step}, above."
            _say_ending(outcome, waiting, _next_steps(outcome))
        elif not (quiet and went_well):
            _say_ending(outcome, _error_text(outcome), _next_steps(outcome), questions)
    if outcome.run_summary and outcome.run_summary.fell_short:
        return FELL_SHORT
    error = outcome.error
    if outcome.status == "failed" and not outcome.began_work and error:
        # A program that is wrong from the start, as against one that ran and raised.
        return NOTHING_RAN if outcome.run is None or (error.type == "InvalidProgram" and error.step) else 1
    return EXIT[outcome.status]


def report_session(name: str, outcome: Outcome, *, can_continue: bool = False) -> int:
    """As `report`, for a chat or a REPL. Its program is ours, so an error names no place in it."""
    error, run = outcome.error, shlex.quote(outcome.run or "")
    cost = spent(outcome.cost_usd, outcome.unconfirmed_usd)
    advice = ""
    if can_continue or outcome.status in RESUMABLE:
        advice = f"{cost} spent. Carry on with: onyx {name} --continue {run}"
    elif outcome.cost_usd:
        advice = f"{cost} spent. See it again with: onyx trace {run}"
    _say_ending(outcome, f"{error.type}: {error.message}" if error else "", advice)
    return EXIT[outcome.status]


def _print_result(outcome: Outcome, as_json: bool) -> None:
    result = outcome.result
    if as_json:
        print_json(outcome.summary())
    elif isinstance(result, str):
        print(plain(result) if os.isatty(1) else result)
    elif result is not None:
        print_json(result, indent=2)
    sys.stdout.flush()


def _summary_lines(summary: RunSummary) -> list[str]:
    lines = [f"Fell short: {summary.outcome}" if summary.fell_short else summary.outcome]
    lines = [_one_line(lines[0]), *_listed("  ", summary.details)]
    if summary.branch:
        lines.append(_one_line(f"Branch: {summary.branch}"))
    return [*lines, *_listed("Checked: ", summary.checked), *_listed("Doubtful: ", summary.doubts)]


def _listed(label: str, items: list[str]) -> list[str]:
    lines = [label + _one_line(item) for item in items[:MAX_LINES]]
    if len(items) > MAX_LINES:
        lines.append(f"{label}{len(items) - MAX_LINES} more, which --json prints.")
    return lines


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= MAX_LINE else f"{line[: MAX_LINE - 1]}…"


def _say_ending(outcome: Outcome, error: str, advice: str, questions: Sequence[Question] = ()) -> None:
    with contextlib.suppress(OSError):  # The run may have stopped because its terminal was closed.
        if error and outcome.status != "cancelled":
            say(error)
        if outcome.run_summary:
            say("\n".join(_summary_lines(outcome.run_summary)))
        for note in outcome.undone:
            say(note)
        if outcome.files_changed:
            say(files_changed(outcome.first_files, outcome.files_changed, outcome.run or ""))
        for warning in warnings(outcome.cut_short, outcome.unrecorded):
            say(warning)
        if outcome.snapshots_off:
            say(f"Snapshots were off, so diff and undo are not possible: {outcome.snapshots_off}.")
        if outcome.refusals:
            say(f"The sandbox refused something. To allow it: {' '.join(outcome.refusals)}")
        if outcome.run and outcome.reason is StopReason.QUESTION and questions:
            say(f"Answer with: {answer_command(outcome.run, questions[0].schema, questions[0].id)}")
        if outcome.run and advice:
            say(advice)


def _error_text(outcome: Outcome) -> str:
    if (error := outcome.error) is None:
        return ""
    if error.traceback and outcome.run:
        variables = "".join(f"  {line}\n" for line in error.variables)
        before = f"Variables:\n{variables}" if variables else ""
        return f"{before}Traceback:\n{error.traceback}" + (
            f"\nAt {error.file}:{error.line}." if error.file else ""
        )
    place = f"{error.file}:{error.line}: " if error.file else ""
    is_complete = error.message.startswith(place) and outcome.run is None
    kind = "" if error.type == StopReason.OTHER else f"{error.type}: "
    return error.message if is_complete else f"{place}{kind}{error.message}"


def _next_steps(outcome: Outcome) -> str:
    run = shlex.quote(outcome.run or "")
    text = f"Run {run} {outcome.status}, {spent(outcome.cost_usd, outcome.unconfirmed_usd)}."
    if outcome.status in ("suspended", "interrupted"):
        text += f"\nCarry on with: onyx resume {run}"
        if outcome.reason is StopReason.UNCONFIRMED_COST:
            text += " --write-off"
    elif outcome.status == "failed":
        retry = " ".join(["onyx retry", run, *outcome.refusals])
        text += f"\nSee why: onyx trace {run}\nTry again, keeping finished work: {retry}"
    elif outcome.run_summary and outcome.run_summary.next_command:
        text += f"\nNext: {outcome.run_summary.next_command}"
    return text
