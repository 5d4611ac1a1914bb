"""Whatever a model or a tool writes, the page gets only elements and attributes that are ours."""

import re

from hypothesis import given, settings
from hypothesis import strategies as st

from onyx_vm.ui import markup

SELECTOR = re.compile(
    r"(p|a|br|hr|em|s|strong|code|pre|span|h4|ul|ol|li|blockquote|table|thead|tbody|tr|th|td|details|summary|)"
    r"(\.[a-z0-9]+)*"
)
PIECES = [
    *(
        "<script>",
        "<img src=x onerror=y>",
        "[a](javascript:x)",
        "![a](https://a.test/b)",
        "<data:x>",
        "[",
        "](",
    ),
    *(
        "\n",
        "\n\n",
        "```",
        "python",
        "# ",
        "> ",
        "- ",
        "7. ",
        "| a |\n|:-|\n",
        "*",
        "~~",
        "---",
        "\\",
        "&lt;",
        "a",
    ),
    *("\x1b[31m", "\x1b[38;2;1;2;3m", "\x1b[44;1m", "\x1b[38;5;", "\x1b]8;;javascript:x\x1b\\", "\r", "\0"),
    *("diff --git a/x b/x\n", "--- a/x\n+++ b/x\n@@ -1 +1 @@\n", "GIT binary patch"),
]


def check(tree):
    assert SELECTOR.fullmatch(tree[0])
    for at, part in enumerate(tree[1:]):
        if isinstance(part, dict):
            assert at == 0 and set(part) <= {"href", "title", "target", "rel", "start", "style", "open"}
            assert part.get("href", "https://").startswith(("https://", "http://"))
        elif not isinstance(part, str):
            check(part)


def text_of(tree):
    return "".join(
        part if isinstance(part, str) else text_of(part) for part in tree[1:] if not isinstance(part, dict)
    )


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_only_known_elements_come_out(text):
    for render in (markup.markdown, markup.terminal, markup.patch):
        check(render(text))


def test_a_patch_is_split_by_file_and_lines_that_look_like_headers_stay_lines():
    first = "--- a/q.sql\n+++ b/q.sql\n@@ -1 +1 @@\n--- old\n+++ new\n"
    second = "--- a/gone.txt\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
    for header in ("", "diff --git a/x b/x\n"):
        _, one, other = markup.patch(header + first.replace("new\n", "new\n z\n") + header + second)
        assert (one[2], other[2]) == (["summary", "q.sql"], ["summary", "gone.txt"])
        assert one[3][2:4] == [["pre.removed", "--- old"], ["pre.added", "+++ new"]]


def test_coloured_output_keeps_its_lines():
    assert text_of(markup.terminal("\x1b[32mok\x1b[0m\r\n\n  next")) == "ok\n\n  next"


def test_markdown_that_is_nested_too_deeply_is_shown_plain():
    text = "*a " * 2000 + "b* " * 2000
    assert markup.markdown(text) == ["pre", text]


def test_a_cut_diff_names_the_command_that_prints_it(monkeypatch):
    monkeypatch.setattr(markup, "MOST_DIFF_LINES", 2)
    patch = "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a\n+b\n"
    assert text_of(markup.patch(patch, "onyx diff r")).endswith("1 more lines. To see them: onyx diff r")
    assert text_of(markup.patch(patch)).endswith("1 more lines")
