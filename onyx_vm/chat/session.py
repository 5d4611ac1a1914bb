"""What a chat and a REPL share: one run, the orders sent to it, and the commands that begin with a slash."""

import asyncio
import inspect
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from harness.confinement.policy import Permissions
from harness.errors import HarnessError
from onyx_vm.chat.approvals import Approvals
from onyx_vm.chat.background import Background, News
from onyx_vm.chat.display import Display
from onyx_vm.chat.launching import starting_cell
from onyx_vm.chat.questions import Questions
from onyx_vm.guest_process import start_early
from onyx_vm.model.answers import MAX_TEXT
from onyx_vm.model.protocol import Ask, Failure, Message, Order, Print, Result
from onyx_vm.model.records import RESUMABLE, Row
from onyx_vm.model.runs import RunRecord
from onyx_vm.service import Onyx, Started, Surroundings
from onyx_vm.source.loader import did_you_mean, program_name, visible_programs
from onyx_vm.trace import outline
from onyx_vm.trace.tree import Node, Tree
from onyx_vm.trace.words import counted, spent

LISTED_STEPS = 40

COMMAND = re.compile(r"/([\w-]+)(?:\s+(.*))?", re.DOTALL)


@dataclass(frozen=True)
class Command:
    action: Callable[[str], object]
    purpose: str
    takes: str = ""


