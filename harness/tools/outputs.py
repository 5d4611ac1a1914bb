"""Long command outputs, kept for a person to read after the run's scratch folder is gone."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from harness.atomic import write_atomically
from harness.config import onyx_home
from harness.confinement.process import capture
from harness.redaction import redact_pieces

_PIECE_CHARACTERS = 250_000
_NAME = re.compile(r"/output/(output-\w{8}\.txt|process-\d+-\w{8}\.log)")
"""In a result: the file of a command whose output was cut, or of a background process."""


def keep_output(saved: Path) -> None:
    """Copy the file, without its secrets, and without the colour codes that could split one."""
    with contextlib.suppress(OSError):  # A full disk must not cost the command its result.
        _folder().mkdir(0o700, parents=True, exist_ok=True)
        capture.make_room(str(_folder()))
        pieces = redact_pieces(_pieces(saved), was_cut=saved.stat().st_size == capture.MAX_FILE_BYTES)
        write_atomically(_folder() / saved.name, map(str.encode, pieces), 0o600)


def _pieces(saved: Path) -> Iterator[str]:
    with saved.open(encoding="utf-8", errors="replace", newline="\n") as file:
        # To the end of a line, which no colour code crosses.
        while piece := file.read(_PIECE_CHARACTERS) + file.readline(_PIECE_CHARACTERS):
            yield capture.ESCAPE_SEQUENCES.sub("", piece)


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
