"""The bottom of a terminal, redrawn in place. It imports rich, so a pipe never imports it."""

import os
import sys
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from onyx_vm.console import plain
from onyx_vm.trace.outline import Line


class Screen:
    def __init__(self, stream: TextIO) -> None:
        self._console = Console(file=stream, highlight=False)
        self._takes_stderr = stream is sys.stderr
        self._live: Live | None = None
        self.can_redraw = self._console.is_interactive

    def measure(self) -> tuple[int, int]:
        """Asks the terminal: rich would believe a stale $LINES, and too tall a frame cannot be erased."""
        width, height = os.get_terminal_size(self._console.file.fileno())
        size = self._console.size = (width or 80, height or 24)
        return size

    def draw(self, above: list[Line], frame: list[Line]) -> None:
        """The lines `above` stay, and scroll away."""
        if self._live is None:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=self._takes_stderr,
            )
            self._live.start()
        self._live.update(Group(*map(_text, frame)), refresh=not above)
        if above:
            self._console.print(Text("\n").join(map(_text, above)), soft_wrap=True, overflow="ignore")

    def erase(self) -> None:
        live, self._live = self._live, None
        if live:
            live.stop()


def _text(line: Line) -> Text:
    return Text.assemble(*((plain(text), style) for text, style in line), no_wrap=True, overflow="ellipsis")
