"""What waits for the person: programs' questions, and approvals. Only what is typed answers them."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from harness.errors import HarnessError
from onyx_vm.chat.background import Background, Question
from onyx_vm.model.answers import read_answer
from onyx_vm.model.records import Signal

_NUMBERED = re.compile(r"#(\d{1,9})\s+(.*)", re.DOTALL)


@dataclass(frozen=True)
class Targets:
    """What is open at one moment. A line must not answer what came while it was being typed."""

    of_line: object
    of_command: list[str]

    def of(self, line: str) -> object:
        command, _, text = line.strip().partition(" ")
        if command == "/answer":
            return None if _NUMBERED.fullmatch(text) else self.of_command
        return None if command.startswith("/") else self.of_line


class Questions:
    def __init__(self, background: Background, show: Callable[[str], None]) -> None:
        self._background, self._show = background, show
        self.approval: asyncio.Future[str] | None = None
        self._check_reply: Callable[[str], object] = str
        self._one_approval = asyncio.Lock()
        self.needs_number = True
        """Without a terminal, a line may have been written before the question that is now open was asked."""

    @property
    def blocking(self) -> Question | None:
        """The first one that a cell waits for. Of several, a line without a number answers none."""
        questions = self._background.questions.values()
        return next((each for each in questions if self._background.is_awaited(each.step)), None)

    def targets(self) -> Targets:
        return Targets(self.approval or self.blocking, list(self._background.questions))

    def answer(self, text: str, *, to_blocking: bool = False) -> tuple[Question, Signal]:
        questions = list(self._background.questions.values())
        if (numbered := _NUMBERED.fullmatch(text.strip())) and not to_blocking:
            text, questions = numbered[2], [each for each in questions if each.number == int(numbered[1])]
            if not questions:
                raise HarnessError(f"Question #{numbered[1]} is not open.")
        elif self.needs_number and questions:
            listed = "".join(f"\n  /answer #{each.number} TEXT  {each.text}" for each in questions)
            raise HarnessError(f"Not sent. A question is open, and an answer must give its number:{listed}")
        elif to_blocking:
            questions = [each for each in questions if self._background.is_awaited(each.step)]
        if not questions:
            raise HarnessError("There is no open question.")
        if len(questions) > 1:
            listed = "".join(f"\n  #{each.number} {each.text}" for each in questions)
            raise HarnessError(f"Several questions are open. Name one: /answer #NUMBER TEXT{listed}")
        (question,) = questions
        if not text.strip() and not to_blocking:
            raise HarnessError(f"{question.text}\nType the answer after /answer.")
        answer = read_answer(text, question.ask.schema)
        return question, Signal("answer", question.step, answer, question.seq)

    async def approve(self, flags: list[str]) -> bool:
        question = f"? A program needs {' '.join(flags)}. Allow that, and remember it for this project?"
        read = partial(read_answer, schema={"type": "boolean"})
        return bool(read(await self.reply_to(f"{question} [yes/no]", read)))

    async def reply_to(self, question: str, check: Callable[[str], object] = str) -> str:
        """The next line that is typed, and that `check` does not refuse."""
        async with self._one_approval:
            self.approval, self._check_reply = asyncio.get_running_loop().create_future(), check
            self._show(question)
            try:
                return await self.approval
            finally:
                self.approval = None

    def decide(self, reply: str) -> None:
        self._check_reply(reply)
        if self.approval and not self.approval.done():
            self.approval.set_result(reply)
            self.approval = None
