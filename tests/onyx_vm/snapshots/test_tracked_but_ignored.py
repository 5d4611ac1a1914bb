"""A file that git tracks is stored, though an ignore rule comes to match it during the run."""

import pytest
from support.repositories import repository


@pytest.mark.parametrize(
    "command", ["git add -f new.log", "echo notes >> .gitignore; git add --update"], ids=["added", "ignored"]
)
def test_its_change_shows_in_the_diff(project, command):
    repository(project.path, {".gitignore": "*.log\n", "notes": "first\n"})
    (project.path / "new.log").write_text("first\n")
    name = "new.log" if "new.log" in command else "notes"
    steps = ["touch notes; git add --update", command, f"echo second > {name}"]
    done = project.run(f"""
        @program
        async def main() -> None:
            for command in {steps}:
                await sh(command)
    """)
    assert done.code == 0
    assert "-first\n+second" in project.onyx("diff", "last").out
