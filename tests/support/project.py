"""A workspace with programs in it, driven through the real `onyx` command."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ONYX = str(Path(sys.executable).with_name("onyx"))
PRELUDE = (
    "import asyncio; from pydantic import BaseModel; from onyx_vm import ("
    "program, run, spawn, sh, files, tool, state, checkpoint, sleep, ask, inbox, spending, require, restart, "
    "repl, OrchestrationError, AgentError, BudgetExceeded, StateError, Cancelled, CommandFailed, "
    "CommandTimeout, CommandInterrupted, InvalidProgram)"
)


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


class Done:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def result(self):
        assert self.code == 0, self.err
        return self.json["result"]

    @property
    def error(self):
        assert self.code != 0, self.out
        return self.json["error"]

    def __repr__(self):
        return f"exit {self.code}\n{self.out}\n{self.err}"


class Project:
    def __init__(self, path):
        self.path = path
        self._started = []

    def write(self, name, source, prelude=True):
        """NAME.program.py. The API's imports take the blank first line, so line numbers are as written."""
        path = self.path / (name if "." in name else f"{name}.program.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text((PRELUDE if prelude and path.suffix == ".py" else "") + textwrap.dedent(source))
        return path

    def start(self, *words, **options):
        defaults = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options = {"cwd": self.path, "text": True, **defaults, **options}
        self._started.append(subprocess.Popen([ONYX, *map(str, words)], **options))
        return self._started[-1]

    def finish(self, process):
        out, err = process.communicate(timeout=200)
        return Done(process.returncode, out, err)

    def onyx(self, *words, **options):
        return self.finish(self.start(*words, **options))

    def run(self, source, *words, **options):
        """Write main.program.py, and run it with --json."""
        self.write("main", source)
        return self.onyx("run", "main", "--json", *words, **options)

    def record(self, run="last"):
        from onyx_vm.service import Onyx

        with Onyx(self.path) as onyx:
            return onyx.find(run)

    def rows(self, run="last", *kinds):
        """The journal so far, or nothing if the run has not begun."""
        from harness.errors import HarnessError
        from onyx_vm.service import Onyx
        from onyx_vm.store.journal import read_rows

        with Onyx(self.path) as onyx:
            try:
                return read_rows(onyx.store, onyx.find(run).number, kinds=kinds)
            except HarnessError:
                return []

    def wait_for(self, kind, count=1, run="last"):
        wait_until(lambda: len(self.rows(run, kind)) >= count)

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


def children_of(pid):
    path = Path(f"/proc/{pid}/task/{pid}/children")
    return [int(each) for each in path.read_text().split()] if path.exists() else []


def is_alive(pid):
    try:
        os.kill(pid, 0)
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False
