"""What a run is doing, while it does it: a live tree on a terminal, and plain lines in a pipe.

This runs inside the host, between any two steps. So `observe` only queues a row, and a timer does the rest.
"""

import asyncio
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING, TextIO

from onyx_vm.model.answers import answer_command
from onyx_vm.model.protocol import Ask, Checkpoint, Print, Result
from onyx_vm.model.records import Opened, Row, Waiting, WaitReason
from onyx_vm.trace.batches import Batches
from onyx_vm.trace.outline import Line, heading, show, table
from onyx_vm.trace.questions import question_id
from onyx_vm.trace.tree import Node, Tree
from onyx_vm.trace.words import brief, counted, duration, spent

if TYPE_CHECKING:
    from onyx_vm.trace.screen import Screen

BUSY_SECONDS, IDLE_SECONDS = 0.1, 1.0
MOST_STEPS, MOST_BATCHES = 30, 5
BATCH_SECONDS = 15
"""Between a batch's lines in a pipe."""
_ENDINGS = frozenset(("result", "program_end", "repl_end", "repl_lost", "checkpoint"))
_REPORTED_STEPS = ("agent", "program", "sh", "worktree")
_HIDDEN_KINDS = frozenset(("state_read", "state_update", "state_write", "state", "timer"))
_NOT_RECALLED = _HIDDEN_KINDS | {Checkpoint.kind}


