"""Where the host looks for modules. A module that a command left in such a folder would run unconfined.

The `onyx` command imports this first, so it imports nothing that Python has not loaded already.
"""

import os
import sys

_OWN_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_dropped: list[str] = []


def drop_editable_projects() -> None:
    """Stop importing from the source folders of editable installs, where libraries look for optional ones."""
    for path in _after_standard_library():
        if path != _OWN_ROOT and not path.endswith(("-packages", "lib-dynload", ".zip")):
            _dropped.append(os.path.realpath(path))
            sys.path.remove(path)


def import_folders() -> list[str]:
    """The folder of a script is left out, as the script is the user's."""
    chosen = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
    return [*dict.fromkeys(map(os.path.realpath, chosen + _after_standard_library()))]


def start_up_modules() -> list[str]:
    """The paths from which Python would import by itself, before any code of ours can drop a folder."""
    from importlib.machinery import all_suffixes

    names = [name + suffix for name in ("sitecustomize", "usercustomize") for suffix in ("", *all_suffixes())]
    return [f"{folder}/{name}" for folder in (*_dropped, *import_folders()) for name in names]


def _after_standard_library() -> list[str]:
    library = os.path.dirname(os.__file__)
    return sys.path[sys.path.index(library) + 1 :] if library in sys.path else []
