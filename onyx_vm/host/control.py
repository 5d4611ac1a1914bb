"""Steering a live run: by its own handles, and by the signals that other processes leave in the store."""

import functools
from typing import assert_never

from onyx_vm.errors import OrchestrationError
from onyx_vm.host.context import Context
from onyx_vm.host.step import Step, StepError
from onyx_vm.model.protocol import Ask, Body, Interrupt, Message, Notify, Pause, Result
from onyx_vm.model.records import Signal, Steer
from onyx_vm.model.steps import matching
from onyx_vm.store.signals import close_signal, open_signals

LISTED = 10


class Control:
    def __init__(self, context: Context) -> None:
        self._context, self._run, self._scheduler = context, context.run, context.scheduler
        self.mail: list[Message] = []
        """Every message that the top program was sent. A restart passes on those that it has not read."""
        self.is_cancelling = False

    def notify(self, step: Step[Notify]) -> None:
        self._deliver(step.body.target, step.body.text, step.source)

    def pause(self, step: Step[Pause]) -> None:
        self._scheduler.set_paused(step.body.target, step.body.paused, step.source)

    def send_message(self, program: str, message: Message, source: str = "") -> None:
        self._context.guests.post(program, source, message)
        if program == self._run.program:
            self.mail.append(message)

    def take_signals(self) -> None:
        store, journal = self._run.store, self._run.journal
        for number, signal in open_signals(store, self._run.number):
            journal.also(
                f"signal {number}", functools.partial(close_signal, store, number, self.obey(signal))
            )
        journal.flush()

    def obey(self, signal: Signal) -> str:
        """Carry out a signal. Returns why that was not possible, or an empty string."""
        run, scheduler = self._run, self._scheduler
        if signal.is_from_before(self._context.first_seq):
            return f"{signal.target} has ended, and the program has restarted."
        run.journal.append(run.program, "", signal)
        try:
            match signal.action:
                case "cancel":
                    self._cancel()
                case "answer":
                    step = scheduler.steps.get(signal.target or "")
                    if step is None or not isinstance(step.body, Ask):
                        return "That question is no longer open."
                    scheduler.settle(step, Result(signal.value))
                case "notify":
                    self._deliver(self._recipient(signal.target), str(signal.value))
                case "resume" if signal.target is None:
                    scheduler.lift_pauses(by_user_only=True)
                case "pause" | "resume":
                    target = self._named(signal.target) if signal.target else run.program
                    scheduler.set_paused(target, signal.action == "pause")
                case _:
                    assert_never(signal.action)
        except StepError as error:
            return str(error)
        return ""

    def _cancel(self) -> None:
        self.is_cancelling = True
        self._context.guests.post(self._run.program, "", Interrupt())
        # Lift pauses only once the guest has cancelled the paused steps, or they would start.
        self._context.guests.when_idle(self._scheduler.lift_pauses)

    def _deliver(self, target: str, text: str, source: str = "") -> None:
        if target in self._context.scopes.programs:
            self.send_message(target, Message(text), source)
        elif (step := self._scheduler.steps.get(target)) and step.inbox is not None:
            steer(self._context, step, text)
        else:
            raise StepError(OrchestrationError, f"{target} has ended, so it cannot be notified.")

    def _agents(self) -> list[str]:
        return [name for name, step in self._scheduler.steps.items() if step.inbox is not None]

    def _recipient(self, name: str | None) -> str:
        top = self._run.program
        if name:
            return self._named(name)
        if self._context.guests.loaded[""].reads_inbox:
            return top
        if len(agents := self._agents()) == 1:
            return agents[0]
        problem = f"{top} does not read its inbox(). Name an agent with --to. Running: {_listed(agents)}."
        raise StepError(OrchestrationError, problem)

    def _named(self, name: str) -> str:
        running = [*self._context.scopes.programs, *self._agents()]
        match matching(name, running):
            case [only]:
                return only
            case []:
                raise StepError(OrchestrationError, f"No {name!r} is running, only {_listed(running)}.")
            case several:
                raise StepError(OrchestrationError, f"{name!r} could be {_listed(several)}.")


def steer(context: Context, agent: Step[Body], text: str) -> None:
    assert agent.inbox is not None
    context.run.record(agent, Steer(text))
    agent.inbox.append(text)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - LISTED} more" if len(names) > LISTED else ""
    return ", ".join(names[:LISTED]) + more or "none"
