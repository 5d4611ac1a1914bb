"""Named, typed values that outlive a run.

The guest holds a replica of each namespace. A write is a patch against the replica's version; if
another writer came first, the host sends what was missed and the change is worked out again.
"""

import inspect
import re
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, Self, TypeVar, cast

import msgspec
from msgspec import Raw
from pydantic import ValidationError
from pydantic_core import core_schema

from onyx_vm.api.replica import Replica
from onyx_vm.api.state_lists import ListPlace, list_place
from onyx_vm.api.state_owners import OWNERS
from onyx_vm.api.unknown_fields import UnknownFields
from onyx_vm.api.values import faults, shape_of
from onyx_vm.errors import InvalidProgram, StateError
from onyx_vm.model import patches
from onyx_vm.model.protocol import MAX_STATE_BYTES, ReadState, StateAt, StateScope, UpdateState, encode
from onyx_vm.runtime.failures import blame
from onyx_vm.runtime.loop import BRANCH, LOOP
from onyx_vm.runtime.requests import at_step, effect, new_step, request

T = TypeVar("T")
Edit = Callable[[T, bytes], Any]
EditData = Callable[[Any], Any]

_NAME = re.compile(r"[^\s\x00-\x1f]{1,200}")


def _with_own_patch(answer: StateAt, patch: bytes) -> StateAt:
    """The host does not send back what the guest has just written."""
    if answer.written and bytes(answer.value) == b"null":
        answer.value = b"[[%d,%s]]" % (answer.version, patch)
    return answer


def _members(value: object) -> list[object]:
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())


def _holds(value: object, part: object) -> bool:
    return any(member is part or _holds(member, part) for member in _members(value))


_replicas: dict[tuple[StateScope, str], Replica] = {}


