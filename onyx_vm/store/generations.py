"""A run's generations: the stretches of its journal between one `restart()` and the next."""

from decimal import Decimal
from itertools import pairwise

from msgspec import Struct

from onyx_vm.model.protocol import Load
from onyx_vm.model.records import Opened, WriteOff
from onyx_vm.store.database import Database
from onyx_vm.store.journal import iter_rows, read_rows


class Generation(Struct, frozen=True):
    """One that has ended in a `restart()`."""

    number: int
    """From 1, among those that are still stored."""
    first_seq: int
    last_seq: int
    start: float
    end: float
    cost: Decimal
    unconfirmed: Decimal
    """The part of `cost` that is only a bound, and has not been written off."""


def generations_before(store: Database, run: int, first_seq: int) -> list[Generation]:
    starts: list[tuple[int, float]] = []
    opened: list[Opened] = []
    for row in iter_rows(store, run, kinds=(Load.kind, Opened.kind), steps=[""]) if first_seq > 1 else ():
        if row.kind == Load.kind:
            if row.seq > first_seq:
                break
            starts.append((row.seq, row.time))
        elif len(opened) < len(starts):  # Any other is a resume's.
            opened.append(row.read(Opened))
    write_offs = read_rows(store, run, 1, kinds=[WriteOff.kind]) if any(o.unconfirmed for o in opened) else []
    written_off = write_offs[-1].seq if write_offs else 0
    generations: list[Generation] = []
    for index, ((first, start), (following, end)) in enumerate(pairwise(starts)):
        before, after = opened[index : index + 2]
        confirmed = (after.spent - after.unconfirmed) - (before.spent - before.unconfirmed)
        carried = before.unconfirmed if written_off < first else 0
        unconfirmed = after.unconfirmed - carried if written_off < following else Decimal(0)
        cost = confirmed + unconfirmed
        generations.append(Generation(index + 1, first, following - 1, start, end, cost, unconfirmed))
    return generations
