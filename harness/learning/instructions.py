"""The files that an agent's instructions come from, and which agents a project has."""

import contextlib
import os
from pathlib import Path

from harness import front_matter
from harness.config import onyx_home
from harness.confinement.git.repository import up_to_top
from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.instructions import instruction_files
from harness.learned.files import read_file, readable
from harness.learned.folders import CHAT, INSTRUCTIONS, UNNAMED, Project


def instructions_of(project: Project, agent: str) -> dict[str, tuple[Path, str]]:
    """Each file's real path and text, by its path from the project. Empty files are left out."""
    with contextlib.closing(Workspace(project.checkout)) as workspace:
        paths = [_agent_files(workspace).get(agent), *instruction_files(workspace)]
    real = [path.resolve() for path in [*paths, project.agent(agent) / INSTRUCTIONS] if path]
    return {
        str(path).removeprefix(f"{project.root}/"): (path, text)
        for path in real
        if (text := readable(read_file(path), path)).strip()
    }


def check_agent(project: Project, agent: str) -> None:
    with contextlib.closing(Workspace(project.checkout)) as workspace:
        known = sorted({CHAT, UNNAMED, *project.agents(), *_agent_files(workspace)})
    if agent not in known:
        raise ToolError(f"There is no agent named {agent!r} here. There are: {', '.join(known)}.")


def _agent_files(workspace: Workspace) -> dict[str, Path]:
    """By the agent's name. The project's are read through its policy, so that no link leads to a secret."""
    own = [Path(top, name) for top in up_to_top(str(workspace.root)) for name in (".onyx", ".claude")]
    found: dict[str, Path] = {}
    for folder in [*own, onyx_home(), Path.home() / ".claude"]:
        for path in sorted(folder.glob("agents/**/*.[mM][dD]")):
            with contextlib.suppress(ToolError, ValueError):
                real = workspace.resolve(str(path)) if folder in own else Path(os.path.realpath(path))
                fields, _ = front_matter.parse(readable(read_file(real), path))
                found.setdefault(str(fields.get("name") or path.stem), real)
    return found
