"""What Landlock cannot do that bubblewrap can, and how to get bubblewrap."""

import shutil

from harness.confinement.backends.mechanism import in_force
from harness.confinement.paths import within
from harness.confinement.policy import Permissions
from harness.confinement.rules import Access
from harness.confinement.workspace_policy import WorkspacePolicy
from harness.errors import ConfigError
from harness.sandbox import broker, landlock

APPARMOR_SWITCH = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns"

_APPARMOR_FIX = """\
AppArmor keeps bubblewrap from making namespaces, as on Ubuntu 24.04. Allow it for that one program:
  echo 'abi <abi/4.0>, profile bwrap /usr/bin/bwrap flags=(unconfined) { userns, }' \\
    | sudo tee /etc/apparmor.d/bwrap && sudo apparmor_parser -r /etc/apparmor.d/bwrap"""
NO_ADDRESS_CHECK = (
    "Commands cannot use loopback or --allow-host here, because the sandbox cannot check their addresses. "
    "`onyx doctor` says how to put that right."
)


def landlock_weaknesses() -> list[str]:
    version = landlock.version()
    found = [
        "commands can see the names of your other files, and change their modes and times",
        "they see your other processes, and share /dev/shm with them",
        "they have no /tmp, no pseudo-terminals and no UDP on loopback",
        "an Onyx that is installed in the workspace cannot be protected, so such a run is refused",
    ]
    if version < landlock.GUARDS_TRUNCATION:
        found.append("they can truncate your other files (before Linux 6.2)")
    if version < landlock.GUARDS_SIGNALS:
        found.append("they can signal your other processes (before Linux 6.12)")
    if version < landlock.GUARDS_SOCKET_FILES:
        found.append("they have no Unix sockets, which multiprocessing.Manager() needs")
    if not broker.can_check_addresses():
        found.append(
            "they have no loopback, and --allow-host does not reach them (in Docker: --cap-add SYS_PTRACE)"
        )
    return found


def bubblewrap_fix() -> str:
    steps = [] if shutil.which("bwrap") else ["Install bubblewrap, as with: sudo apt install bubblewrap"]
    try:
        with open(APPARMOR_SWITCH) as switch:
            steps += [_APPARMOR_FIX] if switch.read().strip() == "1" else []
    except OSError:
        pass  # This kernel has no such switch.
    return "\n".join(steps) or (
        "bubblewrap may not make namespaces here. Check `sysctl user.max_user_namespaces`; a container must "
        "be started with the right to make them."
    )


def check_own_code(policy: WorkspacePolicy) -> None:
    """Raises if a command could change code that the host runs: Landlock cannot take a right away again."""
    grants = policy.grants
    exposed = [path for path in grants.own_code if within(path, policy.writable)]
    imported = [path for path in grants.open_imports if within(path, policy.writable)]
    if (
        policy.permissions.unconfined
        or not (exposed or imported)
        or in_force(grants.untrusted).name != "landlock"
    ):
        return
    rules = policy.rules()
    exposed = [path for path in exposed if rules.access(path) and rules.inherited(path) is Access.WRITE]
    imported = [path for path in imported if rules.access(path) is Access.WRITE]
    flags = " ".join(Permissions(write=(*exposed, *imported)).flags())
    if exposed:
        raise ConfigError(
            f"Onyx is installed in {exposed[0]}, where Landlock cannot keep commands from changing it, and "
            "the changed code would run outside the sandbox. Install Onyx elsewhere (as `uv tool` does), "
            f"or get bubblewrap to work (`onyx doctor` says how), or accept that with: {flags}"
        )
    if imported:
        raise ConfigError(
            f"Onyx's Python imports from {imported[0]}, through PYTHONPATH or an editable install, so a "
            "module that a command leaves there would run outside the sandbox. Start Onyx without that "
            "PYTHONPATH, or give it an environment of its own (as `uv tool` does), "
            f"or accept that with: {flags}"
        )
