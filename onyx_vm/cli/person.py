"""Asking the person at the terminal."""

import asyncio
import os
import shlex
import sys
from typing import Any

from harness.errors import HarnessError
from onyx_vm.console import json_text, plain, say
from onyx_vm.model.answers import example, read_answer, resolved
from onyx_vm.trace.progress import Progress

_DEEPEST_FIELD = 3
_LEFT_OUT = object()


class Person:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._one_at_a_time = asyncio.Lock()
        self.run = ""
        """Its id, once it has begun."""

    async def ask(self, question: str, schema: dict[str, Any]) -> Any:
        advice = f"In another terminal, this shows how to answer: onyx answer {shlex.quote(self.run)}"
        if not self.run:  # Only a retry asks before its run has begun.
            advice = "Press Ctrl-C, and retry with --keep or --redo-stale."
        return await self._ask(question, schema, advice)

    async def _ask(self, question: str, schema: dict[str, Any], advice: str) -> Any:
        async with self._one_at_a_time:
            with self._progress.hidden():
                say(question)
                try:
                    return await _value("", schema, schema)
                except EOFError:
                    say(f"\nThe terminal's input has ended. {advice}")
                    return await asyncio.Future()

    async def approve(self, flags: list[str]) -> bool:
        question = f"This program needs {' '.join(flags)}. Allow that, and remember it for this project?"
        again = f", and then: onyx resume {shlex.quote(self.run)}" if self.run else ", and run it again with"
        advice = f"Press Ctrl-C{again} {' '.join(flags)}"
        return bool(await self._ask(question, {"type": "boolean"}, advice))


def confirm(question: str) -> bool:
    """For a command that has no run."""
    print(plain(f"{question} [y/N] "), end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


async def _value(name: str, part: dict[str, Any], schema: dict[str, Any], *, optional: bool = False) -> Any:
    """A model is asked for field by field, and anything else in one line."""
    part = resolved(part, schema)
    if name and part.get("description"):
        say(f"{name}: {part['description']}")
    if part.get("properties") and not optional and name.count(".") < _DEEPEST_FIELD:
        fields = {
            field: await _value(
                f"{name}.{field}".lstrip("."), each, schema, optional=field not in part.get("required", ())
            )
            for field, each in part["properties"].items()
        }
        return {field: value for field, value in fields.items() if value is not _LEFT_OUT}
    default = (
        f"(Enter for {json_text(part['default']) if 'default' in part else 'the default'})"
        if optional
        else ""
    )
    prompt = " ".join(filter(None, (name, _hint(part, schema), default, "> ")))
    while True:
        text = await _line(prompt)
        try:
            return (
                _LEFT_OUT
                if optional and not text
                else read_answer(text, part | {"$defs": schema.get("$defs", {})})
            )
        except HarnessError as error:
            say(str(error).partition(" Its schema is")[0])


def _hint(part: dict[str, Any], schema: dict[str, Any]) -> str:
    value = example({key: each for key, each in part.items() if key != "default"}, schema)
    if isinstance(value, bool):
        return "[yes/no]"
    if isinstance(value, dict | list):
        return f"[JSON such as {json_text(value)}]"
    if isinstance(value, str):
        return "" if value == "…" else f"[{value.replace('|', '/')}]"
    return f"[{part.get('type', 'number')}]"


async def _line(prompt: str) -> str:
    """Without a thread, which could not be cancelled when the answer comes another way."""
    print(plain(prompt), end="", file=sys.stderr, flush=True)
    loop, typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(0, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(0)
    if not (line := os.read(0, 1 << 16)):
        raise EOFError
    return line.decode(errors="replace").rstrip("\r\n")
