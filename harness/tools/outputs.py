"""Long command outputs, kept for a person to read after the run's scratch folder is gone."""

import contextlib
import re
from pathlib import Path

from harness.atomic import write_atomically
from harness.config import onyx_home
from harness.confinement.process.capture import ESCAPE_SEQUENCES, make_room
from harness.redaction import redact

_NAME = re.compile(r"/output/(output-\w{8}\.txt|process-\d+-\w{8}\.log)")
"""In a result: the file of a command whose output was cut, or of a background process."""


def keep_output(saved: Path) -> None:
    """Copy the file, without its secrets, and without the colour codes that could split one."""
    with contextlib.suppress(OSError):  # A full disk must not cost the command its result.
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        make_room(str(_folder()))
        text = redact(ESCAPE_SEQUENCES.sub("", saved.read_bytes().decode(errors="replace")))
        write_atomically(_folder() / saved.name, text.encode(), 0o600)


def kept_output(result: str) -> Path | None:
    """The whole output of the command that had this result, if it was cut and is still kept."""
    paths = (_folder() / name for name in _NAME.findall(result))
    return next((path for path in paths if path.is_file()), None)


def prune_outputs(before: float) -> None:
    for path in _folder().glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < before:
                path.unlink()


def _folder() -> Path:
    return onyx_home() / "outputs"
