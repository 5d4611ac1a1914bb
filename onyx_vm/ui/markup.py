"""Markdown, code, diffs, terminal output and values, as trees of elements for the page.

An element is `[selector, attributes, *children]`, where the attributes may be left out. Every selector comes
from this file and every other string becomes a text node, so the page never has HTML to parse.
"""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_by_name, find_lexer_class_for_filename
from pygments.token import Comment, Keyword, Name, Number, String, is_token_subtype
from pygments.util import ClassNotFound
from rich.console import Console
from rich.style import Style
from rich.text import Text

from onyx_vm.model.protocol import encode

Markup = list[Any]

LONGEST_FORMATTED = 200_000
"""Characters. A longer text is shown whole, and plain."""
MOST_DIFF_LINES = 20_000
_DEEPEST_VALUE = 8
_TOKENS = {
    Comment: "comment",
    String: "string",
    Keyword: "keyword",
    Number: "number",
    Name.Decorator: "keyword",
}
_DIFF_LINES = {"+": "pre.added", "-": "pre.removed", "@": "pre.dim", "\\": "pre.dim"}
_FILE_HEADER = re.compile(r"^--- (.*)\n\+\+\+ (.*)\n(?=@@)", re.MULTILINE)
_GIT_FILE = re.compile(r"^(?=diff --git |In the worktree )", re.MULTILINE)
_PLAIN_FILE = re.compile(r"^(?=--- .*\n\+\+\+ .*\n@@|Binary file )", re.MULTILINE)
_markdown = MarkdownIt("js-default")  # It takes no HTML, and has tables.


def plain(text: str) -> Markup:
    return ["pre", text]


@functools.lru_cache(16)  # The page asks for a run's result each second.
def markdown(text: str) -> Markup:
    if len(text) > LONGEST_FORMATTED:
        return plain(text)
    try:
        return [".markdown", *_nodes(SyntaxTreeNode(_markdown.parse(text)))]
    except RecursionError:
        return plain(text)


def _nodes(parent: SyntaxTreeNode) -> Iterator[Markup | str]:
    for node in parent.children:
        match node.type:
            case "text":
                yield node.content
            case "inline":
                yield from _nodes(node)
            case "softbreak" | "hardbreak":
                yield ["br"]
            case "code_inline":
                yield ["code", node.content]
            case "fence" | "code_block":
                yield code(node.content, language=node.info.strip().partition(" ")[0])
            case "link" | "image":
                yield _link(node)
            case "heading":
                yield ["h4", *_nodes(node)]
            case "ordered_list":
                yield ["ol", {"start": node.attrs.get("start", 1)}, *_nodes(node)]
            case _:
                yield [node.tag, *_nodes(node)]


