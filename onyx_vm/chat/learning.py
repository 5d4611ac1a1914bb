"""What a chat says of learning: an offer, once for each project, and what waits for review."""

from contextlib import AbstractAsyncContextManager

from harness.errors import HarnessError
from harness.learned.changes import refresh
from harness.learned.proposals import proposals
from harness.learning.settings import LearningSettings, Switch, switch_of
from onyx_vm.chat.session import Command, Session
from onyx_vm.service import learning
from onyx_vm.trace.words import counted


def learning_in(session: Session) -> AbstractAsyncContextManager[None]:
    """Adds /learning to the session, and runs the project's due rounds inside the block."""
    onyx, note = session.onyx, session.display.note
    project = learning.project_of(onyx)

    def switch(word: str) -> None:
        if word.strip() == "on":
            note(learning.turn_on(onyx, model=onyx.find(session.run.id).launch.model))
        elif word.strip() == "off":
            Switch(onyx.project).save(project)
            note("Learning is off.")
        else:
            raise HarnessError("Type /learning on or /learning off.")

    session.commands["learning"] = Command(switch, "learn from this project's runs, or stop", "on|off")
    try:
        refresh(project)
        if session.options.approve and not switch_of(project):  # Only a person can take up the offer.
            budget = LearningSettings.of(onyx.config).budget
            note(f"Onyx can learn from this project's runs, for at most ${budget:g} a day: /learning on")
            Switch(onyx.project).save(project)
        if waiting := len(proposals(project)):
            note(f"Learning has {counted(waiting, 'proposal')} for you to review: onyx learn queue")
    except HarnessError as error:
        note(str(error), "yellow")
    return learning.in_background(note, project)
