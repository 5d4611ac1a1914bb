"""What the program's source says about an earlier step that the new run has not asked for so far."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.work import Work
from onyx_vm.model.protocol import Load


class Fate(Enum):
    DELETED = "deleted"
    LATER = "later"
    UNKNOWN = "unknown"
    """The program may skip it, or may yet come to it."""


@dataclass(frozen=True)
class _Call:
    file: str
    lines: range
    function: str
    text: str


class Edits:
    def __init__(self, previous: PreviousRun, load: Load) -> None:
        self._previous, self._load = previous, load
        self._calls: dict[str, list[_Call]] = {}
        """By run. The new run is ""."""
        self._fates: dict[tuple[str, str, str, str], Fate] = {}

    def fate(self, work: Work, then: str, now: str) -> Fate:
        """`then` and `now` are the old and new source of a step that used to come after `work`."""
        key = work.run, work.request.source, then, now
        if key not in self._fates:
            self._fates[key] = self._fate(*key)
        return self._fates[key]

    def _fate(self, run: str, source: str, then: str, now: str) -> Fate:
        old, new = self._calls_in(run), self._calls_in("")
        if not (own := [call for call in old if _is_at(call, source)]):
            return Fate.UNKNOWN
        texts, functions = {call.text for call in own}, {call.function for call in own}
        if same := [call for call in new if call.text in texts]:
            has_moved = any(_is_below(call, now) for call in same)
            return Fate.LATER if has_moved and not _is_below(own[0], then) else Fate.UNKNOWN
        # Another call of the same function that is new in the source may be this one, edited.
        known = {call.text for call in old}
        added = (call for call in new if call.text not in known and not _is_at(call, now))
        return Fate.UNKNOWN if any(call.function in functions for call in added) else Fate.DELETED

    def _calls_in(self, run: str) -> list[_Call]:
        if run not in self._calls:
            loads = (row.read(Load) for row in self._previous.journals.get(run, ()) if row.kind == Load.kind)
            self._calls[run] = list(_calls_of(next(loads, self._load)))
        return self._calls[run]


def _calls_of(load: Load) -> Iterator[_Call]:
    for module in load.modules:
        for node in ast.walk(ast.parse(module.text)):
            if isinstance(node, ast.Call):
                lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                yield _Call(module.file, lines, ast.unparse(node.func), ast.unparse(node))


def _is_at(call: _Call, source: str) -> bool:
    file, _, line = source.rpartition(":")
    return file == call.file and int(line) in call.lines


def _is_below(call: _Call, source: str) -> bool:
    file, _, line = source.rpartition(":")
    return file == call.file and int(line) < call.lines.start
