"""The review queue. A proposal applies to the files as they are by then. Results are plain JSON values."""

from pathlib import Path
from typing import Any

from harness.errors import ToolError
from harness.learned.changes import Draft, changing, settle
from harness.learned.files import File, digest, readable
from harness.learned.folders import NOTES, PROFILE, UNNAMED, Project
from harness.learned.history import PERSON, describe, diff, show_change
from harness.learned.proposals import Proposal, Remember, Rewrite, Teach, decline, proposals
from harness.learned.three_way import merge_files
from harness.memory.notes import Notes
from harness.skills.learned import Learned
from harness.skills.library import Library, load_library


def queue(project: Project) -> list[dict[str, Any]]:
    """Oldest first."""
    settle()
    return [_describe(proposal) for proposal in proposals(project)]


def show(project: Project, id: str) -> dict[str, Any]:
    """A proposal or a change, with its `diff`. `problem` says why a proposal can no longer be applied."""
    library = load_library(project)
    proposal = next((proposal for proposal in proposals(project) if proposal.id == id), None)
    if proposal is None:
        return show_change(project, id)
    draft = Draft(project)
    try:
        apply(proposal, draft, library)
    except ToolError as error:
        return {**_describe(proposal), "diff": "", "problem": str(error)}
    return {**_describe(proposal), "diff": diff(draft.change), "problem": None}


def approve(project: Project, id: str) -> dict[str, Any]:
    """Apply a proposal, and return the change, which has the same id."""
    library = load_library(project)
    with changing(project, PERSON, "") as draft:
        proposal = _decide(draft, id)
        draft.change.author, draft.change.keys = f"{proposal.author}, approved by {PERSON}", [proposal.key]
        draft.put_bookkeeping(proposal.path(project), None)
        try:
            apply(proposal, draft, library)
        except ToolError as error:
            raise ToolError(f"{id} stays in the queue, to approve later or reject. {error}") from None
    return describe(draft.change)


def reject(project: Project, id: str) -> dict[str, Any]:
    """It is not proposed again. The rejection is a change with the same id, and undo queues it again."""
    with changing(project, PERSON, "") as draft:
        proposal = _decide(draft, id)
        draft.change.title = f"reject: {proposal.title}"
        draft.put(proposal.path(project), None)
        decline(draft, proposal.key, proposal.title)
    return _describe(proposal)


def apply(proposal: Proposal, draft: Draft, library: Library) -> None:
    agent = proposal.agent
    match proposal.action:
        case Remember(target, text, replaces):
            Notes(draft, agent, target).edit(replaces, text)
            if target == "project" and agent != UNNAMED:
                Notes(draft, agent, "notes").discard(text)
        case Teach(name, steps, description, trigger, replaces):
            for old, known in replaces.items():
                if digest(Learned(draft, old).tree) != known:
                    raise ToolError(f"The skill {old} has changed since.")
                Learned(draft, old).remove()
            if name in replaces or (description and name not in library.skills):
                Learned(draft, name).write(agent, description, trigger, steps)
            elif steps.strip():
                Learned(draft, name).extend(steps, library.get(name))
        case Rewrite(files):
            for name, texts in files.items():
                if name in (NOTES, PROFILE):
                    notes = Notes(draft, agent, "notes" if name == NOTES else "user")
                    notes.save(_carried_over(draft, notes.path, texts).splitlines())
                else:
                    path = draft.project.agent(agent) / name
                    draft.write(path, _carried_over(draft, path, texts))


def _carried_over(draft: Draft, path: Path, texts: tuple[str, str]) -> str:
    read, wanted, current = (File(text.encode()) for text in (*texts, draft.text(path)))
    try:
        return readable(merge_files(read, current, wanted), path)
    except ValueError:
        raise ToolError(f"{path} has changed since, in the same place.") from None


def _decide(draft: Draft, id: str) -> Proposal:
    for proposal in proposals(draft.project):
        if proposal.id == id:
            draft.change.id, draft.change.title, draft.change.evidence = id, proposal.title, proposal.evidence
            return proposal
    raise ToolError(f"No proposal {id} is waiting here. It may be decided: see `onyx learn history`.")


def _describe(proposal: Proposal) -> dict[str, Any]:
    fields = {name: getattr(proposal, name) for name in ("id", "author", "agent", "title", "evidence")}
    return {**fields, "time": proposal.time.isoformat(timespec="seconds")}
