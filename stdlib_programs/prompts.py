"""Lays out what a prompt refers to, so that the model can tell material from instructions."""

from collections.abc import Iterable


def sections(**parts: str | Iterable[object] | None) -> str:
    """Each part that is not empty, between tags of its name. A list becomes bullets."""
    blocks = []
    for name, part in parts.items():
        text = part if isinstance(part, str) else bullets(part or ())
        if text.strip():
            inside = text.strip().replace(f"</{name}>", f"<\\/{name}>")
            blocks.append(f"\n\n<{name}>\n{inside}\n</{name}>")
    return "".join(blocks)


def bullets(items: Iterable[object]) -> str:
    return "\n".join(f"- {item}" for item in items)


def clip(text: str, limit: int) -> str:
    """The start and the end of a text that is too long."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters left out]\n{text[-(limit // 2) :]}"


def headline(text: str) -> str:
    """The first line, short enough for the title of a commit or a pull request."""
    line = " ".join(text.strip().partition("\n")[0].split())
    return line if len(line) <= 72 else f"{line[:71]}…"
