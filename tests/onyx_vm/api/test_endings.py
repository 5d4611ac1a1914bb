"""How a run ends: results that fell short, the last lines for a person, and failures that must not vanish."""

import json

import pytest

from onyx_vm.testing import call, run_program, shell

SHORT = """
from pydantic import BaseModel
from onyx_vm import RunSummary, program, sh

class Result(BaseModel):
    done: int

    def run_summary(self) -> RunSummary:
        return RunSummary(
            f"{self.done} of 3 are done.",
            fell_short=self.done < 3,
            branch="work",
            checked=["`true` passes."],
            doubts=["\\x1b[2JIt was quick.\\nVery."],
            next_command="git log",
        )

@program
async def short(done: int) -> Result:
    await sh("true", name="chore", quiet=True)
    await sh("false", name="mishap", quiet=True, check=False)
    await sh("true", name="work")
    return Result(done=done)

@program
async def caller() -> int:
    return (await short(1)).done
"""


def test_a_result_that_fell_short_is_completed_and_exits_4(project):
    (project.path / "short.program.py").write_text(SHORT)
    done = project.onyx("run", "short", "done=2")
    assert done.code == 4 and json.loads(done.out) == {"done": 2}
    assert "chore" not in done.err and "short/mishap: " in done.err and "short/work: done" in done.err
    *lines, total, advice = done.err.splitlines()[-6:]
    assert lines == [
        "Fell short: 2 of 3 are done.",
        "Branch: work",
        "Checked: `true` passes.",
        "Doubtful: \\x1b[2JIt was quick. Very.",
    ]
    assert "completed, $0.00" in total and advice == "Next: git log"
    again = project.onyx("resume", "last", "--json")
    assert (again.code, again.json["status"], again.json["summary"]["fell_short"]) == (4, "completed", True)
    assert project.onyx("run", "short", "done=3").code == 0
    called = project.onyx("run", "short:caller")
    assert (called.code, called.out) == (0, "1\n")


def run_source(body, **options):
    head = "import asyncio\nfrom pydantic import *\nfrom onyx_vm import *\n"
    return run_program("p", files={"p.program.py": head + body} | options.pop("files", {}), **options)


def test_a_wrong_summary_is_named():
    ran = run_source("""
class Result(BaseModel):
    def run_summary(self):
        return RunSummary("Done.", doubts="one")
@program
async def p() -> Result:
    return Result()
""")
    assert ran.error.type == "InvalidProgram" and "doubts" in ran.error.message


LATE = """
async def fail(error, after):
    await asyncio.sleep(after)
    raise error
@program
async def p() -> str:
    late = asyncio.create_task(fail(KeyError("late"), 2))
    try:
        await asyncio.gather(fail(ValueError("first"), 1), late)
    except ValueError:
        await asyncio.sleep(9)
    %s
    return "done"
"""


def test_a_failure_after_a_gathers_first_is_shown():
    ran = run_source(LATE % "")
    assert ran.result == "done" and "KeyError: 'late'" in ran.printed and "line 7" in ran.printed
    assert "first" not in ran.printed
    assert run_source(LATE % "late.exception()").printed == ""


def test_in_a_repl_it_is_shown_once_with_the_next_cell_or_at_the_end():
    ran = run_source(r"""
from onyx_vm import repl
FAIL = "async def fail(error, after):\n    await asyncio.sleep(after)\n    raise error"
@program
async def p() -> list[str]:
    async with repl() as r:
        both = "await asyncio.gather(fail(ValueError(), 1), fail(KeyError(%r), 2))"
        cells = [FAIL, both % "late", "await asyncio.sleep(9)", "1", both % "last"]
        outputs = [await r.run(cell) for cell in cells]
        await asyncio.sleep(9)
    return outputs
""")
    assert ["KeyError: 'late'" in output for output in ran.result] == [False, False, True, False, False]
    assert "KeyError: 'last'" in ran.printed and "'late'" not in ran.printed


@pytest.mark.parametrize(
    "line",
    [
        'await state("s", Login).set(Login(keys={"a": [SecretStr("hunter2")]}))',
        'await state("s", Login).update(lambda now: now.keys.update(a=[SecretStr("hunter2")]))',
        'await state("s", Login, Login(keys={"a": ["hunter2"]})).get()',
        'await restart(token=SecretStr("hunter2"))',
    ],
)
def test_a_secret_is_refused_where_it_would_be_stored_as_asterisks(line):
    ran = run_source(f"""
class Login(BaseModel):
    keys: dict[str, list[SecretStr]] = {{}}
    rule: str = "**********"
@program
async def p(token: SecretStr | None = None) -> None:
    await state("plain", Login).set(Login())
    {line}
""")
    assert "asterisks" in ran.error.message and "hunter2" not in ran.error.message
    assert ran.error.line == 11


def test_an_agent_cannot_read_what_is_hidden_from_it():
    moves = [
        call("read_file", path="exam/answers"),
        call("grep", pattern="forty"),
        shell("cat exam/answers key link; cat open"),
        "Done.",
    ]
    ran = run_source(
        """
@program
async def p() -> str:
    await sh("ln -s key link")
    await run(prompt="Look.", hidden=["exam", "key"])
    return (await sh("cat key exam/answers")).stdout
""",
        agents=moves,
        files={"exam/answers": "forty-two", "key": "forty-three", "open": "forty thieves"},
    )
    results = ran.agents()[0].results
    assert "hidden" in results[0] and "--allow" not in "".join(results)
    assert "forty-t" not in "".join(results) and all("thieves" in each for each in results[1:])
    assert ran.result == "forty-threeforty-two"
