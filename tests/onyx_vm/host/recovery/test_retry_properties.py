"""Over random programs, edits and changes by the user, a retry ends as a fresh run would.

Each program is a list of steps that `expected` can also work out on a dict of files. For a longer search,
set RETRY_SEEDS to a range such as 100-400.
"""

import os
import random
import subprocess
from pathlib import Path

import pytest
from support.server import call

from onyx_vm.service import Onyx, RetryUnanswered

SEEDS = range(*map(int, os.environ.get("RETRY_SEEDS", "0-8").split("-")))
INPUTS = ("in0", "in1")
WRITERS = ("sh", "append", "copy", "agent", "writing function", "lock", "fan", "wait", "child")
READERS = ("look", "function", "own state", "count", "get", "book", "maybe", "scratch tree")
"""They leave no file, so they can be removed. The files of a removed step would stay."""
KINDS = (*WRITERS, *READERS, "ignored file", "ignored folder", "worktree", "kept tree")
CHANGES = ("word", "word", "note", "add", "remove", "swap", "redo")
CHANGES_OUTSIDE = ("input", "delete", "new file", "commit", "their state")
STOPS = {
    "ValueError": "raise ValueError",
    "CommandFailed": "await sh('false')",
    "suspended": "await ask('Go on?')",
}
PRELUDE = """
from onyx_vm import worktree
own, count = state("own", list[str], scope="run"), state("count", int)
book, ready = state("book", dict[str, str]), state("ready", list[str])

async def locked(lock, command):
    async with lock:
        await sh(command)

async def announce(name, command):
    await sh(command)
    await ready.append(name)

async def when_ready(name, command):
    await ready.wait_until(lambda names: name in names)
    await sh(command)

@program
async def child(command: str) -> None:
    await sh(command)

@program
async def main() -> list:
    seen = []
"""


def random_step(chance, number, before):
    """It reads a file that is there by then, and writes one that may be."""
    kind, name = chance.choice(KINDS), f"s{number}"
    # History is not rewritten, so no later step builds on what a worktree has merged.
    made = (each["target"] for each in before if each["kind"] not in (*READERS, "worktree", "kept tree"))
    source = chance.choice([*INPUTS, *made])
    is_shared = kind in WRITERS and source != "shared" and chance.random() < 0.5
    own = {"ignored file": f"{name}.log", "ignored folder": f"{name}.d/a"}.get(kind, f"out{number}")
    target = "shared" if is_shared else own
    return {"kind": kind, "name": name, "source": source, "target": target, "word": "old", "note": ""}


def code(kind, name, source, target, word, note):
    half, whole = f'"echo {word} > {name}.half #{note}"', f'"cat {source} {name}.half > {target}"'
    read, both = f'text = await files.read("{source}")', f"(cat {source}; echo {word})"
    return {
        "sh": [f'await sh("{both} > {target} #{name}{note}", name="{name}")'],
        "child": [f'await run(child("{both} > {target} #{name}{note}"))'],
        "ignored file": [f'await sh("{both} >> {target} #{note}", name="{name}")'],
        "ignored folder": [f'await sh("mkdir {name}.d && {both} > {target} #{note}", name="{name}")'],
        "append": [f'await sh("echo {name} {word} >> {target} #{note}", name="{name}")'],
        "copy": [f'await files.write("{target}", await files.read("{source}") + "{name} {word}\\n")'],
        "look": [f'seen.append((await sh("cat {source} #{name}{word}{note}", name="{name}")).stdout)'],
        "agent": [f'await run("{name}", prompt="copy {source} {target} {word} {name}{note}")'],
        "function": [
            f"async def {name}() -> str:",
            f'    return await files.read("{source}") + "{word}" + str(await count.get())',
            f'seen.append(await run("{name}", prompt="call {name} {note}", tools=[{name}]))',
        ],
        "writing function": [
            f"async def {name}() -> str:",
            f'    await files.append("{target}", "{name} {word}\\n")',
            "    return str(await count.update(lambda n: n + 1))",
            f'seen.append(await run("{name}", prompt="call {name} {note}", tools=[{name}]))',
        ],
        "own state": [read, f'await own.update(lambda v: v.append(text + "{word}"))'],
        "count": [read, f'await count.update(lambda n: 2 * n + len(text + "{word}"))'],
        "get": ["seen.append(await count.get())"],
        "book": [
            f'await book.update(lambda b: b | {{"{name}": "{word}" + str(sum(k[0] == "s" for k in b))}})'
        ],
        "maybe": [read, f'if "input" not in text: await book.update(lambda b: b | {{"{name}": "{word}"}})'],
        "lock": [
            f"lock = asyncio.{'Lock()' if int(name[1:]) % 2 else 'Semaphore(1)'}",
            f"await asyncio.gather(locked(lock, {half}), locked(lock, {whole}))",
        ],
        "wait": [f'await asyncio.gather(when_ready("{name}", {whole}), announce("{name}", {half}))'],
        "fan": [f'await asyncio.gather(sh({half}), sh("cat {source} > {target} #{name}"))'],
        "worktree": [
            f'async with worktree("{name}") as tree:',
            f'    await sh("echo {word} >> {target} #{note}", cwd=tree.path, name="{name}")',
            "    await tree.merge()",
        ],
        "kept tree": [
            read,
            f'async with worktree("{name}") as tree:',
            f'    await sh(f"echo {word} {{len(text)}} >> work #{note}", cwd=tree.path, name="{name}")',
        ],
        "scratch tree": [
            read,
            f'async with worktree("{name}") as tree:',
            f'    await sh(f"echo {word} {{len(text)}} >> a.log #{note}", cwd=tree.path, name="{name}")',
            f'    seen.append((await sh("cat a.log #{name}", cwd=tree.path, name="{name}-show")).stdout)',
            "    await tree.discard()",
        ],
    }[kind]


