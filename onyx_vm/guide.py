"""The guide that teaches a model to write programs. It is the manual's own pages, so it cannot drift."""

from pathlib import Path

PAGES = ("programs.md", "state.md", "budgets.md")


def authoring_guide() -> str:
    package = Path(__file__).parent
    # A wheel carries the manual inside the package, and a checkout has it beside.
    folder = package / "docs" if (package / "docs").is_dir() else package.parent / "docs"
    return "\n\n".join((folder / page).read_text("utf-8").strip() for page in PAGES)
