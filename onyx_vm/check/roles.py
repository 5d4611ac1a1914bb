"""Finds the roles that a program asks for and config.toml does not name, and slips for those that it does."""

import ast
from contextlib import suppress

from harness.errors import ConfigError
from harness.providers.catalog import Models, unset_role_note
from onyx_vm.config import Config
from onyx_vm.source.loader import Problem, Sources
from onyx_vm.source.named_models import model_of, starts


def check_roles(sources: Sources) -> tuple[list[Problem], list[Problem]]:
    """The misspelt names, and the notes."""
    try:
        models = Models(Config.load())
    except ConfigError:  # `onyx doctor` and `onyx run` report a broken file.
        return [], []
    slips, notes = [], []
    for path, module in sources.modules.items():
        for call in _starts(module.text):
            names = model_of(call) or ""
            for role in models.unset_roles(names):
                notes.append(sources.problem(path, call.lineno, f"note: {unset_role_note(role)}"))
            for name in filter(models.probably_meant, map(str.strip, names.split(","))):
                slips.append(sources.problem(path, call.lineno, str(models.unknown(name)).partition("\n")[0]))
    return slips, notes


def _starts(text: str) -> list[ast.Call]:
    with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
        return starts(text)
    return []
