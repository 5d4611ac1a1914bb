"""Which step a failed run points to, when the program's own code raised."""

import pytest
from support.server import call

PROGRAM = """
    @program
    async def part() -> None:
        raise ValueError("the part is broken")

    @program
    async def main() -> None:
        asked = [run(name, prompt=name, tools=["read_file"]) for name in ("tax", "stock", "north", "south")]
        ends = await asyncio.gather(*asked, part(), return_exceptions=True)
        ENDING
"""
FAILED = {"main/tax", "main/stock", "main/part"}


def script(seen):
    if seen.prompt in ("tax", "stock"):
        return call("give_up", kind="blocked", reason=f"There are no {seen.prompt} tables.")
    return {"north": "Oslo", "south": "Nairobi"}[seen.prompt]


def causes(project, source):
    assert project.run(source).code == 1
    out = project.onyx("trace", "last").out
    listed = out.partition("Possible causes\n")[2].partition("\n\n")[0]
    return dict(line.strip().split(": ") for line in listed.splitlines()), out


@pytest.mark.parametrize(
    ("ending", "first", "evidence", "steps"),
    [
        ("raise RuntimeError('stock') from ends[0]", "main/tax", "led to", {"main/tax"}),
        ("raise RuntimeError(f'Cannot go on: {ends[0]}')", "main/tax", "quotes its error", {"main/tax"}),
        ("raise RuntimeError('tax is unknown')", "main/tax", "names it", FAILED),
        ("{'Nairobi': 1}[ends[2]]", "main/north", "quotes its result", {"main/north", *FAILED}),
    ],
)
def test_the_evidence_decides(project, server, ending, first, evidence, steps):
    server.script = script
    found, out = causes(project, PROGRAM.replace("ENDING", ending))
    assert found.keys() == steps and next(iter(found)) == first and evidence in found[first]
    assert (f"Last calls of {first}" in out) == (len(steps) == 1)


def test_without_evidence_no_step_is_blamed(project, server):
    server.script = script
    found, out = causes(
        project, "\n@program\nasync def main() -> None:\n    await run(prompt='north')\n    1 / 0"
    )
    assert not found and "Last calls" not in out and "See the step" not in out
