"""What an agent with memory gets: a part of its system prompt, and the `memory` tool.

An agent saves only to its own notes. Those of the chat are also proposed for the project's notes, so that
no other agent is told them before a person has approved.
"""

from typing import Annotated, Literal

from msgspec import Meta

from harness.errors import ToolError
from harness.learned.changes import Draft, changing, settle
from harness.learned.files import File, encode, prompt_text
from harness.learned.folders import CHAT, INSTRUCTIONS, UNNAMED, Project, Target, profile_path
from harness.learned.proposals import Proposal, Remember, is_new, proposals
from harness.memory.notes import WHAT_TO_SAVE, Notes
from harness.redaction import redact
from harness.tools.base import Tool, tool

TITLE_CHARS = 200

Action = Literal["add", "replace", "remove"]


def memory_prompt(project: Project, agent: str | None) -> str:
    """Call this once per turn. What is saved shows in the next turn, so the prompt stays cacheable."""
    settle()
    paths = {"Your instructions": project.agent(agent) / INSTRUCTIONS} if agent else {}
    paths["What you know of the user"] = profile_path()
    paths["Notes on this project"] = project.notes()
    paths["Your own notes"] = project.notes(_owner(agent))
    return "\n\n".join(f"# {title}\n\n{text}" for title, path in paths.items() if (text := prompt_text(path)))


def memory_tool(project: Project, agent: str | None) -> Tool:
    def memory(
        action: Action,
        target: Literal["notes", "user"] = "notes",
        text: Annotated[str, Meta(description="The whole new entry, for add and replace.")] = "",
        old: Annotated[str, Meta(description="Any part of the one entry to replace or remove.")] = "",
    ) -> str:
        author, owner = f"agent {agent}" if agent else "an unnamed agent", _owner(agent)
        old, text = _checked(action, old, text)
        with changing(project, author, _title(action, old, text)) as draft:
            own, shared = Notes(draft, owner, target), Notes(Draft(project), owner, "project")
            corrects = target == "notes" and not own.has(old) and shared.has(old)
            is_news = bool(text) and (owner, target) == (CHAT, "notes") and not shared.holds(text)
            if corrects:
                shared.edit(old, text)  # Only a trial, which refuses what could not be approved.
            if text or not corrects:
                _edit(own, "" if corrects else old, text)
            outcome, title = _outcome(own), f"remember: {text}" if text else f"forget: {old}"
            proposal = Proposal(author, owner, title, "", Remember("project", text, old if corrects else ""))
            if (corrects or is_news) and is_new(project, proposal):
                draft.put(proposal.path(project), encode(proposal))
                return f"{outcome} The project's notes change if the user approves it: onyx learn queue"
            return outcome

    memory.__doc__ = f"Change your lasting memory, which you are shown from the next turn on. {WHAT_TO_SAVE}"
    return tool(memory)


def edit_memory(
    project: Project, author: str, agent: str, action: Action, target: Target, text: str = "", old: str = ""
) -> str:
    """A person's change, which needs no review."""
    old, text = _checked(action, old, text)
    with changing(project, author, _title(action, old, text)) as draft:
        _edit(notes := Notes(draft, agent, target), old, text)
        return _outcome(notes)


def enrol(project: Project, agent: str) -> None:
    """Give an agent that has worked a folder, so that learning reads its conversations."""
    if agent != CHAT and not project.agent(agent).exists():
        with changing(project, "", "") as draft:
            draft.put_bookkeeping(project.agent(agent) / ".worked", File(b""))


def _owner(agent: str | None) -> str:
    return agent if agent and agent.casefold() != UNNAMED else CHAT


def _checked(action: Action, old: str, text: str) -> tuple[str, str]:
    if action != "add" and not old:
        raise ToolError("No entry holds an empty text. Quote part of the entry in `old`.")
    if action != "remove" and not text.strip():
        raise ToolError("The text of an entry cannot be empty.")
    return "" if action == "add" else old, "" if action == "remove" else text


def _edit(notes: Notes, old: str, text: str) -> None:
    """An entry that goes is no longer proposed for the project."""
    project = notes.draft.project
    waiting = {
        it.path(project): it.action.text for it in proposals(project) if isinstance(it.action, Remember)
    }
    held = [path for path, entry in waiting.items() if notes.holds(entry)]
    notes.edit(old, text)
    for path in held:
        if not notes.holds(waiting[path]):
            notes.draft.put(path, None)


def _title(action: Action, old: str, text: str) -> str:
    return f"{action} memory: {' '.join(redact(text or old).split())[:TITLE_CHARS]}"


def _outcome(notes: Notes) -> str:
    word = "Saved" if notes.draft.change.edits else "Nothing changed"
    return f"{word}. {notes.path.name} has {len(notes.text):,} of {notes.cap:,} characters."
