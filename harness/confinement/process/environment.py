"""A command's own variables and home folder. Nothing of the host's is passed on unless it is listed here."""

import contextlib
import fnmatch
import os
import re
import shlex
import sys
from pathlib import Path

from harness.confinement import paths
from harness.confinement.git import config as git_config
from harness.confinement.git.repository import Repository
from harness.confinement.process.python_caches import URL_CREDENTIAL
from harness.confinement.toolchains import CERTIFICATES, managers, uv_pythons

INHERITED = re.compile(
    r"PATH|LANG|LANGUAGE|LC_\w+|TZ|USER|LOGNAME|CI|CC|CXX|(C|CXX|CPP|LD)FLAGS|LD_LIBRARY_PATH|PKG_CONFIG_PATH"
    r"|VIRTUAL_ENV|CONDA_PREFIX|PYENV_VERSION|RUSTUP_TOOLCHAIN|JAVA_HOME|GOROOT|DEVELOPER_DIR|SDKROOT"
    r"|PYTHON(DONTWRITEBYTECODE|UNBUFFERED|UTF8)|CUDA_(HOME|PATH)|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
    r"|HF_(HOME|HUB_CACHE|HUB_OFFLINE|DATASETS_OFFLINE)|TRANSFORMERS_OFFLINE|TOKENIZERS_PARALLELISM"
    r"|PYTORCH_(\w+_)?ALLOC_CONF|TORCH_CUDA_ARCH_LIST|CUBLAS_WORKSPACE_CONFIG|NCCL_\w+|XLA_(FLAGS|PYTHON_\w+)"
    r"|CUDA_(DEVICE_ORDER|LAUNCH_BLOCKING|MODULE_LOADING)"
    r"|(OMP|MKL)_NUM_THREADS|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL|DATE)|EMAIL|" + "|".join(CERTIFICATES)
)
INHERITED_ONLINE = re.compile(
    r"(?i:(https?|all|no)_proxy|npm_config_registry)|(PIP|UV)_(EXTRA_)?INDEX_URL|UV_(DEFAULT_)?INDEX"
    r"|UV_NATIVE_TLS|PIP_TRUSTED_HOST|GOPROXY|HF_ENDPOINT"
)
# uv files its cache by index, so it needs these even to work offline.
UV_INDEXES = re.compile(r"UV_(EXTRA_)?INDEX_URL|UV_(DEFAULT_)?INDEX")
# No terminal is there to answer a prompt, close an editor or turn a page.
UNATTENDED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "TAR_OPTIONS": "--no-same-owner",
}
CACHES = {
    "XDG_CACHE_HOME": "",
    "npm_config_cache": "/npm",
    "CARGO_HOME": "/cargo",
    "GOPATH": "/go",
    "GRADLE_USER_HOME": "/gradle",
    "UV_PYTHON_INSTALL_DIR": "/uv-python",
}
UV_SETTINGS = ".config/uv/uv.toml"
MIRROR_FILES = (".config/pip/pip.conf", ".pip/pip.conf", UV_SETTINGS, ".npmrc")
SECRET = re.compile(r"(?i)auth|token|password|secret|key *=|://[^/\s]*@")

GIT_IDENTITY = re.compile(
    r"(user|author|committer)\.(name|email)|init\.defaultbranch|core\.(autocrlf|eol)|safe\.directory"
    r"|pull\.(rebase|ff)|push\.(default|autosetupremote)|filter\.\*\.(clean|smudge|process|required)"
)

# The mktemp of macOS uses $TMPDIR only if it is given a template there.
MKTEMP = """#!/bin/sh
flags= name=tmp
while getopts dqut:p: flag; do
    case $flag in
        t) name=$OPTARG ;;
        p) TMPDIR=$OPTARG ;;
        [dqu]) flags="$flags -$flag" ;;
        *) exec /usr/bin/mktemp "$@" ;;
    esac
done 2>/dev/null
test $OPTIND -le $# && exec /usr/bin/mktemp "$@"
exec /usr/bin/mktemp $flags "$TMPDIR/$name.XXXXXXXXXX"
"""
NEEDS_MKTEMP = sys.platform == "darwin"


def inherited(names: tuple[str, ...], net: bool) -> dict[str, str]:
    env = {"PATH": os.defpath, **UNATTENDED}
    for name, value in os.environ.items():
        listed = INHERITED.fullmatch(name) or (net and INHERITED_ONLINE.fullmatch(name))
        if UV_INDEXES.fullmatch(name) and not re.search(URL_CREDENTIAL, value):
            env[name] = value
        if name in names or (listed and not re.search(r"://[^/\s]*@", value)):
            env[name] = value
    return env


