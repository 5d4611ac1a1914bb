"""The user's check command, and the inputs that several programs have in common."""

from typing import Annotated

from onyx_vm import CommandTimeout, sh

Check = Annotated[str | None, "A shell command that must exit with 0, such as `pytest -q`."]
Setup = Annotated[str | None, "A shell command that prepares each new worktree, such as `uv sync`."]
Folder = Annotated[str, "The folder to work in."]

CHECK_SECONDS = 1800
SHOWN_OUTPUT = 4000


async def check_failure(check: str | None, cwd: str = ".") -> str | None:
    """Run the check. Returns what went wrong, or None if it passes or there is none."""
    if not check:
        return None
    try:
        done = await sh(check, cwd=cwd, check=False, timeout=CHECK_SECONDS, rerun=True)
    except CommandTimeout as timeout:
        return str(timeout)
    if done.code == 0:
        return None
    output = f"{done.stdout[-SHOWN_OUTPUT:]}\n{done.stderr[-SHOWN_OUTPUT:]}".strip()
    return f"`{check}` exited with status {done.code}.\n{output}".strip()
