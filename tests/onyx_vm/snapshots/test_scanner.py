"""The shortcut for large trees finds all that a scan from nothing does."""

import os
import random
import shutil
import time

import pytest

from onyx_vm.snapshots import scanner
from onyx_vm.snapshots.objects import Objects


def rewrite_keeping_size_and_time(path):
    before = path.stat()
    path.write_bytes(random.randbytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_its_folder(path):
    """By a copy with the same names, sizes and times."""
    shutil.copytree(old := path.parent.rename(f"{path.parent}-old"), path.parent)
    rewrite_keeping_size_and_time(path)
    shutil.rmtree(old)


def swap_with_another(path):
    other = next(each for each in path.parent.iterdir() if each.is_file() and each != path)
    other.write_bytes(random.randbytes(path.stat().st_size))
    aside = path.rename(f"{path}-aside")
    other.rename(path)
    aside.rename(other)


EDITS = (
    rewrite_keeping_size_and_time,
    replace_its_folder,
    swap_with_another,
    lambda path: path.unlink(),
    lambda path: path.chmod(path.stat().st_mode ^ 0o100),
    lambda path: path.rename(f"{path}x"),
    lambda path: path.with_name(f"{path.name}n").write_text("new"),
    lambda path: (path.unlink(), path.mkdir(), (path / "inner").write_text("inner")),
    lambda path: shutil.copytree(path.parent, f"{path.parent}-{path.name}", dirs_exist_ok=True),
)


@pytest.mark.parametrize("pause", [0, 0.025])
def test_fingerprints_miss_nothing(tmp_path, monkeypatch, pause):
    monkeypatch.setattr(scanner, "LARGE_TREE", 0)
    root, objects, chance = tmp_path / "tree", Objects(tmp_path / "objects"), random.Random(1)
    for folder, count in (("a", 3), ("a/b", 6), ("wide", 300)):
        (root / folder).mkdir(parents=True)
        for number in range(count):
            (root / folder / str(number)).write_text("same size")
    kept = scanner.Scanner(objects, str(root), set())
    for edit in EDITS * 2:
        for _ in range(2):
            time.sleep(pause)
            kept.scan()
        folder = root / chance.choice(["a/b", "wide"])
        edit(chance.choice(sorted(path for path in folder.iterdir() if path.is_file())))
        assert kept.scan()
        (fresh := scanner.Scanner(objects, str(root), set())).scan()
        assert kept.files == fresh.files


def test_a_folder_at_rest_is_not_listed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(scanner, "LARGE_TREE", 0)
    (root := tmp_path / "tree").mkdir()
    (root / "file").write_text("text")
    time.sleep(0.05)
    kept = scanner.Scanner(Objects(tmp_path / "objects"), str(root), set())
    kept.scan()
    kept.scan()
    monkeypatch.setattr(os, "listdir", None)
    assert kept.scan() == []
