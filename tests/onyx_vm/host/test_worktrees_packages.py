import subprocess
import sys
import sysconfig

import pytest
from support.repositories import repository
from support.sandbox import git, put_on_path

from onyx_vm.testing import run_program

PROGRAM = """
from onyx_vm import worktree
@program
async def main(command: str, setup: str | None = None) -> str:
    async with worktree("job", setup=setup) as tree:
        done = await sh(command, cwd=tree.path)
        await sh("git add -A", cwd=tree.path)
        await tree.merge()
    return done.stdout
"""


def run(project, **input):
    return run_program(project.write("main", PROGRAM), input, workspace=project.path).result


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize(("ignored", "in_setup"), [(".venv/\n", False), ("", False), ("", True)])
def test_the_checkouts_venv_runs_the_worktrees_code_and_stays_as_it_is(project, ignored, in_setup):
    repository(project.path, {"src/thing.py": "print('sound')", ".gitignore": f"{ignored}__pycache__\n"})
    venv = project.path / ".venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    packages = venv / sysconfig.get_path("purelib", vars={"base": venv})
    put(packages / "library.py", "print('library')")
    put(packages / "__editable__.thing.pth", f"{project.path}/src\n")
    put(venv / "bin/tool", f"#!{venv}/bin/python -I\nimport library, thing\n")
    (venv / "bin/tool").chmod(0o755)
    before = sorted(venv.rglob("*"))
    install = "touch \"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/new.py\""
    command = f"echo \"print('broken')\" > src/thing.py; .venv/bin/tool && {install}"
    given = (
        {"setup": f"({command}) > out", "command": "cat out; rm out"} if in_setup else {"command": command}
    )
    assert run(project, **given) == "library\nbroken\n"
    assert sorted(venv.rglob("*")) == before
    assert git(project.path, "ls-files").split() == [".gitignore", "src/thing.py"]


@pytest.fixture
def workspaces(project):
    repository(project.path, {"packages/a/index.js": "sound\n", "packages/a/package.json": "{}"})
    modules = project.path / "node_modules"
    put(modules / "library/cli.js", "library\n")
    put(modules / "@types/node/index.js", "types\n")
    put(modules / ".cache/old", "")
    put(project.path / "packages/a/node_modules/nested/index.js", "nested\n")
    for link, target in {"@us/a": "../../packages/a", "a": project.path / "packages/a"}.items():
        (modules / link).parent.mkdir(exist_ok=True)
        (modules / link).symlink_to(target)
    (modules / ".bin").mkdir()
    (modules / ".bin/cli").symlink_to("../library/cli.js")
    return project


def test_node_modules_has_the_checkouts_packages_and_the_worktrees_workspaces(workspaces):
    command = (
        "echo broken > packages/a/index.js; cat packages/a/node_modules/nested/index.js; cd node_modules; "
        "cat .bin/cli {@types/node,@us/a,a}/index.js; mkdir .cache; echo changed > library/cli.js; true"
    )
    assert run(workspaces, command=command).split() == ["nested", "library", "types", "broken", "broken"]
    assert (workspaces.path / "node_modules/library/cli.js").read_text() == "library\n"
    assert "node_modules" not in git(workspaces.path, "ls-files")


def test_what_setup_supplies_is_left_alone(workspaces):
    setup = "mkdir node_modules && touch node_modules/own"
    command = "ls node_modules; rm -r node_modules"
    assert run(workspaces, command=command, setup=setup) == "own\n"


def test_setup_builds_with_the_checkouts_packages_and_cannot_change_them(workspaces):
    setup = (
        "echo new > packages/a/index.js; cat node_modules/{.bin/cli,@us/a/index.js} > built; "
        f"echo changed > node_modules/library/cli.js; echo kept > {workspaces.path}/packages/a/package.json"
    )
    assert run(workspaces, command="cat built", setup=setup) == "library\nnew\n"
    assert (workspaces.path / "node_modules/library/cli.js").read_text() == "library\n"
    assert (workspaces.path / "packages/a/package.json").read_text() == "kept\n"


def test_a_setup_that_makes_its_own_venv_cannot_write_the_active_one(project, monkeypatch):
    repository(project.path, {".gitignore": ".venv\n"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.path / ".venv"], check=True)
    put_on_path(monkeypatch, project.path / ".venv/bin")
    before = sorted((project.path / ".venv").rglob("*"))
    setup = 'python -c \'import sys; open(sys.prefix + "/new", "w")\'; python -m venv --without-pip .venv'
    assert run(project, command="ls .venv/lib/*/site-packages", setup=setup) == ""
    assert sorted((project.path / ".venv").rglob("*")) == before
