"""What a large skill library and a large store cost, in CPU time.

With the path of a clone of a skill pack, it replays that pack's history under learned edits instead:

    git clone https://github.com/obra/superpowers && python benchmarks/skills.py superpowers
"""

import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.learned.changes import changing
from harness.learned.folders import Project
from harness.learned.history import MERGER, history
from harness.learning import review
from harness.learning.passes import Learner
from harness.learning.settings import LearningSettings
from harness.messages import Assistant, Text, User
from harness.skills.learned import Learned
from harness.skills.library import load_library
from harness.skills.packs import add_pack
from harness.skills.skill import main_file
from harness.skills.tool import index_lines, skill_tools, skills_index
from harness.testing import scripted_model
from onyx_vm.model.protocol import encode
from onyx_vm.model.records import AgentStart, Launch
from onyx_vm.store import open_store
from onyx_vm.store.database import SPAN
from onyx_vm.store.runs import create_run, update_run
from onyx_vm.store.transcripts import JournalTranscripts

BODY = "".join(f"## Part {n}\n\n" + "Run the step, and read what it prints.\n" * 12 for n in range(10))
AT_THE_END, IN_THE_MIDDLE = "- Learned: warm the cache.", "Edited: ask the owner first."


def cpu_ms(work, times=7):
    spans = []
    for _ in range(times):
        began = time.process_time()
        work()
        spans.append(time.process_time() - began)
    return statistics.median(spans) * 1000


def new_project(top, name):
    (top / name).mkdir()
    return Project.at(top / name)


def learner(project, answer, transcripts=None):
    model = scripted_model(lambda request: json.dumps(answer(request)))
    models = SimpleNamespace(get=lambda role: model)
    return Learner(project, LearningSettings(cadence="fast"), models, transcripts=transcripts)


def fork(project, skill):
    with changing(project, "scout", "improve") as draft:
        Learned(draft, skill.name).extend(AT_THE_END, skill)


def measure_library(top, count):
    """Each is a fork, so that there are as many sources to read again and compare."""
    project = new_project(top, f"library-{count}")
    for n in range(count):
        folder = project.root / f".agents/skills/skill-{n}"
        folder.mkdir(parents=True)
        (folder / "SKILL.md").write_text(f"---\nname: skill-{n}\ndescription: Use when: job {n}\n---\n{BODY}")
        (folder / "reference.md").write_text(BODY)
    for skill in load_library(project).skills.values():
        if skill.origin == "project":
            fork(project, skill)
    assert sum(each.origin == "learned" for each in load_library(project).skills.values()) == count
    spent = cpu_ms(lambda: index_lines(list(load_library(project).skills.values())))
    print(f"{count:,} forked skills indexed and checked: {spent:.1f} ms")
    workspace = Workspace(project.root)
    spent = cpu_ms(
        lambda: [(skill_tools(workspace, project, None), skills_index(project, None)) for _ in range(100)]
    )
    print(f"{count:,} skills, for each further agent: {spent / 100:.3f} ms")


def measure_distiller(top, stored):
    project = new_project(top, f"store-{stored}")
    store = open_store()
    pair = [User("Fix the build. " * 20), Assistant((Text("It is fixed. " * 20),), "scripted/model")]
    rows = [(AgentStart.kind, encode(AgentStart("scripted/model", 1, "chat")))]
    rows += [("message", encode(message)) for message in pair * 10]

    def add_run():
        with store.transaction():
            run = create_run(store, os.urandom(8).hex(), "work", str(project.root), Launch("", "")).number
            values = [(run * SPAN + seq, 0, kind, "a", "", data) for seq, (kind, data) in enumerate(rows, 1)]
            store.insert_many("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?)", values)
            update_run(store, run, status="completed")
        store.release(run)

    class AllAtOnce(JournalTranscripts):
        async def read(self, agent, offsets, limit):
            return [], (await super().read(agent, offsets, SPAN))[1]

    for _ in range(stored):
        add_run()
    asyncio.run(learner(project, None, AllAtOnce(store, str(project.root))).run("distil", "chat"))
    learning = learner(project, lambda request: {"facts": []}, JournalTranscripts(store, str(project.root)))

    def one_pass():
        assert asyncio.run(learning.run("distil", "chat")).status == "done"

    spans = []
    for _ in range(9):
        add_run()
        spans.append(cpu_ms(one_pass, 1))
    sent = len(learning.models.get("deep").provider.requests[-1].messages[0].text)
    label = f"distiller pass over 20 new messages, {stored * 20:,} stored"
    print(f"{label}: {statistics.median(spans):.1f} ms\n{label}, sent: {sent} characters")
    store.close()


