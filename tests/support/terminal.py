"""The real `onyx` command on a pseudo-terminal, with an emulator that shows what a person would see."""

import os
import time

import pexpect
import pyte

from support.project import ONYX

PATIENCE = 60
ESC, TAB, UP, CTRL_C, CTRL_D = "\x1b", "\t", "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, folder, *words, columns=80, rows=500):
        self.screen = pyte.Screen(columns, rows)
        self.raw = ""
        self._stream = pyte.Stream(self.screen)
        environment = {**os.environ, "TERM": "xterm-256color"}
        self.process = pexpect.spawn(
            ONYX, list(words), cwd=folder, env=environment, dimensions=(rows, columns), encoding="utf-8"
        )
        self.process.delaybeforesend = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)

    @property
    def lines(self):
        return self.text.split("\n")

    @property
    def text(self):
        rows = (self.screen.buffer[row] for row in range(max(self.screen.buffer, default=0) + 1))
        lines = ("".join(row[column].data for column in range(max(row, default=0) + 1)) for row in rows)
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def read(self, seconds=0.02):
        """False once the command has closed the terminal."""
        try:
            data = self.process.read_nonblocking(1 << 16, seconds)
        except pexpect.TIMEOUT:
            return True
        except pexpect.EOF:
            return False
        self.raw += data
        self._stream.feed(data)
        return True

    def wait(self, wanted):
        """For a text on the screen, or for a function to return true."""
        deadline = time.monotonic() + PATIENCE
        while not (wanted() if callable(wanted) else wanted in self.text):
            assert self.read() and time.monotonic() < deadline, f"{wanted!r} never came:\n{self.text}"

    def press(self, keys):
        self.process.send(keys)

    def enter(self, line, then=None):
        self.press(f"{line}\r")
        if then:
            self.wait(then)

    def exit_status(self):
        deadline = time.monotonic() + PATIENCE
        while self.read():
            assert time.monotonic() < deadline, f"it never ended:\n{self.text}"
        self.process.close()
        return self.process.exitstatus
