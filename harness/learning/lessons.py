"""The passes over skills: `scout` finds lessons in new transcript, and `curate` merges and polishes."""

from typing import Annotated

from msgspec import Meta, Struct

from harness.errors import ToolError
from harness.learned.files import digest
from harness.learned.proposals import Proposal, Teach, proposals
from harness.learning.work import Work
from harness.loop.tokens import text_size
from harness.skills.learned import author_of
from harness.skills.skill import Skill, slug
from harness.skills.tool import index_lines

SCOUT = """You look after a library of skills: procedures that an agent loads when a task fits. Read the new
transcript and list its lessons, one for each skill that it concerns. Usually there are none: facts belong to
memory, and one-off tasks nowhere.
- If a skill of the library covers the work, and the transcript shows a step, fix or pitfall that it lacks,
  give its name, and in `steps` only what is to be added.
- If a procedure of several steps was repeated, or found by trial and error, and no skill covers it, give a
  new short hyphenated name, a one-line description, a trigger (when to use it) and numbered Markdown steps
  with exact commands."""

CURATE = """You tidy the learned skills of a library. A person must review each rewrite, so list only those
whose gain is clear. Usually there are none. `replaces` names the learned skills that a rewrite does away
with. Keep their every step, command and pitfall, once each and in a sensible order, and add nothing.
- To merge learned skills that are for the same task, or to polish one, give a short hyphenated name (for
  one skill, its own), a one-line description, a trigger (when to use it) and the whole body as `steps`.
- If another skill of the library is for the same task, give its name, and in `steps` only what it lacks,
  which may be nothing. Skills that are merely related stay apart."""


class Lesson(Struct):
    name: str
    steps: str
    description: str = ""
    trigger: str = ""
    evidence: Annotated[str, Meta(description="What shows the need.")] = ""

    def teaching(self, replaces: dict[str, str]) -> Teach:
        return Teach(slug(self.name), self.steps, self.description, self.trigger, replaces)


class Lessons(Struct):
    lessons: Annotated[list[Lesson], Meta(max_length=10)]


class Rewritten(Lesson, kw_only=True):
    replaces: Annotated[list[str], Meta(min_length=1)]


class Rewrites(Struct):
    rewrites: Annotated[list[Rewritten], Meta(max_length=5)]


async def scout(work: Work) -> None:
    def finding(lesson: Lesson) -> Proposal:
        action = lesson.teaching({})
        verb = "improve" if action.name in work.library.skills else "create"
        return work.finding(f"{verb} the skill {action.name}", action, lesson.evidence)

    material = await work.new_turns()
    skills = [*work.library.skills.values()]
    skills.sort(key=lambda skill: (skill.name not in material["transcript"], skill.origin != "learned"))
    parts = _library(work, skills) | material
    await work.ask(SCOUT, parts, Lessons, lambda it: [*map(finding, it.lessons)])


async def curate(work: Work) -> None:
    """It takes only skills that learning wrote, and not a fork or one to which a person has added files."""
    library = work.library
    actions = [each.action for each in proposals(work.project)]
    waiting = {name for action in actions if isinstance(action, Teach) for name in action.replaces}
    others = sorted(library.sources)
    authors = {name: author_of(work.project, name) for name in sorted(library.skills.keys() - others)}
    candidates = [
        library.skills[name]
        for name, agent in authors.items()
        if agent is not None and name not in waiting and work.settings.allows("curate", agent)
        if len(library.skills[name].files()) == 1
    ]

    def state(name: str, body: str) -> str:
        """A skill is looked at again when it changes, or when there are new skills that it may repeat."""
        return digest({name: [body.split(), others]})

    candidates.sort(key=lambda skill: state(skill.name, skill.body()) in work.progress.seen)
    own = _fitting(candidates, min(work.max_input_tokens // 2, work.model.max_output)) if candidates else {}
    if all(state(*each) in work.progress.seen for each in own.items()):
        return

    def finding(answer: Rewritten) -> Proposal:
        if not own.keys() >= set(answer.replaces):
            raise ToolError(f"`replaces` can name only these: {', '.join(own)}.")
        action = answer.teaching({name: digest(library.skills[name].files()) for name in answer.replaces})
        if action.name in library.skills and action.name not in action.replaces:
            action.description = ""  # So that it never makes a skill, even where that one is missing.
        work.mark_seen(state(action.name, action.steps))
        names = ", ".join(action.replaces)
        title = f"polish {names}" if names == action.name else f"merge {names} into {action.name}"
        return Proposal(work.author, authors[answer.replaces[0]] or "", title, answer.evidence, action)

    work.mark_seen(*(state(*each) for each in own.items()))
    parts = _library(work, [skill for skill in library.skills.values() if skill.name not in own])
    parts |= {f"learned {name}": f"{index_lines([library.get(name)])}\n\n{own[name]}" for name in own}
    await work.ask(CURATE, parts, Rewrites, lambda it: [*map(finding, it.rewrites)])


def _library(work: Work, skills: list[Skill]) -> dict[str, str]:
    """Each skill by its index line, and as many of the bodies that are files as fit."""
    bodies = _fitting([skill for skill in skills if skill.path], work.max_input_tokens // 2)
    return {"library": index_lines(skills)} | {f"skill {name}": body for name, body in bodies.items()}


def _fitting(skills: list[Skill], tokens: int) -> dict[str, str]:
    bodies = {}
    for skill in skills:
        if (size := text_size(body := skill.body()).estimate) <= tokens:
            bodies[skill.name] = body
            tokens -= size
    return bodies
