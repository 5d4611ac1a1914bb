"""The host's side of state: versions and patches. Only the guest knows the types."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable
from typing import Any, Literal

import msgspec

from onyx_vm.errors import StateError
from onyx_vm.host.context import Context
from onyx_vm.host.namespaces import Key
from onyx_vm.host.scheduler import LATER
from onyx_vm.host.step import Step, StepError
from onyx_vm.model.protocol import MAX_STATE_BYTES, ReadState, StateAt, UpdateState
from onyx_vm.model.records import StateWrite
from onyx_vm.store import StoreError

MOST_VERSIONS = 1000
"""That a subscriber gets in one event."""


class _Operation(msgspec.Struct):
    op: Literal["add", "remove", "replace", "splice"]
    path: str
    value: Any = msgspec.UNSET

    def __post_init__(self) -> None:
        if self.value is msgspec.UNSET and (self.op != "remove" or not self.path):
            raise ValueError("it has no value")
        if self.op == "splice":
            msgspec.convert(self.value, list[tuple[int, int, str]])


_check_patch = msgspec.json.Decoder(list[_Operation]).decode


def read(context: Context, step: Step[ReadState]) -> StateAt | Awaitable[StateAt]:
    run, body = context.run, step.body
    namespace = run.namespaces[body.namespace]
    # A dry run has a store of its own, and must not write to the project's.
    if body.schema is not None and namespace.store is run.store:
        namespace.declare(body.schema, body.initial)
    if body.every:
        return _next_versions(context, step)
    return StateAt(namespace=body.namespace, since=body.since, version=namespace.version())


async def _next_versions(context: Context, step: Step[ReadState]) -> StateAt:
    namespaces, body = context.run.namespaces, step.body
    while (version := namespaces[body.namespace].version()) <= body.since:
        with context.scheduler.blocked(step):
            await namespaces.wait_for_change(body.namespace)
    version = min(version, body.since + MOST_VERSIONS)
    return StateAt(namespace=body.namespace, since=body.since, version=version, every=True)


def update(context: Context, step: Step[UpdateState]) -> object:
    """A write settles the step itself, because it and its result must commit together."""
    run, key, since = context.run, step.body.namespace, step.body.since
    namespace, patch = run.namespaces[key], bytes(step.body.patch)
    try:
        if len(patch) > 4 * MAX_STATE_BYTES:
            raise ValueError("the change is too large")
        if not run.namespaces.has_version(key, since):
            raise ValueError(f"it has no version {since}")
        _check_patch(patch)
    except (ValueError, RecursionError) as error:
        raise StepError(StateError, f"State {namespace.name!r} was not changed: {error}.") from None
    if patch == b"[]":
        # Nothing to store, unless the guest's copy was out of date, as it can be in a retry.
        version = namespace.version()
        return StateAt(namespace=key, since=since, version=version, written=version == since)
    if step.body.appends:
        if not run.namespaces.appending:
            asyncio.get_running_loop().call_soon(_append_all, context)
        run.namespaces.appending.append(step)
        return LATER
    with run.journal.transaction():
        written = namespace.write(since, patch, run.id, step.name, step.source)
        version = since + 1 if written else namespace.version()
        if written:
            run.record(step, StateWrite(namespace.name, key[0], version))
        context.scheduler.settle(step, StateAt(namespace=key, since=since, version=version, written=written))
        # The guest computes during the commit. Nothing that it asks for is heard before that is over.
        if connection := context.guests.connection_of(step.name):
            connection.end_turn()
    if written:
        run.began_work = True
        namespace.tidy(version, patch)
        run.namespaces.note_write(key, version)
    return None


def _append_all(context: Context) -> None:
    """The appends of one frame share a commit."""
    run, namespaces = context.run, context.run.namespaces
    waiting, namespaces.appending = namespaces.appending, []
    if not context.guests.is_open:
        return
    by_namespace: defaultdict[Key, list[Step[UpdateState]]] = defaultdict(list)
    for step in waiting:
        if step.name in context.scheduler.steps:
            by_namespace[step.body.namespace].append(step)
    try:
        with run.journal.transaction():
            # In one order everywhere, or two machines could each wait for a row of the other's.
            batches = [_Appends(context, key, by_namespace[key]) for key in sorted(by_namespace)]
            # The guests compute during the commit, as in `update`.
            for connection in context.guests.connections.values():
                connection.send()
            for batch in batches:
                batch.insert_rest()
        for batch in batches:
            batch.finish()
    except StoreError as error:
        run.journal.fail(error)


class _Appends:
    """Those to one namespace. Once one has its row, no other writer can add a version before the commit."""

    def __init__(self, context: Context, key: Key, steps: list[Step[UpdateState]]) -> None:
        """Settles each step."""
        self._context, self._key, self._namespace = context, key, context.run.namespaces[key]
        self._patches: list[bytes] = []
        self._rest: list[tuple[int, bytes, str, str]] = []
        for step in steps:
            context.scheduler.settle(step, self._append(step))

    def _append(self, step: Step[UpdateState]) -> StateAt:
        """After whatever others have appended. Any other write since the guest looked sends it back."""
        run, key, namespace = self._context.run, self._key, self._namespace
        since, patch = step.body.since, bytes(step.body.patch)
        first, last = run.namespaces.appended.get(key, (since, since))
        if self._patches and first <= since <= last:
            self._rest.append((last, patch, step.name, step.source))
        else:
            self.insert_rest()
            if not first <= since <= last:
                first = last = since
            while not namespace.write(last, patch, run.id, step.name, step.source):
                known, last = last, namespace.version()
                if not namespace.only_appends(known, last):
                    return StateAt(namespace=key, since=since, version=last)
        self._patches.append(patch)
        run.namespaces.appended[key] = first, last + 1
        run.record(step, StateWrite(namespace.name, key[0], last + 1))
        return StateAt(namespace=key, since=last, version=last + 1, written=True)

    def insert_rest(self) -> None:
        if self._rest:
            self._namespace.write_many(self._context.run.id, self._rest)
            self._rest = []

    def finish(self) -> None:
        """After the commit."""
        run = self._context.run
        if self._patches:
            run.began_work, (_, version) = True, run.namespaces.appended[self._key]
            self._namespace.tidy(version, *self._patches)
            run.namespaces.note_write(self._key, version)