def restore_line(project, conflict):
    """As a person would: keep the source's lines, and add the fork's one line again."""
    review.reject(project, conflict["id"])
    for path in project.skills.glob("[!.]*/[sS][kK][iI][lL][lL].md"):
        lost = [line for line in (AT_THE_END, IN_THE_MIDDLE) if line not in path.read_text()]
        path.write_text("\n".join([path.read_text(), *lost]) if lost else path.read_text())


def replay(top, clone):
    """Every skill is forked when it first appears, with one line added at its end and one in its middle.

    After each commit, each copy must be upstream's text with just those lines added.
    """
    project, pack, seen = new_project(top, "replay"), top / "pack", Counter()
    git = ["git", "-C", clone]
    log = [*git, "log", "--first-parent", "--reverse", "--format=%H", "--", "skills"]
    for commit in subprocess.check_output(log, text=True).split():
        shutil.rmtree(pack, ignore_errors=True)
        pack.mkdir()
        archive = subprocess.run([*git, "archive", commit, "skills"], capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", pack], input=archive, capture_output=True)
        try:
            asyncio.run(add_pack(project, str(pack)))
        except ToolError:
            seen["commits with no skill to load"] += 1
            continue
        seen["commits"] += 1
        load_library(project)
        for conflict in review.queue(project):
            seen["merges with a conflict"] += 1
            restore_line(project, conflict)
        library = load_library(project)
        seen["problems on load, but for removed sources"] += sum(
            "source is gone" not in each for each in library.problems
        )
        for name, source in library.sources.items():
            if library.is_fork(name):
                check_copy(library.get(name), source, seen)
            elif source.origin == "pack":
                fork(project, source)
                path = project.skills / name / main_file(source.files())
                lines = path.read_text().splitlines(keepends=True)
                lines.insert((len(lines) + 8) // 2, f"{IN_THE_MIDDLE}\n")
                path.write_text("".join(lines))
                seen["skills forked"] += 1
    seen["upstream merges"] = sum(each["author"] == MERGER for each in history(project, SPAN))
    for label, count in seen.items():
        print(f"replay, {label}: {count}")


def check_copy(copy, source, seen):
    def words(skill):
        texts = {name: file.data.decode(errors="replace") for name, file in skill.files().items()}
        for own in (skill.path, f"./skills/{skill.name}", f"skills/{skill.name}", "## Learned"):
            texts = {name: text.replace(own, "") for name, text in texts.items()}
        return {
            name: t.replace(AT_THE_END, "").replace(IN_THE_MIDDLE, "").split() for name, t in texts.items()
        }

    text = copy.files()[main_file(copy.files())].text
    seen["copies checked"] += 1
    seen["copies that lost an edit"] += AT_THE_END not in text or IN_THE_MIDDLE not in text
    seen["copies that differ from upstream otherwise"] += words(copy) != words(source)


def main():
    with tempfile.TemporaryDirectory() as folder:
        top = Path(folder).resolve()
        os.environ.update(ONYX_HOME=str(top / "home"), HOME=str(top))
        if sys.argv[1:]:
            replay(top, sys.argv[1])
            return
        measure_library(top, 500)
        for stored in (50, 5_000):
            measure_distiller(top, stored)


if __name__ == "__main__":
    main()
