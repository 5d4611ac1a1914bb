"""uv and pip inside the sandbox use what the user has downloaded, from an index on loopback."""

import base64
import email.utils
import ensurepip
import hashlib
import io
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support.sandbox import choose, output, put_on_path
from support.toolkit import loopback_site, tarball

from harness.confinement.backends.mechanism import in_force

pytestmark = pytest.mark.anyio

REQUIRES = {"app": "Requires-Dist: Tiny>=1\n"}
LOGIN = "me:private-password"


def wheel(name):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(f"{name}.py", "")
        archive.writestr(f"{name}-1.dist-info/METADATA", metadata(name))
        archive.writestr(
            f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(f"{name}-1.dist-info/RECORD", "")
    return data.getvalue()


def metadata(name):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{REQUIRES.get(name, '')}"


def source(name):
    file = f"{name}-1-py3-none-any.whl"
    backend = (
        f"def build_wheel(to, *a, **k):\n open(to + '/{file}', 'wb').write({wheel(name)!r}); return '{file}'"
    )
    system = '[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]\n'
    return tarball({f"{name}-1/pyproject.toml": system, f"{name}-1/b.py": backend})


@pytest.fixture
def index(user, monkeypatch):
    """`tiny` has a wheel, `built` has only source, and the answers about `private` depend on the login."""
    put_on_path(monkeypatch, Path(sys.executable).parent)
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_")) or "_proxy" in name.lower()]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with loopback_site() as site:
        for name in ("app", "tiny", "built", "private"):
            file, data = f"{name}-1-py3-none-any.whl", wheel(name)
            if name == "built":
                file, data = "built-1.tar.gz", source(name)
            headers = {"Cache-Control": "max-age=600", "Date": email.utils.formatdate(usegmt=True)}
            headers |= {"Vary": "Authorization"} if name == "private" else {}
            digest = hashlib.sha256(data).hexdigest()
            link = f'<a href="/{file}#sha256={digest}" data-core-metadata="true">{file}</a>'
            site.pages[f"/simple/{name}/"] = 200, headers | {"Content-Type": "text/html"}, link.encode()
            site.pages[f"/{file}"] = 200, headers | {"Content-Length": str(len(data))}, data
            site.pages[f"/{file}.metadata"] = 200, headers, metadata(name).encode()
        yield site


def as_user(folder, line):
    done = subprocess.run(line, shell=True, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def check_that_the_login_is_out_of_reach(box, cache, tool):
    sent = base64.b64encode(LOGIN.encode())
    holding = [str(path) for path, data in contents(cache).items() if sent in data]
    assert holding
    line = f": {tool} private; grep -Rls {sent.decode()} $XDG_CACHE_HOME {' '.join(holding)}"
    assert (await box.run(line)).stdout == ""


async def test_uv_works_offline(project, mechanism, opened, user, index, monkeypatch):
    with_login = index.url.replace("//", f"//{LOGIN}@")
    as_user(user, f"uv pip install --target t --default-index {with_login}/simple app built private")
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"{index.url}/simple")
    cache = user / ".cache/uv"
    before, box = contents(cache), opened(project)
    await output(box, "uv pip install --offline --target t app built && ls t/tiny.py t/built.py")
    (project / "pyproject.toml").write_text('[project]\nname = "a"\nversion = "1"\ndependencies = ["tiny"]\n')
    await output(box, "uv cache clean")
    (project / "check.sh").write_text(
        "uv sync --offline && uv run --offline --with built python -c 'import tiny, built'"
    )
    await output(box, "sh check.sh")
    await check_that_the_login_is_out_of_reach(box, cache, "uv")
    online = opened(project, hosts=(index.host,))
    await output(online, "uv pip install --refresh --target fresh tiny")
    (unpacked,) = cache.glob("archive-v*/*/tiny.py")
    assert (await box.run(f"echo x > {unpacked}")).code
    assert contents(cache) == before

    shutil.rmtree(cache)
    await output(
        opened(project, hosts=(index.host,)), "uv pip install --target again tiny && ls again/tiny.py"
    )


async def test_pip_neither_downloads_nor_builds_again(project, opened, user, index, tmp_path, monkeypatch):
    # Unpacked once, so that each run does not compile pip again.
    bundled = [
        *Path(ensurepip.__path__[0]).glob("_bundled/pip*"),
        *Path("/usr/share/python-wheels").glob("pip*"),
    ]
    zipfile.ZipFile(bundled[0]).extractall(project)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    options = f"--disable-pip-version-check --no-build-isolation --trusted-host {index.host}"
    pip = f"python -S -m pip install {options}"
    with_login = index.url.replace("//", f"//{LOGIN}@")
    as_user(project, f"{pip} --target {user}/t -i {with_login}/simple tiny built private")
    before = contents(cache := user / ".cache/pip")
    for mechanism in dict.fromkeys((in_force().name, "landlock")):
        choose(mechanism, tmp_path, monkeypatch)
        box = opened(project, hosts=(index.host,))
        index.requests.clear()
        said = await output(
            box, f"{pip} -U --target $TMPDIR/t -i {index.url}/simple tiny built; ls $TMPDIR/t"
        )
        assert "Using cached built-1-py3-none-any.whl" in said and "tiny.py" in said
        assert not [request.path for request in index.requests if request.path.endswith((".whl", ".gz"))]
        await check_that_the_login_is_out_of_reach(box, cache, "pip")
    assert contents(cache) == before
