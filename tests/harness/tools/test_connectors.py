import asyncio
import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from support.npm import npm_command
from support.project import wait_until
from support.toolkit import PNG, call, toolbox, write

from harness.errors import ConfigError, ToolError
from harness.redaction import redact
from harness.tools.connectors import tool_names

pytestmark = pytest.mark.anyio

SUPPORT = ROOT / "tests" / "support"
FAULTY = [sys.executable, str(SUPPORT / "mcp_server.py")]


def serving(command, more=""):
    return contextlib.aclosing(toolbox(f"[mcp.s]\ncommand = {json.dumps(command)}\n{more}"))


def shorten_timeout(box, seconds):
    """Only once it has started, which takes long on a busy machine."""
    box._servers["s"].timeout = seconds


def is_running(pid):
    return Path("/proc", pid).exists()


async def test_the_everything_server(workspace):
    async with serving(npm_command("mcp-server-everything")) as box:

        def use(name, **arguments):
            return call(workspace, f"s__{name}", box, **arguments)

        echoes = await asyncio.gather(*(use("echo", message=f"é{number}") for number in range(20)))
        assert [echo.text for echo in echoes] == [f"Echo: é{number}" for number in range(20)]
        assert "5" in (await use("get-sum", a=2, b=3)).text
        assert (await use("get-sum", a="two")).is_error
        assert (await use("get-tiny-image")).images[0].media_type == "image/png"
        assert "temperature" in json.loads((await use("get-structured-content", location="Chicago")).text)
        assert "](demo://" in (await use("get-resource-links", count=2)).text
        assert "plaintext resource" in (await use("get-resource-reference")).text
        assert "completed" in (await use("trigger-long-running-operation", duration=0.1, steps=2)).text


async def test_the_filesystem_server_and_a_read_agent(workspace, root):
    write(root, {"cat.png": PNG})
    async with serving([*npm_command("mcp-server-filesystem"), str(root)]) as box:
        await call(workspace, "s__write_file", box, path=str(root / "f"), content="hello")
        assert (await call(workspace, "s__read_text_file", box, path=str(root / "f"))).text == "hello"
        assert (await call(workspace, "s__read_media_file", box, path=str(root / "cat.png"))).images
        assert (await call(workspace, "s__read_text_file", box, path=str(root.parent / "f"))).is_error
        general = {tool.name for tool in await box.select(workspace)}
        for names in (None, ["s__*"]):
            reading = {tool.name for tool in await box.select(workspace, names, read_only=True)}
            assert {name for name in general - reading if name.startswith("s__")} == {
                f"s__{name}" for name in ("write_file", "edit_file", "create_directory", "move_file")
            }
        with pytest.raises(ConfigError, match="read agent"):
            await box.select(workspace, ["s__write_file"], read_only=True)
        with pytest.raises(ConfigError, match=r"There are: .*s__write_file"):
            await box.select(workspace, ["s__wirte_file"])


async def test_a_server_starts_once_on_first_use_apart_from_the_workspace(workspace, root, home, monkeypatch):
    monkeypatch.setenv("OTHER_API_KEY", "not for it")
    monkeypatch.setenv("GIVEN", "for it")
    monkeypatch.setenv("PATH", f"{root}/.venv/bin:.:{os.environ['PATH']}")
    monkeypatch.chdir(root)
    async with serving(FAULTY, 'env.MINE = "<${GIVEN}>"') as box:
        await box.select(workspace, ["read_file"])
        assert not (home / "mcp").exists()
        [pid] = {
            out.text for out in await asyncio.gather(*(call(workspace, "s__pid", box) for _ in range(5)))
        }
        about = json.loads((await call(workspace, "s__about_me", box)).text)
        assert is_running(pid)
    assert not is_running(pid)
    assert about["cwd"] == str(home / "mcp/s")
    assert about["env"]["MINE"] == "<for it>"
    assert "OTHER_API_KEY" not in about["env"]
    assert not {f"{root}/.venv/bin", "."} & set(about["env"]["PATH"].split(":"))


@pytest.mark.parametrize("fault", ["die", "freeze"])
async def test_a_server_that_dies_or_hangs_is_a_tool_error_and_is_started_again(workspace, fault):
    async with serving(FAULTY) as box:
        first = (await call(workspace, "s__pid", box)).text
        shorten_timeout(box, 0.5)
        with pytest.raises(ToolError, match=f"was lost in {fault}"):
            await call(workspace, f"s__{fault}", box)
        shorten_timeout(box, 120)
        assert (await call(workspace, "s__pid", box)).text != first
    assert not is_running(first)


