"""A run with something of everything that a trace shows, for tests and for the screenshot in the docs."""

from support.server import Reply, Usage, call, finish

FILES = {
    "parser.py": "def parse(line):\n    key, value = line.split('=')\n    return key, value\n",
    "cache.py": "CACHE = {}\n\ndef get(key):\n    return CACHE[key]\n",
    "server.py": "def handle(request):\n    return 200\n",
}
FINDINGS = {
    "parser.py": "parse() breaks on a value that holds '='",
    "cache.py": "get() raises KeyError on a miss",
    "server.py": "handle() ignores the request",
}

REVIEW = '''\
import asyncio
from typing import Literal

from pydantic import BaseModel

from onyx_vm import checkpoint, program, run, sh, spawn, state
from tune import tune


class Board(BaseModel):
    phase: str = "reading"
    findings: list[str] = []


class Verdict(BaseModel):
    risk: Literal["low", "high"]


board = state("review.board", Board, scope="run")


@program
async def review(pr: int) -> Verdict:
    """Judge the risk of a pull request."""
    tuning = await spawn(tune(rounds=4))
    changed = await sh("ls parser.py cache.py server.py")
    await asyncio.gather(*(
        run(f"read-{path}", type="read", state=[board], prompt=f"Review {path}")
        for path in changed.stdout.split()
    ))
    await board.update(lambda value: value.model_copy(update={"phase": "judging"}))
    print("all files read")
    await tuning.result()
    await checkpoint("files reviewed", data=await board.get())
    return await run("judge", prompt=f"Judge pull request {pr}", output=Verdict)
'''

TUNE = """\
from onyx_vm import checkpoint, program, run


@program
async def tune(rounds: int) -> float:
    best = 9.0
    for number in range(1, rounds + 1):
        loss = await run("experiment", prompt=f"Experiment {number}", output=float)
        best = min(best, loss)
        await checkpoint(f"round {number}", name="experiment", data={"loss": loss, "best": best})
    return best
"""


def set_up(project):
    for name, text in {**FILES, "review": REVIEW, "tune": TUNE}.items():
        project.write(name, text, prelude=False)


def script(*, blocked=True, pace=0.0):
    """With `blocked`, the judge gives up. `pace` is the seconds that a reply takes."""

    def answer(seen):
        verb, subject = seen.prompt.split(" ", 1)
        if verb == "Review":
            note = [{"op": "add", "path": "/findings/-", "value": FINDINGS[subject]}]
            replies = [
                [call("read_file", path=subject)],
                [call("state", name="review.board", patch=note)],
                [f"One finding: {FINDINGS[subject]}."],
            ]
        elif verb == "Experiment":
            replies = [[finish([1.42, 1.18, 1.25, 0.97][int(subject) - 1] - 0.1 * (not blocked))]]
        else:
            gives_up = call("give_up", kind="blocked", reason="The tests cannot run without settings.toml.")
            replies = [
                ["I will check the settings before I judge.", call("read_file", path="settings.toml")],
                [gives_up if blocked else finish({"risk": "high"})],
            ]
        used = Usage(1200 + 300 * seen.turn, 180, cache_read=1100 * bool(seen.turn))
        return Reply(*replies[seen.turn], usage=used, delay=pace * (1 + len(subject) % 3 / 2))

    return answer
