"""The passes over memory: `distil` finds facts in new transcript, and `consolidate_memory` tidies a list."""

from typing import Annotated

from msgspec import Meta, Struct

from harness.learned.changes import Draft
from harness.learned.files import digest
from harness.learned.folders import CHAT, Target
from harness.learned.proposals import Proposal, Remember, Rewrite, proposals
from harness.learning.work import Skipped, Work
from harness.memory.notes import CAPS, WHAT_TO_SAVE, Notes, lists_of

DISTIL = f"""You keep an agent's memory. Read its new transcript, failed tool calls included, and list the
facts that its memory and instructions lack. Most transcripts hold none. {WHAT_TO_SAVE}
A fact about the project goes to "project", which every agent is told. "notes" is for what only this agent
needs. Procedures are not facts: they become skills later. To correct an entry, or to shorten it when there
is no room, quote part of it in `replaces`. The caps, in characters: {CAPS}."""

CONSOLIDATE = """You tidy a list of facts that an agent remembers. Merge entries that say the same, one entry
to a line. Keep every fact, name, command and number, and add nothing. A person must review each change, so
return the list as it is unless the gain is clear."""


class Fact(Struct):
    target: Target
    text: Annotated[str, Meta(min_length=1)]
    evidence: Annotated[str, Meta(description="The words of the transcript that show it.")] = ""
    replaces: str = ""


class Facts(Struct):
    facts: Annotated[list[Fact], Meta(max_length=20)]


class Memory(Struct):
    text: str


async def distil(work: Work) -> None:
    def findings(answer: Facts) -> list[Proposal]:
        return [
            work.finding(f"remember: {it.text}", Remember(it.target, it.text, it.replaces), it.evidence)
            for it in answer.facts
        ]

    material = await work.new_turns()
    memory: dict[str, str] = {name: notes.text for name, notes in lists_of(work.project, work.agent).items()}
    await work.ask(DISTIL, memory | material, Facts, findings)


async def consolidate_memory(work: Work) -> None:
    if any(each.author == work.author for each in proposals(work.project)):
        raise Skipped
    await _tidy(work, Notes(Draft(work.project), work.agent, "notes"))
    if work.agent == CHAT:
        await _tidy(work, Notes(Draft(work.project), work.agent, "user"))


async def _tidy(work: Work, notes: Notes) -> None:
    name, old = notes.path.name, notes.text

    def findings(answer: Memory) -> list[Proposal]:
        new = f"{answer.text.strip()}\n"
        work.mark_seen(digest({name: old}), digest({name: new}))
        return [work.finding(f"consolidate {name}", Rewrite({name: (old, new)}))]

    if "\n" in old.strip() and digest({name: old}) not in work.progress.seen:
        await work.ask(CONSOLIDATE, {name: old}, Memory, findings)
