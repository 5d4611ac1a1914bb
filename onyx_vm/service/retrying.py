"""Before a retry starts: what it has to say, and its question about changed files."""

import dataclasses
import logging
import shlex
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec

from harness.errors import HarnessError
from onyx_vm.model.plan import Plan, RetryQuestion
from onyx_vm.model.records import Launch, Outcome
from onyx_vm.trace.words import counted, dollars

SHOWN = 20

Ask = Callable[[str, dict[str, Any]], Awaitable[Any]]
DryRun = Callable[[Launch], Awaitable[tuple[Plan, Outcome]]]

_log = logging.getLogger(__name__)


class RetryUnanswered(HarnessError):
    """Nothing ran. Start the retry again, with an answer to `question`."""

    def __init__(self, question: RetryQuestion, *, was_shown: bool = False) -> None:
        super().__init__(f"{'Nothing ran.' if was_shown else describe(question)}\n{advice(question)}")
        self.question = question


def describe(question: RetryQuestion) -> str:
    lines = []
    if question.steps:
        if question.no_snapshots:
            lines.append(f"Run {question.run} has no snapshots, because {question.no_snapshots}.")
            lines.append("If files have changed since it stopped, these steps may be out of date:")
        else:
            lines += [f"These have changed since run {question.run} stopped:", *_listed(question.files)]
            lines.append("These finished steps wrote them, or may have seen them:")
        lines += _listed(
            [
                f"{each.step} ({each.source}) {dollars(each.cost_usd)}"
                + (", which had the network or a credential" if each.online else "")
                for each in question.steps
            ]
        )
        lines.append(
            f"That is {counted(len(question.steps), 'step')}, which cost {dollars(question.cost_usd)}."
        )
    if question.skipped:
        lines.append(
            "The program now skips these steps, or comes to them later. Their output is still there:"
        )
        lines += _listed([f"{each.step} ({each.source}): {_named(each.files)}" for each in question.skipped])
    if question.conflicts:
        lines.append("The earlier output of these steps must be taken back first, and cannot be:")
        lines += _listed([f"{each.path}, from {each.step}: {each.why}" for each in question.conflicts])
    return "\n".join(lines)


def advice(question: RetryQuestion) -> str:
    retry, lines = f"onyx retry {shlex.quote(question.run)}", []
    if question.steps:
        lines.append(f"Keep those steps: {retry} --keep")
        lines.append(f"Run them again: {retry} --redo-stale")
        lines.append(f"Run some again: {retry} --keep --redo STEP")
    if question.skipped:
        lines.append(f"Leave the skipped steps' output for the others to see: {retry} --keep")
        lines.append(f"Take it back: {retry} --redo-stale")
    if any(each.online for each in question.steps):
        lines.append("A step that had the network or a credential runs again only if --redo names it.")
    if question.conflicts:
        lines.append("Put those right by hand, or add --keep to leave them as they are.")
        if not question.steps:
            lines.append("With --redo-stale, steps whose output cannot be told apart all run again.")
    return "\n".join(lines)


async def planned(launch: Launch, dry_run: DryRun) -> tuple[Plan, Outcome]:
    """A dry run can show that a step which it kept must run again. It is then repeated without that one."""
    also_redo: dict[str, str] = {}
    live: set[str] = set()
    while True:
        plan, outcome = await dry_run(msgspec.structs.replace(launch, redo=[*launch.redo, *also_redo]))
        if plan.also_redo.keys() <= also_redo.keys():
            break
        also_redo |= plan.also_redo
        live.update(each.step for each in plan.live)
    if question := plan.question:
        question.steps = [each for each in question.steps if each.step not in live]
        plan.question = question if question.steps or question.conflicts or question.skipped else None
    plan.also_redo = also_redo
    for each in plan.live:
        each.why = also_redo.get(each.step, each.why)
    return plan, outcome


async def settle(launch: Launch, dry_run: DryRun, ask: Ask | None) -> None:
    """Complete the terms of a retry. Its question goes to a person, or without one is raised."""
    to_keep: set[str] = set()
    while question := (plan := (await planned(launch, dry_run))[0]).question:
        if ask is None:
            raise RetryUnanswered(question)
        await _put(question, launch, ask, to_keep)
    launch.redo += plan.also_redo
    if plan.briefing_changes:
        changed = ", ".join(plan.briefing_changes)
        _log.warning("These have changed since its agents ran, whose work is kept: %s.", changed)
    if paths := plan.taken_back:
        _log.warning(
            "Taking back the earlier output in %s. A step that is kept gets its own back.", _named(paths)
        )


async def _put(question: RetryQuestion, launch: Launch, ask: Ask, to_keep: set[str]) -> None:
    question = dataclasses.replace(
        question, steps=[each for each in question.steps if each.step not in to_keep]
    )
    if question.skipped and not question.steps:
        text = f"{describe(question)}\nKeep that output, or redo the other steps without it?"
        choice = await ask(text, {"enum": ["keep", "redo", "stop"]})
    elif not question.steps:
        text = f"{describe(question)}\nKeep those as they are, and run on top of them?"
        choice = await ask(text, {"enum": ["keep", "stop"]}) if question.conflicts else "keep"
    elif launch.redo_stale:
        choice = "choose"  # Only those that had the network are left.
    else:
        text = f"{describe(question)}\nKeep those steps, redo them, or choose for each?"
        choice = await ask(text, {"enum": ["keep", "redo", "choose", "stop"]})
    if choice == "stop":
        raise RetryUnanswered(question, was_shown=True)
    launch.keep = choice == "keep"
    launch.redo_stale |= choice == "redo"
    for each in question.steps if choice == "choose" else ():
        caution = " It had the network or a credential." if each.online else ""
        if await ask(f"Run {each.step} again?{caution}", {"type": "boolean"}):
            launch.redo.append(each.step)
        else:
            to_keep.add(each.step)


def _named(paths: Sequence[str]) -> str:
    return ", ".join(paths[:5]) + (f" and {len(paths) - 5:,} more" if len(paths) > 5 else "")


def _listed(items: Sequence[str]) -> list[str]:
    more = [f"and {len(items) - SHOWN:,} more"] if len(items) > SHOWN else []
    return [f"  {item}" for item in (*items[:SHOWN], *more)]
