"""read_file, write_file and edit_file, and the plain blocking functions that programs use."""

import asyncio
import codecs
import contextlib
import io
import itertools
import os
from typing import Annotated, BinaryIO

from msgspec import Meta

from harness.confinement.workspace import Workspace
from harness.errors import ToolError
from harness.messages import Image
from harness.redaction import REDACTED, before_cut, has_marker, mask, unmask
from harness.tools import edit, patterns
from harness.tools.access import MAX_FILE_BYTES, explained, locate
from harness.tools.base import Tool, ToolOutput, tool
from harness.tools.pictures import as_image, image_type
from harness.tools.wrong_paths import advising

PAGE_BYTES, PAGE_LINES = 50_000, 2_000
MAX_SKIPPED_BYTES = 2_000_000_000
_HEAD_BYTES = 8192
_BOM = "\ufeff"

FilePath = Annotated[str, Meta(description="The file's name, after its folders within the working folder.")]
# A weak model copies a bound from a schema as its value, so these have none.
Offset = Annotated[int, Meta(description="For a long file: the first line to show, from 1.")]
Limit = Annotated[int, Meta(description="For a long file: the most lines to show.")]


def file_tools(workspace: Workspace) -> list[Tool]:
    pages: set[int] = set()
    """The hashes of what was read. A weak model copies a file by writing that, line numbers and all."""

    @tool(read_only=True)
    async def read_file(path: FilePath, offset: Offset = 1, limit: Limit = PAGE_LINES) -> str | ToolOutput:
        """Open and read any file, to answer a question about it or look up a value in it: code, text,
        configuration, CSV, a notebook, a PDF or an image. Each line follows its number and a tab."""
        offset, limit = max(offset, 1), limit if limit > 0 else PAGE_LINES
        await asyncio.to_thread(notice_secrets, workspace)
        shown = await asyncio.to_thread(_read, workspace, path, offset, limit)
        if isinstance(shown, str) and shown[0].isdigit():
            pages.add(hash(shown.rstrip()))
        if shown is not None:
            return shown
        from harness.tools.documents import pdf_text

        return _page(io.BytesIO((await pdf_text(workspace, path)).encode()), offset, limit)

    @tool
    def write_file(path: FilePath, content: str) -> str:
        """Write a file: a new one, with any missing folders, or all of an old one's content."""
        if hash(content.rstrip()) in pages:
            raise ToolError(
                "Not written: the number and tab before each line are not part of the file that you read. "
                "Call write_file again, with only the text after each tab."
            )
        if REDACTED in content and _holds_a_secret(workspace, path):
            raise ToolError(
                f"Not written: {path} holds a key that {REDACTED} would replace. Use edit_file on the "
                "other lines, or copy the key's marker exactly as you were shown it."
            )
        with advising(workspace, "write_file", path, creates=True):
            write_text(workspace, path, content, by_model=True)
        return f"Wrote {len(content):,} characters to {path}."

    @tool
    def edit_file(path: FilePath, old: str, new: str, replace_all: bool = False) -> str:
        """Change or fix a file, by replacing the text `old` with `new`.

        Copy `old` exactly, without line numbers. It must match exactly once, unless replace_all is set.
        """
        with advising(workspace, "edit_file", path), locate(workspace, path, write=True) as place:
            content = place.read()
            _refuse_binary(path, content[:_HEAD_BYTES])
            if has_marker(old + new):
                held = content.decode(errors="replace")
                old, new = (unmask(text, held, "Not changed", by_model=True) for text in (old, new))
            content, count = edit.replace(content, old, new, everywhere=replace_all)
            place.replace(content)
        return f"Replaced {count} {'match' if count == 1 else 'matches'} in {path}."

    return [read_file, write_file, edit_file]


def notice_secrets(workspace: Workspace) -> None:
    """Call it before a file's text is shown, which may repeat what a `.env` file holds."""
    workspace.env_files.refresh(str(workspace.cwd))


def read_text(workspace: Workspace, path: str, encoding: str = "utf-8") -> str:
    """The text without a BOM. CRLF endings stay."""
    with locate(workspace, path) as place:
        content = place.read()
    try:
        return content.decode(_known(encoding)).removeprefix(_BOM)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        likely = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "cp1252"
        raise ToolError(
            f"{path} is not {encoding.upper()} text (see line {line}). Save it as UTF-8, or name its "
            f'encoding, as in files.read(path, encoding="{likely}").'
        ) from None


def read_image(workspace: Workspace, path: str) -> Image:
    with locate(workspace, path) as place:
        return as_image(place.read(), path)


def write_text(
    workspace: Workspace, path: str, text: str, encoding: str = "utf-8", *, by_model: bool = False
) -> None:
    """A file that began with a BOM keeps it, since Excel reads a CSV without one as a legacy encoding."""
    if has_marker(text):
        notice_secrets(workspace)
        text = unmask(text, _text_of(workspace, path, encoding), f"{path} was not written", by_model=by_model)
    content, mark = encode_text(path, text, encoding), _BOM.encode(encoding, "ignore")
    with locate(workspace, path, write=True, create=True) as place:
        with contextlib.suppress(FileNotFoundError), place.open() as old:
            if old.read(len(mark)) == mark and not content.startswith(mark):
                content = mark + content
        place.replace(content)


