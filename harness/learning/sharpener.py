"""The `sharpen` pass: proposes clearer instructions, with evidence from an agent's new transcript."""

from typing import Annotated

from msgspec import Meta, Struct

from harness.errors import ToolError
from harness.learned.proposals import Proposal, Rewrite
from harness.learning.work import Skipped, Work

TASK = """You review an agent's recent work against its standing instructions. Find places where the user had
to correct it, or where it went wrong because an instruction was vague or missing, and suggest the smallest
change that would have prevented that. Keep the voice of the files. Facts and procedures are learned
elsewhere, and usually there is nothing to suggest."""


class Suggestion(Struct):
    file: Annotated[str, Meta(description="The name that follows `instructions:`.")]
    old: Annotated[str, Meta(description="The exact text to replace, or empty to add a line.")]
    new: Annotated[str, Meta(min_length=1)]
    quote: Annotated[str, Meta(min_length=1, description="Exact words of the transcript that show the need.")]
    why: str


class Suggestions(Struct):
    suggestions: Annotated[list[Suggestion], Meta(max_length=5)]


async def sharpen(work: Work) -> None:
    if not work.instructions:
        raise Skipped
    material = await work.new_turns()

    def finding(each: Suggestion) -> Proposal:
        if each.file not in work.instructions:
            raise ToolError(f"There is no file {each.file}. There are: {', '.join(work.instructions)}.")
        path, text = work.instructions[each.file]
        if " ".join(each.quote.split()) not in " ".join(material["transcript"].split()):
            raise ToolError(f"The transcript does not hold {each.quote!r}. Quote it exactly.")
        if each.old and text.count(each.old) != 1:
            raise ToolError(f"{each.file} must hold {each.old!r} exactly once.")
        new = text.replace(each.old, each.new) if each.old else f"{text.rstrip()}\n{each.new}\n"
        evidence = f"{each.why}\nFrom the transcript: {each.quote}"
        return work.finding(f"sharpen {each.file}: {each.new}", Rewrite({str(path): (text, new)}), evidence)

    await work.ask(TASK, material, Suggestions, lambda it: [*map(finding, it.suggestions)])