async def test_a_slow_or_cancelled_call_leaves_the_server_to_others(workspace):
    async with serving(FAULTY) as box:
        starter = asyncio.create_task(call(workspace, "s__pid", box))
        await asyncio.sleep(0.05)
        starter.cancel()
        first = (await call(workspace, "s__pid", box)).text
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(call(workspace, "s__slow", box), 0.1)
        shorten_timeout(box, 2)
        with pytest.raises(ToolError, match="failed in slow: no answer within"):
            await call(workspace, "s__slow", box)
        assert (await call(workspace, "s__pid", box)).text == first


@pytest.mark.parametrize(
    ("command", "more", "message"),
    [
        (["no-such-program"], "", "no-such-program"),
        (["sh", "-c", "echo not json; exit 3"], "", "s.log"),
        (["sh", "-c", "cat >/dev/null"], "timeout = 0.3", "no answer within"),
        (["${UNSET_VARIABLE}"], "", "UNSET_VARIABLE is not set"),
    ],
)
async def test_a_server_that_cannot_start(workspace, caplog, command, more, message):
    async with serving(command, more) as box:
        with pytest.raises(ToolError, match=f"could not start.*{message}"):
            await call(workspace, "s__any", box)
        selections = [*await asyncio.gather(box.select(workspace), box.select(workspace))]
        selections.append(await box.select(workspace))
    assert all("read_file" in {tool.name for tool in tools} for tools in selections)
    assert caplog.text.count("Agents go on without its tools") == 1


async def test_closing_ends_a_server_that_is_still_starting(workspace, root):
    async with serving(["sh", "-c", f"echo $$ >{root}/new; mv {root}/new {root}/pid; cat >/dev/null"]) as box:
        waiting = asyncio.create_task(call(workspace, "s__any", box))
        while not (root / "pid").exists():
            await asyncio.sleep(0.01)
    with pytest.raises(ToolError, match="run is ending"):
        await waiting
    await asyncio.to_thread(wait_until, lambda: not is_running((root / "pid").read_text().strip()))


async def test_streamable_http_with_a_token_until_the_server_dies(workspace, monkeypatch):
    monkeypatch.setenv("LENT", "token-for-mcp-1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen([*FAULTY, str(listener.fileno())], pass_fds=[listener.fileno()])
    config = f'[mcp.s]\nurl = "{url}"\nheaders.Authorization = "Bearer ${{LENT}}"'
    try:
        async with contextlib.aclosing(toolbox(config)) as box:
            [header] = await box.select(workspace, ["s__header"])
            sent = (await header.function({"name": "authorization"})).text
            assert (sent, redact(sent)) == ("Bearer token-for-mcp-1", "Bearer [redacted]")
            with pytest.raises(ToolError, match="was lost"):
                await call(workspace, "s__die", box)
            process.wait()
            with pytest.raises(ToolError, match="could not start"):
                await call(workspace, "s__pid", box)
    finally:
        process.kill()
        process.wait()


async def test_a_server_that_wants_a_sign_in_says_so(workspace, site):
    site.pages["/mcp"] = 401, {}, b""
    async with contextlib.aclosing(toolbox(f'mcp.s.url = "{site.url}/mcp"')) as box:
        with pytest.raises(ToolError, match=r"HTTP 401.*oauth = true"):
            await box.select(workspace, ["s__*"])


QUICK_SCENARIOS = ["tools_call", "request-metadata", "http-custom-headers", "auth/pre-registration"]
# Onyx puts no server's questions to a person, and publishes no client metadata document.
UNSUPPORTED = {"elicitation-sep1034-client-defaults", "sep-2322-client-request-state", "auth/basic-cimd"}


@pytest.mark.timeout(900)
def test_the_conformance_suites_client_scenarios(root):
    """All of them take minutes, so they run with ONYX_CONFORMANCE=all."""
    suite = npm_command("conformance")
    scenarios = QUICK_SCENARIOS
    if os.environ.get("ONYX_CONFORMANCE") == "all":
        listing = subprocess.run([*suite, "list", "--client"], capture_output=True, text=True, check=True)
        scenarios = re.findall(r"- (\S+) \[20", listing.stdout)
    client = shlex.join([sys.executable, str(SUPPORT / "conformance_client.py")])
    command = [*suite, "client", "--command", client, "--timeout", "120000", "--scenario"]
    failed = {name for name in scenarios if subprocess.run([*command, name], cwd=root).returncode}
    print(f"{len(scenarios) - len(failed)} of {len(scenarios)} scenarios pass")
    assert set(QUICK_SCENARIOS) <= set(scenarios)
    assert failed == UNSUPPORTED.intersection(scenarios)


@given(st.lists(st.text("a._/é", min_size=1, max_size=3) | st.text("ab", min_size=60), unique=True))
def test_names_are_distinct_and_valid_for_every_vendor(names):
    given = tool_names("srv", names)
    assert len(set(given)) == len(names)
    assert all(re.fullmatch(r"srv__[A-Za-z0-9_-]{1,59}", name) for name in given)
