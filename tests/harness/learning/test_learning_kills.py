import os
import subprocess
import sys

import pytest
from support import ROOT
from support.toolkit import write

from harness.errors import ToolError
from harness.learned import changes
from harness.learned.history import history
from harness.learning.settings import PASSES
from harness.memory.tool import edit_memory, memory_prompt


def test_a_kill_at_any_write_of_any_pass_loses_nothing_and_applies_nothing_twice(project):
    env = {**os.environ, "PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(
        [sys.executable, "-m", "support.killed_learning"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kills, *authors = done.stdout.splitlines()
    assert int(kills) > 50
    assert {author.split()[0].rstrip(",") for author in authors} >= set(PASSES)


def test_an_edit_made_after_a_cut_short_change_survives_its_recovery(project, monkeypatch):
    def full_disk(path, file):
        raise OSError(28, "No space left on device")

    edit_memory(project, "you", "chat", "add", "notes", "one")
    with monkeypatch.context() as patch, pytest.raises(ToolError, match="No space"):
        patch.setattr(changes, "store_file", full_disk)
        edit_memory(project, "you", "chat", "add", "notes", "two")
    write(project.agent("chat"), {"MEMORY.md": "- mine\n- one\n"})
    assert memory_prompt(project, "chat").endswith("- mine\n- one\n- two")
    assert len(history(project)) == 2
