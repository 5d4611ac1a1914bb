"""`--detach`: the same command again in a session of its own, which lets go of the terminal once it runs."""

import functools
import os
import sys

from harness.config import onyx_home
from onyx_vm.console import print_json, say

_STARTED = "ONYX_DETACHED_FD"


@functools.cache
def _started_pipe() -> int | None:
    number = os.environ.pop(_STARTED, None)
    if number:
        os.set_inheritable(int(number), False)
    return int(number) if number else None


def is_detached() -> bool:
    return _started_pipe() is not None


def relaunch() -> int:
    """Returns 0 once the run has begun. Until then the child has this terminal, to ask and to complain."""
    import subprocess

    reader, writer = os.pipe()
    command = [sys.executable, "-P", "-m", "onyx_vm", *sys.argv[1:]]
    environment = os.environ | {_STARTED: str(writer)}
    child = subprocess.Popen(command, env=environment, pass_fds=[writer], start_new_session=True)
    os.close(writer)
    try:
        return 0 if os.read(reader, 1) else child.wait()
    except KeyboardInterrupt:
        child.terminate()
        raise


def print_id(run: str, status: str, as_json: bool) -> None:
    if as_json:
        print_json({"run": run, "status": status, "result": None, "cost_usd": 0, "error": None})
    else:
        print(run)


def leave(run: str, as_json: bool) -> None:
    print_id(run, "running", as_json)
    say(f"Run {run} goes on in the background. Watch it with: onyx trace {run} --follow")
    sys.stdout.flush()
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    # The journal has all that the run does. This is for what goes wrong around it.
    os.dup2(os.open(onyx_home() / "detached.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), 2)
    if (pipe := _started_pipe()) is not None:
        os.write(pipe, b"1")
        os.close(pipe)
