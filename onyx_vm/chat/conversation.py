"""`onyx chat`: shows the main agent's turns, and wakes it when background work has news."""

import asyncio
import functools
import math
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.learned.folders import CHAT, Project
from harness.messages import Assistant, Entry, Summary, ToolCall, ToolResult
from harness.providers.catalog import Models
from harness.skills.library import load_library
from onyx_vm.chat.background import News, Untold
from onyx_vm.chat.changes import ChatChanges
from onyx_vm.chat.diffs import Styled, short_diffs
from onyx_vm.chat.display import Display
from onyx_vm.chat.learning import learning_in
from onyx_vm.chat.main_agent import MAIN, main_agent
from onyx_vm.chat.mentions import mentioned
from onyx_vm.chat.session import Command, Session
from onyx_vm.chat_skills import models_table
from onyx_vm.model.protocol import Failure, Message, Result, RunAgent, RunCell
from onyx_vm.model.records import ENTRY_KINDS, Changed, FileChange, Row, StopReason, Waiting
from onyx_vm.service import Onyx, Started
from onyx_vm.source.loader import program_name, visible_programs
from onyx_vm.trace.words import arguments_of, call_text

QUIET_SECONDS = 0.3
LONGEST_DELAY = 2.0
"""The agent is told the news after QUIET_SECONDS without more, and at the latest after LONGEST_DELAY."""
RECALLED = 6
CALL_LINES, RESULT_LINES, DIFF_LINES = 10, 3, 30
_EDITS = ("write_file", "edit_file")


