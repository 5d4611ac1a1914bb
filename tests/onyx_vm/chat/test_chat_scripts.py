import asyncio
import subprocess

from support.project import wait_until
from support.server import Failure, Reply, call

from onyx_vm.guide import authoring_guide


def is_main(seen):
    return "script" in seen.tools


def test_one_prompt_with_its_instructions_and_skills_then_another(project, server):
    (project.path / "AGENTS.md").write_bytes("\ufeffAlways rhyme.\r\n".encode())
    server.script = [
        call("skill", name="programs"),
        call("skill", name="models"),
        call("script", code="data = 'x' * 10**6\nimport os"),
        call("script", code="data = 'x' * 10**6"),
        "Done.",
        call("script", code="len(data)"),
        "Again.",
    ]
    first = project.onyx("chat", "-p", "hello")
    assert (first.code, first.out) == (0, "Done.\n")
    system = server.requests[0].system
    assert "\n\nAlways rhyme." in system and "- programs:" in system and "- models:" in system
    assert {"shell", "edit_file", "memory", "script", "check", "runs"} <= set(server.requests[0].tools)
    assert authoring_guide() in server.requests[1].last
    assert "test/model  3     15" in server.requests[2].last
    assert server.requests[3].last.startswith("InvalidProgram: cell-1:2:")

    second = project.onyx("chat", "--continue", "--json", "-p", "and now?")
    assert second.result == "Again." and second.json["cost_usd"] == float(server.billed)
    assert project.onyx("cancel", "last").code == 0 and project.record().status == "cancelled"
    assert server.requests[5].users == ["hello", "and now?"] and server.requests[6].last == "1000000\n"


def test_a_burst_is_one_wake_up_and_busy_agents_never_hold_up_the_main_one(project, server):
    project.write(
        "noisy",
        """
        @program
        async def noisy() -> None:
            await run(prompt="hold the only slot", tools=[])
            for number in range(100):
                await checkpoint(f"step {number}")
            raise ValueError("broke")
        """,
    )
    start = "from noisy import noisy\nawait spawn(noisy())\nawait checkpoint('of the cell itself')"
    turns = iter([call("script", code=start), call("runs"), "Started.", "It broke."])
    released = asyncio.Event()

    async def script(seen):
        if not is_main(seen):
            await released.wait()
            return "ok"
        if seen.turn == 2:
            released.set()
        return next(turns)

    server.script = script
    done = project.onyx("chat", "--max-agents", 1, "-p", "go")
    assert (done.code, done.out) == (0, "Started.\nIt broke.\n")
    own = [seen for seen in server.requests if is_main(seen)]
    assert "● noisy" in own[2].last
    news = own[3].last
    assert "71 earlier items left out" in news and "step 99" in news and "cell itself" not in news
    assert news.endswith("✗ noisy failed at noisy.program.py:7: ValueError: broke\n[End of the news]")


def test_a_question_wakes_it_and_waits_through_a_stop_for_the_users_answer(project, server):
    start = "@program\nasync def gate() -> bool:\n    return await ask('Deploy?', bool)\nawait spawn(gate())"
    server.script = [
        *(call("script", code=start), "Started.", "Shall it deploy?"),
        *(call("answer", text="yes"), "Type /answer yes.", "Deployed."),
    ]
    asked = project.onyx("chat", "-p", "go")
    assert asked.code == 3 and "? gate asks: Deploy? [yes/no]" in server.requests[2].last
    assert project.onyx("chat", "-c", "-p", "do as you think best").code == 3
    assert "answer" not in server.requests[3].tools
    assert "does not fit" in project.onyx("chat", "-c", "-p", "/answer #1 perhaps").err
    assert project.onyx("chat", "-c", "--json", "-p", "/answer #1 yes").result == "Deployed."
    assert "gate ended: true" in server.requests[5].last


def test_news_that_a_kill_cut_off_is_told_on_continuing(project, server):
    start = "@program\nasync def job() -> int:\n    return 7\nawait spawn(job())"
    server.script = [call("script", code=start), Reply("Star", stall=True), "Started.", "Seven."]
    process = project.start("chat", "-p", "go")
    server.wait_for(2)
    process.kill()
    wait_until(lambda: project.record().status == "interrupted")
    assert "runs: none" in project.onyx("resume", "--all").err
    assert project.onyx("chat", "--continue").out == "Started.\nSeven.\n"
    assert server.requests[3].last.endswith("\n✓ job ended: 7\n[End of the news]")


def test_a_spent_budget_or_a_refused_request_fails_the_turn_and_not_the_chat(project, server):
    process = project.start("chat", "--budget", 0.0001, stdin=subprocess.PIPE)
    out, err = process.communicate("hello\n" * 12 + "/cost\n")
    assert process.returncode == 1 and "$0.0001 left" in out
    assert err.count(f"--continue {project.record().id} --budget 10") == 12
    assert server.count == 0
    server.script = [Failure(400, "no such thing"), "Fine."]
    process = project.start("chat", "-c", "--budget", 5, stdin=subprocess.PIPE)
    out, err = process.communicate("one\n/etc/hosts is odd\n")
    assert (process.returncode, out) == (0, "Fine.\n") and "no such thing" in err
    assert server.requests[1].last.endswith("/etc/hosts is odd")


def test_mistakes_are_named_before_a_run_is_recorded(project):
    assert "no chat to continue" in project.onyx("chat", "--continue").err
    no_model = project.onyx("chat", "--json", "-p", "hello")
    assert no_model.code == 2 and "model" in no_model.error["message"] and not project.rows()


def test_instructions_come_from_the_top_of_the_checkout_and_never_through_a_link(project, server, home):
    (project.path / ".git").mkdir()
    (project.path / "agents.md").write_text("From the top.")
    (home / "secret").write_text("hunter2")
    (folder := project.path / "part").mkdir()
    (folder / "AGENTS.md").symlink_to(home / "secret")
    assert project.onyx("chat", "-p", "hello", cwd=folder).out == "ok\n"
    system = server.requests[0].system
    assert "From the top." in system and "could not be read" in system and "hunter2" not in system


def test_heartbeat_wakes_it_only_when_something_needs_attention(project, server):
    beats = iter(["HEARTBEAT_OK", "The disk is full.", "HEARTBEAT_OK"])
    server.script = lambda seen: "Noted." if is_main(seen) else next(beats)
    done = project.onyx("chat", "-p", "/heartbeat interval=0.01 beats=3")
    assert done.code == 0, done
    told = "\n".join(seen.last for seen in server.requests if is_main(seen))
    assert told.count("◆") == 1 and "◆ heartbeat: [attention] The disk is full." in told
    assert "✓ heartbeat ended" in told


def test_it_is_told_of_a_lost_repl_and_scripts_on_in_a_new_one(project, server, home):
    server.configure(home, "max_cpu_seconds = 0.5")
    job = "@program\nasync def job(wait: float) -> int:\n    await sleep(wait)\n    return 7\n"
    server.script = [
        call("script", code=f"{job}await spawn(job(1000))"),
        call("script", code="import itertools\nsum(itertools.count())"),
        "It spun.",
        call("script", code=f"{job}await spawn(job(0.01))"),
        "Started again.",
        "Seven.",
    ]
    assert project.onyx("chat", "-p", "go").out == "It spun.\nStarted again.\nSeven.\n"
    assert server.requests[3].last.endswith("The REPL was ended, and with it: job\n[End of the news]")
    assert server.requests[5].last.endswith("✓ job ended: 7\n[End of the news]")
