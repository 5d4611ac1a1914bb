"""Finds the part of a request that a model refuses, so that the conversation can go on without it.

A refused request is not billed. Servers word their refusals in too many ways to tell which image they mean,
so images are found by trial. The session keeps everything, for a model that takes it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace

import msgspec

from harness.errors import ProviderError
from harness.loop.context import LEAST_OUTPUT
from harness.messages import Assistant, Image, Message
from harness.providers.base import Omissions, Request
from harness.tools.base import Tool

_NOTE = "\n[An image is left out here, because your server refused it. Do not guess what it shows.]"
_TOOL_NUMBER = re.compile(
    r"(?:function_?declarations|tools(?!\[0\]\.function_?declarations))[.\[](\d+)", re.I
)
_NO_TEMPERATURE = re.compile(r"temperature.*(support|deprecated|may only|range)|support.*temperature", re.I)


def without(request: Request, omitted: Omissions) -> Request:
    return replace(
        request,
        messages=[_with_notes(message, omitted.images) for message in request.messages],
        tools=[tool for tool in request.tools if tool.name not in omitted.tools],
        temperature=None if omitted.temperature else request.temperature,
        max_output=min(request.max_output, omitted.output_over or request.max_output),
    )


class Search:
    """Serves one call to one model, from its first refusal on."""

    def __init__(self, known: Omissions) -> None:
        self.omitted = known
        self._known_images = known.images
        self._suspects: Iterator[frozenset[Image]] | None = None

    def narrow(self, request: Request, error: ProviderError) -> str | None:
        """Leave more out, and say what. None if nothing is left to try."""
        if error.excess_tokens:
            limit = (request.max_output - error.excess_tokens) * 9 // 10
            if limit < LEAST_OUTPUT or self.omitted.output_over:
                return None
            self.omitted = replace(self.omitted, output_over=limit)
            return f"with an output limit of {limit:,} tokens"
        if names := _refused_tools(request, str(error)):
            self.omitted = replace(self.omitted, tools=self.omitted.tools | names)
            return f"without the tool {', '.join(sorted(names))}"
        if request.temperature is not None and _NO_TEMPERATURE.search(str(error)):
            self.omitted = replace(self.omitted, temperature=True)
            return "without a temperature"
        if not (error.rejected or "image" in str(error)):
            return None
        self._suspects = self._suspects or _suspects(request)
        if images := next(self._suspects, None):
            self.omitted = replace(self.omitted, images=self._known_images | images)
            return f"with a note in place of {len(images)} {'image' if len(images) == 1 else 'images'}"
        return None


def _refused_tools(request: Request, complaint: str) -> set[str]:
    numbers = set(map(int, _TOOL_NUMBER.findall(complaint)))
    return {
        tool.name
        for number, tool in enumerate(request.tools)
        if isinstance(tool, Tool)
        and tool.optional
        and (number in numbers or re.search(rf"['\"`]{re.escape(tool.name)}['\"`]", complaint))
    }


def _suspects(request: Request) -> Iterator[frozenset[Image]]:
    """The old images, of which there may be too many; each new one; then all the new ones; then all."""
    old: list[Image] = []
    new: list[Image] = []
    for message in request.messages:
        if isinstance(message, Assistant):
            old, new = old + new, []
        else:
            new += message.images
    trials = map(frozenset, (old, *([image] for image in new[:8]), new, old + new))
    return iter(dict.fromkeys(filter(None, trials)))


def _with_notes(message: Message, refused: frozenset[Image]) -> Message:
    if isinstance(message, Assistant) or refused.isdisjoint(message.images):
        return message
    kept = tuple(image for image in message.images if image not in refused)
    text = message.text + _NOTE * (len(message.images) - len(kept))
    return msgspec.structs.replace(message, text=text, images=kept)
