"""What must not leak, or be damaged, under default settings."""

import os
from decimal import Decimal

import pytest
from support.server import call

from harness.errors import HarnessError
from onyx_vm.host.agents.tool_limits import ToolLimits
from onyx_vm.mcp_server.ceiling import Ceiling
from onyx_vm.model.records import Limit
from onyx_vm.service import Onyx

ENV = (
    "\ufeffDEBUG=1\r\nexport STRIPE_KEY='sk_live_51Hq8zXw'\r\nDB_PASS = hunter2 # short\r\n"
    "DATABASE_URL=postgres://app:pw0rd@db/app\r\nPOSTGRES_DB=shop_test\r\nPOSTGRES_PASSWORD=shop_test\r\n"
    'PEM_KEY="-----BEGIN-----\nMIIEvQIBADANBg\n-----END-----"\r\n'
)
VALUES = ("51Hq8zXw", "hunter2", "pw0rd", "MIIEvQIBADANBg", "PASSWORD=shop_test", "deep-secret-1")


def agent(options=""):
    return f"\n@program\nasync def main() -> str:\n    return await run(prompt='Work.', {options})\n"


def test_commands_use_a_dotenv_file_and_its_secrets_go_nowhere(project, server, home):
    (project.path / ".env").write_bytes(ENV.encode())
    project.write("api/.env.local", "API_TOKEN=deep-secret-1\n")
    server.script = [
        [call("shell", command="cat .env */.env.*; grep -c hunter .env"), call("read_file", path=".env")],
        call("grep", pattern="=", path=".env"),
        "Done.",
    ]
    source = """
@program
async def main() -> str:
    await run(prompt="Work.")
    return await files.read(".env") + (await sh("cat .env")).stdout
"""
    done = project.run(source)
    assert project.onyx("trace", "last", "--html", "page.html").code == 0
    shown = server.requests[-1].results[0]
    assert "DEBUG=1" in shown and "POSTGRES_DB=shop_test" in shown and "\n1\n[Each" in shown
    assert "STRIPE_KEY='[redacted STRIPE_KEY]'" in shown
    page = project.path / "page.html"
    texts = [
        server.requests[-1].text,
        done.result,
        page.read_text(),
        *(str(row.data) for row in project.rows()),
    ]
    assert [value for value in VALUES if any(value in text for text in texts)] == []
    assert page.stat().st_mode & 0o777 == 0o600


def test_instructions_attachments_and_git_settings_leak_nothing_either(project, server):
    project.write("AGENTS.md", "See @.env for settings.")
    project.write(".env", "A_TOKEN=first-secret-1\n")
    project.write("a/b/prod.env", "B_TOKEN=second-secret-2\n")
    project.write(".git/config", '[remote "origin"]\n\turl = https://me:third-secret-3@git.test/a\n')
    server.script = [call("shell", command="grep url .git/con*"), "Done."]
    assert project.run(agent("attachments=['a/b/prod.env']")).code == 0
    text = server.requests[-1].raw.decode()
    assert "-secret-" not in text and "B_TOKEN=" in text and "@git.test" in text


def test_a_diff_hides_a_secret_that_a_command_copied(project):
    project.write(".env", "A_TOKEN=first-secret-1\n")
    assert project.run("\n@program\nasync def main() -> None:\n    await sh('cp .env copy.txt')\n").code == 0
    patch = project.onyx("diff", "last").out
    assert "+A_TOKEN=" in patch and "first-secret-1" not in patch


def test_hidden_text_is_written_back_as_it_was_or_not_at_all(project, server, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "app_test")
    project.write("c.yml", "db: app_test\nport: 1\n")
    marker = "[redacted POSTGRES_PASSWORD]"
    server.script = [
        call("edit_file", path="c.yml", old=f"db: {marker}", new=f"name: {marker}"),
        [call("write_file", path="new", content=marker), call("shell", command=f"echo '{marker}' > new")],
        f"The name is {marker}.",
    ]
    source = """
@program
async def main() -> int:
    text, errors = (await sh("cat c.yml")).stdout, 0
    await files.write("c.yml", text.replace("1", "2"))
    for copy in (files.write("new", text), files.append("new", text), sh("cat > new", input=text)):
        try:
            await copy
        except OrchestrationError:
            errors += 1
    await files.write("report", await run(prompt="Work."))
    return errors
"""
    assert project.run(source).result == 3
    assert (project.path / "c.yml").read_text() == "name: app_test\nport: 2\n"
    assert not (project.path / "new").exists() and marker in (project.path / "report").read_text()