class Progress:
    def __init__(self, stream: TextIO | None = None) -> None:
        self.tree = Tree()
        self.printed_questions: set[str] = set()
        """The ids of those printed whole, with the command that answers them."""
        self._stream = stream or sys.stderr
        self._is_terminal = self._stream.isatty()
        self._screen: Screen | None = None
        self._rows: list[Row] = []
        self._pending_lines: list[Line] = []
        self._printed = ""
        """A line that the program has begun to print."""
        self._finished: deque[Node] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._hidden = self._closed = False
        self._batches = Batches()
        self._told: dict[int, tuple[float, int]] = {}
        """For each batch in a pipe: the time of its last line, and how many had ended then."""

    def observe(self, row: Row) -> None:
        if row.kind not in _HIDDEN_KINDS and not self._closed:
            if not self._rows:
                self._draw_in(BUSY_SECONDS)
            self._rows.append(row)

    def recall(self, rows: Iterable[Row]) -> None:
        """Take in the earlier rows of a resumed run, without printing them."""
        tree = self.tree
        for row in rows:
            # Most results of a long run are those of steps that are not shown.
            if row.kind == Result.kind:
                if row.step in tree.open or row.step in tree.queued:
                    self._add(row)
            elif row.kind not in _NOT_RECALLED:
                self._add(row)

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Hide the live tree, so that a question can be asked on the terminal."""
        self._draw()
        self._hidden = True
        self._erase()
        try:
            yield
        finally:
            self._hidden = False
            self._draw_in(0)

    def close(self, *, leave_tree: bool = True) -> None:
        if self._closed:
            return
        self._closed, self._hidden = True, False
        if self._timer:
            self._timer.cancel()
        self._catch_up()
        if not (self._screen and self._screen.can_redraw):
            self._tell_batches(every=0)
        self._erase()
        lines = [*self._pending_lines, [(self._printed, "")]] if self._printed else self._pending_lines
        with suppress(OSError):
            if leave_tree and self._is_terminal and self.tree.outcome and len(self.tree.nodes) > 1:
                lines += self._frame(self._open_screen())[1:]
            show(lines, self._stream)

    def _draw_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._closed:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._draw)

    def _draw(self) -> None:
        self._catch_up()
        if self._hidden or not self.tree.run:
            return
        said, self._pending_lines = self._pending_lines, []
        # A terminal or a pipe that has closed must not stop the run.
        with suppress(OSError):
            if self._is_terminal and (screen := self._open_screen()).can_redraw:
                screen.draw(said, self._frame(screen))
                self._draw_in(IDLE_SECONDS)
            elif said:
                show(said, self._stream)

    def _open_screen(self) -> "Screen":
        if self._screen is None:
            from onyx_vm.trace.screen import Screen

            self._screen = Screen(self._stream)
        return self._screen

    def _erase(self) -> None:
        if self._screen:
            with suppress(OSError):
                self._screen.erase()

    def _catch_up(self) -> None:
        rows, self._rows = self._rows, []
        has_tree = self._is_terminal and self._open_screen().can_redraw
        for row in rows:
            is_first = not self.tree.run
            node = self._add(row)
            if row.kind == Print.kind:
                *whole, self._printed = (self._printed + row.read(Print).text).split("\n")
                self._pending_lines += [[(text, "")] for text in whole]
            elif row.kind == Checkpoint.kind and node:
                self._pending_lines.append([("checkpoint: ", "magenta"), (_checkpoint(row, node), "")])
            elif has_tree:
                continue
            elif row.kind == Opened.kind:
                how = "resumed" if row.read(Opened).resumed else "started" if is_first else "restarted"
                # Before anything that the program's top level printed.
                self._pending_lines.insert(
                    0 if is_first else len(self._pending_lines), [(f"Run {self.tree.run} {how}.", "")]
                )
            elif node and node.parent and self._is_news(row, node) and (news := self._status_text(row, node)):
                self._pending_lines.append([(f"{node.step}: {news}", "")])
        if not has_tree:
            self._tell_batches(BATCH_SECONDS)

    def _is_news(self, row: Row, node: Node) -> bool:
        """Of a folded batch, only the first few troubles are."""
        batch = self._batches.of(node)
        if not (batch and (batch.is_folded or batch.is_inner)):
            return True
        if row.kind == Waiting.kind:
            reason = row.read(Waiting).reason
            return reason is not WaitReason.SLOT and batch.may_tell(reason)
        return node.status == "failed" and not batch.is_inner and batch.may_tell(node.status)

    def _tell_batches(self, every: float) -> None:
        now = time.time()
        for batch in self._batches.shown():
            last, ended = self._told.get(id(batch), (0, -1))
            is_over = batch.ended == batch.begun and not batch.is_growing
            if batch.ended != ended and (is_over or now >= last + every):
                self._told[id(batch)] = (now, batch.ended)
                self._pending_lines.append(batch.line(now, bar=False))

    def _add(self, row: Row) -> Node | None:
        node = self.tree.add(row)
        if row.kind == Opened.kind:
            self._batches.restart_clock(row.time)
        elif node and node.parent and node.kind in _REPORTED_STEPS and not node.is_bookkeeping:
            if row.seq == node.seq:
                self._batches.begin(node, self.tree.nodes.get(node.parent))
            elif row.kind in _ENDINGS:
                self._batches.end(node)
        if node and node.is_bookkeeping and node.status == "ok":
            self.tree.forget(node)
            return None
        if node and node.parent and row.kind in _ENDINGS:
            self._finished.append(node)
            if len(self._finished) > MOST_STEPS:
                self.tree.forget(self._finished.popleft())
        return node

    def _status_text(self, row: Row, node: Node) -> str:
        if row.kind == Waiting.kind:
            return self.tree.doing(node)
        if row.kind == "agent_start":
            return f"started on {node.model}"
        if row.kind == "ask":
            return self._question_text(row, node)
        if row.kind not in ("result", "program_end") or node.kind not in _REPORTED_STEPS:
            return ""
        if node.reused:
            return "kept"
        steps = counted(node.steps, "step") if node.steps else ""
        cost = spent(node.cost, node.unconfirmed_cost) if node.calls else ""
        facts = ", ".join(filter(None, (duration(node.seconds(row.time)), steps, cost)))
        if node.status == "failed":
            return f"failed ({facts}): {node.error}"
        return f"{'done' if node.status == 'ok' else node.status} ({facts})"

    def _question_text(self, row: Row, node: Node) -> str:
        with suppress(ValueError, RecursionError):  # A request is recorded before its arguments are checked.
            ask, id = row.read(Ask), question_id(row)
            command = answer_command(self.tree.run, ask.schema, id)
            self.printed_questions.add(id)
            return f"asks: {ask.question}\nAnswer with: {command}"
        return f"asks: {node.title}"

    def _frame(self, screen: "Screen") -> list[Line]:
        """Running steps, then the last to end, then queued ones. A longer run takes no longer to draw."""
        tree, live = self.tree, self.tree.outcome is None
        now = time.time() if live else tree.time
        width, height = screen.measure()
        bars = [batch.line(now, bar=True) for batch in self._batches.shown()[-MOST_BATCHES:]]
        room = max(1, min(MOST_STEPS, height - 5 - len(bars)))
        finished = [node for node in reversed(self._finished) if self._stays_on_screen(node)]
        chosen = {tree.top.step: tree.top} if tree.top else {}
        for node in (*islice(tree.open.values(), room), *finished, *islice(tree.queued.values(), room)):
            new = {each.step: each for each in tree.enclosing(node.step) if each.step not in chosen}
            if len(chosen) + len(new) <= room:
                chosen |= new
        status = "paused" if tree.top and tree.top.step in tree.paused else "running"
        nodes = sorted(chosen.values(), key=lambda node: node.seq)
        lines = [heading(tree, status, now), *table(tree, nodes, now, live=live, width=width), *bars]
        if tree.agents.total() > sum(node.kind == "agent" for node in nodes):
            lines.append([(_agent_counts(tree, live), "dim")])
        return lines

    def _stays_on_screen(self, node: Node) -> bool:
        is_counted = node.status != "failed" and (batch := self._batches.of(node)) and batch.is_folded
        return node.kind != Checkpoint.kind and not is_counted


def _checkpoint(row: Row, node: Node) -> str:
    with suppress(ValueError, RecursionError):
        body = row.read(Checkpoint)
        parts = (body.message or body.name, "" if body.data is None else brief(body.data))
        return " ".join(filter(None, parts))
    return node.title


def _agent_counts(tree: Tree, live: bool) -> str:
    counts = {
        "running" if live else "unfinished": tree.agents["open"] - len(tree.queued),
        "waiting for a slot": len(tree.queued),
        "done": tree.agents["ok"],
        "failed": tree.agents["failed"],
        "cancelled": tree.agents["cancelled"],
    }
    listed = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count)
    return f"{counted(tree.agents.total(), 'agent')}: {listed}"
