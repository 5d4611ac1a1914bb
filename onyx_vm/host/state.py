"""The host's side of state: versions and patches. Only the guest knows the types."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from msgspec import Raw

from onyx_vm.errors import StateError
from onyx_vm.host.step import Step, StepError
from onyx_vm.protocol import MAX_STATE_BYTES, ReadState, StateAt, StateScope, UpdateState
from onyx_vm.records import StateWrite
from onyx_vm.store.state import Namespace, run_scope

if TYPE_CHECKING:
    from onyx_vm.host.run import Run

Key = tuple[StateScope, str]

MOST_VERSIONS = 1000
"""That a subscriber gets in one event."""
_NOTHING = Raw(b"null")


class States:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._namespaces: dict[Key, Namespace] = {}
        self._changed: dict[Key, asyncio.Event] = {}

    def _namespace(self, key: Key) -> Namespace:
        if key not in self._namespaces:
            run = self._run
            place = (
                (run.project_store, run.project) if key[0] == "project" else (run.store, run_scope(run.id))
            )
            self._namespaces[key] = Namespace.open(*place, key[1])
        return self._namespaces[key]

    def attachment(self, answer: StateAt) -> Raw:
        if answer.error or (answer.written and answer.version == answer.since + 1):
            return _NOTHING  # The guest has the patch that it wrote.
        return Raw(self._namespace(answer.namespace).changes(answer.since, answer.version, answer.every))

    def read(self, step: Step) -> StateAt | Awaitable[StateAt]:
        body: ReadState = step.body
        namespace = self._namespace(body.namespace)
        if body.schema is not None and namespace.store is self._run.store:
            namespace.declare(body.schema, body.initial)
        if body.every:
            return self._next(step, namespace)
        return StateAt(namespace=body.namespace, since=body.since, version=namespace.version())

    async def _next(self, step: Step, namespace: Namespace) -> StateAt:
        body: ReadState = step.body
        while (version := namespace.version()) <= body.since:
            with self._run.waiting_for_others(step):
                await self._changed.setdefault(body.namespace, asyncio.Event()).wait()
        version = min(version, body.since + MOST_VERSIONS)
        return StateAt(namespace=body.namespace, since=body.since, version=version, every=True)

    def update(self, step: Step) -> None:
        """Settles the step itself, because the write and its result must commit together."""
        run, body = self._run, step.body
        assert isinstance(body, UpdateState)
        namespace, patch, version = self._namespace(body.namespace), bytes(body.patch), body.since + 1
        if len(patch) > 4 * MAX_STATE_BYTES or body.since < 0:
            raise StepError(StateError, f"State {namespace.name!r} was not changed: the change is too large.")
        with run.journal.transaction():
            written = namespace.write(body.since, patch, run.id, step.name, step.source)
            if written:
                run.record(step, StateWrite(namespace.name, body.namespace[0], version))
            else:
                version = namespace.version()
            run.settle(
                step, StateAt(namespace=body.namespace, since=body.since, version=version, written=written)
            )
        if written:
            run.began_work = True
            namespace.tidy(version, patch)
            self.wake(body.namespace)

    def wake(self, only: Key | None = None) -> None:
        for key in [only] if only else list(self._changed):
            if changed := self._changed.pop(key, None):
                changed.set()
