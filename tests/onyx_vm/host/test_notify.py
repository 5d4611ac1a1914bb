"""Where `onyx notify` sends a text, and that the text is never taken for an order or lost."""

import subprocess

import pytest
from support.project import wait_until

MAIL = "from onyx_vm import inbox\nasync def first():\n    return await anext(inbox())\n"


def waiting(project, top, body):
    """A detached run that does `body` once its question is answered."""
    project.write("mail.py", MAIL, prelude=False)
    project.write("main", f"\n{top}\n@program\nasync def main() -> str:\n    await ask('Go?')\n    {body}\n")
    assert project.onyx("run", "main", "--detach").code == 0
    project.wait_for("ask")


def ended(project):
    assert project.onyx("answer", "last", "yes").code == 0
    wait_until(lambda: project.record().outcome)
    return project.record().outcome


@pytest.mark.parametrize(
    "top, body",
    [
        ("# inbox()", "return 'inbox()'"),
        ("async def unused():\n    return await anext(inbox())", "return ''"),
        ("import mail", "return str(mail)"),
        ("@program\nasync def child() -> str:\n    return await anext(inbox())", "return await child()"),
    ],
)
def test_a_program_that_cannot_read_its_inbox_refuses_a_message(project, top, body):
    waiting(project, top, body)
    refused = project.onyx("notify", "last", "hello")
    assert project.onyx("cancel", "last").code == 0
    assert refused.code == 2 and "does not read its inbox()" in refused.err


@pytest.mark.parametrize(
    "top, body",
    [
        ("from onyx_vm import inbox as post", "return await anext(post())"),
        ("import onyx_vm as vm", "return await anext(vm.inbox())"),
        ("import mail", "return await mail.first()"),
        ("", "from mail import first; return await first()"),
        (
            "class Box:\n    def read(self):\n        return inbox()\nALL = [Box()]",
            "return await anext(ALL[0].read())",
        ),
    ],
)
def test_a_program_that_reads_its_inbox_later_gets_the_message(project, top, body):
    waiting(project, top, body)
    assert project.onyx("notify", "last", "hello").code == 0
    assert ended(project).result == "hello"


@pytest.mark.parametrize("then", ["pass", "await restart(again=True)"])
def test_unread_messages_are_in_the_output_and_the_trace(project, then):
    project.write(
        "main",
        f"""
        @program
        async def main(again: bool = False) -> str:
            if not again:
                await sh("until [ -e go ]; do sleep 0.05; done")
                {then}
            return await anext(inbox())
        """,
    )
    process = project.start("run", "main")
    project.wait_for("sh")
    assert [project.onyx("notify", "last", text).code for text in ("one", "two")] == [0, 0]
    (project.path / "go").touch()
    done, unread = project.finish(process), "main ended without reading this message: two"
    assert done.out == "one\n" and unread in done.err
    assert unread in project.onyx("trace", "last", "main").out


TEXTS = ["/end of day: please summarise", "/cell print(6 * 7)", "/stop", "/model other"]


def test_a_text_with_a_slash_is_a_message_to_a_chat(project, server):
    server.script = lambda seen: "Noted."
    process = project.start("chat", stdin=subprocess.PIPE)
    project.wait_for("program")
    for text in TEXTS:
        assert project.onyx("notify", "last", text).code == 0
        wait_until(lambda: server.requests and text in server.requests[-1].users)  # noqa: B023
    assert project.finish(process).code == 0 and project.record().status == "suspended"


def test_a_text_with_a_slash_is_printed_by_a_repl(project):
    process = project.start("repl", stdin=subprocess.PIPE)
    project.wait_for("program")
    assert [project.onyx("notify", "last", text).code for text in TEXTS] == [0] * 4
    project.wait_for("print", 4)
    assert project.finish(process).out.splitlines() == TEXTS
