"""Ended runs with something of everything that the web page formats."""

import io

from PIL import Image

from support import showcase
from support.server import call

MARKUP = '</script><img src=x onerror="window.ran=1"><b>bold</b>\x1b[31m'
REPORT = f"""\
# Done

I **fixed** `parse()`. See [the notes](https://docs.example.test/a) and ![a chart](https://img.example.test/x.png).

- one
- [two](javascript:window.ran=1)

| file | lines |
| --- | --- |
| notes.txt | 2 |

```python
return key, value
```

{MARKUP}
"""

PROGRAMS = {
    "release": """
        class Notes(BaseModel):
            text: str = ""
        notes = state("notes", Notes)
        class Shipped(BaseModel):
            version: str
            files: list[str]
        @program
        async def release(version: str, edit: bool = True) -> Shipped:
            long = " ".join(f"word{n}" for n in range(2000))
            await notes.set(Notes(text=long.replace("word1500", version)))
            if not edit:
                raise RuntimeError("the registry is closed")
            await run("fixer", prompt="Fix it")
            await sh("printf '\\\\033[31mred\\\\033[0m plain\\\\n'; echo made > made.txt", name="build")
            return Shipped(version=version, files=["notes.txt", "made.txt"])
    """,
    "collect": """
        @program
        async def collect() -> None:
            checks = [run(name, prompt=f"Check {name}") for name in ("bad", "good")]
            ends = await asyncio.gather(*checks, return_exceptions=True)
            errors = [end for end in ends if isinstance(end, Exception)]
            await run("summary", prompt="Check summary")
            raise RuntimeError(f"{len(errors)} checks failed")
    """,
    "search": """
        @program
        async def search() -> None:
            await files.write("24.diff", "--- a/fit.py\\n+++ b/fit.py\\n@@ -1 +1 @@\\n-lr = 1\\n+lr = 2\\n")
            await files.write("24.log", "score: -1234567.89")
            best = -1234567.5
            for number in range(25):
                value = -1234567.89 if number == 24 else -1234567.5 + number % 7 / 20
                value = None if number % 5 == 3 else value
                status = "crash" if value is None else "keep" if number in (0, 24) else "discard"
                best = value if status == "keep" else best
                data = {"number": number, "metric": "score", "value": value, "status": status, "best": best}
                files_of = {"diff": f"{number}.diff", "log": "24.log" if number else "../outside.log"}
                await checkpoint(f"idea {number}", name="experiment", data=data | files_of)
    """,
    "hostile": f"""
        class Note(BaseModel):
            text: str = ""
        @program
        async def hostile() -> None:
            await state("note", Note).set(Note(text={MARKUP!r}))
            await checkpoint({MARKUP!r}, data={{{MARKUP!r}: 1}})
            for number in range(1000):
                await checkpoint("again")
            await run({MARKUP!r}, prompt="Refuse " + {MARKUP!r})
    """,
    "nights": """
        @program
        async def nights(night: int = 1) -> None:
            await run("worker", prompt=f"Check night-{night}", tools=[])
            if night < 3:
                await restart(night=night + 1)
    """,
}


def script(seen):
    verb, _, subject = seen.prompt.partition(" ")
    if verb == "Fix":
        replies = [
            [call("edit_file", path="notes.txt", old="first\nsecond", new="first\nbetter")],
            [call("shell", command="seq 1 30000")],
            [call("shell", command="grep --color=always better notes.txt")],
            [call("read_file", path="chart.png")],
            [REPORT],
        ]
    elif verb == "Refuse":
        replies = [[MARKUP, call("give_up", kind="failed", reason=MARKUP)]]
    elif subject == "bad":
        looks = [[call("read_file", path="parser.py", limit=n + 1)] for n in range(8)]
        replies = [*looks, [call("give_up", kind="blocked", reason="There is no licence.")]]
    else:
        replies = [["Fine."]]
    return replies[seen.turn]


def prepare(project, server):
    showcase.set_up(project)
    for name, text in PROGRAMS.items():
        project.write(name, text)
    project.write("notes.txt", "first\nsecond\n")
    (project.path.parent / "outside.log").write_text("not the run's")
    picture = io.BytesIO()
    Image.linear_gradient("L").resize((640, 400)).save(picture, "PNG")
    (project.path / "chart.png").write_bytes(picture.getvalue())
    for name, number, is_blocked in (("failed", 42, True), ("passed", 43, False)):
        server.script = showcase.script(blocked=is_blocked)
        assert project.onyx("run", "review", f"pr={number}", "--id", name).code == is_blocked
    server.script = script
    for name, code, *words in (
        ("shipped", 0, "release", "version=1.0"),
        ("closed", 1, "release", "version=2.0", "edit=false"),
        ("collected", 1, "collect"),
        ("searched", 0, "search"),
        ("hostile", 1, "hostile"),
        ("nights", 0, "nights"),
    ):
        done = project.onyx("run", *words, "--id", name)
        assert done.code == code, done
