"""A citation holds if its quote is really at its source. No model has a say in that."""

import re
from bisect import bisect_right
from itertools import accumulate

from pydantic import BaseModel, Field

from onyx_vm import ToolFailed, files, tool

MAX_PAGE_PARTS = 20
MIN_FRAGMENT = 8
"""A shorter quote could be found anywhere, so it must be a whole line."""
_NEXT_PART = re.compile(r"\n\[The page has [\d,]+ characters\. Continue with offset=(\d+)\.\]\Z")


class Citation(BaseModel):
    source: str = Field(description="The path of a file, or the address of a web page.")
    line: int | None = Field(None, description="The line of the file where the quote starts.")
    quote: str = Field(description="A line or a sentence that shows the claim, copied exactly.")

    def __str__(self) -> str:
        return f"{self.source}:{self.line}" if self.line else self.source


class Sources:
    """Reads each source once."""

    def __init__(self, cwd: str, web: bool) -> None:
        self.cwd, self.web = cwd, web
        self._lines: dict[str, list[str]] = {}

    async def confirm(self, citation: Citation) -> Citation | None:
        """The citation with the line where its quote really is, or None if the quote is not there."""
        is_page = citation.source.startswith(("http://", "https://"))
        if citation.source not in self._lines:
            self._lines[citation.source] = (
                (await self._read(citation.source, is_page)).removeprefix("\ufeff").split("\n")
            )
        found = lines_with(citation.quote, self._lines[citation.source])
        if not found:
            return None
        nearest = min(found, key=lambda line: abs(line - (citation.line or 0)))
        return citation.model_copy(update={"line": None if is_page else nearest})

    async def _read(self, source: str, is_page: bool) -> str:
        try:
            if is_page:
                return await _page(source) if self.web else ""
            return await files.read(source if source.startswith("/") else f"{self.cwd}/{source}")
        except ToolFailed:
            return ""


def lines_with(quote: str, lines: list[str]) -> list[int]:
    """The lines on which the quote starts, however it is indented or wrapped."""
    wanted, squeezed = "".join(quote.split()), ["".join(line.split()) for line in lines]
    if not re.search(r"\w", wanted):
        return []
    if len(wanted) < MIN_FRAGMENT:
        return [number for number, line in enumerate(squeezed, 1) if line == wanted]
    ends = list(accumulate(map(len, squeezed)))
    return [
        bisect_right(ends, each.start()) + 1 for each in re.finditer(re.escape(wanted), "".join(squeezed))
    ]


async def _page(url: str) -> str:
    text, offset = "", 0
    for _ in range(MAX_PAGE_PARTS):
        part = await tool("web_fetch", url=url, offset=offset)
        if not (more := _NEXT_PART.search(part)):
            return text + part
        text, offset = text + part[: more.start()], int(more[1])
    return text