class State(Generic[T]):
    """A named, typed value that is stored. Make one with `state()`."""

    def __init__(self, name: str, model: type[T], initial: T | None, scope: StateScope) -> None:
        if not _NAME.fullmatch(name):
            raise InvalidProgram(f"{name!r} cannot name a state. Use up to 200 characters, without spaces.")
        if scope not in ("project", "run"):
            raise InvalidProgram(f'scope must be "project" or "run", not {scope!r}.')
        if scope == "run":
            name = OWNERS.name_for(name, LOOP.caller().rpartition(":")[0], model)
        self.name = name
        self.shape = shape_of(model)
        self._key = (scope, name)
        self._declared = False
        self._replica = _replicas.setdefault(self._key, Replica())
        try:
            self._initial = self.shape.dump_to_keep(model() if initial is None else self.shape.check(initial))
        except (TypeError, ValueError) as error:
            why = faults(error) if isinstance(error, ValidationError) else str(error)
            raise InvalidProgram(
                f"State {name!r} has no valid first value ({why}). Give fields defaults, or pass initial=."
            ) from None

    @effect
    async def get(self) -> T:
        """Return a copy of the current value. Changing the copy changes nothing: use `update`."""
        await self._refresh(self._replica)
        return self._value(self._replica)

    @effect
    async def set(self, value: T) -> None:
        """Replace the value. This works even where the stored data no longer fits the model."""
        await self.change(lambda *_: value, overwrite=True)

    @effect
    async def update(self, function: Callable[[T], object]) -> T:
        """Change the value atomically, and return what was stored.

        `function` is a plain function that edits its argument or returns a new value. It is called again if
        another writer came first.
        """

        def edit(value: T, before: bytes) -> T:
            members = _members(value)
            returned = function(value)
            if returned is None or returned is value:
                return value
            if inspect.isawaitable(returned):
                raise InvalidProgram("update() takes a plain function. Await what you need before it.")
            # `lambda b: b.items.pop()` edits its argument, and what it returns is no new value.
            if any(returned is member for member in (*members, *_members(value))):
                return value
            after = self.shape.dump(value)
            if not isinstance(returned, type(value)):
                return cast(T, returned) if after == before else value
            # A deeper part can have the type of the whole: a dict in a dict, a node of a tree.
            text = self.shape.dump(returned)
            was_taken_out = before not in (after, text) and text in before
            if was_taken_out or (text != after and text in after and _holds(value, returned)):
                return value
            return returned

        return await self.change(edit)

    @effect
    async def append(self, item: Any, *, to: str | None = None) -> None:
        """Add to the end of a list: the value itself, its one list, or the field `to`, such as "a.b"."""
        place, replica = list_place(self.shape, to), self._replica

        def edit(value: T, _: bytes) -> Any:
            return place.add(value, item)

        while True:
            async with replica.writing:
                if (
                    replica.is_behind
                    or not self._declared
                    or (replica.data is None and replica.confirmed_in != LOOP.activation)
                ):
                    replica.is_behind = False
                    await self._refresh(replica)
                if not (patch := self._plan_append(replica, place, item)):
                    while replica.appending or replica.is_behind:  # The whole must hold those on their way.
                        replica.is_behind = False
                        await self._refresh(replica)
                    await self._write(replica, edit)
                    return
            # Outside the lock, so that many appends travel together.
            step, since = new_step(self.name), replica.version
            replica.appending += len(patch)
            replica.writers_after |= BRANCH.get().after
            try:
                body = UpdateState(self._key, since, Raw(patch), appends=True)
                answer = cast(StateAt, await request(step, body, changes=True))
            finally:
                replica.appending -= len(patch)
            if answer.since < since and not answer.written:
                (earlier := Replica()).catch_up(step, answer)  # As in `_write`.
                await self._write(earlier, edit)
                return
            if answer.since > replica.version:
                replica.is_behind = True
            else:
                replica.catch_up(step, _with_own_patch(answer, patch))
            if answer.written:
                return

    def _plan_append(self, replica: Replica, place: ListPlace, item: Any) -> bytes | None:
        """None if it takes the whole value to tell whether the item may be added."""
        if not (items := place.items) or not place.is_in(replica.data):
            return None
        if self.shape not in replica.fits:
            self._value(replica)
            replica.fits.add(self.shape)
        try:
            added = items.dump_to_keep(items.parse(items.dump_to_keep([item])))[1:-1]
        except ValueError:
            return None  # The whole value's error names the field.
        patch = encode([{"op": "add", "path": f"{place.pointer}/-", "value": Raw(added)}])
        return patch if replica.has_room_for(len(added) + 1) else None

    async def changes(self) -> AsyncIterator[T]:
        """Yield each value written from now on, by any agent, run or process, in order."""
        values = self._values(LOOP.caller())
        await anext(values)
        async for value in values:
            yield value

    @effect
    async def wait_until(self, predicate: Callable[[T], object]) -> T:
        """Return the current value, or the first later one, that satisfies `predicate`."""
        values = self._values(BRANCH.get().source)
        while not predicate(value := await anext(values)):
            pass
        return value

    @property
    def readonly(self) -> "Grant[T]":
        """Grant it to an agent that may read it and not write it."""
        return Grant(self, writable=False)

    def until(self, predicate: Callable[[T], object], why: str) -> "Grant[T]":
        """Grant it to an agent that may not finish until `predicate` holds. `why` is what it is told."""
        return Grant(self).until(predicate, why)

    async def change(self, edit: Edit[T], overwrite: bool = False, edit_data: EditData | None = None) -> T:
        # Not for programs, so it has no docstring, which would put it in the API reference.
        # Stores what `edit` makes of the current value and its JSON. With `overwrite` it reads neither.
        # An `edit` that builds a new value may come with `edit_data`, which makes the same change to the
        # decoded JSON in place, and so tells which item became which.
        replica = self._replica
        async with replica.writing:
            if replica.confirmed_in != LOOP.activation or not self._declared:
                await self._refresh(replica)
            return await self._write(replica, edit, overwrite, edit_data)

    async def _write(
        self, replica: Replica, edit: Edit[T], overwrite: bool = False, edit_data: EditData | None = None
    ) -> T:
        while True:
            value, patch = self._plan(replica, edit, overwrite, edit_data)
            self._replica.writers_after |= BRANCH.get().after
            step, since = new_step(self.name), replica.version
            answer = cast(
                StateAt, await request(step, UpdateState(self._key, since, Raw(patch)), changes=True)
            )
            if answer.since < since:
                # A retry asks for this change to be applied to the version that the previous run changed.
                replica = Replica()
            replica.catch_up(step, _with_own_patch(answer, patch))
            if answer.written:
                return value

    def _plan(
        self, replica: Replica, edit: Edit[T], overwrite: bool, edit_data: EditData | None
    ) -> tuple[T, bytes]:
        stored = encode(replica.data)
        try:
            current = self._value(replica, stored)
            before = self.shape.dump(current)
        except StateError:
            if not overwrite:
                raise
            current, before = cast(T, None), stored
        unknown, followed = None, current
        if before != stored and replica.data is not None:
            followed = msgspec.json.decode(before) if edit_data else current
            unknown = UnknownFields(followed, msgspec.json.decode(before), replica.data)
        edited = edit(current, before)
        try:
            value: T = self.shape.parse(self.shape.dump_to_keep(edited))
            after = self.shape.dump_to_keep(value)
        except ValueError as error:
            why = faults(error) if isinstance(error, ValidationError) else error
            raise StateError(f"State {self.name!r} was not changed: {why}.") from None
        if len(after) > MAX_STATE_BYTES:
            raise StateError(
                f"State {self.name!r} was not changed: {len(after):,} bytes is over the limit of "
                f"{MAX_STATE_BYTES:,}. Keep large data in files."
            )
        if after == b"null" and self._initial != b"null":
            raise StateError(f"State {self.name!r} cannot be None as a whole. Put the value in a field.")
        data = msgspec.json.decode(after)
        if unknown:
            data = unknown.added_to(edit_data(followed) if edit_data else edited, data)
        return value, encode(patches.diff(replica.data, data))

    def _value(self, replica: Replica, stored: bytes | None = None) -> T:
        try:
            value: T = self.shape.parse(
                self._initial if replica.data is None else stored or encode(replica.data)
            )
        except ValidationError as error:
            message = (
                f"The stored state {self.name!r} does not fit {self.shape.name}: {faults(error)}. Nothing "
                "was changed. Give new fields defaults, convert old data in a validator, "
                "or use `onyx state set`."
            )
            raise at_step(StateError(message), replica.step) from None
        return value

    async def _read(self, replica: Replica, every: bool = False) -> tuple[str, StateAt]:
        body = ReadState(self._key, replica.version, every)
        if not self._declared:
            body.schema, body.initial = self.shape.schema, msgspec.json.decode(self._initial)
            self._declared = True
        step = new_step(self.name)
        return step, cast(StateAt, await request(step, body))

    async def _refresh(self, replica: Replica) -> None:
        replica.catch_up(*await self._read(replica))

    async def _values(self, source: str) -> AsyncIterator[T]:
        # A replica of its own, because the shared one skips versions.
        replica = Replica()
        try:
            BRANCH.get().source = source
            await self._refresh(replica)
            BRANCH.get().after |= self._replica.writers_after
            yield self._value(replica)
            while True:
                BRANCH.get().source = source
                step, answer = await self._read(replica, every=True)
                if not answer.every:  # A retry leads past the writes that it has taken back.
                    replica.catch_up(step, answer)
                for _ in replica.follow(step, answer):
                    BRANCH.get().after |= self._replica.writers_after
                    yield self._value(replica)
        except StateError as error:
            blame(error, source)
            raise

    def __repr__(self) -> str:
        return f"<state {self.name}: read it with `await ….get()`>"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.is_instance_schema(cls)


@dataclass(frozen=True)
class Grant(Generic[T]):
    """What an agent may do with a state, and what must hold before it finishes."""

    state: State[T]
    writable: bool = True
    conditions: tuple[tuple[Callable[[T], object], str], ...] = ()

    def until(self, predicate: Callable[[T], object], why: str) -> "Grant[T]":
        """Add a condition that must hold before the agent finishes."""
        return replace(self, conditions=(*self.conditions, (predicate, why)))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        return core_schema.is_instance_schema(cls)


def state(name: str, model: type[T], initial: T | None = None, *, scope: StateScope = "project") -> State[T]:
    """Declare a stored value of the project, or with `scope="run"` of this run alone.

    `model` is any type that pydantic can validate. Without `initial`, the first value is `model()`.
    """
    return State(name, model, initial, scope)