def private_folders(tmp: str, cache: str) -> dict[str, str]:
    env = {name: cache + folder for name, folder in CACHES.items()}
    if os.path.isdir(uv_pythons()):
        # uv has one folder for interpreters: the user's, read-only, if there is one.
        env["UV_PYTHON_INSTALL_DIR"] = uv_pythons()
    # Hard links cannot cross from the cache into the workspace, and uv would warn each time.
    return {**managers(), **env, "TMPDIR": tmp, "UV_LINK_MODE": "copy"}


def caches_in(tmp: str) -> dict[str, str]:
    """For tools that keep a cache in the project, and fail where no layer makes it writable."""
    return {
        "PYTEST_ADDOPTS": shlex.join(["-o", f"cache_dir={tmp}/pytest-cache"]),
        "RUFF_CACHE_DIR": f"{tmp}/ruff-cache",
        "MYPY_CACHE_DIR": f"{tmp}/mypy-cache",
        "COVERAGE_FILE": f"{tmp}/coverage",
        "HYPOTHESIS_STORAGE_DIRECTORY": f"{tmp}/hypothesis",
    }


def shims(home: str, env: dict[str, str]) -> dict[str, str]:
    return {"PATH": f"{home}/.shims{os.pathsep}{env['PATH']}"} if NEEDS_MKTEMP else {}


def create_home(home: str, repository: Repository | None, net: bool, granted: list[str]) -> None:
    """Fill a new home folder with git's identity and the package mirrors, and with no credential."""
    files = {
        ".gitconfig": git_config.render(git_identity(repository)),
        ".config/git/ignore": paths.read_text(_git_ignore_file()),
    }
    for name in MIRROR_FILES if net else [UV_SETTINGS]:
        text = paths.read_text(os.path.expanduser(f"~/{name}"))
        if name == ".npmrc":
            text = "".join(line for line in text.splitlines(keepends=True) if not SECRET.search(line))
        text = re.sub(r"(?m)^cache-dir *=.*", "", text)  # A command has a cache of its own.
        files[name] = "" if SECRET.search(text) or (not net and re.search(URL_CREDENTIAL, text)) else text
    os.makedirs(home)
    for name, text in files.items():
        if text:
            Path(home, name).parent.mkdir(parents=True, exist_ok=True)
            Path(home, name).write_bytes(os.fsencode(text))
    if NEEDS_MKTEMP:
        os.mkdir(f"{home}/.shims")
        Path(home, ".shims/mktemp").write_text(MKTEMP)
        Path(home, ".shims/mktemp").chmod(0o700)
    # So that `~/data` means to a command what it meant to the user who allowed it.
    real = paths.home()
    if paths.within(real, granted):
        granted = granted + [f"{real}/{name}" for name in paths.names_in(real) if not name.startswith(".")]
    linked: list[str] = []
    for path in sorted(map(os.path.normpath, granted)):
        if path.startswith(f"{real}/") and not paths.within(path, linked):
            link = Path(home + path.removeprefix(real))
            with contextlib.suppress(FileExistsError, NotADirectoryError):
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
                linked.append(path)


def git_identity(repository: Repository | None) -> list[git_config.Setting]:
    """The user's settings that commits depend on. The rest may hold tokens, or need a signing key."""
    return [
        setting
        for setting in _user_settings(repository)
        if GIT_IDENTITY.fullmatch(setting.key) and setting.subsection in (None, "lfs")
    ]


def _git_ignore_file() -> str:
    chosen = [setting.value for setting in _user_settings(None) if setting.key == "core.excludesfile"]
    return os.path.expanduser(chosen[-1] or "") if chosen else f"{git_config.user_folder()}/ignore"


def _user_settings(repository: Repository | None) -> list[git_config.Setting]:
    def applies(condition: str) -> bool:
        kind, _, pattern = condition.partition(":")
        if repository and kind in ("gitdir", "gitdir/i"):
            pattern = os.path.expanduser(pattern) + ("*" if pattern.endswith("/") else "")
            pattern = os.path.realpath(pattern) if pattern.startswith("/") else f"*/{pattern}"
            fold = str.lower if kind.endswith("/i") else str
            return fnmatch.fnmatchcase(fold(repository.own), fold(pattern))
        if repository and condition.startswith("hasconfig:remote.*.url:"):
            urls = [s.value or "" for s in git_config.load(f"{repository.common}/config") if s.name == "url"]
            return bool(fnmatch.filter(urls, pattern.partition(":")[2]))
        return False

    return [s for file in git_config.user_files() for s in git_config.with_includes(file, applies)]
