import re
import sys

import pytest
from support.sandbox import choose, require_bubblewrap
from support.toolkit import call, toolbox, write

from harness.errors import ToolError

pytestmark = pytest.mark.anyio

SERVE = "exec python3 -u -m http.server 8123 --bind 127.0.0.1"
FETCH = "for _ in {1..200}; do exec 3<>/dev/tcp/127.0.0.1/8123 && break; sleep 0.05; done 2>/dev/null; "
FETCH += r"printf 'GET /page HTTP/1.0\r\n\r\n' >&3; tail -n 1 <&3"


async def test_a_server_can_be_reached_and_read_and_ends_with_the_session(workspace, root):
    write(root, {"page": "hello"})
    async with workspace.session() as own:
        [shell] = await toolbox().select(own, ["shell"])

        async def run(command, **options):
            return (await shell.function({"command": command, **options})).text

        log = re.search(r"goes to (\S+)\. ", await run(f"exec flock lock sh -c '{SERVE}'", background=True))[
            1
        ]
        assert await run(FETCH) == "hello"
        assert "GET /page" in await call(own, "read_file", path=log)
        failed = await run("echo oops; exit 3", background=True)
        for _ in range(200):
            failed += "" if "exit code 3" in failed else await run("sleep 0.05")
        assert "exit code 3" in failed
        assert "oops" in failed
        await run("flock other sleep 300", background=True)
        assert re.match(r"(?s)\[Process 3 was stopped.*free$", await run("flock -n other echo free", stop=3))
        assert (await workspace.run("flock -n lock true")).code == 1
    assert (await workspace.run("flock -n lock true")).code == 0


async def test_nothing_stays_in_the_background_without_a_session(workspace):
    with pytest.raises(ToolError, match="in one call"):
        await call(workspace, "shell", command="sleep 300", background=True)


async def test_a_reader_runs_tests_that_write_and_leaves_nothing(workspace, root):
    require_bubblewrap()  # Landlock has no layers.
    test = "def test_it():\n    with open('made', 'w'):\n        pass\n"
    write(root, {"test_it.py": test, "pytest.ini": "[pytest]\nfilterwarnings = error\n", "kept": ""})
    reader = workspace.narrow(read_only=True).reading(sys.prefix, sys.base_prefix)
    command = f"rm kept; PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"
    assert "1 passed" in (await call(reader, "shell", command=command)).text
    assert sorted(path.name for path in root.iterdir()) == ["kept", "pytest.ini", "test_it.py"]


async def test_a_reader_without_a_layer_runs_plain_pytest(workspace, root, tmp_path, monkeypatch):
    choose("landlock", tmp_path, monkeypatch)
    test = "def test_it(tmp_path, cache):\n    (tmp_path / 'made').touch()\n    cache.set('a/b', 1)\n"
    write(root, {"test_it.py": test, "pytest.ini": "[pytest]\nfilterwarnings = error\n"})
    reader = workspace.narrow(read_only=True).reading(sys.prefix, sys.base_prefix)
    command = f"touch made; PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -m pytest -q"
    assert re.search(r"1 passed in", (await call(reader, "shell", command=command)).text)
    assert sorted(path.name for path in root.iterdir()) == ["pytest.ini", "test_it.py"]
