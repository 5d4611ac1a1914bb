"""A command's colours are kept for people, and neither the model nor a secret gets into them."""

from support.server import call

from harness.tools.colours import RESET, with_colours

RED, KEY = "\x1b[31m", "sk-live-0123456789abcdefghij"


def test_colours_outlast_a_cut_and_a_redaction(project, server, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", KEY)
    middle = "".join(f"{number}\n" for number in range(20_000))
    project.write("out.txt", f"{RED}first{RESET} {KEY[:9]}{RED}{KEY[9:]}{RESET}\n{middle}{RED}last{RESET}\n")
    server.script = [call("shell", command="cat out.txt; exit 1"), "Done."]
    project.run("\n@program\nasync def main() -> str:\n    return await run(prompt='Go')", "--id", "r")
    (row,) = project.rows("r", "tool_call")
    shown = with_colours(row.entry().text, row.entry().colours)
    assert shown.startswith(f"{RED}first{RESET} ") and shown.endswith(f"{RED}last{RESET}\n[exit code 1]")
    assert KEY[9:].encode() not in row.data and "\x1b" not in server.requests[1].results[0]
