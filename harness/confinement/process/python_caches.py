"""What commands may use of the caches of uv and pip.

Both store each response with its address and some of its headers, which can include the credential that was
sent. Such an entry is never shared, and nor are uv's git checkouts.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Collection

from harness.confinement.paths import read_text
from harness.confinement.process.cache_links import Entries, fill, matching

URL_CREDENTIAL = (
    r"://[^/\s\0]{1,2000}@"
    r"|[?&](?i:[\w-]{0,30}(token|key|signature|credential)|sig)="
    # Some registries put a token in the path. Unlike a hash, it has letters of both cases.
    r"|://[!-~]{1,200}?/(?=[0-9a-z]*[A-Z])(?=[0-9A-Z]*[a-z])[0-9A-Za-z]{16,}/"
)
_STORED_CREDENTIAL = (
    URL_CREDENTIAL + r"|(?is:authorization([^ -~].{0,2})?(basic|bearer|token) |set-cookie[^ -~])"
)
EXAMINED_BYTES = 8_192
"""At each end of an entry. Headers are stored at one end, and the links of an index page are all alike."""
MAX_HIDDEN = 256
"""Each costs a mount."""

_UV_INDEXES = ("pypi", "index/*")
_PROJECT_FILES = ("uv.lock", "pyproject.toml", "*/pyproject.toml", "requirements*.txt", "requirements/*.txt")
_SCRIPTS = {"make": "Makefile", "just": "justfile"}
_BUILD_TOOLS = {"setuptools", "wheel", "editables", "cmake", "ninja"}
"""A build may ask for these though no file names them."""
_MAX_NAMED_FILES = 20
_REQUIREMENT = re.compile(r"(?m)^Requires-Dist: *([\w.-]+) *(\[[^]]*\])?(.*)")


def uv_words(line: str, folders: Collection[str]) -> set[str]:
    """The words of the command, its scripts and its project, if it runs uv. Some are names of packages."""
    named = [*re.findall(r"[\w./-]+\.(?:sh|py|txt|in|toml)\b", line)[:_MAX_NAMED_FILES]]
    named += [file for tool, file in _SCRIPTS.items() if re.search(rf"\b{tool}\b", line)]
    text = " ".join([line, *(read_text(f"{folder}/{name}") for folder in folders for name in named)])
    if not re.search(r"\buvx?\b", text):
        return set()
    files = (
        path for folder in folders for each in _PROJECT_FILES for path in matching(folder, each, "").values()
    )
    return _words(" ".join([text, *map(read_text, files)])) | _BUILD_TOOLS


def _words(text: str) -> set[str]:
    """As package names are compared."""
    return {re.sub(r"[-_.]+", "-", word) for word in set(re.findall(r"[a-z0-9][\w.-]*", text.lower()))}


def uv_entries(root: str, words: set[str]) -> Entries:
    """The packages among `words`, and what they require.

    Not the whole cache: uv cannot install from a folder that is a link, so each file takes a link of its own.
    """
    folders: defaultdict[str, list[str]] = defaultdict(list)
    patterns = [f"{kind}-v*/{index}/*" for kind in ("simple", "wheels", "sdists") for index in _UV_INDEXES]
    for pattern in (*patterns, "wheels-v*/url/*/*"):
        for path in matching(root, pattern, "").values():
            folders[os.path.basename(path).removesuffix(".rkyv")].append(path)
    entries, words, metadata = Entries(), set(words), []
    while wanted := words & folders.keys():
        for path in (each for name in wanted for folder in folders.pop(name) for each in _uv_files(folder)):
            name = "uv" + path.removeprefix(root)
            if (archive := os.path.realpath(path)).startswith(f"{root}/archive-v") and os.path.isdir(archive):
                entries.links[name] = entries.trees["uv" + archive.removeprefix(root)] = archive
                for file in matching(archive, "*.dist-info/METADATA", "").values():
                    metadata += _REQUIREMENT.findall(read_text(file))
            elif name.endswith((".http", ".msgpack", ".rkyv")) and not _holds_credential(path):
                entries.copies[name] = path
        for required, extras, marker in metadata:
            if _words(" ".join(re.findall(r"""extra *== *['"]([^'"]+)""", marker)[:1])) <= words:
                words |= _words(f"{required} {extras}")
    return entries


def _uv_files(path: str) -> list[str]:
    """An index page is one file. Sources have a folder for each version, and in that for each download."""
    patterns = ("*/*.http", "*/*/*") if "/sdists-v" in path else ("*",)
    return [file for each in patterns for file in matching(path, each, "").values()] or [path]


def fill_pip(root: str, cache: str, target: str) -> tuple[list[str], list[str]]:
    """Returns the folders that the links lead to, and the files in those that must stay hidden."""
    downloads = matching(root, "http*/?/?/?/?/?/*", target)
    # Since pip 23.3, a response's body is in a file beside its headers.
    private = {path.removesuffix(".body") for path in downloads.values() if _holds_credential(path)}
    hidden = [path for path in downloads.values() if path.removesuffix(".body") in private]
    withdrawn = set(downloads.values() if len(hidden) > MAX_HIDDEN else hidden)
    links = {name: path for name, path in downloads.items() if path not in withdrawn}
    fill(cache, "pip", Entries(links | matching(root, "wheels/*/*/*/*/*.whl", target)), withdrawn)
    if len(hidden) > MAX_HIDDEN:
        return [f"{root}/wheels"], []
    return [f"{root}/wheels", *glob.glob(f"{glob.escape(root)}/http*")], hidden


def _holds_credential(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            text = file.read(EXAMINED_BYTES)
            if text.startswith((b"PK\3\4", b"\x1f\x8b")):  # A package, with no headers.
                return False
            file.seek(max(len(text), os.fstat(file.fileno()).st_size - EXAMINED_BYTES))
            return bool(re.search(_STORED_CREDENTIAL.encode(), text + file.read(EXAMINED_BYTES)))
    except OSError:
        return True
