"""Reading the runs and state in the store, whoever owns them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from harness.confinement.workspace import project_root
from harness.tools.outputs import prune_outputs
from onyx_vm.config import Config
from onyx_vm.host.recovery.chain import newest_of
from onyx_vm.model.records import Paused, Row
from onyx_vm.model.runs import QUEUED, RunRecord, project_scope
from onyx_vm.service import changed_files
from onyx_vm.snapshots.changes import Changes
from onyx_vm.snapshots.undoing import Undone
from onyx_vm.store import Database, open_store
from onyx_vm.store.database import SPAN
from onyx_vm.store.journal import read_rows
from onyx_vm.store.pruning import prune_runs
from onyx_vm.store.runs import find_run, list_runs, unended_runs
from onyx_vm.store.state import Namespace, run_scope
from onyx_vm.trace.costs import Cost, costs_by
from onyx_vm.trace.questions import Question, open_questions
from onyx_vm.trace.reader import Trace


class Reader:
    def __init__(self, workspace: Path | str = ".", config: Config | None = None) -> None:
        self.workspace = Path(workspace).resolve()
        self.project = str(project_root(self.workspace))
        self.config = config or Config.load()
        self.project_name = self.config.project_names().get(self.project)
        self.state_scope = project_scope(self.project, self.project_name)
        self.store: Database = open_store(self.config.store)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    def find(self, name: str) -> RunRecord:
        """By its id, a unique prefix or "last"."""
        return find_run(self.store, name, self.project)

    def runs(self, limit: int | None = None, *, everywhere: bool = False) -> list[RunRecord]:
        """Newest first: of this project, or with `everywhere` of all."""
        return list_runs(self.store, limit or SPAN, None if everywhere else self.project)

    def retried_as(self, record: RunRecord) -> RunRecord | None:
        """The newest run that has taken over this one's work, if any has."""
        newest = newest_of(self.store, record)
        return None if newest is record else newest

    def unended_runs(self) -> list[RunRecord]:
        """Those of every project that are live or can be resumed, oldest first."""
        return unended_runs(self.store)

    def prune(self, before: float) -> list[RunRecord]:
        """Delete the runs that ended before that time, and return them."""
        pruned = prune_runs(self.store, before)
        changed_files.free_snapshots(self.store)
        prune_outputs(before)
        return pruned

    def changes(self, name: str, step: str | None = None) -> Changes:
        """The files that a run changed, or one of its steps with those inside it."""
        return changed_files.changes(self.store, self.find(name), step)

    async def diff(self, name: str, step: str | None = None) -> str:
        """Those changes as a git patch, with secrets redacted. Bytes that are not UTF-8 are surrogates."""
        return await changed_files.patch(self.store, self.find(name), self.changes(name, step))

    async def undo(self, name: str, step: str | None = None) -> Undone:
        """Take those changes back. Later edits stay, and with a conflict nothing is changed."""
        return await changed_files.undo(self.store, self.find(name), step)

    async def redo(self, name: str) -> Undone:
        """Take back the last `undo` of that run."""
        return await changed_files.redo(self.store, self.find(name))

    def costs(self, by: Sequence[str] = ("program",), since: float = 0) -> tuple[list[Cost], Cost]:
        """What the runs of all projects have spent since that time: for each group, and in all."""
        return costs_by(self.store, by, since)

    def check_store(self) -> int:
        """Raises unless the store can be written. Returns how many runs it has."""
        with self.store.transaction():
            self.store.query("UPDATE meta SET version = version")
        return int(self.store.query("SELECT COUNT(*) FROM runs")[0][0])

    def trace(self, name: str, generation: int | None = None) -> Trace:
        """The newest generation, or the one of that number. Its `catch_up` or `advance` reads the steps."""
        trace = Trace(self.store, self.find(name))
        return trace if generation is None else trace.numbered(generation)

    def rows(
        self, record: RunRecord, since: int | None = None, *, kinds: Sequence[str] = (), limit: int = SPAN
    ) -> list[Row]:
        """Its journal from the row `since`, or from its last `restart()`."""
        return read_rows(self.store, record.number, since or record.first_seq, kinds=kinds, limit=limit)

    def namespaces(self, run: str | None = None) -> dict[str, Namespace]:
        """The project's state, or with `run` that run's own."""
        scope = run_scope(self.find(run).id) if run else self.state_scope
        return {namespace.name: namespace for namespace in Namespace.all(self.store, scope)}

    def namespace(self, name: str, *, of_run: str | None = None, project: str | None = None) -> Namespace:
        """It is made if it does not exist. `of_run` is a whole id."""
        return Namespace.open(self.store, run_scope(of_run) if of_run else project or self.state_scope, name)

    def state_left_behind(self) -> dict[str, Namespace]:
        """What is stored under a named project's path, and was never written under its name."""
        if not self.project_name:
            return {}
        shared = {name for name, namespace in self.namespaces().items() if namespace.version()}
        own = Namespace.all(self.store, self.project)
        return {each.name: each for each in own if each.name not in shared and each.version()}

    def is_queued(self, record: RunRecord) -> bool:
        """Whether workers take the run when it has no owner."""
        return self.store.in_queue(record.number)

    def is_paused(self, name: str) -> bool:
        """Whether `pause` holds this live run, or a part of it."""
        record = self.find(name)
        if record.status not in ("running", QUEUED):
            return record.status == "paused"
        latest = {row.step: row for row in self.rows(record, kinds=[Paused.kind])}
        return any(row.read(Paused).paused and not row.source for row in latest.values())

    def questions(self, record: RunRecord) -> list[Question]:
        return open_questions(self.store, record)
