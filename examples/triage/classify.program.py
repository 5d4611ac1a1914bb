from typing import Literal

from pydantic import BaseModel

from onyx_vm import checkpoint, files, program, run


class Label(BaseModel):
    kind: Literal["crash", "slowness", "documentation", "feature request"]


@program
async def classify(path: str) -> Label:
    """Say what kind of report one file is."""
    report = await files.read(path)
    label = await run("label", prompt=f"{report}\nWhat kind of report is this?", output=Label, tools=[])
    await checkpoint(f"{path}: {label.kind}")
    return label
