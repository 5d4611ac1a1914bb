"""Where a session shows things when there is no terminal: results on standard output, the rest on error."""

import contextlib
import os
from collections.abc import Callable, Iterable

from onyx_vm.console import plain, say
from onyx_vm.trace.outline import Line


class Display:
    width = 100

    def __init__(self, *, prints_results: bool = True) -> None:
        self._prints_results = prints_results
        self.on_closed: Callable[[], None] = lambda: None
        """Called when the reader has left, as `head` does."""

    def note(self, text: str, style: str = "dim", *, one_line: bool = False) -> None:
        """With `one_line`, a terminal cuts it to its width."""
        with contextlib.suppress(OSError):
            say(text)

    def table(self, lines: Iterable[Line]) -> None:
        self.result("\n".join("".join(text for text, _ in line) for line in lines))

    def result(self, text: str, style: str = "") -> None:
        try:
            if self._prints_results:
                print(plain(text) if os.isatty(1) else text, flush=True)
        except OSError:
            # Or Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            self.on_closed()

    def stream(self, text: str) -> None:
        """The next piece of a reply."""

    def end_stream(self) -> None:
        """The reply is whole, or was broken off."""

    def reply(self, text: str, *, final: bool) -> None:
        """The whole of a reply, whether or not it was streamed."""
        (self.result if final else self.note)(text)

    def refresh(self) -> None:
        """What the status line says may have changed."""
