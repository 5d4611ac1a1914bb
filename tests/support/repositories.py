"""Real git repositories for tests of programs."""

from support.sandbox import git


def repository(folder, files):
    """Commit `files` as the first commit on main."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    git(folder, "init", "-qb", "main")
    git(folder, "config", "user.name", "Test")
    git(folder, "config", "user.email", "test@example.com")
    git(folder, "add", "--all")
    git(folder, "commit", "-qm", "first")
    return folder


def clean(folder):
    return git(folder, "status", "--short") == ""