class Session(ABC):
    name: ClassVar[str]
    """The name of its command, of its program and of its run's top step."""

    def __init__(self, onyx: Onyx, display: Display) -> None:
        self.onyx, self.display = onyx, display
        display.on_closed = self.interrupt
        self.tree = Tree()
        self.background = Background()
        self.questions = Questions(self.background, self._show_question)
        self.options = Surroundings([self._observe], self._recall, drives_session=True)
        self.started: Started | None = None
        self.mistake: Failure | None = None
        """The last command that was refused."""
        self.is_live = True
        """False while it goes through the journal of a session that is continued."""
        self.commands = {
            "answer": Command(self._answer, "answer a program's question", "[#NUMBER] TEXT"),
            "cost": Command(self._cost, "what has been spent, and what is left"),
            "exit": Command(lambda _: self.leave(), "leave (Ctrl-D)"),
            "help": Command(self._help, "this list"),
            "runs": Command(lambda _: display.table(self.steps_at_work()), "the agents and programs at work"),
        }
        self._moved = asyncio.Event()

    @property
    @abstractmethod
    def activity(self) -> str:
        """What it is busy with, or nothing."""

    @property
    def is_idle(self) -> bool:
        """It has done all that it was told to. Orders wait in the inbox until the REPL is open."""
        run = self.run
        is_open = run.is_caught_up and f"{self.name}/repl" not in run.steps
        return is_open and not self.activity and not self.background.cells

    @abstractmethod
    def take(self, row: Row, news: News | None) -> None:
        """Follow one row of the journal."""

    @abstractmethod
    def submit(self, text: str) -> None:
        """What was typed, if it is no command."""

    @abstractmethod
    def leave(self) -> None:
        """The person has asked to go."""

    def while_open(self) -> AbstractAsyncContextManager[None]:
        """Work that goes on beside the session."""
        return nullcontext()

    # The run

    @property
    def run(self) -> Started:
        assert self.started
        return self.started

    async def start(self, **terms: Any) -> Started:
        start_early()  # The guest of the REPL loads while the program's does.
        path = Path(__file__).with_name(f"{self.name}.program.py")
        launch = self.onyx.launch(path, **terms)
        launch.unattended = self.options.approve is None
        launch.asks = self.options.approve_call is not None
        self.started = await self.onyx.start(launch, self.options)
        return self.started

    async def resume(
        self, name: str, budget: str | None, permissions: Permissions, model: str | None
    ) -> Started:
        record = self.find(name)
        if not self._is_one(record):
            raise HarnessError(f"Run {record.id} is no {self.name}.")
        if record.launch.asks:
            self.ask_before_changes()
        start_early()
        self.started = await self.onyx.resume(record.id, self.options, budget=budget, permissions=permissions)
        self._moved.set()
        if model:
            await self.enter(f"/model {model}")
        return self.started

    def find(self, name: str) -> RunRecord:
        return self._latest() if name == "last" else self.onyx.find(name)

    def _latest(self) -> RunRecord:
        for record in self.onyx.runs():
            is_here = record.status in RESUMABLE and record.launch.workspace == str(self.onyx.workspace)
            if is_here and self._is_one(record):
                return record
        raise HarnessError(
            f"There is no {self.name} to continue in this folder. Start one without --continue."
        )

    def _is_one(self, record: RunRecord) -> bool:
        return record.program == self.name and record.is_session

    def order(self, order: Order, text: str = "", attachments: Sequence[str] = ()) -> None:
        if len(text) > MAX_TEXT:
            raise HarnessError(f"That is over the limit of {MAX_TEXT:,} characters. Put it in a file.")
        self.run.send(
            Message(text.encode(errors="replace").decode(), order=order, attachments=[*attachments])
        )

    def stop(self) -> None:
        """End the turn or the cell. Background work goes on."""
        if self.questions.approval:
            self.questions.decide("no")
        elif self.started and self.activity:
            self.order("stop")

    def interrupt(self) -> None:
        """Stop the whole run where it is, for --continue."""
        if self.started:
            self.started.interrupt()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._moved.clear()
            if self.started and not self.run.is_caught_up:
                # A guest may handle an event without a request, and then no journal row wakes this.
                self.run.when_caught_up(self._moved.set)
            await self._moved.wait()

    # The journal

    def _observe(self, row: Row) -> None:
        node = self.tree.add(row)
        news = self.background.take(row, node)
        if node and node.status != "open":
            self.tree.forget(node)
        if news and self.is_live:
            self.display.note(news.text, news.style, one_line=not news.is_urgent)
            if row.kind == Ask.kind:
                self._say_how_to_answer(row.step)
        elif row.kind == Print.kind and self.is_live:
            self.display.result(row.read(Print).text.removesuffix("\n"))
        self.take(row, news)
        self._moved.set()
        self.display.refresh()

    def _recall(self, rows: Iterable[Row]) -> None:
        self.is_live = False
        for row in rows:
            self._observe(row)
        self.is_live = True
        self.recalled()
        for step, question in self.background.questions.items():
            self.display.note(f"? {question.text}", "yellow")
            self._say_how_to_answer(step)

    def recalled(self) -> None:
        self.display.note(f"Continuing {self.name} {self.tree.run}.")

    def show_cell(self, row: Row) -> bool:
        """Show the result of a cell. True if it worked."""
        result = row.read(Result)
        failed = bool(result.error or result.value["error"])
        text = f"{result.error.type}: {result.error.message}" if result.error else result.value["text"]
        if text and self.is_live:
            self.display.result(text.removesuffix("\n"), "red" if failed else "")
        return not failed

    def status(self) -> str:
        tree, questions = self.tree, len(self.background.questions)
        parts = [
            self.activity if self.started else "starting",
            tree.spent and spent(tree.spent, tree.unconfirmed),
            self.background.running and f"{len(self.background.running):,} running",
            questions and f"{counted(questions, 'question')} open",
        ]
        return " · ".join(str(part) for part in parts if part)

    def steps_at_work(self) -> list[outline.Line]:
        tree, running = self.tree, self.background.running
        shown: dict[str, Node] = {}
        for node in (*tree.open.values(), *tree.queued.values()):
            enclosing = list(tree.enclosing(node.step))
            if any(each.step in running for each in enclosing):
                shown.update((each.step, each) for each in reversed(enclosing))
        if not shown:
            return [[("Nothing is running.", "dim")]]
        lines = outline.table(
            tree, shown.values(), self.options.clock.now(), live=True, width=self.display.width - 1
        )
        more = f"… {len(lines) - LISTED_STEPS:,} more: onyx trace {tree.run}"
        return lines if len(lines) <= LISTED_STEPS else [*lines[:LISTED_STEPS], [(more, "dim")]]

    # Questions

    @property
    def wants_answer(self) -> bool:
        """The next line that is typed is an answer."""
        return bool(self.questions.approval or self.questions.blocking)

    def ask_before_changes(self) -> None:
        self.options.approve_call = Approvals(self.questions.reply_to).decide

    def _show_question(self, question: str) -> None:
        self.display.note(question, "yellow")
        self._moved.set()

    def _say_how_to_answer(self, step: str) -> None:
        questions = self.background.questions
        if len(questions) > 1 or self.questions.needs_number:
            self.display.note(f"  /answer #{questions[step].number} TEXT answers it.")
        elif not self.background.is_awaited(step):
            self.display.note("  /answer TEXT answers it.")

    # What is typed

    async def enter(self, text: str) -> None:
        try:
            command = COMMAND.fullmatch(text.strip())
            if command and command[1] in self.commands:
                if inspect.isawaitable(work := self.commands[command[1]].action(command[2] or "")):
                    await work
            elif self.questions.approval:
                self.questions.decide(text)
            elif self.questions.blocking:
                self.run.signal(self.questions.answer(text, to_blocking=True)[1])
            elif command:
                await self.other_command(command[1], command[2] or "")
            elif text.strip():
                self.submit(text)
        except HarnessError as error:
            self.mistake = Failure(type(error).__name__, str(error))
            self.display.note(str(error), "red")

    def command_names(self) -> Iterable[str]:
        return [*self.commands, *visible_programs(self.onyx.workspace)]

    async def other_command(self, name: str, inputs: str) -> None:
        """Start a program in the background."""
        module = program_name(name)
        if module not in visible_programs(self.onyx.workspace):
            near = did_you_mean(name, self.command_names())
            raise HarnessError(f"There is no command or program {name!r}.{near} /help lists the commands.")
        handle = f"{module}_{self.tree.seq}"
        self.order("cell", await starting_cell(self.onyx, module, inputs, handle))
        self.display.note(f"Starting {module}. Its handle is {handle}.")

    def _answer(self, text: str) -> None:
        question, signal = self.questions.answer(text)
        self.run.signal(signal)
        self.display.note(f"Answered: {question.ask.question}", one_line=True)

    def _cost(self, _: str) -> None:
        self.display.result(outline.money(self.tree, self.options.clock.now(), live=True))
        if self.tree.top and self.tree.top.calls:
            self.display.result(outline.usage(self.tree.top))

    def _help(self, _: str) -> None:
        purposes = {f"/{name} {each.takes}": each.purpose for name, each in sorted(self.commands.items())}
        purposes["/PROGRAM name=value …"] = "start a program in the background"
        self.display.result("\n".join(f"{usage:<26}{purpose}" for usage, purpose in purposes.items()))
