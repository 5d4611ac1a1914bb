"""What may have had an effect beyond this machine does not repeat for a changed file, unless it is named."""

import shutil

import pytest
from support.journals import edit_journal
from support.server import call
from support.toolkit import loopback_site

pytestmark = pytest.mark.usefixtures("in_process")


def program(*lines):
    head = "; from onyx_vm import fetch, py, secret\n@program\nasync def main() -> None:\n"
    return head + "".join(f"    {line}\n" for line in lines)


def began(project):
    return [row.step for row in project.rows("last", "began")]


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ('await sh("cat code.txt", env={"KEY": secret("CRM")})', ["--allow-secret", "CRM"]),
        ("await py('helper:go')", ["--allow-net"]),
        ("await run(prompt='Go')", ["--allow-net"]),
        ("await run(prompt='Go', approve=lambda call: True)", ["--allow-net"]),
    ],
)
def test_it_is_asked_about(project, server, monkeypatch, line, flags):
    monkeypatch.setenv("CRM", "a-long-token-4711")
    server.script = [call("read_file", path="code.txt"), call("shell", command="true"), "done"]
    project.write("helper.py", "def go() -> int:\n    return 1\n", prelude=False)
    project.write("code.txt", "old")
    assert project.run(program(line), *flags).code == 0
    project.write("code.txt", "new")
    asked = project.onyx("retry", "last", "--redo-stale")
    assert asked.code == 2 and "code.txt" in asked.err and "only if --redo names it" in asked.err


def test_a_run_without_snapshots_passes_on_that_it_had_the_network(project, home):
    project.run(program('await sh("echo > a")'), "--allow-net")
    (project.path / "b").write_text("")
    shutil.rmtree(home / "snapshots")
    assert project.onyx("retry", "last", "--keep").code == 0
    (project.path / "b").write_text("new")
    assert project.onyx("retry", "last", "--redo-stale").code == 2


@pytest.mark.parametrize(
    ("options", "flags", "code"),
    [("env={'KEY': secret('CRM')}", ["--allow-secret", "CRM"], 2), ("net=False", ["--allow-net"], 0)],
)
def test_a_command_from_before_snapshots_is_judged_by_what_it_was_given(
    project, home, monkeypatch, options, flags, code
):
    monkeypatch.setenv("CRM", "a-long-token-4711")
    assert project.run(program(f"await sh('true', {options})"), *flags).code == 0
    edit_journal(home, "DELETE FROM journal WHERE kind IN ('briefing', 'snapshot', 'looked')")
    assert project.onyx("retry", "last", "--redo-stale").code == code


def test_a_post_is_not_sent_again_after_a_step_has_left_other_files(project):
    with loopback_site() as site:
        site.pages["/"] = 200, {}, b"ok"
        project.write("code.txt", "old")
        source = program(
            'await sh("cp code.txt built.txt", net=False, name="build")',
            f'await fetch("{site.url}", json={{"pay": 1}})',
            f'await fetch("{site.url}")',
        )
        assert project.run(source, "--allow-host", site.host).code == 0
        project.write("code.txt", "new")
        assert project.onyx("retry", "last", "--redo-stale").code == 0
        assert "main/build" in began(project)
        assert [bool(each.body) for each in site.requests] == [True, False, False]
