"""What a run is doing, on standard error, while it does it."""

from collections.abc import Iterator
from contextlib import contextmanager

from onyx_vm.cli.output import say
from onyx_vm.protocol import Checkpoint, Print
from onyx_vm.store.journal import Row


class Progress:
    def observe(self, row: Row) -> None:
        if row.kind == Checkpoint.kind:
            say(f"checkpoint: {row.read(Checkpoint).message}")
        elif row.kind == Print.kind:
            say(row.read(Print).text.removesuffix("\n"))

    def recall(self, rows: list[Row]) -> None:
        """The past of a resumed run."""

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """While a person is being asked something."""
        yield

    def close(self) -> None:
        pass
