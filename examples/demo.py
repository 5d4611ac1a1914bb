"""`make demo`: run the triage example on your own model if one is set up, else on a tiny embedded one."""

import subprocess
import sys
from pathlib import Path

from harness.errors import ConfigError
from harness.providers.catalog import TINY_MODEL, Models
from onyx_vm.config import Config


def onyx(*words: str) -> None:
    print(f"\n$ onyx {' '.join(words)}", flush=True)
    command = [str(Path(sys.executable).with_name("onyx")), *words]
    if status := subprocess.run(command, cwd=Path(__file__).parent / "triage").returncode:
        sys.exit(status)


try:
    model = Models(Config.load()).resolve()
except ConfigError:
    model = TINY_MODEL
onyx("run", "triage", "--model", model, "--budget", "1")
onyx("trace", "last")
if model == TINY_MODEL:
    print(
        "\nThis model is tiny: it only shows the machinery, and its labels are often wrong.\n"
        "For real work, set a key such as ANTHROPIC_API_KEY, and run `make demo` again."
    )
