"""What a chat shows of its work, and the commands that act on it."""

import subprocess

from PIL import Image
from support.project import wait_until
from support.server import call
from support.terminal import Terminal


def chat(project, *typed, flags=()):
    process = project.start("chat", *flags, stdin=subprocess.PIPE)
    return process.communicate("\n".join(typed) + "\n", timeout=100)


def test_edits_are_diffs_and_turns_are_undone_one_at_a_time_also_after_continuing(project, server):
    notes, made = project.path / "notes", project.path / "made"
    notes.write_text(first := "".join(f"line {number}\n" for number in range(1, 21)))
    edit = call("edit_file", path="notes", old="line 10\n", new="ten \x1b[2J\n")
    server.script = [
        *([call("read_file", path="notes", limit=1), call("glob", pattern="not*"), edit], "Edited."),
        *(call("script", code="await files.write('made', 'new')"), "Made."),
        "Noted.",
    ]
    out, err = chat(project, "edit", "make", "/undo", "/diff")
    assert "offset=2.]\n● glob not*\n  notes\n● edit_file notes\n  notes\n     8   line 8\n" in err
    assert "    10 - line 10\n    10 + ten \\x1b[2J\n    11   line 11\n    12   line 12\n●" in err
    assert "  made (new)\n     1 + new\n" in err and not made.exists()
    assert "\n-line 10\n" in out and "b/made" not in out

    notes.write_text(notes.read_text() + "mine\n")
    out, err = chat(project, "/redo", "/diff", "/undo", "/undo", "/undo", "well?", flags=["-c"])
    assert "b/made" in out and "No turn has changes left" in err
    assert notes.read_text() == f"{first}mine\n" and not made.exists()
    assert server.requests[-1].last.endswith("took back one turn's changes, to: notes]\n\nwell?")
    assert "onyx chat --continue" in project.onyx("retry", "last").err
    assert "Carry on: onyx chat --continue" in project.onyx("trace", "last").out


def test_undo_acts_on_the_chats_folder_and_refuses_a_conflict(project, server, tmp_path):
    server.script = [call("write_file", path="made", content="new"), "Made."]
    run = project.onyx("chat", "--json", "-p", "make").json["run"]
    (project.path / "made").write_text("mine")
    assert "Nothing was changed" in project.onyx("chat", "-c", "-p", "/undo").err
    (elsewhere := tmp_path / "elsewhere").mkdir()
    for folder in (project.path, elsewhere):
        (folder / "made").write_text("new")
    assert project.onyx("chat", "-c", run, "-p", "/undo", cwd=elsewhere).code == 0
    assert (elsewhere / "made").exists() and not (project.path / "made").exists()


def test_a_line_typed_before_a_continued_session_shows_its_question_is_no_answer(project):
    process = project.start("repl", stdin=subprocess.PIPE)
    process.communicate("await ask('Which name?')")
    with Terminal(project.path, "repl", "--continue") as terminal:
        terminal.enter("early", then="Not sent")
        terminal.enter("late", then="'late'")


def test_without_a_terminal_an_answer_names_its_question(project, server):
    server.script = [call("script", code="await ask('Which database shall I drop?')"), "Dropped."]
    asked = project.onyx("chat", "-p", "Tidy up.")
    assert asked.code == 3 and "/answer #1 TEXT" in asked.err
    for text in ("production", "/answer production"):
        refused = project.onyx("chat", "-c", "-p", text)
        assert refused.code == 3 and "Not sent" in refused.err
    assert chat(project, "production", "/answer #1 scratch", flags=["-c"])[0] == "Dropped.\n"
    assert server.requests[1].last == "'scratch'\n"


def test_clear_starts_afresh_and_an_at_sign_attaches_a_file(project, server):
    (project.path / "a b.txt").write_text("the text")
    (project.path / "big.txt").write_text("x" * 300_000)
    (project.path / "bad.png").write_text("no picture")
    Image.new("RGB", (4, 4)).save(project.path / "shot.png")
    server.script = [call("script", code="x = 7"), "One.", call("script", code="x"), "Two.", "Three."]
    message = 'ask @alice of @"a b.txt", @gone.txt and @shot.png.'
    _, err = chat(project, "first", "/clear", "/compact", "@big.txt", "@bad.png", message, "third")
    assert "nothing to summarise" in err and "over the limit" in err and "no such file: gone.txt\n" in err
    assert "The message was not sent. bad.png" in err
    fresh = server.requests[2]
    assert len(fresh.users) == 1 and "the text" in fresh.last and fresh.last.endswith(message)
    assert "image/png" in str(fresh.body) and "check" in fresh.tools and server.requests[3].last == "7\n"
    assert len(server.requests[4].users) == 2


def test_progress_costs_no_turn_and_is_told_with_the_next_message(project, server):
    job = "@program\nasync def job() -> None:\n    await checkpoint('1 of 7 done')\n    await sleep(1000)\n"
    server.script = [call("script", code=f"{job}await spawn(job())"), "Started.", "One is done."]
    with Terminal(project.path, "chat") as terminal:
        terminal.wait("\n>")
        terminal.enter("go", then="Started.")
        terminal.wait("◆ job: 1 of 7 done")
        terminal.enter("/undo", then="No turn has")
        terminal.enter("how far?", then="One is done.")
    assert server.requests[2].last.endswith("◆ job: 1 of 7 done\n[End of the news]\n\nhow far?")


def test_an_answer_reaches_only_the_question_that_the_person_meant(project, server):
    project.write(
        "gates",
        """
        @program
        async def gates() -> list[bool]:
            first = asyncio.create_task(ask("Delete the temp files?", bool))
            while not await files.exists("go"):
                await sleep(0.05)
            return [await ask("Delete production data?", bool), await first]
        """,
    )
    with Terminal(project.path, "repl", columns=120) as terminal:
        terminal.wait(">>>")
        terminal.enter("/gates", then="temp files?")
        terminal.press("/answer yes")
        terminal.wait(">>> /answer yes")
        (project.path / "go").touch()
        terminal.wait("/answer #2 TEXT")
        terminal.enter("", then="changed while you typed")
        terminal.enter("", then="Several questions are open")
        terminal.enter("/answer #2 no", then="Answered: Delete production")
        terminal.enter("/answer #2 yes", then="#2 is not open")
        terminal.enter("/answer yes", then="gates ended: [false,true]")


def test_diff_and_undo_cover_a_write_that_a_kill_cut_short(project, server):
    server.script = [call("shell", command="echo half > half.txt; sleep 100"), "It was cut short."]
    process = project.start("chat", "-p", "Write it.")
    wait_until((project.path / "half.txt").exists)
    process.kill()
    project.finish(process)
    out, err = chat(project, "/diff", "/undo", flags=["--continue"])
    assert (out + err).count("may include edits that you made since") == 3  # Also at the end.
    assert "+half" in out + err and not (project.path / "half.txt").exists()
