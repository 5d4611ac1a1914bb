"""Live sessions: `onyx chat` and `onyx repl`. Each is an ordinary run of a program in this folder."""

from pathlib import Path

from onyx_vm.store.runs import RunRecord


def is_session(record: RunRecord) -> bool:
    """Such a run needs a terminal: `onyx chat --continue` carries it on."""
    return Path(record.launch.path).parts[-3:] == ("onyx_vm", "chat", f"{record.program}.program.py")
