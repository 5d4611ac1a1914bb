"""Runs the calls of a reply, and is the only code that appends their results."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

import msgspec

from harness.errors import ConfigError, HarnessError, ToolError
from harness.events import ToolEnd, ToolStart
from harness.loop.tokens import IMAGE, clip, entry_size
from harness.messages import Assistant, ToolCall, ToolResult, storable
from harness.pairing import interrupted, unanswered
from harness.redaction import hides_secret, mask_for_model
from harness.schemas import sample_arguments, unstring
from harness.session import Session
from harness.tools.base import Tool, ToolOutput

RESULT_SHARE, ROUND_SHARE = 0.25, 0.35
"""How much of the window one result may take, and all the results of one reply."""
MOST_TOKENS, LEAST_TOKENS = 50_000, 100

_ADVICE = (
    " The result was too large. To see that part, ask for less at a time: "
    "use offset and limit, narrow the query, or send the output to a file and read that in pieces."
)
_MARKERS = (
    "\n[Each `redacted` marker hides a secret from you. The file holds the real value, so no search or "
    "command finds the marker. A file tool can write a marker back to the file that it came from.]"
)
_NOT_RUN = {
    "length": "Not run, and nothing was changed: your reply was cut off at the output limit. "
    "Make the call again with less in it; write a large file in several steps.",
    "refusal": "Not run: the reply was a refusal.",
}


def close_calls(session: Session) -> None:
    for call in unanswered(session.entries):
        session.append(interrupted(call))


def decode_arguments(call: ToolCall, tool: Tool) -> dict[str, Any]:
    try:
        arguments = unstring(msgspec.json.decode(call.arguments.strip() or "{}"), tool.schema)
    except (ValueError, RecursionError) as error:
        raise ToolError(
            f"Not run: the arguments are not valid JSON ({error}). Make the call again."
        ) from None
    if not isinstance(arguments, dict):
        raise ToolError("Not run: the arguments must be a JSON object. Make the call again.")
    return arguments


class ToolRunner:
    def __init__(self, session: Session, tools: Sequence[Tool], window: int) -> None:
        self.errors = 0
        self._session = session
        self._window = window
        self._explained_markers = False
        self._tools: dict[str, Tool] = {}
        for tool in tools:
            if tool.name in self._tools:
                raise ConfigError(
                    f"Two tools are named {tool.name!r}; rename one. `finish` and `give_up` are taken."
                )
            self._tools[tool.name] = tool

    def recover(self) -> None:
        """After a crash. Each call waits for a sync, so only the first open one can have begun."""
        for call in unanswered(self._session.entries)[:1]:
            if (tool := self._tools.get(call.name)) is None or not (tool.read_only or tool.repeatable):
                self._session.append(interrupted(call))

    async def answer(self, reply: Assistant) -> AsyncGenerator[ToolStart | ToolEnd, None]:
        """Run what is still open of the session's last reply. If it stops early, call `close_calls`."""
        room = int(self._window * ROUND_SHARE)
        for batch in self._batches(unanswered(self._session.entries)):
            for call in batch:
                yield ToolStart(call)
            if not ((tool := self._tools.get(batch[0].name)) and (tool.read_only or tool.contained)):
                await self._session.sync()
            others = [asyncio.create_task(self._call(call, reply)) for call in batch[1:]]
            try:
                for call, pending in zip(batch, [self._call(batch[0], reply), *others], strict=True):
                    result = self._result(call, await pending, room)
                    room -= entry_size(result).estimate
                    self.errors += result.is_error
                    self._session.append(result)
                    yield ToolEnd(call, result)
            finally:
                if running := [task for task in others if task.cancel()]:
                    await asyncio.wait(running)

    def _batches(self, calls: list[ToolCall]) -> Iterator[list[ToolCall]]:
        for read_only, group in itertools.groupby(calls, self._is_read_only):
            run = list(group)
            yield from [run] if read_only else ([call] for call in run)

    def _is_read_only(self, call: ToolCall) -> bool:
        return call.name in self._tools and self._tools[call.name].read_only

    async def _call(self, call: ToolCall, reply: Assistant) -> ToolOutput:
        try:
            if reply.stop != "end":
                raise ToolError(_NOT_RUN[reply.stop])
            if (tool := self._tools.get(call.name)) is None:
                raise ToolError(self._no_such_tool(call))
            output = await tool.function(decode_arguments(call, tool))
            if not isinstance(output, str | ToolOutput):
                raise TypeError(f"the tool returned {type(output).__name__}, not text or a ToolOutput")
        except HarnessError as error:
            return ToolOutput(str(error), is_error=True)
        except Exception as error:
            return ToolOutput(f"{type(error).__name__}: {error}", is_error=True)
        return ToolOutput(output) if isinstance(output, str) else output

    def _no_such_tool(self, call: ToolCall) -> str:
        """A weak model copies what it reads last, so the message ends with the call to make."""
        import difflib

        said = f"No tool is named {call.name!r}. There are: {', '.join(self._tools)}."
        for name in difflib.get_close_matches(call.name[:100].lower(), self._tools, 1):
            said += f" Call {name} with {sample_arguments(self._tools[name].schema)}."
        return said

    def _result(self, call: ToolCall, output: ToolOutput, room: int) -> ToolResult:
        tokens = max(min(room, int(self._window * RESULT_SHARE), MOST_TOKENS), LEAST_TOKENS)
        # Redact first: the cut could leave half a key, which nothing would recognise.
        text = storable(clip(mask_for_model(output.text), tokens, _ADVICE))
        if not (self._explained_markers or output.is_error) and hides_secret(text):
            text, self._explained_markers = text + _MARKERS, True
        images = output.images[: max(tokens // IMAGE.estimate, 1)]
        if len(images) < len(output.images):
            text += f"\n[Only {len(images)} of {len(output.images)} images fit. Ask for fewer at a time.]"
        if not output.coloured:
            return ToolResult(call.id, call.name, text, images, output.is_error)
        from harness.tools.colours import colours_for

        colours = colours_for(text, output.coloured)
        return ToolResult(call.id, call.name, text, images, output.is_error, colours)
