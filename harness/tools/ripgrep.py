"""Where ripgrep is, and which files it walks."""

import functools
import shutil
import sysconfig
from pathlib import Path

from harness.errors import ToolError


@functools.cache
def ripgrep_program() -> str:
    """The one that is installed with Onyx, whose folder is often not on PATH."""
    found = shutil.which("rg", path=sysconfig.get_path("scripts")) or shutil.which("rg")
    if not found:
        raise ToolError("ripgrep (rg), which comes with Onyx, is missing. Install Onyx again.")
    return str(Path(found).resolve())


def walk_options(target: Path) -> list[str]:
    """Every file under `target` that git would see, also outside a repository. They end the command."""
    options = ["--hidden", "--glob=!.git", "--no-ignore-messages"]
    # Inside a repository this option would bring in the .gitignore files above it.
    if not any((folder / ".git").exists() for folder in (target, *target.parents)):
        options.append("--no-require-git")
    return [*options, "--", str(target)]
