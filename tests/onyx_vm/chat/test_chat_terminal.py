import signal

import pytest
from support.project import wait_until
from support.server import Reply, call
from support.terminal import CTRL_D, ESC, Terminal

WATCH = '''from onyx_vm import checkpoint, inbox, program


@program
async def watch(target: str) -> str:
    """Report, and do as told."""
    {awaited}checkpoint(f"{{target}} looks odd", name="attention")
    orders = []
    async for order in inbox():
        orders.append(order)
        if order == "finish":
            break
        await checkpoint(f"told to {{order}}", name="attention")
    return " then ".join(orders)
'''
LONG = " ".join(f"word{number}" for number in range(60))


@pytest.mark.parametrize("columns", [80, 200])
def test_it_writes_mends_starts_and_steers_a_program_and_outlives_a_kill(project, server, columns):
    server.script = [
        ["I will write it.", call("write_file", path="watch.program.py", content=WATCH.format(awaited=""))],
        call("check", program="watch"),
        call("edit_file", path="watch.program.py", old='checkpoint(f"{t', new='await checkpoint(f"{t'),
        call("check", program="watch"),
        call("script", code="from watch import watch\nh = await spawn(watch(target='disk'))"),
        LONG,
        call("script", code="await h.notify('look closer')"),
        "I told it to look closer.",
        "It is looking.",
        Reply("Half a repl", stall=True),
        call("script", code="await h.notify('finish')"),
        "I told it to finish.",
        "It has finished.",
    ]
    with Terminal(project.path, "chat", columns=columns) as terminal:
        terminal.wait("\n>")
        terminal.enter("watch the disk", then="It is looking.")
        terminal.enter("/runs", then="● watch")
        terminal.enter("wrap it up", then="Half a repl")
        terminal.process.kill(signal.SIGKILL)
    assert "watch.program.py:7" in server.requests[2].last and "InvalidProgram" in server.requests[2].last
    assert server.requests[4].last == "No mistakes were found."
    assert (
        server.requests[6].last
        == "[Background news, not from the user]\n◆ watch: [attention] disk looks odd\n[End of the news]"
    )
    assert "told to look closer" in server.requests[8].last
    wrapped = [line for line in terminal.lines if line.startswith("word")]
    assert " ".join(wrapped) == LONG and len(wrapped) == {80: 6, 200: 3}[columns]
    assert terminal.lines.count("> watch the disk") == terminal.lines.count("I will write it.") == 1
    assert terminal.text.count("Esc stops it") <= 1

    wait_until(lambda: project.record().status == "interrupted")
    with Terminal(project.path, "chat", "--continue", columns=columns) as terminal:
        terminal.wait("It has finished.")
        terminal.press(CTRL_D)
        assert terminal.exit_status() == 0
    assert "It is looking.\n\n> wrap it up\n" in terminal.text and "onyx chat --continue" in terminal.text
    assert server.requests[10].messages == server.requests[9].messages
    assert "✓ watch ended: look closer then finish" in server.requests[12].last
    assert server.count == 13 and len(project.rows("last", "checkpoint")) == 2


def test_typing_steers_a_turn_and_esc_stops_it_but_not_the_conversation(project, server, home):
    server.configure(home, models=("model", "other"))
    waits = "h = await spawn(sleeper()); await files.write('began', ''); await sleep(1000)"
    define = "@program\nasync def sleeper() -> None:\n    await sleep(1000)\n"
    server.script = [
        call("script", code=define + waits),
        call("script", code="await ask('Which colour?')"),
        call("script", code="print(h, '\\x1b]0;title\\x07')"),
        "Still \x1b[2Jthere.",
        "The summary.",
        "Fresh.",
    ]
    with Terminal(project.path, "chat") as terminal:
        terminal.wait("\n>")
        terminal.enter("first", then=(project.path / "began").exists)
        terminal.enter("typed meanwhile", then=lambda: project.rows("last", "steer"))
        terminal.press(ESC)
        terminal.wait("Stopped.")
        terminal.enter("second", then="answer>")
        terminal.enter("green", then="there.")
        terminal.enter("/compact", then="was summarised")
        terminal.enter("/model nope/nope", then="nope")
        terminal.enter("/model test/other", then="from its next turn")
        terminal.enter("third", then="Fresh.")
        terminal.enter("/cost", then="6 model calls")
    asked = server.requests[1].text
    assert asked.index("first") < asked.index("typed meanwhile") < asked.index("stopped your last turn")
    assert server.requests[2].last == "'green'\n"
    assert "sleeper, running" in server.requests[3].last
    assert "\x1b[2J" not in terminal.raw and "\x1b]0" not in terminal.raw
    assert "The summary." in server.requests[5].text and server.requests[5].model == "other"
    assert "The summary." not in terminal.text


def test_a_program_is_started_by_name_and_asks_for_permission_and_an_answer(project, server, tmp_path):
    project.write(
        "ship-it",
        f"""
        @program(needs=["read:{tmp_path}"])
        async def main(times: int) -> int:
            return times * await ask("How many?", int)
        """,
    )
    with Terminal(project.path, "chat", columns=120) as terminal:
        terminal.wait("\n>")
        terminal.enter("/ship-it times=many", then="/ship-it times=…")
        terminal.enter("/ship-it times=3", then="answer>")
        terminal.enter("yes", then=lambda: server.count == 1)
        terminal.enter("/answer lots", then="does not fit")
        terminal.enter("/answer 14", then=lambda: server.count == 2)
    assert "The user ran this" in server.requests[0].last and "How many?" in server.requests[0].last
    assert server.requests[1].last.endswith("ended: 42\n[End of the news]")
