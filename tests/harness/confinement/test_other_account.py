"""Root and an ordinary user meet different sandboxes, so the tests run again as whichever this is not."""

import os
import subprocess
import sys
from pathlib import Path

from support.needs import missing, program

HERE = Path(__file__).parent
NOBODY = "65534"
SAME_FOR_EVERY_ACCOUNT = (
    *("installs", "pip", "without_the_guard", "as_git_reads", "bad_command", "beyond_the_search", "timeout"),
    # How the guard finds each change. To put one back, it may have to get past a file's mode.
    "(nothing_planted and not (locked or hook or linked))",
    # Bubblewrap maps accounts. Landlock's rules ignore them, and test_confined_commands.py covers those.
    "(landlock and (ordinary_work or git_guard) and not locked)",
)


def as_nobody():
    """Python may be installed where only root can go, so show it to nobody in a view of its own."""
    view = [program("bwrap"), "--dev-bind", "/", "/", "--perms", "1777", "--tmpfs", "/tmp"]
    needed = [Path(sys.base_prefix), Path(sys.prefix), HERE.parents[2]]
    for closed in {above for path in needed for above in path.parents if not above.stat().st_mode & 1}:
        view += ["--tmpfs", closed]
    for path in needed:
        view += [word for above in reversed(path.parents) for word in ("--dir", above)]
        view += ["--ro-bind", path, path]
    return [
        *view,
        program("setpriv"),
        "--reuid",
        NOBODY,
        "--regid",
        NOBODY,
        "--clear-groups",
        "--inh-caps=-all",
    ]


def test_commands_and_the_git_guard_as_the_other_kind_of_user():
    switch = as_nobody() if os.geteuid() == 0 else [program("unshare"), "--map-root-user"]
    if subprocess.run([*switch, "true"], capture_output=True).returncode:
        missing("This needs user namespaces, which the system does not allow.")
    files = [
        HERE / name for name in ("test_confined_commands.py", "test_git_guard.py", "test_ordinary_work.py")
    ]
    files += [
        f"{HERE}/test_allowed_hosts.py::test_only_allowed_hosts_are_reached_or_even_looked_up",
        f"{HERE}/test_loopback_and_caches.py::test_a_command_reaches_its_own_servers_and_no_others",
        f"{HERE}/test_loopback_and_caches.py::test_threads_can_be_named_where_there_is_a_gpu",
    ]
    argv = [*switch, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    argv += ["-k", f"not ({' or '.join(SAME_FOR_EVERY_ACCOUNT)})"]
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/nonexistent", "CI": "1", "LANG": "C.UTF-8"}
    done = subprocess.run(argv, env=env, cwd=HERE.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
