"""Turns what a dry run of a retry has met into its plan, and into its question for the user."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from onyx_vm.host.agents.briefing import recorded_briefing
from onyx_vm.host.recovery.judging import Judge
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.rewinding import Rewinder
from onyx_vm.host.recovery.work import WORK_KINDS, Work
from onyx_vm.host.recovery.worktrees import OldWorktrees
from onyx_vm.model import protocol
from onyx_vm.model.plan import Conflict, Plan, Planned, RetryQuestion, StaleStep
from onyx_vm.model.records import Briefing, Launch
from onyx_vm.snapshots.merging import is_stored


@dataclass
class Planner:
    plan: Plan
    launch: Launch
    previous: PreviousRun
    judge: Judge
    rewinder: Rewinder
    worktrees: OldWorktrees

    def compare_briefing(self, briefing: Briefing) -> None:
        earlier = recorded_briefing(self.previous.journals[self.previous.record.id])
        if earlier and any(each.kind == protocol.RunAgent.kind for each in self.plan.kept):
            self.plan.briefing_changes = briefing.changes_since(earlier)

    async def finish(self, no_snapshots: str, in_state: list[Conflict]) -> None:
        """Call it once `plan.kept` and `plan.live` are filled."""
        plan, rewinder = self.plan, self.rewinder
        later = [work for work in self.previous.untaken() if plan.live and work.body.kind in WORK_KINDS]
        later = [work for work in later if work not in rewinder.replaced_work]
        plan.later = [Planned(w.step, w.body.kind, w.request.source, cost_usd=w.cost) for w in later]
        plan.saved_usd = sum((each.cost_usd for each in (*plan.kept, *plan.live)), Decimal(0))
        for each in self.judge.assumptions:
            if each.work.is_kept and self._stays(each.other) != each.is_kept:
                plan.also_redo[each.work.step] = each.why
                if not each.is_kept:
                    plan.also_redo[each.other.step] = f"it now comes after {each.work.step}"
        for root in rewinder.remade:
            for work in self.worktrees.to_do_again(root):
                plan.also_redo[work.step] = "its worktree is gone, with what no snapshot holds"
        conflicts = (
            [] if no_snapshots else [*self._inseparable(), *self._cut_short(), *await self._take_back()]
        )
        conflicts += in_state
        candidates = [work for work in self.previous.work.values() if work.is_kept] + later
        stale = [
            StaleStep(work.step, work.request.source, files, work.cost, online)
            for work in candidates
            if (files := self.judge.doubts(work)) is not None
            and ((online := self.judge.is_online(work)) or not self.launch.redo_stale)
        ]
        skipped = [] if no_snapshots or self.launch.redo_stale else self._skipped(later)
        if (stale or conflicts or skipped) and not self.launch.keep:
            plan.question = RetryQuestion(self.previous.record.id, stale, conflicts, no_snapshots, skipped)

    def _skipped(self, later: list[Work]) -> list[StaleStep]:
        skipped = []
        for work in later:
            made = self.rewinder.in_order(work.marks & self.rewinder.passed_over)
            if paths := {os.path.join(changed.root, each.path) for changed in made for each in changed.files}:
                online = self.judge.is_online(work)
                skipped.append(StaleStep(work.step, work.request.source, sorted(paths), work.cost, online))
        return skipped

    def _stays(self, work: Work) -> bool:
        carries_on = bool(work.unusable and work.marks) and work.marks & self.rewinder.kept == work.marks
        return work.is_kept or carries_on

    def _inseparable(self) -> Iterator[Conflict]:
        """The old changes of steps that run again, where they cannot be told apart or taken back."""
        rewinder = self.rewinder
        for work in self.previous.work.values():
            if work not in rewinder.replaced_work or work.is_kept or isinstance(work.body, protocol.Worktree):
                continue
            for changed in work.changes.values():
                others = [each for each in rewinder.owners[changed.mark] if each is not work and each.is_kept]
                why = (
                    "it moved git's HEAD as it changed this, and history is not rewritten"
                    if changed.head
                    else ""
                )
                if others and self.launch.redo_stale and not any(map(self.judge.is_online, others)):
                    self.plan.also_redo |= {each.step: f"it wrote beside {work.step}" for each in others}
                elif others:
                    why = f"it wrote side by side with {others[0].step}, so either may have changed this"
                for each in changed.files if why else ():
                    yield Conflict(os.path.join(changed.root, each.path), work.step, why)

    def _cut_short(self) -> Iterator[Conflict]:
        """What a step that runs anew was writing when its host was killed, unless that has been undone."""
        for work in self.previous.work.values():
            for changed in work.cut_short if work in self.rewinder.replaced_work else ():
                files = self.rewinder.merge_in(changed.root)
                undo = f"onyx undo {shlex.join([work.run, work.step])}"
                why = f"Onyx was killed as it wrote, so this may be your edit. `{undo}` takes it back"
                for each in changed.files:
                    if is_stored(each) and not files.is_at(each.path, each.before):
                        yield Conflict(os.path.join(changed.root, each.path), work.step, why)

    async def _take_back(self) -> list[Conflict]:
        rewinder, conflicts = self.rewinder, []
        for root in rewinder.roots if self.plan.live else ():
            back = rewinder.to_take_back(root)
            changes = [each for changed in rewinder.in_order(back) for each in changed.files]
            ignored = {each.path for each in changes if not is_stored(each)}
            for path in await rewinder.rewind(root):
                why, step = "it has been changed since, in the same place", ""
                for writer in rewinder.writers_of(root, path, back)[-1:]:
                    step = writer.step
                if path in ignored:
                    why = "it is ignored or large, and holds more than that step's output"
                    self._redo_all_writers(root, path, step)
                conflicts.append(Conflict(os.path.join(root, path), step, why))
            paths = {each.path for each in changes if (root, each.path) not in rewinder.left}
            self.plan.taken_back += [os.path.join(root, path) for path in sorted(paths)]
        return conflicts

    def _redo_all_writers(self, root: str, path: str, step: str) -> None:
        """An ignored folder that the run has made can be taken back whole."""
        writers = self.rewinder.writers_of(root, path)
        made = (each for changed in writers[0].changes.values() for each in changed.files)
        is_the_runs = not next(each for each in made if each.path == path).before
        are_repeatable = not any(each.is_scaffold or self.judge.is_online(each) for each in writers)
        if self.launch.redo_stale and is_the_runs and are_repeatable:
            self.plan.also_redo |= {
                each.step: f"it wrote {path}, as {step} did" for each in writers if each.is_kept
            }
