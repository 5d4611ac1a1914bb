"""HTML on standard input to Markdown on standard output; the argument is the page's address.

It is a process of its own because a small page can be written to need gigabytes, or hours.
"""

import contextlib
import resource
import sys

from html_to_markdown import ConversionOptions, PreprocessingOptions, convert

MAX_MEMORY_BYTES = 600_000_000
MAX_CHARACTERS = 10_000_000


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    options = ConversionOptions(
        base_url=sys.argv[1],
        extract_metadata=False,
        compact_tables=True,
        inline_data_media="alt_text_only",
        exclude_selectors=["svg"],
        # It would drop menus, which lead on, and forms, which on some sites hold the whole page.
        preprocessing=PreprocessingOptions(enabled=False),
    )
    result = convert(sys.stdin.buffer.read().decode(), options)
    notes = dict.fromkeys(f"[{warning.message}]" for warning in result.warnings)
    text = "\n".join([(result.content or "").strip(), *notes])
    if len(text) > MAX_CHARACTERS:
        sys.exit(f"its text is over the limit of {MAX_CHARACTERS:,} characters")
    sys.stdout.buffer.write(text.encode())


if __name__ == "__main__":
    main()