def test_no_part_of_a_key_shows_where_output_is_cut(project, server, monkeypatch):
    key = "QWERTYUIOP1234567890ASDFGHJKL"
    monkeypatch.setenv("SOME_API_KEY", key)
    project.write("long.txt", "a" * 9_990 + key + "b" * 30_000 + key + "c" * 19_990)
    project.write("line.txt", "a" * 49_990 + key)
    project.write("wide.txt", "a" * 390 + key)
    calls = [call("shell", command="cat long.txt"), call("read_file", path="line.txt")]
    server.script = [*calls, call("grep", pattern="^a", path="wide.txt"), "Done."]
    assert project.run(agent()).code == 0
    results = server.requests[-1].results
    assert len(results) == 3 and all(
        "aaaa" in each and "QW" not in each and "KL" not in each for each in results
    )


@pytest.mark.parametrize(
    ("front", "expected"),
    [
        ("disallowedTools: Write, Edit, Bash", {"read_file", "grep", "glob", "memory"}),
        ("tools: Read, Bash\ndisallowed-tools:\n- bash(rm:*)\n- memory", {"read_file"}),
        ("tools:", set()),
    ],
)
def test_an_agent_file_gives_no_more_tools_than_it_says(project, server, front, expected):
    project.write(".claude/agents/a.md", f"---\n{front}\n---\nLook.")
    assert project.run(agent("type='a'")).code == 0
    assert set(server.requests[0].tools) - {"give_up", "skill"} == expected


@pytest.mark.parametrize(
    ("text", "why"), [(" \n", "it is empty"), ("---\ntools: Edit(docs/**)\n---", "writable=")]
)
def test_an_agent_file_that_cannot_be_followed_is_refused(project, server, text, why):
    project.write(".claude/agents/a.md", text)
    assert why in project.run(agent("type='a'")).error["message"] and not server.requests


def test_an_agent_file_can_allow_only_some_commands(project, server):
    project.write(".claude/agents/a.md", "---\ntools: Bash(echo a:*), Bash(wc -l)\n---\nLook.")
    server.script = [[call("shell", command="echo a b | wc -l"), call("shell", command="touch x")], "Done."]
    assert project.run(agent("type='a'")).code == 0
    assert server.requests[-1].results[0] == "1" and not (project.path / "x").exists()
    limits = ToolLimits(commands=("git diff:*", "npm run *", "make"))
    assert all(
        map(limits.allows, ["git diff", "git  diff 'a;b' 2>&1", "npm run x && make\n", 'git diff "a b"'])
    )
    more = ["git difftool", "'git diff' x", "make x", "X=1 make", "make; rm x", "make &", "make > x", ""]
    more += [
        "git diff $(rm x)",
        'git diff "`rm x`"',
        "make\nrm x",
        "git diff <(rm x)",
        "git diff #'\nrm x\n'",
    ]
    assert list(filter(limits.allows, more)) == []


def test_a_program_cannot_have_a_model_downloaded_without_the_grant(project, server, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    source = agent("model='local/nobody/nothing'")
    assert "--allow-host huggingface.co" in project.run(source).error["message"]
    assert "cannot download it" in project.run(source, "--allow-host", "huggingface.co").error["message"]


def test_servers_hold_shares_of_one_daily_ceiling(project, tmp_path):
    os.mkdir(tmp_path / "other")
    with Onyx(project.path) as here, Onyx(tmp_path / "other") as there:
        first, second = (Ceiling(onyx, Limit(Decimal(5), daily=True)) for onyx in (here, there))
        share = first.take("a", Decimal(4), Decimal(0), None)
        with pytest.raises(HarnessError, match=r"free: \$1.0000"):
            second.take("b", Decimal(4), Decimal(0), None)
        first.give_back(share, Decimal(0))
        assert second.free() == 5


def test_modules_share_a_run_s_state_only_on_purpose(project):
    module = "\nfrom common import Count\nboard = state('board', list[str], [], scope='run')\n"
    module += "count = state('count', Count, scope='run')\n"
    project.write("common.py", "\nclass Count(BaseModel):\n    n: int = 0\n")
    project.write("one.py", module)
    project.write("two.py", module)
    source = """
import one, two
@program
async def main() -> object:
    await one.board.set(["mine"])
    await one.count.set(one.Count(n=1))
    return [await two.board.get(), (await two.count.get()).n]
"""
    assert project.run(source).result == [[], 1]
