"""The private git repository that holds a project's snapshots.

Objects are written here directly, in git's loose format. So a snapshot starts no process, needs no git,
and holds exact bytes, whatever filters and line endings the user's git is set to.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness.config import onyx_home
from harness.confinement.paths import digest, names_in
from harness.errors import HarnessError
from onyx_vm.model.versions import NOTED, disk_name, object_id, text_name

Files = dict[str, str]
"""The version of each path. See `model/versions.py`."""

FOLDER = "40000"
_LAYOUT = {"HEAD": "ref: refs/heads/main\n", "config": "[core]\n\tbare = true\n[onyx]\n\tformat = 1\n"}


class SnapshotMissing(HarnessError):
    def __init__(self) -> None:
        super().__init__("Its snapshots are not here. They were deleted, or are under another ONYX_HOME.")


def repositories_of(store: str) -> Path:
    """Each store has its own, because pruning knows only the runs of one."""
    return Path(os.path.realpath(onyx_home()), "snapshots", digest(store))


class Objects:
    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def of(cls, store: str, project: str) -> "Objects":
        return cls(repositories_of(store) / digest(project))

    @contextlib.contextmanager
    def in_use(self, lock: int = fcntl.LOCK_SH) -> Iterator[None]:
        """Create the repository if need be, and keep `sweep` out of it."""
        for folder in (self.path.parent.parent, self.path, self.path / "objects", self.path / "refs"):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in _LAYOUT.items():
            if not (self.path / name).exists():
                self.write_file(self.path / name, text.encode())
        with open(self.path / "lock", "ab") as file:
            fcntl.flock(file, lock)
            yield

    def write_file(self, path: Path | str, data: bytes) -> None:
        """Nobody ever reads half of it."""
        os.makedirs(folder := os.path.dirname(path), mode=0o700, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(dir=folder, prefix="tmp_")
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, path)

    def file_of(self, id: str) -> str:
        return f"{self.path}/objects/{id[:2]}/{id[2:]}"

    def has(self, id: str) -> bool:
        try:
            return os.stat(self.file_of(id)).st_size > 0  # A power cut can leave an empty one.
        except OSError:
            return False

    def put(self, data: bytes, kind: bytes = b"blob") -> str:
        whole = b"%s %d\0%s" % (kind, len(data), data)
        id = hashlib.sha1(whole, usedforsecurity=False).hexdigest()
        if not self.has(id):
            self.write_file(self.file_of(id), zlib.compress(whole, 1))
        return id

    def get(self, id: str) -> bytes:
        try:
            return zlib.decompress(Path(self.file_of(id)).read_bytes()).partition(b"\0")[2]
        except (OSError, zlib.error):
            raise SnapshotMissing from None

    def content(self, version: str) -> bytes:
        return self.get(object_id(version)) if version else b""

    def write_tree(self, files: Files) -> str:
        folders: dict[str, Files] = {"": {}}
        for path, version in files.items():
            folder, _, name = path.rpartition("/")
            above = folder
            while above not in folders:
                folders[above], above = {}, above.rpartition("/")[0]
            folders[folder][name] = version
        id = ""
        for folder in sorted(folders, key=len, reverse=True):
            entries = sorted((os.fsencode(disk_name(name)), each) for name, each in folders[folder].items())
            data = (
                b"%s %s\0%s" % (each[:-41].encode(), name.rstrip(b"/"), bytes.fromhex(each[-40:]))
                for name, each in entries
            )
            id = self.put(b"".join(data), b"tree")
            above, _, name = folder.rpartition("/")
            # Git sorts a folder as if its name ended in a slash.
            folders[above][f"{name}/"] = f"{FOLDER} {id}"
        return id

    def read_tree(self, id: str) -> Files:
        files: Files = {}
        pending = [("", id)]
        while pending:
            prefix, id = pending.pop()
            for mode, name, child in self.entries(id):
                if mode == FOLDER:
                    pending.append((f"{prefix}{name}/", child))
                else:
                    files[prefix + name] = f"{mode} {child}"
        return files

    def entries(self, tree: str) -> Iterator[tuple[str, str, str]]:
        """The mode, name and id of each."""
        data, at = self.get(tree), 0
        while at < len(data):
            end = data.index(b"\0", at)
            mode, _, name = os.fsdecode(data[at:end]).partition(" ")
            at = end + 21
            yield mode, text_name(name), data[end + 1 : at].hex()

    def reachable(self, trees: Iterable[str]) -> set[str]:
        """Those trees, and all that they hold."""
        keep, pending = set(), list(trees)
        while pending:
            if (tree := pending.pop()) not in keep:
                keep.add(tree)
                with contextlib.suppress(SnapshotMissing):
                    for mode, _, id in self.entries(tree):
                        if mode == FOLDER:
                            pending.append(id)
                        elif mode != NOTED:
                            keep.add(id)
        return keep

    def sweep(self, keep: set[str]) -> None:
        """Delete all other objects. Call it under an exclusive `in_use`."""
        # First, since these say which files need not be stored again.
        shutil.rmtree(self.path / "scans", ignore_errors=True)
        for start in names_in(f"{self.path}/objects"):
            for rest in names_in(f"{self.path}/objects/{start}"):
                if start + rest not in keep:
                    os.unlink(self.file_of(start + rest))
