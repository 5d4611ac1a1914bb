"""Stops a tested run in the middle of its work, and resumes it to its end."""

from harness.messages import Assistant
from onyx_vm.testing import run_program


def run_with_stops(name, input, at, **options):
    """Stops once in each step for which `at(row)` holds."""
    stopped = set()

    def stop_when(row):
        is_new = at(row) and row.step not in stopped
        stopped.update([row.step] if is_new else [])
        return is_new

    ran, count = run_program(name, input, stop_when=stop_when, **options), 0
    while ran.status == "interrupted" and len(stopped) > count:
        count = len(stopped)
        ran.resume(stop_when=stop_when)
    assert count, "the run was never stopped"
    return ran


def in_commands(row):
    return row.kind == "began"


def in_agents(*names):
    """After the first reply of each, and before that has had its effect."""

    def at(row):
        is_named = row.step.rpartition("/")[2].startswith(names)
        return is_named and row.kind == "message" and isinstance(row.entry(), Assistant)

    return at
