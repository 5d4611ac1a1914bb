"""The host's end of one guest: it takes turns with it, and does not trust what it says."""

import asyncio
import os
import re
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from onyx_vm.guest_process import new_guest
from onyx_vm.model.protocol import LENGTH_BYTES, MAX_FRAME_BYTES, Event, Failure, Load, Request, frame

_decode_requests = msgspec.json.Decoder(list[Request]).decode
_STACK = "Stack (most recent call first):"
_PLACE = re.compile(r'File "(.+)", line (\d+)')
STUCK_AFTER = 3
"""Signals of its CPU timer, one a second, that a guest may leave unanswered."""


@dataclass
class Listener:
    on_requests: Callable[[list[Request]], None]
    on_death: Callable[[Failure | None], None]
    """Gets why, or None if something outside killed the guest."""
    on_turn_end: Callable[[], None] = lambda: None


class Connection(asyncio.BufferedProtocol):
    def __init__(self, listener: Listener, load: Load) -> None:
        self.listener = listener
        self.files = {module.file for module in load.modules}
        """The program's, to tell its lines from ours in a stack."""
        self.has_api = load.api
        self._process = new_guest()
        self._loop = asyncio.get_running_loop()
        self._transport: Any = None
        self._outbox: list[Event] = []
        self._guests_turn = self._taking = False
        self._chunk = memoryview(bytearray(1 << 16))
        self._received = bytearray()
        self._stderr = ""
        self._closed = False

    async def connect(self) -> None:
        os.set_blocking(self._process.stderr, False)
        self._loop.add_reader(self._process.stderr, self._read_stderr)
        self._transport, _ = await self._loop.create_unix_connection(
            lambda: self, sock=socket.socket(fileno=self._process.socket)
        )
        self.send()

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def is_idle(self) -> bool:
        return self._closed or not (self._guests_turn or self._outbox)

    def post(self, *events: Event) -> None:
        if not self._guests_turn and not self._outbox:
            self._loop.call_soon(self.send)
        self._outbox += events

    def send(self) -> None:
        """The events so far, now, unless it is the guest's turn."""
        if self._outbox and self._transport and not self._guests_turn and not self._closed:
            events, self._outbox, self._guests_turn = self._outbox, [], True
            self._transport.write(frame(events))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._chunk

    def buffer_updated(self, nbytes: int) -> None:
        received = self._received
        received += self._chunk[:nbytes]
        if len(received) < LENGTH_BYTES:
            return None
        size = int.from_bytes(received[:LENGTH_BYTES])
        if size > MAX_FRAME_BYTES:
            return self._die(f"The program asked for more than {MAX_FRAME_BYTES:,} bytes of work at once.")
        if len(received) < LENGTH_BYTES + size:
            return None
        try:
            if not self._guests_turn:
                raise ValueError("it spoke out of turn")
            requests = _decode_requests(received[LENGTH_BYTES:])
        except (ValueError, RecursionError) as error:
            return self._die(f"The program's process sent a message that makes no sense: {error}.")
        received.clear()
        self._stderr = ""
        self._taking = True
        self.listener.on_requests(requests)
        self.end_turn()
        return self.listener.on_turn_end()

    def end_turn(self) -> None:
        """Send the events so far. Called while a frame is being taken, it lets the guest work meanwhile."""
        if self._taking:
            self._taking = self._guests_turn = False
            self.send()

    def _read_stderr(self) -> None:
        try:
            data = os.read(self._process.stderr, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._process.stderr)
        self._stderr = (self._stderr + data.decode(errors="replace"))[-100_000:]
        if self._stderr.count(_STACK) >= STUCK_AFTER:
            self._die(
                "The program computed past its limit without waiting for anything. If that is no endless "
                "loop, move the work into `sh`, or raise max_cpu_seconds in config.toml."
            )

    def connection_lost(self, exc: Exception | None) -> None:
        if self._closed:
            return
        self._read_stderr()
        status = self._process.kill()
        if not self._stderr and -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            self.close()
            self.listener.on_death(None)
        else:
            last = self._stderr.strip().rpartition("\n")[2]
            self._die(f"The program's process crashed (status {status}). {last}".strip())

    def _die(self, message: str) -> None:
        if not self._closed:
            self.close()
            places = [(file, int(line)) for file, line in _PLACE.findall(self._stderr) if file in self.files]
            file, line = places[0] if places else (None, None)
            self.listener.on_death(Failure("InvalidProgram", message, file, line))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._process.kill()
            self._loop.remove_reader(self._process.stderr)
            os.close(self._process.stderr)
            if self._transport:
                self._transport.abort()
