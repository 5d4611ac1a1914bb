"""One step's rows, as the entries of its transcript on the page."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness.messages import Assistant, Image, Summary, Text, Thinking, ToolCall, ToolResult, User
from harness.tools.colours import with_colours
from harness.tools.outputs import kept_output
from onyx_vm.model import protocol, records
from onyx_vm.model.records import Row
from onyx_vm.trace.words import arguments_of, dollars, duration, tokens
from onyx_vm.ui import markup
from onyx_vm.ui.markup import Markup

_HIDDEN_KINDS = (
    *("setup", "recipe", "began", "start", "state", "state_update", "looked"),
    *("agent", "agent_start", "model_request"),
)


class Entry(Struct, omit_defaults=True):
    title: str
    body: Markup | None = None
    tone: str = ""
    images: tuple[Image, ...] = ()
    request: int = 0
    """For a model call: its number in the step."""
    output: int = 0
    """For a result that was cut: its row, by which the whole output can be asked for."""
    has_changes: bool = False


def entries(rows: list[Row], kind: str, requests: int = 0) -> Iterator[Entry]:
    """`kind` is the step's, and `requests` how many it made before these rows."""
    for row in rows:
        requests += row.kind == records.ModelRequest.kind
        try:
            yield from _of_row(row, kind, requests)
        except (ValueError, RecursionError):  # A request is recorded before its arguments are checked.
            yield Entry(row.kind, markup.code(row.data.decode(errors="replace")), "bad")


def _of_row(row: Row, kind: str, requests: int) -> Iterator[Entry]:
    if row.kind in records.ENTRY_KINDS:
        yield from _of_session(row)
    elif row.kind == records.ModelCall.kind:
        call = row.read(records.ModelCall)
        used = (
            f"{tokens(usage.input)} in, {tokens(usage.output)} out"
            if (usage := call.usage)
            else "unconfirmed"
        )
        title = f"Request {requests} · {duration(call.seconds)} · {used} · {dollars(call.cost_usd)}"
        yield Entry(title, request=requests)
    elif row.kind in (protocol.Result.kind, protocol.ProgramEnd.kind):
        yield from _ending(row.read(protocol.Result), kind)
    elif row.kind == protocol.Print.kind:
        yield Entry("print", markup.terminal(row.read(protocol.Print).text))
    elif row.kind == records.Changed.kind:
        if paths := [each.path for each in row.read(records.Changed).files]:
            yield Entry("changed", markup.plain("\n".join(paths)), has_changes=True)
    elif row.kind not in _HIDDEN_KINDS:
        fields = {name: item for name, item in msgspec.json.decode(row.data).items() if item or item is False}
        yield Entry(row.kind.replace("_", " "), markup.value(fields) if fields else None)


def _of_session(row: Row) -> Iterator[Entry]:
    match entry := row.entry():
        case User():
            # Not as Markdown: whoever reads a prompt wants to know exactly what it said.
            yield Entry(entry.kind, markup.plain(entry.text), "said", entry.images)
        case Summary():
            yield Entry("summary", markup.markdown(entry.text), "said")
        case ToolResult():
            output = row.seq if kept_output(entry.text) else 0
            tone = "bad" if entry.is_error else ""
            body = markup.terminal(with_colours(entry.text, entry.colours))
            yield Entry(f"← {entry.name}", body, tone, entry.images, output=output)
        case Assistant():
            for part in entry.parts:
                if isinstance(part, Text):
                    yield Entry("reply", markup.markdown(part.text))
                elif isinstance(part, Thinking):
                    yield Entry("thinking", markup.markdown(part.text), "dim")
                else:
                    yield _call(part)


def _call(call: ToolCall) -> Entry:
    title, arguments = f"→ {call.name}", arguments_of(call)
    match call.name, arguments:
        case "edit_file", {"path": str(path), "old": str(old), "new": str(new), **rest}:
            everywhere = ", at every match" if rest.get("replace_all") else ""
            return Entry(f"{title} {path}{everywhere}", markup.edit(old, new), "asked")
        case "write_file", {"path": str(path), "content": str(content)}:
            return Entry(f"{title} {path}", markup.code(content, path=path), "asked")
        case "shell", {"command": str(command), **rest}:
            options = "".join(f" · {name} {item}" for name, item in rest.items())
            return Entry(title + options, markup.code(command, language="bash"), "asked")
        case _, dict():
            return Entry(title, markup.value(arguments), "asked")
    return Entry(title, markup.code(call.arguments), "asked")


def _ending(result: protocol.Result, kind: str) -> Iterator[Entry]:
    value: Any = result.value
    if error := result.error:
        yield Entry(error.type, markup.plain(error.message), "bad")
    elif kind in (protocol.Sh.kind, protocol.Worktree.kind):
        code, out, err, timed_out = value
        title, tone = "timed out" if timed_out else f"exit {code}", "bad" if code or timed_out else ""
        yield Entry(title, markup.terminal(out) if out else None, tone)
        if err.strip():
            yield Entry("standard error", markup.terminal(err))
    elif value is not None:
        yield Entry("result", markup.value(value), "good")
