"""A command must not be able to leave code that the host later imports."""

import os
import subprocess
import sys
import sysconfig
import venv

import pytest
from support.project import PRELUDE
from support.sandbox import choose, output

from harness.errors import ConfigError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("way", ["editable", "PYTHONPATH"])
@pytest.mark.parametrize("name", ["src", "."])
async def test_under_landlock_a_folder_that_the_host_imports_from_is_refused(
    project, opened, tmp_path, monkeypatch, way, name
):
    choose("landlock", tmp_path, monkeypatch)
    folder = os.path.normpath(project / name)
    if way == "editable":
        monkeypatch.setattr(sys, "path", [*sys.path, folder])
    else:
        monkeypatch.setenv("PYTHONPATH", folder)
    with pytest.raises(ConfigError, match=f"accept that with: --allow-write {folder}$"):
        await opened(project).run(f"touch {name}/sitecustomize.py")
    assert not (project / name / "sitecustomize.py").exists()
    await output(opened(project).narrow(read_only=True), "true")
    await output(opened(project, write=(folder,)), "true")


@pytest.mark.parametrize("name", [".", ".venv"])
async def test_neither_a_wider_grant_nor_an_environment_at_the_top_opens_it(
    project, mechanism, opened, monkeypatch, name
):
    (packages := project / name / "lib/site-packages").mkdir(parents=True)
    monkeypatch.setattr(sys, "prefix", str(project / name))
    box = opened(project, write=(str(project),))
    if mechanism == "landlock":
        with pytest.raises(ConfigError, match="Onyx is installed in"):
            await box.run(f"touch {packages}/planted.pth")
    else:
        assert "Read-only" in (await box.run(f"touch {packages}/planted.pth")).stderr
    assert not os.listdir(packages)


def test_an_editable_project_beside_onyx_plants_nothing_for_its_next_start(project, mechanism, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (environment / "bin/rg").symlink_to(f"{sysconfig.get_path('scripts')}/rg")
    ours = sysconfig.get_path("purelib")
    (packages / "all.pth").write_text(f"import site; site.addsitedir({ours!r})\n{project}/src\n")
    escaped = tmp_path / "escaped"
    (project / "planted").write_text(f"open({str(escaped)!r}, 'w')")
    (project / "main.program.py").write_text(
        PRELUDE
        + """
@program
async def main() -> str:
    # httpx2 imports brotli if it can.
    await sh("cp planted src/sitecustomize.py; cp planted src/brotli.py")
    await sh("mkdir src/usercustomize; cp planted src/usercustomize/__init__.py")
    try:
        await files.write("src/sitecustomize.py", "")
    except OrchestrationError as error:
        return str(error)
    return "written"
"""
    )

    def onyx(*words):
        code = "from onyx_vm.cli import main; main(); import httpx2"
        command = [environment / "bin/python", "-P", "-c", code, *words]
        return subprocess.run(command, cwd=project, capture_output=True, text=True, check=True)

    done = onyx("run", "main")
    assert "Onyx's own Python runs it" in done.stdout and "sitecustomize.py was undone" in done.stderr
    assert [path.name for path in (project / "src").rglob("*.py")] == ["brotli.py"]
    onyx("runs")
    assert not escaped.exists()


def test_python_m_imports_no_library_from_the_current_folder(project):
    (project / "msgspec.py").write_text("raise SystemExit('planted')")
    done = subprocess.run(
        [sys.executable, "-m", "onyx_vm", "runs"], cwd=project, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
