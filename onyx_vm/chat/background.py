"""Tells, from the journal, what a session's cells have left at work, and what news comes from it."""

from collections import deque
from dataclasses import dataclass

from onyx_vm.model import protocol
from onyx_vm.model.protocol import Ask, Checkpoint, ProgramEnd, ProgramStart, Result, RunAgent, RunCell
from onyx_vm.model.records import ReplLost, Row
from onyx_vm.trace.tree import Node
from onyx_vm.trace.words import brief

TOLD_CHARS = 2000
TOLD_ITEMS = 30
ATTENTION = "attention"
"""The name of a checkpoint that is meant for the agent. Any other is only progress."""
_DEPTH = 3
"""Of the steps of a session's own REPL: `chat/repl/cells/NAME`."""


@dataclass(frozen=True)
class News:
    text: str
    style: str
    awaited: bool = False
    """A cell is waiting for the work that it comes from, so nobody need be woken."""
    wakes: bool = True

    @property
    def is_urgent(self) -> bool:
        return self.style in ("red", "yellow")


class Untold:
    """The news that the agent has not had yet. Failures and questions count most, and progress least."""

    def __init__(self) -> None:
        self.count = 0
        self.wakes = False
        self._ranks: list[deque[tuple[int, str]]] = [deque(maxlen=TOLD_ITEMS) for _ in range(3)]

    def add(self, news: News) -> None:
        self.count += 1
        self.wakes |= news.wakes
        self._ranks[2 if news.is_urgent else 1 if news.wakes else 0].append((self.count, news.text[:10_000]))

    def report(self) -> str:
        told = sorted([each for rank in self._ranks for each in rank][-TOLD_ITEMS:])
        left_out = f", {self.count - len(told):,} earlier items left out" if self.count > len(told) else ""
        # The user's own words may follow. Each item is one line, so that none can pass for the end.
        items = (" ".join(text.split()) for _, text in told)
        return "\n".join([f"[Background news, not from the user{left_out}]", *items, "[End of the news]"])


@dataclass(frozen=True)
class Question:
    number: int
    step: str
    ask: Ask
    seq: int

    @property
    def text(self) -> str:
        form = "" if self.ask.schema == {"type": "string"} else f" {brief(_form(self.ask), TOLD_CHARS)}"
        return f"{_owner_name(self.step)} asks: {self.ask.question}{form}"


def _short_name(step: str) -> str:
    return step.split("/", _DEPTH)[-1]


def _owner_name(step: str) -> str:
    return _short_name(step).rpartition("/")[0] or "A cell"


def _root(step: str) -> str:
    """The step that a cell itself began, and that this one lies in. Empty for a step outside the REPL."""
    parts = step.split("/", _DEPTH + 1)
    return "/".join(parts[: _DEPTH + 1]) if len(parts) > _DEPTH and parts[2] == "cells" else ""


def _leaves_work_behind(code: str) -> bool:
    # Only a guess, for work that ends before its own cell does. A wrong one wakes the agent needlessly.
    return ("spawn(" in code or "create_task(" in code) and ".result(" not in code


class Background:
    def __init__(self) -> None:
        self.cells: dict[str, str] = {}
        """The code of those that are running."""
        self.running: set[str] = set()
        """The agents and programs that cells began."""
        self.questions: dict[str, Question] = {}
        self._asked = 0
        self._awaited: dict[str, str] = {}
        """For a step that a cell waits for, that cell."""

    def is_awaited(self, step: str) -> bool:
        return _root(step) in self._awaited

    def take(self, row: Row, node: Node | None) -> News | None:
        """`node` is the step that the row began or ended."""
        if root := _root(row.step):
            if node and node.seq == row.seq:
                return self._begun(row, root)
            if row.kind in (Result.kind, ProgramEnd.kind):
                return self._ended(row)
        elif row.kind == RunCell.kind and (code := row.read(RunCell).code) is not None:
            self.cells[row.step] = code
        elif row.kind == Result.kind and self.cells.pop(row.step, None) is not None:
            self._awaited = {root: cell for root, cell in self._awaited.items() if cell != row.step}
        elif row.kind == ReplLost.kind:
            return self._lost()
        return None

    def _begun(self, row: Row, root: str) -> News | None:
        is_work = row.kind in (RunAgent.kind, ProgramStart.kind)
        if row.step == root:
            if is_work:
                self.running.add(root)
            # Two cells run at once when a person starts a program while the agent's cell waits.
            cell = next(reversed(self.cells), None)
            if cell and not (is_work and _leaves_work_behind(self.cells[cell])):
                self._awaited[root] = cell
        try:
            if row.kind == Checkpoint.kind:
                point = row.read(Checkpoint)
                said = [
                    point.name and f"[{point.name}]",
                    point.message,
                    point.data is not None and point.data,
                ]
                text = " ".join(brief(part, TOLD_CHARS) for part in said if part)
                text = f"◆ {_owner_name(row.step)}: {text}"
                return News(text, "magenta", self.is_awaited(root), wakes=point.name == ATTENTION)
            if row.kind == Ask.kind:
                self._asked += 1
                question = self.questions[row.step] = Question(self._asked, row.step, row.read(Ask), row.seq)
                return News(f"? {question.text}", "yellow", self.is_awaited(root))
        except ValueError:
            pass  # A request is recorded before its arguments are checked.
        return None

    def _ended(self, row: Row) -> News | None:
        self.questions.pop(row.step, None)
        if row.step not in self.running:
            return None
        self.running.remove(row.step)
        ending = row.read(protocol.ProgramEnd)
        name, error = _short_name(row.step), ending.error
        if row.step in self._awaited or (error and error.type == "Cancelled"):
            return None
        if error:
            place = f" at {error.file}:{error.line}" if error.file else ""
            return News(f"✗ {name} failed{place}: {error.type}: {brief(error.message, TOLD_CHARS)}", "red")
        value = "" if ending.value is None else f": {brief(ending.value, TOLD_CHARS)}"
        return News(f"✓ {name} ended{value}", "green")

    def _lost(self) -> News | None:
        names = ", ".join(sorted(map(_short_name, self.running - self._awaited.keys())))
        self.running.clear()
        self.questions.clear()
        return (
            News(f"✗ The REPL was ended, and with it: {brief(names, TOLD_CHARS)}", "red") if names else None
        )


def _form(ask: Ask) -> object:
    if ask.schema.get("type") == "boolean":
        return "[yes/no]"
    if ask.schema.keys() == {"type"}:
        return f"[{ask.schema['type']}]"
    return ask.schema.get("enum") or ask.schema
