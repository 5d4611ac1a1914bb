"""Kill a round of every pass before each of its writes in turn, run it again, and compare with a calm round.

Run as a program, in an empty folder, so that it can fork. Prints the number of kills.
"""

import asyncio
import itertools
import os
import re
import shutil
import signal
import sys
import traceback
from pathlib import Path

import filelock  # noqa: F401  (imported once, not in every child)

from harness.config import onyx_home
from harness.learned.folders import Project
from harness.learned.history import history, undo
from harness.learning.review import approve, queue
from harness.memory.tool import edit_memory
from support.learning import GUIDE, Talk, files_in, improve, learn_skill, learner, put_skill
from support.toolkit import write

CHANGES = ("os.rename", "os.remove", "os.rmdir")


def answer(request):
    """Gives new words for every call that repeats work, so that work done twice would show."""
    fields, material = request.schema["properties"], request.messages[0].text
    if "facts" in fields:
        fact = "Distilled again" if "Uses pnpm" in material else "Uses pnpm"
        return {"facts": [{"target": "notes", "text": fact}, {"target": "user", "text": "Lives in Oslo"}]}
    if "lessons" in fields:
        return {"lessons": [{"name": "lint", "steps": "- Again." if "- Fix." in material else "- Fix."}]}
    if "suggestions" in fields:
        return {
            "suggestions": [{"file": "AGENTS.md", "old": "", "new": "Be calm.", "quote": "hello", "why": ""}]
        }
    if "rewrites" in fields:
        both = {"name": "publish", "description": "Both.", "steps": "1. Build.\n2. Upload."}
        return {"rewrites": [{**both, "replaces": ["ship", "release"]}] if "- ship:" in material else []}
    return {"text": "- Port 80\n- Uses pnpm"}


def prepare(project):
    skills = project.root / ".agents/skills"
    for name in ("deploy", "lint"):
        put_skill(skills, name, {"ref/more.md": "More.\n"})
    improve(project, "deploy")
    put_skill(skills, "deploy", {"new.md": "New.\n"}, body=GUIDE.replace("step 1", "stage 1"))
    learn_skill(project, "ship", "1. Build.")
    learn_skill(project, "release", "1. Upload.")
    edit_memory(project, "you", "chat", "add", "notes", "A mistake")
    write(project.agent("chat"), {"MEMORY.md": "- A mistake\n- Port 80\n- port 80\n"})


async def one_round(project):
    for change in history(project):
        if change["title"] == "add memory: A mistake" and not change["undone"]:
            undo(project, change["id"])
    learning = learner(project, answer, Talk().chat(), autonomous=True)
    for step in learning.plan():
        outcome = await learning.run(step.name, step.agent)
        assert outcome.status != "failed", outcome
        for waiting in queue(project):
            approve(project, waiting["id"])


def in_child(project, die_at=None):
    """Whether it was killed."""
    if pid := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status != 0
    count = itertools.count()
    sys.addaudithook(lambda event, _: event in CHANGES and next(count) == die_at and os.kill(os.getpid(), 9))
    try:
        asyncio.run(one_round(project))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def result(project):
    files = files_in(onyx_home())
    files["AGENTS.md"] = (project.root / "AGENTS.md").read_bytes()
    kept = {name: data for name, data in files.items() if not re.search("/(history|progress)/|lock$", name)}
    return kept, [(change["author"], change["title"]) for change in history(project)]


def main():
    os.fsync = lambda descriptor: None  # A kill does not lose what the kernel holds.
    project = Project.at(Path.cwd())
    prepare(project)
    start = shutil.copytree(onyx_home(), Path.cwd() / "start")
    write(project.root, {"AGENTS.md": "Test first.\n"})
    in_child(project)
    expected = result(project)
    for point in itertools.count():
        shutil.rmtree(onyx_home())
        shutil.copytree(start, onyx_home())
        write(project.root, {"AGENTS.md": "Test first.\n"})
        if not in_child(project, point):
            break
        in_child(project)
        files, changes = result(project)
        assert changes == expected[1], (point, changes)
        assert files == expected[0], (point, dict(files.items() ^ expected[0].items()))
    print(point, *(author for author, _ in expected[1]), sep="\n")


if __name__ == "__main__":
    main()
