"""Lets an editor follow `from deep_audit import …` to `deep-audit.program.py`.

The stubs are links, in the folder where pyright looks by default, so they never fall behind an edit.
"""

import ast
import os
from pathlib import Path

from harness.errors import HarnessError
from onyx_vm.source.catalog import entry_in
from onyx_vm.source.loader import (
    SHIPPED,
    SUFFIX,
    Sources,
    program_name,
    read_source,
    search_path,
    visible_programs,
)

FOLDER = "typings"


def write_stubs(sources: Sources) -> list[Path]:
    """Link what `sources` holds and what can be imported by name. A file that is not a link is kept."""
    top = sources.workspace / FOLDER
    package = top / SHIPPED.name
    # An editor finds a plain module that lies beside its importer.
    elsewhere = search_path(sources.workspace)
    unfindable = [path for path in sources.modules if path.name.endswith(SUFFIX) or path.parent in elsewhere]
    importable = [*visible_programs(sources.workspace).values(), *unfindable]
    targets = {
        top / f"{program_name(path)}.py": path
        for path in reversed(importable)
        if path.parent != SHIPPED and program_name(path).isidentifier()
    }
    exports = ""
    for path in sorted(SHIPPED.glob("[!_]*.py")):
        name = program_name(path)
        targets[package / f"{name}.py"] = path
        if path.name.endswith(SUFFIX) and (entry := entry_in(ast.parse(read_source(path)), name)):
            exports += f"from .{name} import {entry.name} as {name}\n"
    if package.resolve() != package:
        raise HarnessError(f"{package} leads elsewhere through a link, so no stubs were written.")
    try:
        package.mkdir(parents=True, exist_ok=True)
        for link in [*top.glob("*.py"), *package.glob("*.py")]:
            if link.is_symlink() and (link in targets or os.readlink(link).endswith(SUFFIX)):
                link.unlink()
        links = [link for link in sorted(targets) if not os.path.lexists(link)]
        for link in links:
            inside = targets[link].is_relative_to(sources.workspace)
            link.symlink_to(os.path.relpath(targets[link], link.parent) if inside else targets[link])
        index = package / "__init__.py"
        index.unlink(missing_ok=True)
        index.write_text(exports)
    except OSError as error:
        raise HarnessError(f"Cannot write the stubs: {error}.") from None
    return links
