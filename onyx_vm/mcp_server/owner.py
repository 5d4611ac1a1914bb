"""The runs and files that a caller may reach, and the runs that the server owns."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec

from harness.config import onyx_home
from harness.confinement.policy import Permissions
from harness.confinement.rules import Access
from harness.confinement.workspace import Workspace
from harness.errors import HarnessError
from harness.providers.catalog import Models
from harness.providers.downloads import check_download
from onyx_vm.check import gather
from onyx_vm.mcp_server.ceiling import Ceiling
from onyx_vm.model.records import Launch, Limit, Signal
from onyx_vm.model.runs import LIVE, RunRecord
from onyx_vm.service import Onyx, Started, Surroundings
from onyx_vm.service.retrying import RetryUnanswered, describe
from onyx_vm.source.loader import SHIPPED, Sources

MAX_RUNS = 32

Begin = Callable[[Surroundings, Limit], Awaitable[Started]]

_HOW_TO_ANSWER = (
    "Nothing ran. Call retry again with keep=true to leave all that as it is, or with redo_stale=true to run "
    "those steps again. To run only some, name them in redo, and add keep=true. A step that had the network "
    "or a credential runs again only if redo names it."
)


class Owner:
    def __init__(self, onyx: Onyx, budget: Limit, permissions: Permissions, model: str | None) -> None:
        self.onyx = onyx
        self.permissions = onyx.permitted(permissions)
        self.workspace = Workspace(onyx.workspace, self.permissions)
        self.ceiling = Ceiling(onyx, budget)
        self.owned: dict[str, asyncio.Task[None]] = {}
        self._model = model
        self._beginning: set[asyncio.Task[str]] = set()

    def out_of_reach(self, record: RunRecord) -> str | None:
        """Why the caller may not use this run, which would give it the run's permissions and data."""
        if record.launch.workspace != str(self.onyx.workspace):
            return f"Run {record.id} belongs to another workspace."
        place = record.launch.place
        if (place and place.remote) or self.onyx.is_queued(record):
            return f"Run {record.id} belongs to the workers."
        if flags := self.permissions.lacks(record.launch.permissions).flags():
            return f"Run {record.id} has permissions that this server was not given: {' '.join(flags)}."
        return None

    def find(self, name: str) -> RunRecord:
        record = self.onyx.find(name)
        if why := self.out_of_reach(record):
            raise HarnessError(f"{why} The user can reach it with the `onyx` command.")
        return record

    def sources(self, targets: Sequence[str]) -> Sources:
        """Source ends up in errors and traces, so all of it must be the caller's to read."""
        self._require_readable(path for target in targets if (path := self.onyx.workspace / target).is_dir())
        sources = gather(targets, self.onyx.workspace)
        self._require_readable(sources.modules)
        return sources

    def may_read(self, path: Path) -> bool:
        users, real = onyx_home() / "programs", path.resolve()
        if any(real.is_relative_to(each.resolve()) for each in (SHIPPED, users, *users.glob("*"))):
            return True
        return self.workspace.rules().access(str(real)) >= Access.READ

    def _require_readable(self, paths: Iterable[Path]) -> None:
        if not all(map(self.may_read, paths)):
            raise HarnessError(
                "That program, or a file that it imports, is outside what this server may read. "
                "The user can allow it with `onyx mcp --allow-read PATH`."
            )

    def launch(self, program: str, input: dict[str, Any] | None = None, model: str | None = None) -> Launch:
        for name in model.split(",") if model else ():
            check_download(name, Models(self.onyx.config, self._model), self.onyx.config, self.permissions)
        launch = self.onyx.launch(program, input, model=model or self._model)
        self.sources([launch.path])
        # As they were resolved at the start: a link put there since must not widen them.
        return msgspec.structs.replace(launch, permissions=self.permissions)

    async def start(self, launch: Launch, budget: Decimal | None) -> str:
        id = self.onyx.new_id()

        async def begin(options: Surroundings, limit: Limit) -> Started:
            return await self.onyx.start(msgspec.structs.replace(launch, budget=limit), options, id)

        return await self._own(id, begin, budget)

    async def retry(
        self, record: RunRecord, redo: Sequence[str], budget: Decimal | None, *, keep: bool, redo_stale: bool
    ) -> str:
        launch = self.onyx.retry_launch(record.id, redo=redo, keep=keep, redo_stale=redo_stale)
        self.find(launch.replaces or record.id)  # The newest retry may have had wider permissions.
        self.sources([launch.path])
        try:
            return await self.start(msgspec.structs.replace(launch, permissions=self.permissions), budget)
        except RetryUnanswered as unanswered:
            raise HarnessError(f"{describe(unanswered.question)}\n{_HOW_TO_ANSWER}") from None

    async def resume(self, record: RunRecord, budget: Decimal | None) -> str:
        if record.launch.budget.daily and self.ceiling.limit.dollars is not None:
            raise HarnessError(
                f"Run {record.id} has a budget of {record.launch.budget} with no end, which this server's "
                f"ceiling cannot hold. The user can carry it on with `onyx resume {record.id}`."
            )
        return await self._resume(record, budget)

    async def cancel(self, record: RunRecord) -> None:
        """A stopped run is resumed for its `finally` blocks, which spend under the ceiling too."""
        if not await self.onyx.signal(record, Signal("cancel")):
            await self._resume(self.find(record.id), None)

    async def _resume(self, record: RunRecord, budget: Decimal | None) -> str:
        record.refuse_if_ended()
        if record.status in LIVE:
            raise HarnessError(f"Run {record.id} is already running.")

        async def begin(options: Surroundings, limit: Limit) -> Started:
            return await self.onyx.resume(record.id, options, budget=limit)

        return await self._own(record.id, begin, budget, record)

    async def _own(
        self, id: str, begin: Begin, budget: Decimal | None, stopped: RunRecord | None = None
    ) -> str:
        if len(self.ceiling.shares) >= MAX_RUNS:
            raise HarnessError(f"{MAX_RUNS} runs are at work, which is the limit. Wait, or cancel one.")
        before = stopped.cost if stopped else Decimal(0)
        share = self.ceiling.take(id, budget, before, stopped.launch.budget if stopped else None)

        async def run_to_end(started: Started) -> None:
            try:
                await started.outcome()
            finally:
                self.ceiling.give_back(share, started.spent)
                del self.owned[id]

        async def take_on() -> str:
            try:
                started = await begin(
                    Surroundings(remembers_approvals=False, waits_for_answers=True), share.limit
                )
            except BaseException:
                self.ceiling.give_back(share, before)
                raise
            self.owned[id] = asyncio.create_task(run_to_end(started))
            return id

        # Shielded, or a caller that gives up halfway could leave work that no share covers.
        self._beginning.add(task := asyncio.create_task(take_on()))
        task.add_done_callback(self._beginning.discard)
        return await asyncio.shield(task)

    async def aclose(self) -> None:
        """Stop each run where it is, for a later resume."""
        await asyncio.gather(*self._beginning, return_exceptions=True)
        self.onyx.interrupt_all()
        await asyncio.gather(*self.owned.values(), return_exceptions=True)
        self.workspace.close()