class Chat(Session):
    name = CHAT

    def __init__(self, onyx: Onyx, display: Display) -> None:
        super().__init__(onyx, display)
        self.options.on_text = self._on_text
        self.options.main_agent = main_agent(self)
        self.options.waits_for_answers = True
        self.commands |= {
            "clear": Command(self._clear, "start a new conversation; the REPL and background work stay"),
            "compact": Command(self._compact, "summarise the conversation so far"),
            "diff": Command(self._diff, "what this chat has changed in the files"),
            "undo": Command(self._undo, "take back the last turn's changes to the files"),
            "redo": Command(self._redo, "take back the last /undo"),
            "model": Command(self.choose_model, "show or change the main agent's model", "[NAME]"),
            "models": Command(lambda text: display.result(models_table(text)), "models and prices", "[TEXT]"),
        }
        self.model: str | None = None
        self.news = Untold()
        self._record = functools.cache(lambda: onyx.find(self.tree.run))
        """A chat works in its own folder, wherever it is continued from."""
        self.changes = ChatChanges(onyx, self._record)
        self.last_reply = ""
        self.last_error: Failure | None = None
        self._turn = ""
        self._compacting = self._has_begun = self._has_conversation = False
        self._has_replied = False
        """The turn is over but for its last rows."""
        self._attaching = False
        """The turn has attachments, and they have not been read yet."""
        self._calls: dict[str, ToolCall] = {}
        """Those of the last reply that have no result yet. Each is shown once those before it have theirs."""
        self._shown_call = ""
        self._changed: list[FileChange] = []
        """By the call that is under way."""
        self._own_cells: set[str] = set()
        self._recent: deque[tuple[str, str]] = deque(maxlen=RECALLED)
        self._waking: asyncio.Task[None] | None = None

    @property
    def activity(self) -> str:
        node = self.tree.nodes.get(self._turn)
        return f"{self.tree.doing(node).partition(' ')[0] or 'working'}… Esc stops it" if node else ""

    async def start(self, **terms: Any) -> Started:
        Models(self.onyx.config, terms["model"]).get()  # A missing key is reported before a run is recorded.
        return await super().start(**terms)

    def while_open(self) -> AbstractAsyncContextManager[None]:
        return learning_in(self)

    def submit(self, text: str) -> None:
        folder = Path(self._record().launch.workspace)
        files, missing = mentioned(text, folder)
        if self.news.count and not self.news.wakes:
            self.order("note", self.news.report())
        self.order("say", text, files)
        if files:
            self.display.note(f"Attached{' for the next turn' if self._turn else ''}: {', '.join(files)}")
        if missing:
            self.display.note(f"Not attached, since there is no such file: {', '.join(missing)}", "yellow")

    def leave(self) -> None:
        if self._has_begun:
            self.run.suspend(StopReason.CLOSED, "The chat was closed. Use `onyx chat --continue`.")
        else:
            self.order("end")  # An empty chat ends, so that --continue does not pick it.

    def choose_model(self, name: str) -> None:
        model = self.run.models.get(name.strip() or self.model)
        if name:
            self.order("model", name.strip())
        self.display.note(f"The main agent uses {model.name}{' from its next turn' if name else ''}.")

    def _compact(self, _: str) -> None:
        if self._has_conversation:
            self.order("compact")
        else:
            self.display.note("There is nothing to summarise yet.")

    async def _clear(self, _: str) -> None:
        await self._between_turns("clear")
        self.order("clear")
        self.display.note("The agent starts afresh. Its REPL, its memory and background work stay.")

    async def _diff(self, _: str) -> None:
        self.display.table([line] for line in await self.changes.diff())

    async def _undo(self, _: str) -> None:
        await self._between_turns("undo")
        for warning in self.changes.warnings():
            self.display.note(*warning)
        undone = await self.changes.undo()
        files = ", ".join(undone.files) or "no file"
        self.order("undo", f"[The user took back one turn's changes, to: {files[:2000]}]")
        self.display.note(f"Took back one turn's changes, to {files}. /redo puts them back.")
        if undone.not_stored:
            left = ", ".join(undone.not_stored)
            self.display.note(f"These are ignored or large, so they stay as they are: {left}", "yellow")

    async def _redo(self, _: str) -> None:
        await self._between_turns("redo")
        files = ", ".join((await self.changes.redo()).files) or "no file"
        self.order("redo", f"[The user put back the changes to: {files[:2000]}]")
        self.display.note(f"Put back the changes to {files}.")

    async def _between_turns(self, command: str) -> None:
        await self.until(lambda: self.run.is_caught_up and not (self._turn and self._has_replied))
        if self._turn:
            raise HarnessError(f"/{command} works between turns. Wait for this one, or stop it with Esc.")

    def command_names(self) -> Iterable[str]:
        return [*super().command_names(), *self._skills()]

    async def other_command(self, name: str, inputs: str) -> None:
        if program_name(name) not in visible_programs(self.onyx.workspace) and name in self._skills():
            self.submit(f"Load the skill {name}, and follow it. {inputs}".strip())
        else:
            await super().other_command(name, inputs)

    def _skills(self) -> Iterable[str]:
        return load_library(Project.at(self.onyx.workspace), CHAT).skills

    # The journal

    def take(self, row: Row, news: News | None) -> None:
        kind, step = row.kind, row.step
        if news and not news.awaited:
            self.news.add(news)
            self._wake_soon()
        elif kind == Changed.kind:
            if self._turn and (step == self._turn or self.background.is_awaited(step)):
                self._follow_change(step, row.read(Changed))
        elif step == self._turn:
            self._follow_turn(row)
        elif kind == RunAgent.kind and step.partition("#")[0] == MAIN:
            turn = row.read(RunAgent)
            self._turn, self.last_error = step, None
            self._compacting, self._attaching = turn.compact, bool(turn.images)
            self._has_conversation, self._has_replied = True, False
        elif kind == Message.kind and step == self.name:
            self._follow_order(row.read(Message))
        elif kind == RunCell.kind and step.count("/") == 1 and step in self.background.cells:
            self._own_cells.add(step)
        elif kind == Result.kind and step in self._own_cells:
            self._own_cells.remove(step)
            self.show_cell(row)

    def _follow_change(self, step: str, changed: Changed) -> None:
        if changed.files and not changed.root:
            self.changes.add(self._turn, step)
        if self.is_live:
            self._changed += changed.files

    def _follow_order(self, message: Message) -> None:
        self._has_begun = self._has_begun or message.order not in ("model", "clear", "end")
        match message.order:
            case "news" | "note":
                self.news = Untold()
            case "clear":
                self._recent.clear()
                self._has_conversation = False
            case "undo":
                self.changes.was_undone()
            case "redo":
                self.changes.was_redone()
            case "model":
                self.model = message.text
            case "say":
                self._recent.append(("user", message.text))
            case None if self.is_live:
                self.display.note(f"> {message.text}", "bold")

    def _follow_turn(self, row: Row) -> None:
        if row.kind in ENTRY_KINDS:
            self._show_entry(row.entry())
        elif row.kind == Waiting.kind and self.is_live:
            self.display.end_stream()
            self.display.note(self.tree.doing(self.tree.nodes[row.step]), "yellow", one_line=True)
        elif row.kind == Result.kind:
            result = row.read(Result)
            self._turn, self.last_error = "", result.error
            self._calls, self._changed = {}, []
            if self.is_live:
                self._show_ending(result)

    def _show_entry(self, entry: Entry) -> None:
        self._attaching = False
        self._has_replied = isinstance(entry, Assistant) and not entry.calls
        if isinstance(entry, Assistant) and entry.text and not entry.calls:
            self.last_reply = entry.text if self.is_live else ""
            self._recent.append(("agent", entry.text))
        if isinstance(entry, Assistant):
            self._calls, self._shown_call = {call.id: call for call in entry.calls}, ""
        call = self._calls.pop(entry.call_id, None) if isinstance(entry, ToolResult) else None
        if not self.is_live:
            return
        if isinstance(entry, Assistant) and entry.text:
            self.display.reply(entry.text, final=not entry.calls)
        elif isinstance(entry, ToolResult):
            self._show_call(call)
            self._show_result(entry)
        elif isinstance(entry, Summary):
            self.display.note("The earlier part of the conversation was summarised.")
        self._show_call(next(iter(self._calls.values()), None))

    def _show_call(self, call: ToolCall | None) -> None:
        if call and call.id != self._shown_call:
            self._shown_call = call.id
            self._show_lines("● ", [(line, "cyan") for line in _call_lines(call)], CALL_LINES)

    def _show_result(self, result: ToolResult) -> None:
        changed, self._changed = self._changed, []
        if result.is_error or not (changed and result.name in _EDITS):
            style = "red" if result.is_error else "dim"
            self._show_lines("  ", [(line, style) for line in result.text.strip().splitlines()], RESULT_LINES)
        for lines in short_diffs(self.changes.objects, changed) if changed else ():
            self._show_lines("  ", lines, DIFF_LINES)

    def _show_lines(self, mark: str, lines: list[Styled], limit: int) -> None:
        if len(lines) > limit + 1:
            lines = [*lines[:limit], (f"… {len(lines) - limit:,} more lines", "dim")]
        for at, (line, style) in enumerate(lines):
            self.display.note(f"{'  ' if at else mark}{line}", style, one_line=True)

    def _show_ending(self, result: Result) -> None:
        self.display.end_stream()
        error = result.error
        if error and error.type == "Cancelled":
            self.display.note("Stopped.", "yellow")
        elif error and self._attaching:
            self.display.note(f"The message was not sent. {error.message}", "red")
        elif error:
            self.display.note(f"{error.type}: {error.message}", "red")
            if error.type == "BudgetExceeded":
                command = f"onyx chat --continue {self.tree.run} --budget {math.ceil(self.tree.spent) + 10}"
                self.display.note(f"To go on, leave, and run: {command}")
        elif self._compacting and not result.value:
            self.display.note("Nothing was summarised.")

    def _on_text(self, step: str, text: str) -> None:
        if step == self._turn:
            self.display.stream(text)

    def recalled(self) -> None:
        super().recalled()
        for speaker, text in self._recent if self.options.approve else ():
            if speaker == "user":
                self.display.note(f"> {text}", "bold", one_line=True)
            else:
                self.display.reply(text, final=True)
        self._wake_soon()

    # Waking

    def _wake_soon(self) -> None:
        if self.news.wakes and self.is_live and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(self._wake())

    async def _wake(self) -> None:
        for _ in range(round(LONGEST_DELAY / QUIET_SECONDS)):
            known = self.news.count
            await asyncio.sleep(QUIET_SECONDS)
            if self.news.count == known:
                break
        # Not as steering, or a steady stream of news would never let a turn end.
        await self.until(lambda: self.started and self.is_idle)
        self.order("news", self.news.report())


def _call_lines(call: ToolCall) -> list[str]:
    match call.name, arguments_of(call):
        case "script", {"code": str(code)} if "\n" in code.strip():
            return [call.name, *code.strip("\n").splitlines()]
        case "write_file" | "edit_file", {"path": str(path)}:
            return [f"{call.name} {path}"]
    return [call_text(call)]
