"""Replays of more than one batch."""

import shutil

from support.journals import edit_journal

STEPS = """
    @program
    async def main() -> str:
        for _ in range(7):
            await asyncio.gather(*(checkpoint("same") for _ in range(500)))
        return await ask("Go on?")
"""


def test_a_mismatch_is_found_in_the_first_batch_a_middle_one_and_the_last(project, home, tmp_path):
    project.run(STEPS)
    project.onyx("answer", "last", "yes")
    stopped = shutil.copy(home / "onyx.db", tmp_path)
    for step in ("main/checkpoint#2", "main/checkpoint#1700", "main/checkpoint#3500"):
        change = "UPDATE journal SET data = ? WHERE kind = 'checkpoint' AND step = ?"
        edit_journal(home, change, b'{"message":"other"}', step)
        error = project.onyx("resume", "last", "--json").error
        assert error["type"] == "ReplayMismatch" and f"recorded: {step} at" in error["message"]
        shutil.copy(stopped, home)
    assert project.onyx("resume", "last", "--json").result == "yes"


def test_a_large_state_that_was_read_often_is_replayed_within_the_memory_limit(project, home):
    (home / "config.toml").write_text("max_memory_mb = 250")
    source = """
        text = state("text", str)

        @program
        async def main() -> str:
            await text.set("x" * 3_000_000)
            for _ in range(90):
                await text.wait_until(bool)
            return await ask("Go on?")
    """
    assert project.run(source).code == 3
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json").result == "yes"