def append_text(workspace: Workspace, path: str, text: str, encoding: str = "utf-8") -> None:
    encode_text(path, unmask(text, "", f"{path} was not written"), encoding)
    with locate(workspace, path, write=True, create=True) as place, place.open("ab") as file:
        file.write(encode_text(path, text, encoding, after=file.tell()))
        file.flush()
        os.fsync(file.fileno())


def holds(workspace: Workspace, path: str, content: bytes, offset: int) -> bool:
    """Whether the file is exactly `content` from `offset` to its end."""
    with locate(workspace, path) as place, place.open() as file:
        file.seek(offset)
        return file.read(len(content) + 1) == content


def exists(workspace: Workspace, path: str) -> bool:
    with explained(f"look for {path}"):
        return workspace.resolve(path).exists()


def find(workspace: Workspace, pattern: str) -> list[str]:
    """The files that match, sorted, or the folders if the pattern ends in a slash.

    As in a shell, .gitignore plays no part, and a wildcard does not match a leading dot.
    """
    return sorted(
        {path for each in patterns.alternatives(pattern) for path in patterns.matches(workspace, each)}
    )


def _read(workspace: Workspace, path: str, offset: int, limit: int) -> str | ToolOutput | None:
    """None for a PDF."""
    with advising(workspace, "read_file", path), locate(workspace, path) as place, place.open() as file:
        head = file.read(_HEAD_BYTES)
        if kind := image_type(head):
            return ToolOutput(f"{path} ({kind})", (as_image(place.read(), path),))
        if head.startswith(b"%PDF-"):
            return None
        _refuse_binary(path, head)
        if path.lower().endswith(".ipynb"):
            from harness.tools.documents import notebook_text

            if cells := notebook_text(place.read().removeprefix(codecs.BOM_UTF8)):
                return _page(io.BytesIO(cells.encode()), offset, limit)
        file.seek(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0)
        return _page(file, offset, limit) if head else "[The file is empty.]"


def _holds_a_secret(workspace: Workspace, path: str) -> bool:
    return mask(text := _text_of(workspace, path)) != text


def _text_of(workspace: Workspace, path: str, encoding: str = "utf-8") -> str:
    try:
        return read_text(workspace, path, encoding)
    except ToolError:
        return ""


def _known(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ToolError(f'{encoding!r} is no text encoding. Use one such as "cp1252" or "utf-16".') from None
    return encoding


def encode_text(path: str, text: str, encoding: str, after: int = 0) -> bytes:
    """The bytes to put `after` so many others. An encoding's own BOM is only for the start of a file."""
    with explained(f"write {path}"):
        content = text.encode(_known(encoding)).removeprefix("".encode(encoding) if after else b"")
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"the text is over the limit of {MAX_FILE_BYTES:,} bytes")
        return content


def _refuse_binary(path: str, head: bytes) -> None:
    if b"\0" in head:
        raise ToolError(f"{path} is binary or UTF-16, not UTF-8 text. Use a command on it, such as iconv.")


def _page(file: BinaryIO, offset: int, limit: int) -> str:
    passed = _skip_lines(file, offset - 1)
    shown: list[str] = []
    room, replaced = PAGE_BYTES, 0
    for number in itertools.count(offset):
        line = file.readline(PAGE_BYTES + 1)
        if not line:
            break
        if len(shown) == limit or (shown and len(line) > room):
            shown.append(f"[More follows. Continue with offset={number}.]")
            break
        text = line[:PAGE_BYTES].decode(errors="replace").removesuffix("\n").removesuffix("\r")
        shown.append(f"{number}\t{before_cut(text) if len(line) > PAGE_BYTES else text}")
        if not replaced and text.count("\ufffd") > line.count("\ufffd".encode()) and len(line) <= PAGE_BYTES:
            replaced = number
        room -= len(line) + len(str(number))
        if len(line) > PAGE_BYTES:
            shown.append(f"[Cut at {PAGE_BYTES:,} bytes. Any further lines start at offset={number + 1}.]")
            break
    if not shown:
        raise ToolError(f"offset={offset} is past the end of the file, which has {passed:,} line breaks.")
    if replaced:
        shown.append(f"[Bytes that are not UTF-8 are shown as \ufffd, first in line {replaced}.]")
    return "\n".join(shown)


def _skip_lines(file: BinaryIO, count: int) -> int:
    """Move past `count` line breaks, a block at a time. Returns how many there were."""
    passed = 0
    while passed < count and (block := file.read(1 << 18)):
        breaks = block.count(b"\n")
        if passed + breaks >= count:
            file.seek(-len(block.split(b"\n", count - passed)[-1]), os.SEEK_CUR)
            return count
        passed += breaks
        if file.tell() > MAX_SKIPPED_BYTES:
            raise ValueError(f"that line is over {MAX_SKIPPED_BYTES:,} bytes in; use a command such as tail")
    return passed
