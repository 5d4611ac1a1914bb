import contextlib
import io
import logging
from importlib import import_module

import pytest
from support.project import Done

from onyx_vm.cli import build_parser
from onyx_vm.console import LogHandler


@pytest.fixture
def in_process(request, project, monkeypatch):
    """`onyx run` and `onyx retry` run in the test's own process, which halves what they cost.

    Guests and commands are real processes still. An async test has its own event loop, so it is left alone.
    """
    in_a_process = project.onyx

    def onyx(name, *words, **options):
        if options or name not in ("run", "retry"):
            return in_a_process(name, *words, **options)
        args = build_parser(name).parse_intermixed_args(list(map(str, words)))
        with (
            contextlib.chdir(project.path),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
            monkeypatch.context() as patch,
        ):
            patch.setattr(logging.root, "handlers", [LogHandler(logging.WARNING)])
            code = import_module(f"onyx_vm.cli.commands.{name}").main(args)
        return Done(code, out.getvalue(), err.getvalue())

    if not request.node.get_closest_marker("anyio"):
        monkeypatch.setattr(project, "onyx", onyx)
