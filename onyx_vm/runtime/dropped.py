"""Failures that asyncio drops: those of a task whose `gather` had ended already.

They do not fail the program, which has dealt with the first error and moved on. They are printed at its end,
or in a REPL at the end of the next cell.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Any

from onyx_vm.runtime.failures import MAX_RELATED, format_error
from onyx_vm.runtime.loop import Task

_FAILED: dict[Task[Any], None] = {}


def watch(outer: asyncio.Future[Any], children: Iterable[asyncio.Future[Any]]) -> None:
    """Remember the children that fail with another error than the one that `outer` passes on."""

    def on_child_done(child: Any) -> None:
        # Not `exception()`, which would count as collecting the error.
        if child._exception is not None and child._exception is not outer._exception:
            _FAILED[child] = None

    def on_outer_done(_: object) -> None:
        if outer.cancelled() or outer._exception is not None:
            for child in children:
                if isinstance(child, Task):
                    child.add_done_callback(on_child_done)

    outer.add_done_callback(on_outer_done)


def report() -> list[str]:
    """Each failure that the program has not collected since, told once. asyncio itself has read each one."""
    errors = Counter(format_error(task._exception) for task in _FAILED if task._exception and task.reads <= 1)
    _FAILED.clear()
    notes = [
        f"{'A task' if count == 1 else f'{count} tasks'} failed, and nothing collected the error:\n{text}\n"
        for text, count in list(errors.items())[:MAX_RELATED]
    ]
    if len(errors) > MAX_RELATED:
        notes.append(f"There were {len(errors) - MAX_RELATED} more such errors.\n")
    return notes
