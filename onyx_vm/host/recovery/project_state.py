"""In a retry: which reads and writes of the project's state are answered from the earlier run."""

from onyx_vm.host.context import Context
from onyx_vm.host.recovery.judging import Assumption, Judge
from onyx_vm.host.recovery.old_writes import OldWrites
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.work import Work
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Body, ReadState, StateAt, UpdateState
from onyx_vm.model.records import Row, StateWrite


class ProjectState:
    def __init__(self, context: Context, previous: PreviousRun, judge: Judge, old_writes: OldWrites) -> None:
        self._context, self._previous, self._judge, self._old_writes = context, previous, judge, old_writes
        self.written: set[tuple[str, str]] = set()
        """The namespaces that the new run has written itself."""
        self._tried: set[Work] = set()
        self._last_versions: dict[tuple[str, str], int] = {}

    def recall(self, rows: list[Row]) -> None:
        writes = (row.read(StateWrite) for row in rows if row.kind == StateWrite.kind)
        self.written |= {(write.scope, write.name) for write in writes}

    def objection(self, step: Step[Body], work: Work) -> str:
        body = step.body
        if not isinstance(body, ReadState | UpdateState) or body.namespace[0] == "run":
            return ""
        key, why = body.namespace, f"the state {body.namespace[1]} was changed"
        if key in self.written and (isinstance(body, ReadState) or step.follows_a_rerun):
            return why
        if isinstance(body, UpdateState) or body.every or not work.result or work.error:
            return ""
        version = self._context.run.namespaces[key].version()
        if key not in self._last_versions:
            self._last_versions[key] = self._previous.last_version_written(key)
        if version <= max(work.result.read(StateAt).version, self._last_versions[key]):
            return ""
        # Someone else has written since. If the run went on to write too, reading again would repeat that.
        if write := self._previous.next_write(key, work.request.seq):
            self._judge.assumptions.append(Assumption(work, write, True, why))
            return ""
        return why

    def objection_in_turn(self, body: Body, work: Work, answer: StateAt) -> str:
        """What can be told only once the writes before it have had their turn to be kept."""
        # An append holds whatever came before it, unless it had to be worked out from that.
        is_blind = (
            isinstance(body, UpdateState) and body.appends and answer.written and work not in self._tried
        )
        if is_blind or not self._old_writes.were_seen_by(work, answer):
            return ""
        return f"it saw a write to the state {answer.namespace[1]} that is not kept"

    def try_older_version(self, step: Step[Body], position: int) -> bool:
        """A read can show the program its own earlier write, so that `n + 1` looks like a new one.

        Have it work the change out once more, from the version that the previous run changed.
        """
        body = step.body
        if not isinstance(body, UpdateState) or (step.follows_a_rerun and body.namespace in self.written):
            return False
        write = self._previous.next_write(body.namespace, 0 if step.follows_a_rerun else position)
        if write is None or write in self._tried:
            return False
        if (since := write.request.read(UpdateState).since) == body.since:
            return False
        self._tried.add(write)
        self._context.scheduler.settle(step, StateAt(namespace=body.namespace, version=since))
        return True
