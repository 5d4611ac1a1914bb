"""The run behind `onyx chat`. The terminal gives orders through the inbox, and watches the journal.

A chat of store format 1 is replayed with this text, so the orders that it had must lead to the same requests.
"""

import asyncio
from collections import deque
from contextlib import suppress

from onyx_vm import Handle, OrchestrationError, Repl, compact, inbox, program, repl, spawn

MAX_STEPS = 500
STOPPED = "[The user stopped your last turn.]"


class Conversation:
    def __init__(self, cells: Repl) -> None:
        self.cells = cells
        self.model: str | None = None
        self.notes: list[str] = []
        """What the agent is told with its next prompt."""
        self.jobs: deque[tuple[str, list[str]] | None] = deque()
        """Prompts with their attachments, and None for a compaction."""
        self.worker: asyncio.Task[None] | None = None
        self.turn: Handle[str] | None = None
        self.follows_up = False

    async def say(self, text: str, attachments: list[str]) -> None:
        if self.turn and not attachments:  # Only a prompt can carry them.
            with suppress(OrchestrationError):  # The turn has just ended.
                return await self.turn.notify(text)
        return self.queue((text, attachments))

    def queue(self, job: tuple[str, list[str]] | None) -> None:
        self.jobs.append(job)
        if self.worker is None or self.worker.done():
            # A task for each spell of work, so that a spent budget refuses turns and never ends the chat.
            self.worker = asyncio.create_task(self.work())

    async def work(self) -> None:
        while self.jobs:
            job = self.jobs.popleft()
            with suppress(OrchestrationError):  # The terminal shows it, from the journal.
                if job:
                    await self.take_turn(*job)
                elif self.follows_up:
                    await compact("main", type="chat", model=self.model)

    async def take_turn(self, text: str, attachments: list[str]) -> None:
        async def script(code: str) -> str:
            """Run one cell of Python in your REPL, where the Onyx API is imported and `await` works at the
            top level. Variables and handles last. Returns what it printed, and its last expression."""
            return await self.cells.run(code) or "(no output)"

        notes, self.notes = self.notes, []
        self.turn = await spawn(
            "main",
            prompt="\n\n".join([*notes, text]),
            attachments=attachments,
            type="chat",
            model=self.model,
            tools=["*", script],
            max_steps=MAX_STEPS,
            follow_up=self.follows_up,
        )
        self.follows_up = True
        try:
            await self.turn.result()
        except OrchestrationError:
            if attachments:  # If one could not be read, the agent never got the prompt.
                self.notes[:0] = notes
            raise
        finally:
            self.turn = None

    async def stop(self) -> None:
        self.notes += [job[0] for job in self.jobs if job]
        self.jobs.clear()
        if self.turn:
            self.notes.append(STOPPED)
            await self.turn.cancel()
        elif self.worker:
            self.worker.cancel()

    async def run_for_user(self, code: str) -> None:
        output = await self.cells.run(code)
        self.notes.append(f"[The user ran this in your REPL:\n{code}\nIt gave: {output.strip()}]")


@program
async def chat() -> None:
    """A conversation with the main agent."""
    async with repl() as cells:
        conversation = Conversation(cells)
        async for message in inbox(_whole=True):
            match message.order:
                case "say" | "news" | None:  # None is from `onyx notify`.
                    await conversation.say(message.text, message.attachments)
                case "note" | "undo" | "redo":
                    conversation.notes.append(message.text)
                case "clear":
                    conversation.follows_up, conversation.notes = False, []
                case "cell":
                    await conversation.run_for_user(message.text)
                case "model":
                    conversation.model = message.text
                case "compact":
                    conversation.queue(None)
                case "stop":
                    await conversation.stop()
                case "end":
                    return
