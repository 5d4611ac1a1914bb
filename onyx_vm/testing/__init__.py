"""Run a program in a test: on the real VM, with scripted agents and virtual time.

ran = run_program("review", {"pr": 7}, agents={"judge": {"risk": "low", "why": "Only docs."}})
assert ran.result["risk"] == "low" and "7" in ran.agent("judge").prompt
"""

from harness.testing import call
from onyx_vm.testing.recording import replay, save_run
from onyx_vm.testing.running import Message, Ran, run_program
from onyx_vm.testing.scripts import Agent, edit, in_turn, shell, takes, write

__all__ = [
    "Agent",
    "Message",
    "Ran",
    "call",
    "edit",
    "in_turn",
    "replay",
    "run_program",
    "save_run",
    "shell",
    "takes",
    "write",
]
