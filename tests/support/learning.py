"""What the tests of memory, skills and learning share."""

import json
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest

from harness.learned.changes import changing
from harness.learned.folders import Project
from harness.learning.passes import Learner
from harness.learning.settings import LearningSettings
from harness.learning.transcripts import Said
from harness.messages import Assistant, Text, User
from harness.meter import unmetered
from harness.skills.learned import Learned
from harness.skills.library import load_library
from harness.testing import scripted_model
from support.toolkit import write

GUIDE = "".join(
    f"## Part {n}\n\n" + f"Do step {n} with care, and look at what it prints.\n" * 4 for n in range(6)
)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty project, and a user who has no skills."""
    for name in ("user", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.chdir(tmp_path / "project")
    return Project.at(tmp_path / "project")


def skill_text(name, body=GUIDE, description="Does a thing.", more=""):
    return f"---\nname: {name}\ndescription: {description}\n{more}---\n\n{body}"


def put_skill(root, name, files=None, **parts):
    write(root / name, {"SKILL.md": skill_text(name, **parts), **(files or {})})
    return root / name


def improve(project, name, steps="- Clear the cache first."):
    source = load_library(project).get(name)
    with changing(project, "scout", f"improve {name}") as draft:
        Learned(draft, name).extend(steps, source)
    return project.skills / name


def learn_skill(project, name, steps, agent="chat"):
    with changing(project, "scout", f"create {name}") as draft:
        Learned(draft, name).write(agent, f"About {name}.", "", steps)
    return project.skills / name


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def onyx(*words, status=0):
    done = subprocess.run([sys.executable, "-m", "onyx_vm", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def onyx_json(*words):
    return json.loads(onyx(*words, "--json").stdout)


class Talk:
    """Transcripts in a list."""

    def __init__(self):
        self.said = {}

    def add(self, *messages, agent="chat"):
        self.said.setdefault(agent, []).extend(Said("one", message) for message in messages)
        return self

    def chat(self, text="hello", turns=4, agent="chat"):
        pair = [User(text), Assistant((Text("Fine."),), "scripted/model")]
        return self.add(*(pair * turns)[:turns], agent=agent)

    async def read(self, agent, offsets, limit):
        start = offsets.get("one", 0)
        batch = self.said.get(agent, [])[start : start + limit]
        return batch, {"one": start + len(batch)}


def learner(project, script=(), talk=None, meter=unmetered, **settings):
    """A reply that is a dict goes out as JSON. See `.requests`."""

    def encoded(reply):
        return json.dumps(reply) if isinstance(reply, dict) else reply

    model = scripted_model(
        (lambda request: encoded(script(request))) if callable(script) else map(encoded, script)
    )
    models = SimpleNamespace(get={"deep": model}.__getitem__)
    made = Learner(project, msgspec.convert(settings, LearningSettings), models, meter, talk)
    made.requests = model.provider.requests
    return made
