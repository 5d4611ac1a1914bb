"""A retry with new inputs, another model, or steps that it is told to do again."""

import pytest
from support.server import Failure

pytestmark = pytest.mark.usefixtures("in_process")

TICKETS = """
    @program
    async def ticket(name: str) -> str:
        await run(f"read-{name}", prompt=f"read {name}", tools=[])
        answer = await run(f"answer-{name}", prompt=f"answer {name}", tools=[])
        if answer == "nonsense":
            raise ValueError(answer)
        return answer
    @program
    async def main(names: list[str], mark: str = "") -> list[str]:
        answers = await asyncio.gather(*map(ticket, names), return_exceptions=True)
        return [(each if isinstance(each, str) else "failed") + mark for each in answers]
"""


def retry(project, server, *words):
    server.requests.clear()
    return project.onyx("retry", "last", "--json", *words).result, sorted(
        seen.prompt for seen in server.requests
    )


def test_only_what_is_named_or_new_runs_again(project, server, home):
    with (home / "config.toml").open("a") as config:
        config.write('\n[models."test/strong"]\ninput_price = 1\noutput_price = 1\n')
    server.script = lambda seen: {"answer b": Failure(400), "answer c": "nonsense"}.get(seen.prompt, "old")
    assert project.run(TICKETS, 'names=["a", "b", "c"]', "mark=!").result == ["old!", "failed!", "failed!"]
    server.script = lambda seen: seen.model
    assert retry(project, server, "mark=?") == (["old?", "failed?", "failed?"], [])
    assert retry(project, server, "--redo-failed", "--model", "test/strong", "mark=") == (
        ["old", "strong", "strong"],
        ["answer b", "answer c", "read c"],
    )
    assert retry(project, server, "--input", '{"names": ["a", "d"]}') == (
        ["old", "strong"],
        ["answer d", "read d"],
    )
    assert retry(project, server, "--redo", "answer-*") == (["strong", "strong"], ["answer a", "answer d"])
    assert "has no step" in project.onyx("retry", "last", "--redo", "absent-*").err
    assert "no input 'nmes'" in project.onyx("retry", "last", "nmes=1").err


def test_a_dry_run_names_no_flag_that_was_not_given(project, server):
    server.script = lambda seen: Failure(400) if seen.prompt == "answer b" else "old"
    project.run(TICKETS, 'names=["a", "b"]')

    def reasons(*flags):
        return [
            each["why"] for each in project.onyx("retry", "last", "--dry-run", "--json", *flags).json["live"]
        ]

    assert reasons("--redo-failed") == ["it failed, and you asked to redo it"]
    assert reasons("--redo", "answer-a") == ["you asked to redo it"]
