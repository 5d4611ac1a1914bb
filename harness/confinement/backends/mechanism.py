"""Which sandbox is in force, and how each is told the rules."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from harness import sandbox
from harness.confinement.backends import bubblewrap
from harness.confinement.backends.launch import Launch, gpu_devices
from harness.confinement.paths import path_and_parents, trusted_program, within
from harness.confinement.rules import Access, Rules
from harness.errors import ConfigError
from harness.sandbox import broker, landlock, seatbelt, seccomp
from harness.sandbox.supervisor import Plan

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty", "/dev/shm")

SEATBELT_BASE = """
(allow process-exec process-fork ipc-posix-sem ipc-posix-shm pseudo-tty user-preference-read)
(allow signal process-info* (target same-sandbox))
(allow file-read* (literal "/"))
(allow file-read* file-write-data file-ioctl (regex #"^/dev/(null|zero|u?random|ptmx|dtracehelper|fd/.*)$"))
(allow iokit-open (iokit-user-client-class "AGXDeviceUserClient" "IOSurfaceRootUserClient"))
(allow iokit-get-properties)
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo" "com.apple.MTLCompilerService"))
"""
SEATBELT_NETWORK = """(allow system-socket)
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip))
(allow mach-lookup (global-name "com.apple.trustd.agent" "com.apple.SystemConfiguration.configd"))
"""


class Mechanism(NamedTuple):
    name: Literal["bubblewrap", "landlock", "seatbelt", "unconfined"]
    plan: Callable[[Launch], Plan]


def in_force(untrusted: tuple[str, ...] | None = None) -> Mechanism:
    """The best sandbox that works here; raises ConfigError if none does.

    A bwrap under `untrusted`, by default the current folder, is never used.
    """
    if untrusted is None:
        untrusted = () if within("/usr/bin", [os.getcwd()]) else (os.getcwd(),)
    return _choose(os.environ.get("PATH"), untrusted)


@lru_cache(maxsize=16)
def _choose(search_path: str | None, untrusted: tuple[str, ...]) -> Mechanism:
    program = trusted_program("bwrap", untrusted)
    if program and (found := bubblewrap.working(program)):
        return Mechanism("bubblewrap", found.plan)
    match sandbox.guest_sandbox():
        case "landlock":
            return Mechanism("landlock", landlock_plan)
        case "seatbelt":
            return Mechanism("seatbelt", seatbelt_plan)
    raise ConfigError(
        "Commands cannot be confined here: bubblewrap is missing or may not create namespaces, and the "
        "kernel has no Landlock. Install bubblewrap, or pass --unconfined if this machine is disposable."
    )


def bare_plan(launch: Launch) -> Plan:
    return Plan(argv=launch.argv, env=launch.env, cwd=launch.cwd)


UNCONFINED = Mechanism("unconfined", bare_plan)


def landlock_plan(launch: Launch) -> Plan:
    rules = [*_landlock_rules(launch.rules, launch.sealed), ("/proc", landlock.READ)]
    rules += [(os.path.realpath(device), landlock.WRITE) for device in (*DEVICES, *gpu_devices())]
    rules += [(path, landlock.CONNECT | landlock.READ_FILE) for path in launch.sockets]
    # An older kernel lets a Unix socket reach any service on the machine, such as Docker's.
    unix = bool(launch.sockets) or landlock.version() >= landlock.GUARDS_SOCKET_FILES
    calls = seccomp.command_filter(internet=launch.net, unix=unix)
    plan: Plan = {**bare_plan(launch), "landlock": rules, "seccomp": calls}
    loopback = not launch.net and broker.can_check_addresses()
    # Only where it is needed, since it slows every opening of a file for writing.
    thread_names = any("nvidia" in device for device in gpu_devices())
    if loopback or thread_names:
        calls = seccomp.command_filter(
            internet=launch.net, unix=unix, loopback=loopback, thread_names=thread_names
        )
        plan["broker"] = broker.Terms(
            filter=calls, loopback=loopback, proxy=launch.proxy, listeners=launch.listeners
        )
    return plan


def _landlock_rules(rules: Rules, sealed: tuple[str, ...]) -> Iterator[tuple[str, int]]:
    """Landlock can only add rights, so a folder with something hidden or sealed is allowed entry by entry.

    The folder itself then takes no new entries.
    """
    changes = dict(rules.outermost_first())
    above_hidden = {up for path, access in changes.items() if not access for up in path_and_parents(path)}
    above_sealed = {up for path in sealed for up in path_and_parents(path)}
    pending = [(path, access) for path, access in changes.items() if access]
    while pending:
        path, access = pending.pop()
        if path in above_hidden or (path in above_sealed and access is Access.WRITE):
            yield path, landlock.LIST if path in above_hidden else landlock.READ
            with contextlib.suppress(OSError), os.scandir(path) as entries:
                pending += [(e.path, access) for e in entries if e.path not in changes and not e.is_symlink()]
        else:
            yield path, landlock.WRITE if access is Access.WRITE else landlock.READ


def seatbelt_plan(launch: Launch) -> Plan:
    profile = seatbelt.BASE + SEATBELT_BASE + (SEATBELT_NETWORK if launch.net else "")
    for path, access in launch.rules.outermost_first():
        profile += seatbelt.rule("allow" if access else "deny", "file-read-data file-read-xattr", path)
        profile += seatbelt.rule("allow" if access is Access.WRITE else "deny", "file-write*", path)
    for path in [launch.tmp, *launch.sockets]:
        profile += seatbelt.rule("allow", "network-bind network-outbound", path)
    if launch.proxy:
        profile += f'(allow network-outbound (remote ip "localhost:{launch.proxy}"))\n'
    return {**bare_plan(launch), "seatbelt": profile}
