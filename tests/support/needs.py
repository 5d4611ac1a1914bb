"""What a test needs from the machine."""

import os
import shutil

import pytest

from support import ROOT

TOOLS = ROOT / ".cache/tools/bin"
"""What `make test` has fetched. It comes last on PATH."""
_DEBIAN_PACKAGES = {
    "bwrap": "bubblewrap",
    "cargo": "cargo",
    "cc": "gcc libc6-dev",
    "chromium": "chromium fonts-dejavu-core",
    "curl": "curl",
    "git": "git",
    "lsof": "lsof",
    "setpriv": "util-linux",
    "ssh-keygen": "openssh-client",
    "/usr/sbin/sshd": "openssh-server",
    "unshare": "util-linux",
}


def missing(reason):
    """Skip on a developer's machine, and fail under CI, which installs everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    packages = _DEBIAN_PACKAGES.get(name)
    how = f"On Debian: sudo apt install {packages}" if packages else "`make test` fetches it."
    return shutil.which(name) or missing(f"{name} is not installed. {how}")
