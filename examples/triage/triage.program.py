import asyncio

from classify import classify

from onyx_vm import files, program


@program
async def triage(folder: str = "reports") -> dict[str, list[str]]:
    """Sort a folder of bug reports by kind, with one agent for each."""
    paths = await files.glob(f"{folder}/*.md")
    labels = await asyncio.gather(*(classify(path) for path in paths))
    groups: dict[str, list[str]] = {}
    for path, label in zip(paths, labels, strict=True):
        groups.setdefault(label.kind, []).append(path)
    return groups
