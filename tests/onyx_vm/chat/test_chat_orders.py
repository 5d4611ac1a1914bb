"""What a chat must not lose or mix up: waiting messages, urgent news, and which chat is continued."""

import asyncio
import subprocess

from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from support.project import wait_until
from support.repositories import repository
from support.server import Reply, call

from onyx_vm.chat.completion import Words
from onyx_vm.chat.conversation import Chat
from onyx_vm.chat.display import Display
from onyx_vm.service import Onyx


def test_messages_that_wait_at_a_stop_are_told_with_the_next_one(project, server):
    server.script = ["Hello.", Reply("A summ", stall=True), "Both."]

    async def talk():
        with Onyx(project.path) as onyx:
            chat = Chat(onyx, Display())
            started = await chat.start(model=None)
            chat.order("say", "first " * 2000)
            await chat.until(lambda: chat.last_reply and chat.is_idle)
            chat.order("compact")
            await asyncio.to_thread(wait_until, lambda: server.count == 2)
            chat.order("say", "typed meanwhile")
            chat.stop()
            await chat.until(lambda: chat.is_idle)
            chat.order("say", "and this")
            await chat.until(lambda: chat.last_reply == "Both." and chat.is_idle)
            chat.leave()
            await started.outcome()

    asyncio.run(talk())
    assert server.requests[2].last.endswith("typed meanwhile\n\nand this")


def test_an_early_failure_is_told_however_much_news_follows(project, server):
    cell = """
@program
async def breaks() -> None:
    raise ValueError("broke early")
@program
async def noisy() -> None:
    await sleep(0.01)
    await asyncio.gather(*(checkpoint(f"step {number}") for number in range(100)))
await spawn(breaks())
await spawn(noisy())
"""
    server.script = lambda seen: "Noted." if seen.turn else call("script", code=f"import asyncio{cell}")
    assert project.onyx("chat", "-p", "go").code == 0
    (news,) = (seen.last for seen in server.requests if "left out" in seen.last)
    assert "broke early" in news and "step 99" in news and "step 5\n" not in news


def test_continue_takes_this_folders_chat_and_not_a_newer_one_of_the_project(project, server):
    repository(project.path, {"part/file": ""})
    here = project.onyx("chat", "--json", "-p", "at the top").json["run"]
    assert project.onyx("chat", "-p", "in a part", cwd=project.path / "part").code == 0
    assert project.onyx("chat", "--continue", "--json", "-p", "again").json["run"] == here


def test_an_empty_chat_or_another_kind_of_run_is_not_continued(project, server):
    assert project.onyx("chat").code == 0
    assert "no chat to continue" in project.onyx("chat", "--continue").err
    assert project.run("\n@program\nasync def main():\n    await ask('Well?')", "--id", "plain").code == 3
    assert "is no chat" in project.onyx("chat", "--continue", "plain").err


def test_work_that_a_cell_waits_for_is_no_news(project, server):
    cell = "@program\nasync def job() -> int:\n    return 7\nawait run(job())"
    server.script = [call("script", code=cell), "Seven."]
    done = project.onyx("chat", "-p", "go")
    assert (done.out, server.count) == ("Seven.\n", 2) and "job ended" not in done.err


def test_a_continued_chat_takes_the_model_that_is_named(project, server, home):
    server.configure(home, models=("model", "other"))
    assert project.onyx("chat", "-p", "one").code == 0
    assert project.onyx("chat", "--continue", "--model", "test/other", "-p", "two").code == 0
    assert [seen.body["model"] for seen in server.requests] == ["model", "other"]


def test_commands_with_nothing_to_act_on_say_so(project, server):
    process = project.start("chat", stdin=subprocess.PIPE)
    said = "".join(process.communicate("/runs\n/answer yes\n", timeout=100))
    assert "Nothing is running." in said and "There is no open question." in said


def test_a_chat_completes_commands_and_not_python(project):
    with Onyx(project.path) as onyx:
        words = Words(Chat(onyx, Display()))
        offered = [list(words.get_completions(Document(text), CompleteEvent())) for text in ("/und", "prin")]
    assert [[each.text for each in found] for found in offered] == [["undo"], []]
