"""Retry: answer a new run's requests from an earlier run, where that is still right.

Live work begins only when no recorded result is left to hand back.
"""

import asyncio
from decimal import Decimal
from functools import partial
from typing import cast

from harness.errors import HarnessError
from onyx_vm.host.effects import files
from onyx_vm.host.generation import Generation
from onyx_vm.host.recovery.edits import Edits
from onyx_vm.host.recovery.judging import FOLLOWS_A_RERUN, Judge
from onyx_vm.host.recovery.old_writes import OldWrites
from onyx_vm.host.recovery.outside import Outside
from onyx_vm.host.recovery.planning import Planner
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.project_state import ProjectState
from onyx_vm.host.recovery.rewinding import Rewinder
from onyx_vm.host.recovery.taking_over import COPIED_KINDS, TakeOver
from onyx_vm.host.recovery.turns import Turns
from onyx_vm.host.recovery.work import WORK_KINDS, Work
from onyx_vm.host.recovery.worktrees import OldWorktrees
from onyx_vm.host.step import Step, StepError
from onyx_vm.host.tracking import access
from onyx_vm.model import marks, patches, protocol
from onyx_vm.model.plan import Plan, Planned
from onyx_vm.model.protocol import Body, Callback, Failure, Message, Result, StateAt, encode
from onyx_vm.model.records import ENTRY_KINDS, AgentStart, Began, Paused, Row, Steer
from onyx_vm.store import StoreError
from onyx_vm.store.state import Namespace, run_scope

# These shape the new run itself, so they are done again.
_STRUCTURE = (
    protocol.Notify,
    protocol.Pause,
    protocol.Require,
    protocol.OpenRepl,
    protocol.RunCell,
    protocol.Invoke,
)
_NOT_BEGUN = (Steer.kind, Paused.kind, *COPIED_KINDS)


