"""What a sandbox is asked to start."""

import glob
from dataclasses import dataclass
from functools import cache

from harness.confinement.rules import Rules

GPU_DEVICES = ("/dev/nvidia*", "/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/accel*")


@dataclass
class Launch:
    argv: list[str]
    env: dict[str, str]
    cwd: str
    rules: Rules
    named: list[str]
    """Paths of the rules as programs will name them, before links are followed."""
    tmp: str
    net: bool
    sockets: list[str]
    """Unix sockets that it may connect to."""
    network: tuple[str, ...] = ()
    """From `Loopback.enter`: joins a private network, in place of one of its own."""
    layers: tuple[str, ...] = ()
    """Read-only folders in which it may write, where the sandbox can throw the writes away."""
    sealed: tuple[str, ...] = ()
    """Read-only folders inside writable ones. Landlock keeps them so only at a price: see its rules."""
    proxy: int | None = None
    """Without `net`: the port of loopback at which it finds the proxy."""
    listeners: str = ""
    """See `broker.Terms`."""


@cache
def gpu_devices() -> list[str]:
    return [device for pattern in GPU_DEVICES for device in glob.glob(pattern)]