def _link(node: SyntaxTreeNode) -> Markup:
    """An image is a link too, since loading it would tell its server what the address holds."""
    address = str(node.attrs.get("href", node.attrs.get("src")))
    if not address.startswith(("https://", "http://")):
        return ["span", *_nodes(node), f" ({address})"]
    attributes = {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
    return ["a", attributes, *(list(_nodes(node)) or [address])]


def code(text: str, *, language: str = "", path: str = "") -> Markup:
    try:
        lexer = (
            find_lexer_class_for_filename(path) if path else language and find_lexer_class_by_name(language)
        )
    except ClassNotFound:
        lexer = None
    if not lexer or len(text) > LONGEST_FORMATTED:
        return ["pre.code", text]
    return ["pre.code", *(_styled(*piece) for piece in _pieces(text, lexer()))]


def python_lines(text: str) -> list[Markup]:
    lines: list[Markup] = [["span"]]
    for style, piece in _pieces(text.removesuffix("\n"), find_lexer_class_by_name("python")()):
        first, *others = piece.split("\n")
        lines[-1].append(_styled(style, first))
        lines += [["span", _styled(style, other)] for other in others]
    return lines


def _pieces(text: str, lexer: Lexer) -> Iterator[tuple[str, str]]:
    for _, token, piece in lexer.get_tokens_unprocessed(text):
        yield next((name for family, name in _TOKENS.items() if is_token_subtype(token, family)), ""), piece


def _styled(style: str, text: str) -> Markup | str:
    return [f"span.{style}", text] if style else text


def terminal(text: str) -> Markup:
    """What a command printed, in its colours."""
    if "\x1b[" not in text or len(text) > 10 * LONGEST_FORMATTED:
        return ["pre.code", text]
    segments = Text.from_ansi(text.replace("\r\n", "\n")).render(Console())
    return ["pre.code", *(_coloured(each.text, each.style) if each.style else each.text for each in segments)]


def _coloured(text: str, style: Style) -> Markup:
    selector, css = "span.strong" if style.bold else "span", {}
    if (colour := style.color) and not colour.is_default:
        if colour.number is not None and colour.number < 16:
            selector += f".ansi{colour.number % 8}"  # The theme has these, for light and for dark.
        else:
            css["color"] = f"color-mix(in srgb, {colour.get_truecolor().hex} 75%, var(--text))"
    if (ground := style.bgcolor) and not ground.is_default:
        css["background"] = f"color-mix(in srgb, {ground.get_truecolor().hex} 25%, transparent)"
    return [selector, {"style": css}, text]


def edit(old: str, new: str) -> Markup:
    """The lines of `old` that `new` replaces."""
    before, after = (text.split("\n") if text else [] for text in (old, new))
    if len(old) + len(new) > LONGEST_FORMATTED:
        return _diff_lines([*(f"-{line}" for line in before), *(f"+{line}" for line in after)])
    lines = list(difflib.unified_diff(before, after, n=len(before), lineterm=""))
    return _diff_lines(lines[3:])


def patch(text: str, command: str = "") -> Markup:
    """A patch of git or of difflib, file by file. `command` prints all of it."""
    text = text.encode(errors="replace").decode()
    starts = _GIT_FILE if "diff --git " in text[:2000] else _PLAIN_FILE
    return [".patch", *(_file(part, command) for part in starts.split(text) if part)]


def _file(text: str, command: str) -> Markup:
    if header := _FILE_HEADER.search(text):
        name = (header[1] if header[2] == "/dev/null" else header[2]).replace('"', "").partition("/")[2]
        body = text[header.end() :]
    else:
        name, _, body = text.partition("GIT binary patch")[0].partition("\n")
        name = name.rpartition(" b/")[2]
        body += "It is a binary file." if "GIT binary patch" in text else ""
    return [
        "details.file",
        {"open": ""},
        ["summary", name.strip()],
        _diff_lines(body.removesuffix("\n").split("\n"), command),
    ]


def _diff_lines(lines: list[str], command: str = "") -> Markup:
    shown = [[_DIFF_LINES.get(line[:1], "pre"), line] for line in lines[:MOST_DIFF_LINES]]
    if len(lines) > MOST_DIFF_LINES:
        advice = f". To see them: {command}" if command else ""
        shown.append(["pre.dim", f"and {len(lines) - MOST_DIFF_LINES:,} more lines{advice}"])
    return [".diff", *shown]


def value(data: Any) -> Markup:
    """JSON data: text as Markdown, an object as labelled fields, and an array as a list."""
    if isinstance(data, str):
        return markdown(data)
    text = encode(data).decode()
    return ["pre.code", text] if len(text) > LONGEST_FORMATTED else [".value", _value(data, 0)]


def _value(data: Any, depth: int) -> Markup:
    if isinstance(data, str) and data:
        return ["pre", data]
    if not data or not isinstance(data, dict | list) or depth == _DEEPEST_VALUE:
        return ["code", encode(data).decode()]
    if isinstance(data, list):
        return ["ul", *(["li", _value(item, depth + 1)] for item in data)]
    return ["dl", *_fields(data.items(), depth + 1)]


def _fields(items: Iterable[tuple[str, Any]], depth: int) -> Iterator[Markup]:
    for name, item in items:
        yield ["dt", name]
        yield ["dd", _value(item, depth)]