class Retry:
    def __init__(self, generation: Generation, previous: PreviousRun, plan: Plan | None = None) -> None:
        """With a `plan` to fill, nothing live is begun."""
        context = self._context = generation.context
        self._generation, self.previous, self._plan = generation, previous, plan
        self._run, self._scheduler = context.run, context.scheduler
        self._outside = Outside(context, previous, generation.load)
        edits = Edits(previous, generation.load)
        self._rewinder = Rewinder(context, previous, self._outside, edits, is_dry=plan is not None)
        self._judge = Judge(context, previous, self._outside, self._rewinder)
        self._old_writes = OldWrites(context, previous)
        self._state = ProjectState(context, previous, self._judge, self._old_writes)
        self._worktrees = OldWorktrees(previous)
        generation.dispatch, generation.before_end = self._offer, self._finish
        context.tracker.before_use = self._before_use
        self._early: list[Step[Body]] | None = []
        """The steps that were requested before it was known what has changed."""
        self._turns = Turns(context, self._release)
        self._live: list[tuple[Step[Body], TakeOver | None, str]] = []
        self._live_agents: set[str] = set()
        self._has_news = False
        self._is_past_replay = False
        self._is_cut_short = False
        """A dry run has stopped where live work would begin."""

    def begin(self) -> None:
        """Call it in the transaction that starts the new run."""
        run = self._run
        for name, value in self.previous.state_at_start().items():
            namespace = Namespace.open(run.store, run_scope(run.id), name)
            namespace.write(0, encode(patches.replacing(value)), run.id, run.program, "onyx retry")
        self.recall([])
        self.schedule()

    def recall(self, rows: list[Row]) -> None:
        """Take up where the new run's own journal ends."""
        self.previous.recall(rows, _NOT_BEGUN)
        self._rewinder.recall(rows)
        self._rewinder.remade = self._worktrees.remade(rows)
        self._state.recall(rows)
        self._old_writes.recall(rows)
        self._live_agents |= {row.step for row in rows if row.kind == AgentStart.kind}
        self._has_news = any(row.kind in (AgentStart.kind, Began.kind) for row in rows)
        self._turns.add(0, None, partial(self._look_outside, rows))
        delivered = {row.read(Message).at for row in rows if row.kind == Message.kind}
        for row in self.previous.messages:
            message = row.read(Message)
            message.at = message.at or row.time
            if message.at not in delivered:
                self._turns.add(row.seq, None, partial(self._tell, message))

    async def _look_outside(self, rows: list[Row]) -> None:
        await self._outside.find(rows)
        early, self._early = self._early or [], None
        for step in early:
            if step.name in self._scheduler.steps:
                self._offer(step)

    def _tell(self, message: Message) -> None:
        self._generation.control.send_message(self._run.program, message)

    # Deciding about a request

    def _offer(self, step: Step[Body]) -> None:
        body = step.body
        if self._early is not None:
            return self._early.append(step)
        if any(row.kind not in _NOT_BEGUN for row in step.rows or ()):
            step.live = not isinstance(body, _STRUCTURE)
            return self._generation.perform(step)
        work = self.previous.take(body, self._turns.position)
        why = self._objection(step, work)
        if work and work.result and not why:
            step.at = work.result.read(Result).at or work.result.time
        is_discard = isinstance(body, protocol.Worktree) and body.action == "discard"
        if (getattr(body, "scaffold", False) or is_discard) and not self._plan:
            return self._generation.perform(step)
        is_own_state = getattr(body, "namespace", ("",))[0] == "run"
        if not (work or self._is_past_replay) and (answer := self._old_writes.hidden_from(body)):
            return self._scheduler.settle(step, answer)
        only_looks = why and self._only_looks(body) and not self._would_see_old_writes(body, work)
        if isinstance(body, _STRUCTURE) or is_own_state or only_looks:
            step.live = bool(why) and not isinstance(body, _STRUCTURE)
            return self._generation.perform(step)
        if work and not work.redo and why == work.unusable:
            self._judge.in_replay.add(work)
            return self._replay(TakeOver(self._context, step, work), 0)
        if not work and self._state.try_older_version(step, self._turns.position):
            return None
        return self._run_anew(step, work, why)

    def _objection(self, step: Step[Body], work: Work | None) -> str:
        """What can be told before the earlier step is gone through, call by call."""
        body, judge, launch = step.body, self._judge, self._run.launch
        if work is None:
            return "it is new or was changed"
        uses_files = work.may_use_files or isinstance(body, protocol.File | protocol.UseTool)
        if step.follows_a_rerun and (
            isinstance(body, protocol.Sleep | protocol.GetSpending) or (judge.is_blind and uses_files)
        ):
            return FOLLOWS_A_RERUN
        # A request that changes something far away cannot see the files, and must not happen twice.
        is_question = isinstance(body, protocol.Ask) or (isinstance(body, protocol.Fetch) and body.only_reads)
        if is_question and judge.follows_a_difference(step):
            return "an earlier step has left other files"
        if isinstance(body, protocol.RunAgent):
            agents, agent = self._generation.agents.shared, cast(Step[protocol.RunAgent], step)
            if not self._live_agents.isdisjoint(agents.before(agent)):
                return "the conversation that it follows up has changed"
            try:
                if agents.recipe(agent) != work.recipe and any(row.kind in ENTRY_KINDS for row in work.rows):
                    return "its model or agent file was changed"
            except HarnessError as error:
                return str(error)
        # Nobody was asked about one that the dry run took for edited, because another step has its name now.
        may_redo = launch.redo_stale or (work in self._rewinder.replaced_work and not launch.keep)
        if may_redo and judge.doubts(work) is not None and not judge.is_online(work):
            return "files that it wrote or may have seen were changed"
        return self._state.objection(step, work) or work.unusable

    def _only_looks(self, body: Body) -> bool:
        """Nothing is lost by doing it at once, in a dry run too."""
        if isinstance(body, protocol.File) and not body.changes_workspace:
            return self._judge.is_settled(access.of_request(self._context.env.workspace, body))
        return isinstance(body, protocol.Checkpoint | protocol.GetSpending | protocol.ReadState)

    def _would_see_old_writes(self, body: Body, work: Work | None) -> bool:
        """A read that is added among kept steps does not count, since the writes may yet be kept."""
        if not isinstance(body, protocol.ReadState) or not self._old_writes.are_in_the_way_of(body):
            return False
        return bool(work and work.redo) or (self._is_past_replay and not self._old_writes.conflict_with(body))

    # Going through an earlier step

    def _replay(self, taking: TakeOver, index: int) -> None:
        """An agent's calls of the program's functions are delivered again, one by one, then its result."""
        work = taking.work
        if index < len(work.callbacks):
            self._turns.add(work.callbacks[index].seq, taking.step, partial(self._call_back, taking, index))
        elif work.unusable or work.result is None:
            last = max(row.seq for row in (work.request, *work.rows))
            self._turns.add(last, taking.step, partial(self._carry_on, taking))
        else:
            self._turns.add(work.result.seq, taking.step, partial(self._hand_back, taking))
        self.schedule()

    async def _call_back(self, taking: TakeOver, index: int) -> None:
        step, work = taking.step, taking.work
        row = work.callbacks[index]
        if not await self._keep_until(taking, row.seq):
            return
        call = row.read(Callback)
        call.live, call.at = False, call.at or row.time
        pending = self._context.calls.send(step, step.name + row.step.removeprefix(work.step), call)

        def compare(_: object) -> None:
            if work.got_the_same(row.step, pending.result()):
                self._replay(taking, index + 1)
            else:
                self._break_off(taking, f"its call of {call.name} gets another answer")

        pending.add_done_callback(compare)

    async def _carry_on(self, taking: TakeOver) -> None:
        if await self._keep_until(taking, float("inf")):
            self._judge.in_replay.discard(taking.work)
            self._hold(taking.step, taking, taking.work.unusable)

    async def _hand_back(self, taking: TakeOver) -> None:
        step, work, error = taking.step, taking.work, self.previous.error
        assert work.result
        timed_out = error is not None and error.type in ("TimeoutError", "AgentTimeout")
        if isinstance(step.body, protocol.Timer) and (self._has_news or timed_out):
            # What it cut short may be different now, or deserves another chance.
            return self._hold(step, None, "")
        result = work.result.read(StateAt if work.result.kind == StateAt.kind else Result)
        if isinstance(result, StateAt) and (why := self._state.objection_in_turn(step.body, work, result)):
            return self._break_off(taking, why)
        if self._can_read_again(work):
            self._judge.in_replay.discard(work)
            if not await self._reads_the_same(step, result):
                step.at = None
                return self._generation.perform(step)
            await taking.advance(float("inf"), None, self._rewinder)
        elif not await self._keep_until(taking, float("inf")):
            return None
        if self._judge.doubts(work) is not None and not (self._plan or self._run.launch.keep):
            # Only if files changed after the dry run, or another machine has taken the run.
            advice = f"Files may have changed since it ran. `onyx retry {self._run.id}` asks what to do."
            return self._run.stop("failed", Failure.at("RetryUnanswered", advice, step.source))
        if isinstance(result, StateAt) and isinstance(step.body, protocol.ReadState | protocol.UpdateState):
            # An append is not sent the writes before it, which for many at once would be quadratic.
            is_append = isinstance(step.body, protocol.UpdateState) and step.body.appends and result.written
            result.since = result.version - 1 if is_append else step.body.since
        work.is_kept = True
        self._judge.in_replay.discard(work)
        if self._outside.unknown and work.may_use_files and not work.looks:
            taking.assume_it_saw_all(self._judge.is_online(work))
        taking.finish()
        if self._plan and step.body.kind in WORK_KINDS:
            self._plan.kept.append(Planned(step.name, step.body.kind, step.source, cost_usd=work.cost))
        return self._scheduler.settle(step, result)

    def _can_read_again(self, work: Work) -> bool:
        """A read by `files` is checked by doing it again, unless it would see what later steps wrote."""
        if not isinstance(work.body, protocol.File) or not self._only_looks(work.body):
            return False
        return bool(work.looks and not self._outside.unknown) or self.previous.is_past_all_writes(work)

    async def _reads_the_same(self, step: Step[Body], recorded: Result) -> bool:
        try:
            value = await files.carry_out(self._context, cast(Step[protocol.File], step))
        except StepError as error:
            return recorded.error is not None and recorded.error.type == error.failure.type
        return recorded.error is None and value == recorded.value

    async def _keep_until(self, taking: TakeOver, seq: float) -> bool:
        """Take over what the earlier step did before `seq`. If that no longer holds, the step goes live."""
        why = taking.steering_objection(seq) or await taking.advance(seq, self._judge, self._rewinder)
        if why:
            self._break_off(taking, why)
        return not why and taking.step.name in self._scheduler.steps

    def _break_off(self, taking: TakeOver, why: str) -> None:
        """An agent that has called the program goes on from there, because those calls cannot be unmade."""
        self._judge.in_replay.discard(taking.work)
        if taking.has_begun:
            self._rewinder.replace(taking.work)
            self._has_news = True
            self._hold(taking.step, taking, why)
        else:
            self._run_anew(taking.step, taking.work, why)

    # Live work

    def _run_anew(self, step: Step[Body], work: Work | None, why: str) -> None:
        if old := work or self.previous.before_edit(step.name, step.body):
            self._rewinder.replace(old)
            for look in list(old.looks.values())[:1] if not step.follows_a_rerun else ():
                self._rewinder.adopt(marks.read(look.after) & ~step.after, old, step.source)
        self._has_news = self._has_news or step.body.kind in WORK_KINDS
        self._hold(step, None, why)

    def _hold(self, step: Step[Body], taking: TakeOver | None, why: str) -> None:
        step.at = None
        self._live.append((step, taking, why))
        if step.inbox is not None:
            self._live_agents.add(step.name)
        if isinstance(step.body, protocol.UpdateState):
            self._state.written.add(step.body.namespace)
        self.schedule()

    def _release(self) -> None:
        if self._plan:
            return None
        live, self._live = self._live, []
        self._rewinder.record()
        self._is_past_replay |= bool(live) and self._has_news
        for step, taking, _ in live:
            if step.name in self._scheduler.steps:
                if conflict := self._old_writes.take_back_before(step):
                    return self._run.stop("failed", self._conflict([conflict.path], step.source))
                if answer := self._old_writes.skipped_for(step.body):
                    self._scheduler.settle(step, answer)
                    continue
                step.live = True
                if step.rows is None:  # One from before a resume keeps its deadline.
                    step.time = self._run.clock.now()
                if taking and step.inbox is not None:
                    taking.finish()
                self._generation.perform(step)
        return None

    async def _before_use(self, step: Step[Body], root: str) -> None:
        body = step.body
        if self._plan or (isinstance(body, protocol.File) and not step.live) or self._only_looks(body):
            return
        if isinstance(body, protocol.Worktree) and body.action not in ("commit", "merge"):
            # A worktree that has been made anew gets its work back before it is judged to hold none.
            is_lost = root in self._rewinder.remade and self._worktrees.was_left_in_place(root)
            if body.action != "leave" or not is_lost:
                return
        if conflicts := await self._rewinder.rewind(root):
            self._run.stop("failed", self._conflict(conflicts, step.source))
            raise asyncio.CancelledError

    def _conflict(self, paths: list[str], source: str) -> Failure:
        message = (
            f"The earlier changes to {', '.join(paths[:10])} cannot be taken back or made again. "
            f"`onyx retry {self._run.id} --keep` leaves that as it is."
        )
        return Failure.at("RetryUnanswered", message, source)

    def schedule(self) -> None:
        self._turns.schedule()

    # The end

    async def _finish(self) -> None:
        """The generation is over, and its steps have stopped."""
        status = self._run.stopped.result().status if self._run.is_stopping else "completed"
        if self._plan:
            return await self._finish_plan(
                self._plan, has_ended=status == "completed" and not self._is_cut_short
            )
        if status == "completed":
            self._take_back_state()
        if self._early is None and not self._outside.unknown and status != "suspended":
            await self._rewinder.finish(is_complete=status == "completed")
        return None

    def _take_back_state(self) -> None:
        try:
            if conflicts := self._old_writes.take_back_the_rest():
                self._run.fail_after_all(self._conflict([each.path for each in conflicts], ""))
        except StoreError as error:
            self._run.journal.fail(error)

    @property
    def has_changed_files(self) -> bool:
        """Other than through the steps that it kept."""
        return not self._context.tracker.changes.keys() <= self._rewinder.changes.keys()

    # A dry run

    def on_quiet(self) -> bool:
        """A dry run ends when only live work is left."""
        if self._plan and not self._turns.due:
            self._is_cut_short = True
            if any(step.name in self._scheduler.steps for step, _, _ in self._live):
                self._run.stop("completed")
            else:
                self.end_plan("wait", "it waits for a message, or for a change of state")
        return self._plan is not None

    def end_plan(self, kind: str, why: str) -> bool:
        """End a dry run at something live that is no step. False if this is no dry run."""
        if self._plan:
            self._plan.live.append(Planned(self._run.program, kind, "", why))
            self._run.stop("completed")
        return self._plan is not None

    async def _finish_plan(self, plan: Plan, *, has_ended: bool) -> None:
        for step, taking, why in self._live:
            if step.name in self._scheduler.steps and not isinstance(step.body, protocol.Timer):
                if taking and step.inbox is not None:
                    why += ", so it continues its conversation"
                saved = taking.saved if taking else Decimal(0)
                plan.live.append(Planned(step.name, step.body.kind, step.source, why, saved))
        planner = Planner(plan, self._run.launch, self.previous, self._judge, self._rewinder, self._worktrees)
        planner.compare_briefing(self._run.briefing)
        in_state = self._old_writes.plan(plan, (step.body for step, _, _ in self._live), has_ended=has_ended)
        await planner.finish(self._outside.unknown, in_state)
