"""A recorded run while this process owns it: its journal, its money and its ending.

All of this outlasts a `restart()`. What a restart replaces is a `Generation`.
"""

import asyncio
import traceback
from decimal import Decimal
from typing import Any

from harness.redaction import redact
from onyx_vm.host.budget import Budget, DailyBudget, Ledger
from onyx_vm.host.environment import Environment
from onyx_vm.host.hook import Hook
from onyx_vm.host.namespaces import Namespaces
from onyx_vm.host.step import Step
from onyx_vm.model.protocol import Body, Failure, encode
from onyx_vm.model.records import Briefing, Launch, Outcome, Row, Status, StopReason
from onyx_vm.model.runs import RunRecord, project_scope
from onyx_vm.model.summary import RunSummary
from onyx_vm.store import Database, StoreError
from onyx_vm.store.journal import Journal
from onyx_vm.store.runs import update_run

LONGEST_VARIABLE = 160


class Run:
    def __init__(
        self, env: Environment, store: Database, record: RunRecord, launch: Launch, seq: int
    ) -> None:
        """`seq` is that of the last row in its journal."""
        self.id, self.number, self.program = record.id, record.number, record.program
        """The name of the top program is also its step."""
        self.launch, self.store, self.clock = launch, store, env.options.clock
        self.journal = Journal(store, record.number, seq, self.clock.now, self._on_store_failure)
        self.ledger = Ledger(self.clock, self.id)
        self.budget = (DailyBudget if launch.budget.daily else Budget)(self.program, launch.budget.dollars)
        self.namespaces = Namespaces(
            env.store, project_scope(env.project, launch.project_name), store, self.id
        )
        self.hook = Hook(env.config.on_checkpoint, self.journal, self.id, self.program)
        self.briefing = Briefing("")
        """Its owner sets this before the first step."""
        self.began_work = seq > 0
        self.stopped: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()

    @property
    def is_stopping(self) -> bool:
        return self.stopped.done()

    @property
    def spent(self) -> Decimal:
        return Decimal(f"{self.budget.spent.normalize():f}")

    def record(self, step: Step[Body], body: Body) -> Row:
        return self.journal.append(step.name, step.source, body)

    def brief(self, briefing: Briefing) -> None:
        self.briefing = briefing
        self.journal.append("", "", briefing)

    def save(self, **columns: object) -> None:
        """Change its row in the table of runs, in the transaction of the journal rows just added."""
        self.journal.also(" ".join(columns), lambda: update_run(self.store, self.number, **columns))

    def save_cost(self) -> None:
        self.save(cost=str(self.budget.spent), unconfirmed=str(self.budget.unconfirmed))

    def save_launch(self) -> None:
        self.save(launch=encode(self.launch))

    def stop(
        self,
        status: Status,
        error: Failure | None = None,
        result: Any = None,
        summary: RunSummary | None = None,
    ) -> None:
        """From here on no result is recorded, so the journal ends where a resume can pick up."""
        if not self.stopped.done():
            if error:
                error.variables = [_shortened(redact(line)) for line in error.variables]
            self.stopped.set_result(Outcome(self.id, status, result, error=error, run_summary=summary))

    def fail_after_all(self, error: Failure) -> None:
        """Also if the program has just completed, since that is not recorded yet."""
        self.stop("failed", error)
        outcome = self.stopped.result()
        outcome.status, outcome.error, outcome.result, outcome.run_summary = "failed", error, None, None

    def suspend(self, reason: StopReason, message: str, step: Step[Body] | None = None) -> None:
        at_step = step and Failure.at(reason, message, step.source, step.name)
        self.stop("suspended", at_step or Failure(reason, message))

    def crash(self, error: BaseException, step: Step[Body]) -> None:
        """A fault of Onyx's own. The run stays resumable."""
        message = f"This is a bug in Onyx, and the run can be resumed once it is fixed: {error!r}"
        failure = Failure.at(StopReason.INTERNAL_ERROR, redact(message), step.source, step.name)
        failure.traceback = redact("".join(traceback.format_exception(error)))
        self.stop("suspended", failure)

    def _on_store_failure(self, error: StoreError) -> None:
        self.suspend(StopReason.STORE_ERROR, str(error))


def _shortened(line: str) -> str:
    return line if len(line) <= LONGEST_VARIABLE else f"{line[: LONGEST_VARIABLE - 1]}…"
