"""What a test needs from the machine."""

import os
import shutil

import pytest


def missing(reason):
    """Skip on a developer's machine, and fail under CI, which installs everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")
