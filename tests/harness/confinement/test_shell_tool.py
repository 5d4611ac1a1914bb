import os
import re
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.confinement.process import capture
from harness.errors import Refused, ToolError
from harness.tools.outputs import kept_output
from harness.tools.shell import shell_tool

pytestmark = pytest.mark.anyio


async def shell(workspace, command, **arguments):
    return await shell_tool(workspace).function({"command": command, **arguments})


@pytest.fixture
def workspace(project, opened):
    return opened(project)


async def test_both_streams_in_order_then_the_status(box):
    result = await shell(box, "echo one; echo two >&2; echo three; exit 4")
    assert (result.text, result.is_error) == ("one\ntwo\nthree\n[exit code 4]", True)


async def test_there_is_no_input_and_no_terminal(box):
    assert (await shell(box, "cat")).text == "[no output]"
    assert (await shell(box, "read x < /dev/tty")).is_error


async def test_a_timeout_returns_the_output_so_far(workspace):
    result = await shell(workspace, "echo early; (while :; do sleep 1; done) & sleep 100 | cat", timeout=1)
    assert result.is_error and result.text.startswith("early\n[Timed out after 1 s")
    with pytest.raises(ToolError, match="timeout"):
        await shell(workspace, "true", timeout=0)


async def test_long_output_is_cut_and_kept_in_a_file_that_the_agent_can_read(box):
    text = (await shell(box, "seq 200000")).text
    assert text.startswith("1\n2\n") and text.endswith("\n200000") and len(text) < 31_000
    path = re.search(r"whole output is in (\S+)", text)[1]
    assert box.resolve(path).read_text().split() == [str(n) for n in range(1, 200_001)]
    assert (await shell(box.narrow(read_only=True), f"sed -n 100000p {path}")).text == "100000"


@pytest.mark.parametrize("source", ["yes", "cat /dev/zero"])
async def test_endless_output_takes_bounded_memory_and_disk(workspace, monkeypatch, source):
    monkeypatch.setattr(capture, "MAX_FILE_BYTES", 20_000_000)
    await shell(workspace, "true")
    tracemalloc.start()
    text = (await shell(workspace, f"{source} | head -c 200000000; echo end")).text
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000 and text.endswith("end")
    saved = workspace.resolve(re.search(r"first 20,000,000 bytes are in (\S+)", text)[1])
    assert saved.stat().st_size == 20_000_000 and kept_output(text).stat().st_size > 19_999_000


async def test_no_part_of_a_key_is_kept_where_the_saved_output_ends(workspace, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "tok-0123456789")
    monkeypatch.setattr(capture, "MAX_FILE_BYTES", 45_010)
    text = (await shell(workspace, "yes tok-0123456789 | head -5000")).text
    assert kept_output(text).read_text() == "[redacted]\n" * 3000


async def test_the_oldest_saved_outputs_give_way(workspace, monkeypatch):
    monkeypatch.setattr(capture, "MAX_FILES", 2)
    for _ in range(3):
        await shell(workspace, "seq 20000")
    assert len(os.listdir(workspace.scratch.output)) == 2


async def test_progress_bars_show_their_last_frame(workspace):
    text = (await shell(workspace, r"echo start; printf '\r%d%%' $(seq 50000); printf '\nloss 0.5\r\n'")).text
    assert text == "start\n50000%\nloss 0.5"


async def test_binary_output_and_escape_sequences_are_made_safe(workspace):
    text = (await shell(workspace, r"printf 'a\0b\377c\033[31mé\033[0m\033]0;title\007\td'")).text
    assert text == "a\ufffdb\ufffdcé\td"


@given(st.lists(st.text("ab\r\né", max_size=6)))
def test_folding_does_not_depend_on_how_the_output_arrives(chunks):
    collected = capture.Capture(str)
    for chunk in chunks:
        for piece in (chunk.encode()[:1], chunk.encode()[1:]):
            collected.add(piece)
    frames = [[frame for frame in line.split("\r") if frame] or [""] for line in "".join(chunks).split("\n")]
    assert collected.finish() == "\n".join(line[-1] for line in frames)


async def test_a_refusal_tells_the_model_and_names_the_flag(box, user):
    assert f"--allow-read {user}/diary.txt" in (await shell(box, "cat ../diary.txt")).text
    text = (await shell(box.narrow(writable=["other"]), "echo x > src/a.txt")).text
    assert "is refused" in text and "--allow" not in text
    assert "--allow-net" in (await shell(box, "git ls-remote http://127.0.0.1:9/nothing")).text
    assert "refused" not in (await shell(box, "cat absent /usr/absent")).text
    assert box.refusals == {f"--allow-read {user}/diary.txt", "--allow-net"}


@pytest.mark.parametrize("command", ["sudo true", "true && reboot --help", "rm -i --help /", "mkfs.ext4 -V"])
async def test_forbidden_commands_are_refused(workspace, command):
    with pytest.raises(Refused, match="forbidden"):
        await shell(workspace, command)


async def test_merely_naming_a_forbidden_command_is_fine(workspace):
    line = "echo sudo 'a; reboot'; rm -rf $TMPDIR/none; cat <<E\nshutdown now\nE"
    assert (await shell(workspace, line)).text == "sudo a; reboot\nshutdown now"
