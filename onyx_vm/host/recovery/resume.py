"""Resume: replay the journal, put back the steps that were open, and carry on."""

from onyx_vm.host.effects import repls
from onyx_vm.host.generation import Generation
from onyx_vm.host.recovery.history import History
from onyx_vm.host.recovery.money import restore_money
from onyx_vm.host.recovery.replay import replay
from onyx_vm.model import protocol
from onyx_vm.model.records import BatchSent, Changed, Opened, Paused, Row, Steer
from onyx_vm.model.steps import parent_of
from onyx_vm.store.journal import StoredRows


async def resume(generation: Generation, rows: StoredRows, *, keep_pauses: bool) -> None:
    """Bring a new generation to where `rows` end. Its steps are held until `scheduler.end_resume`."""
    context, history = generation.context, History(rows)
    run, guests = context.run, context.guests
    opened = run.journal.append("", "", Opened(run.id, run.launch.budget, resumed=True))
    context.scheduler.begin_resume([])
    in_batches = restore_money(context, history)
    guests.repls |= history.closed
    replayed = await replay(context, history)
    if run.is_stopping:
        _restore_batches(generation, history, in_batches)  # So that a run that has failed cancels them.
        return
    context.scheduler.begin_resume([*history.downtime, *history.downtime_until(opened.time)])
    context.tracker.recall(history.about_files)
    _restore_steps(generation, history, replayed.after)
    _restore_batches(generation, history, in_batches)
    # To resume a run is to want it to move. A pause by one of its own handles stands.
    if not keep_pauses:
        context.scheduler.lift_pauses(by_user_only=True)
    for prefix in history.closed:
        repls.close(context, prefix)
    for prefix, requests in replayed.unrecorded.items():
        generation.take(prefix, requests)
    if not generation.is_over:
        generation.control.take_signals()


def _restore_batches(generation: Generation, history: History, calls: list[Row]) -> None:
    if calls:
        generation.agents.shared.batches.restore(calls, history.of_kind(BatchSent.kind))


def _restore_steps(generation: Generation, history: History, after: dict[str, int]) -> None:
    context, control = generation.context, generation.control
    scheduler, top = context.scheduler, context.run.program
    for thread, name in history.follow_ups:
        generation.agents.shared.add_follow_up(thread, name)
    callers = {}
    for name, row in history.open.items():
        if step := generation.open(row, after.get(name, 0), history.by_step.get(name, [])):
            callers[repls.call_name(step)] = name
    for row in history.others.values():
        if row.kind in protocol.NOTES:
            generation.note(row.step, row.read(protocol.NOTES[row.kind]), after.get(row.step, 0))
        elif row.kind == protocol.Callback.kind:
            if caller := scheduler.steps.get(callers.get(row.step, parent_of(row.step))):
                context.calls.expect(caller, row.step)
        elif row.kind == Steer.kind and (step := scheduler.steps.get(row.step)) and step.inbox is not None:
            step.inbox.append(row.read(Steer).text)
        elif row.kind == Changed.kind and (step := scheduler.steps.get(row.step)):
            step.gained |= 1 << mark if (mark := row.read(Changed).mark) else 0
        elif row.kind == Paused.kind:
            scheduler.mark_paused(row.step, row.read(Paused).paused, row.source)
        elif row.step == top and row.kind == protocol.Message.kind:
            control.mail.append(row.read(protocol.Message))
        elif row.step == top and row.kind == protocol.Interrupt.kind:
            control.is_cancelling = True
    for target in scheduler.paused():
        if target not in context.scopes.programs and target not in scheduler.steps:
            scheduler.mark_paused(target, False)