def source_of(steps, fails_at, stop):
    lines = []
    for at, step in enumerate([*steps, None]):
        lines += [STOPS[stop]] if at == fails_at else []
        lines += code(**step) if step else ["return [seen, await own.get()]"]
    return PRELUDE + "".join(f"    {line}\n" for line in lines)


def expected(steps, theirs):
    """The result, the files, and the project's state."""
    files, seen, own, count, book, ready = dict(theirs), [], [], 0, {}, []
    for step in steps:
        name, text, target, word = step["name"], files[step["source"]], step["target"], step["word"]
        match step["kind"]:
            case "sh" | "agent" | "child" | "ignored file" | "ignored folder":
                files[target] = f"{text}{word}\n"
            case "append":
                files[target] = f"{files.get(target, '')}{name} {word}\n"
            case "writing function":
                files[target] = f"{files.get(target, '')}{name} {word}\n"
                seen.append(str(count := count + 1))
            case "copy":
                files[target] = f"{text}{name} {word}\n"
            case "look":
                seen.append(text)
            case "function":
                seen.append(f"{text}{word}{count}")
            case "own state":
                own.append(text + word)
            case "count":
                count = 2 * count + len(text + word)
            case "get":
                seen.append(count)
            case "book":
                book[name] = f"{word}{len(book)}"
            case "maybe" if "input" not in text:
                book[name] = word
            case "lock" | "wait":
                files |= {f"{name}.half": f"{word}\n", target: f"{text}{word}\n"}
                ready += [name] if step["kind"] == "wait" else []
            case "fan":
                files |= {f"{name}.half": f"{word}\n", target: text}
            case "worktree":
                files[target] = f"{word}\n"
            case "kept tree":
                files[f"{name}:work"] = f"{word} {len(text)}\n"
            case "scratch tree":
                seen.append(f"{word} {len(text)}\n")
    return [seen, own], files, {"count": count, "book": book, "ready": ready}


def model(seen):
    verb, *words = seen.prompt.split()
    if verb == "call":
        return seen.last if seen.turn else call(words[0])
    if seen.turn == 0:
        return call("read_file", path=words[0])
    if seen.turn == 1:
        text = "".join(line.split("\t")[-1] + "\n" for line in seen.last.splitlines())
        return call("write_file", path=words[1], content=f"{text}{words[2]}\n")
    return "done"


class Trial:
    """One random program in one project, with all that the user does to them."""

    def __init__(self, project, onyx, seed):
        self.project, self.onyx, self.chance = project, onyx, random.Random(seed)
        self.steps, self.numbers = [], iter(range(100))
        for _ in range(self.chance.randint(4, 7)):
            self.add_step(len(self.steps))
        self.theirs = {name: f"{name}\n" for name in INPUTS}
        self.touched, self.story, self.redo, self.their_book = set(INPUTS), [], [], {}

    def git(self, words):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
        command = ["git", *identity, *words.split()]
        return subprocess.run(
            command, cwd=self.project.path, check=True, capture_output=True, text=True
        ).stdout

    def kept_trees(self):
        folders = (Path(line.split()[0]) for line in self.git("worktree list").splitlines()[1:])
        return {folder.name: folder for folder in folders}

    def add_step(self, at):
        self.steps.insert(at, random_step(self.chance, next(self.numbers), self.steps[:at]))

    def change(self, turn):
        chance, step = self.chance, self.chance.choice(self.steps)
        change = chance.choice(CHANGES + CHANGES_OUTSIDE)
        self.story.append(f"{change} {step['name']}")
        if change == "input":
            self.theirs[chance.choice(INPUTS)] = f"input{turn}\n"
        elif change == "new file":
            self.theirs[name := chance.choice(["notes", "notes.log"])] = f"{turn}\n"
            self.touched.add(name)
        elif change == "their state" and (book := self.onyx.namespaces().get("book")):
            self.their_book[f"theirs{turn}"] = "theirs"
            book.replace(book.shown(book.version()) | self.their_book, "someone", "")
        elif change == "commit":
            self.git("add in0 in1")
            self.git("commit -qm Theirs --allow-empty")
            self.touched.add(".git/HEAD")
        elif change == "redo":
            self.redo = [row.step for row in self.onyx.rows(self.onyx.find("last"), kinds=["sh", "agent"])][
                -2:-1
            ]
        elif (
            change == "swap"
            and (at := self.steps.index(step))
            and self.steps[at - 1]["target"] != step["source"]
        ):
            self.steps[at - 1 : at + 1] = step, self.steps[at - 1]
        elif change == "delete" and (trees := self.kept_trees()) and chance.random() < 0.7:
            name = chance.choice(sorted(trees))
            self.git(f"worktree remove --force {trees[name]}")
            self.git(f"branch -D onyx/{name}")
        elif change == "add":
            self.add_step(chance.randint(0, len(self.steps)))
        elif change == "remove" and step["kind"] in READERS and len(self.steps) > 1:
            self.steps.remove(step)
        elif change == "delete" and step["kind"] != "worktree":
            (self.project.path / step["target"]).unlink(missing_ok=True)
            if (
                step["kind"] == "ignored folder"
                and (folder := self.project.path / step["target"]).parent.exists()
            ):
                folder.parent.rmdir()
            self.touched.add(step["target"].removesuffix("/a"))
        else:
            step["note" if change == "note" else "word"] = f"new{turn}"

    def put(self, fails_at=None):
        self.stop = self.chance.choice(list(STOPS))
        self.project.write("main", source := source_of(self.steps, fails_at, self.stop))
        self.story.append(source.removeprefix(PRELUDE))
        print(*self.story, sep="\n")
        self.story.clear()
        for name, text in self.theirs.items():
            if not (path := self.project.path / name).exists() or path.read_text() != text:
                path.write_text(text)

    async def retry(self):
        redo, self.redo = self.redo, []
        try:
            started = await self.onyx.start(self.onyx.retry_launch("last", redo=redo))
        except RetryUnanswered as asked:
            print(asked)
            assert set(asked.question.files) <= self.touched
            started = await self.onyx.start(self.onyx.retry_launch("last", redo=redo, redo_stale=True))
        return await started.outcome()

    def check(self, outcome):
        assert outcome.status == "completed", outcome.error
        root, (result, files, states) = self.project.path, expected(self.steps, self.theirs)
        paths = (
            path for path in [*root.glob("[!.]*"), *root.glob("*.d/*")] if path.suffix not in (".py", ".d")
        )
        found = {str(path.relative_to(root)): path.read_text() for path in paths}
        found |= {f"{name}:work": (tree / "work").read_text() for name, tree in self.kept_trees().items()}
        assert found == files
        states["book"] |= self.their_book
        assert outcome.result == result
        stored = {name: each.shown(each.version()) for name, each in self.onyx.namespaces().items()}
        assert {name: value for name, value in stored.items() if value} == {
            name: value for name, value in states.items() if value
        }


@pytest.mark.anyio
@pytest.mark.parametrize("seed", SEEDS)
async def test_a_retry_agrees_with_its_real_inputs_and_repeats_nothing(project, server, seed):
    server.script = model
    project.write(".gitignore", "*.log\n*.d/\n")
    with Onyx(project.path) as onyx:
        trial = Trial(project, onyx, seed)
        for words in ("init -q", "add .gitignore", "commit -qm First"):
            trial.git(words)
        chance, steps = trial.chance, trial.steps
        trial.put(chance.choice([None, chance.randint(1, len(steps))]))
        await onyx.run("main")
        for turn in range(3):
            for _ in range(chance.randint(1, 2)):
                trial.change(turn)
            trial.put(fails_at := chance.choice([None, chance.randint(0, len(steps))]) if turn < 2 else None)
            outcome = await trial.retry()
            if fails_at is None:
                trial.check(outcome)
            else:
                assert trial.stop in (outcome.error.type, outcome.status), outcome.error
        paid, versions = server.count, [each.version() for each in onyx.namespaces().values()]
        trial.check(outcome := await (await onyx.start(onyx.retry_launch("last"))).outcome())
        repeated = [row.step for row in onyx.rows(onyx.find("last"), kinds=["began"])]
        assert [step for step in repeated if "worktree-" not in step or "merge" in step] == []
        assert (server.count, outcome.files_changed) == (paid, 0)
        assert [each.version() for each in onyx.namespaces().values()] == versions
