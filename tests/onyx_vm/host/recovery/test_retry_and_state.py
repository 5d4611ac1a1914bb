"""A write to the project's state is not made again on top of its own old one."""

import random

import pytest
from support.server import call

from onyx_vm.service import Onyx, RetryUnanswered

pytestmark = pytest.mark.anyio


def program(*lines):
    head = [
        'count, log = state("count", int), state("log", list[str])',
        'book = state("book", dict[str, int])',
        "@program",
        "async def main() -> None:",
    ]
    return "\n" + "\n".join([*head, *(f"    {line}" for line in lines)])


async def retry(project, onyx, source, **answers):
    project.write("main", source)
    return await (await onyx.start(onyx.retry_launch("first", **answers))).outcome()


async def first(project, onyx, source):
    project.write("main", source)
    return await (await onyx.start(onyx.launch("main"), id="first")).outcome()


def stored(onyx, name):
    namespace = onyx.namespace(name)
    return namespace.shown(namespace.version())


def test_an_edited_update_replaces_its_old_write(project):
    source = program("await count.update(lambda n: n + 1)")
    project.run(source)
    project.write("main", source.replace("+ 1", "+ 10"))
    done = project.onyx("retry", "last")
    assert done.code == 0 and "the state count" in done.err
    assert project.onyx("state", "get", "count").json == 10
    traced = project.onyx("trace", "last", "--json")
    assert traced.code == 0 and '"takes_back":[1]' in traced.out.replace(" ", "")


@pytest.mark.parametrize("added", [1, 10])
async def test_an_added_read_does_not_see_the_write_that_is_still_to_come(project, added):
    with Onyx(project.path) as onyx:
        await first(project, onyx, program(code("get and set", 1)))
        edited = program("print(await count.get())", code("get and set", added))
        assert (await retry(project, onyx, edited)).status == "completed"
        assert stored(onyx, "count") == added


async def test_an_agent_that_runs_again_finds_its_old_write_gone(project, server):
    def script(seen):
        add = [{"op": "add", "path": "/-", "value": seen.prompt}]
        return "done" if seen.turn else call("state", name="log", patch=add)

    server.script, source = script, program('await run(prompt="old", state=[log])')
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        assert (await retry(project, onyx, source.replace("old", "new"))).status == "completed"
        assert stored(onyx, "log") == ["new"]


async def test_a_resumed_retry_takes_nothing_back_twice(project):
    source = program(code("add", 1), "pass", code("add", 1))
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        stopped = await retry(project, onyx, program(code("add", 10), "await ask('Sure?')", code("add", 1)))
        assert (stopped.status, stored(onyx, "count")) == ("suspended", 10)
        await onyx.answer("last", "yes")
        assert (await (await onyx.resume("last")).outcome()).status == "completed"
        assert stored(onyx, "count") == 11


async def test_what_others_wrote_elsewhere_stays(project):
    source = program('await log.append("old")', 'await book.update(lambda b: b | {"n": b.get("n", 0) + 1})')
    project.write("other", program('await log.append("theirs")', "await book.update(lambda b: b | {'m': 5})"))
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        await onyx.run("other")
        edited = source.replace("old", "new").replace("+ 1", "+ 2")
        assert (await retry(project, onyx, edited)).status == "completed"
        assert (stored(onyx, "log"), stored(onyx, "book")) == (["theirs", "new"], {"m": 5, "n": 2})


@pytest.mark.parametrize("before", ["pass", "await sh('true # old')"])
async def test_a_conflict_is_asked_about(project, before):
    source = program(before, "await count.update(lambda n: n + 1)")
    edited = source.replace("+ 1", "+ 10").replace("old", "new")
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        onyx.namespace("count").replace(5, "someone", "")
        if before == "pass":
            with pytest.raises(RetryUnanswered, match="the state count, from main/count"):
                await retry(project, onyx, edited)
        else:  # No dry run sees past a live command.
            assert (await retry(project, onyx, edited)).error.type == "RetryUnanswered"
        assert stored(onyx, "count") == 5
        assert (await retry(project, onyx, edited, keep=True)).status == "completed"
        assert stored(onyx, "count") == 15


async def test_one_item_of_a_fan_out_is_counted_once(project):
    source = program(
        "async def one(n):",
        "    await count.update(lambda total, add=int((await sh(f'echo {n}')).stdout): total + add)",
        "    await log.append(str(n))",
        "await asyncio.gather(*map(one, (1, 20, 300)))",
    )
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        for old, new in (("(1,", "(2,"), ("20,", "30,"), ("300)", "400)")):
            source = source.replace(old, new)
            assert (await retry(project, onyx, source)).status == "completed"
        assert (stored(onyx, "count"), sorted(stored(onyx, "log"))) == (432, ["2", "30", "400"])


@pytest.mark.parametrize("ending", ["pass", "await restart(again=True)"])
async def test_a_write_that_is_no_longer_made_is_taken_back(project, ending):
    source = program("if again: return", "await log.append('a')", code("add", 1), ending)
    source = source.replace("main()", "main(again: bool = False)")
    with Onyx(project.path) as onyx:
        await first(project, onyx, source.replace(ending, "raise ValueError"))
        assert (await retry(project, onyx, source.replace(code("add", 1), "pass"))).status == "completed"
        assert (stored(onyx, "count"), stored(onyx, "log")) == (0, ["a"])
    assert '"takes_back":[1]' in project.onyx("trace", "last", "--json").out.replace(" ", "")


@pytest.mark.parametrize("before", ["pass", "await sh('true # old')"])
async def test_one_that_cannot_be_taken_back_is_asked_about(project, before):
    edited = program(before.replace("old", "new"))
    with Onyx(project.path) as onyx:
        await first(project, onyx, program(before, code("add", 1)))
        onyx.namespace("count").replace(5, "someone", "")
        if before != "pass":
            assert (await retry(project, onyx, edited)).error.type == "RetryUnanswered"
        with pytest.raises(RetryUnanswered, match="the state count, from main/count"):
            await retry(project, onyx, edited)
        assert (await retry(project, onyx, edited, keep=True)).status == "completed"
        assert stored(onyx, "count") == 5


async def test_what_was_worked_out_from_a_removed_write_is_worked_out_again(project):
    removed = "await book.set({'n': 7}); await log.append('a')"
    source = program(
        removed,
        "await book.update(lambda b: b | {'m': b.get('n', 0)})",
        "await log.update(lambda v: [*v, str(len(v))])",
        "await files.write('seen', str(await book.get()))",
    )
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        assert (await retry(project, onyx, source.replace(removed, "pass"))).status == "completed"
        assert (stored(onyx, "book"), stored(onyx, "log")) == ({"m": 0}, ["0"])
    assert (project.path / "seen").read_text() == "{'m': 0}"


@pytest.mark.parametrize("write", ["log.append('built')", "log.set(['built'])"])
async def test_a_wait_is_not_ended_by_the_old_write(project, write):
    source = program(
        "await log.append('begun')",
        "async def build():",
        "    await sh('sleep 0.2; echo old > a')",
        f"    await {write}",
        "async def copy():",
        "    await log.wait_until(lambda v: 'built' in v)",
        "    await sh('cp a b')",
        "await asyncio.gather(build(), copy())",
    )
    with Onyx(project.path) as onyx:
        await first(project, onyx, source)
        assert (await retry(project, onyx, source.replace("old", "new"))).status == "completed"
    assert (project.path / "b").read_text() == "new\n"


def code(kind, n):
    return {
        "add": f"await count.update(lambda n: n + {n})",
        "times": f"await count.update(lambda n: n * {n})",
        "get and set": f"await count.set(await count.get() + {n})",
        "append": f"await log.append('{n}')",
        "echo": f"await log.append((await sh('printf {n}')).stdout)",
    }[kind]


def expected(steps):
    count, log = 1, ["0"]
    for kind, n in steps:
        if kind in ("append", "echo"):
            log.append(str(n))
        else:
            count = count * n if kind == "times" else count + n
    return count, log


@pytest.mark.parametrize("seed", range(8))
async def test_after_random_edits_the_state_is_that_of_one_fresh_run(project, seed):
    chance, kinds = random.Random(seed), ("add", "times", "get and set", "append", "echo")
    steps = [[chance.choice(kinds), chance.randint(1, 3)] for _ in range(chance.randint(2, 6))]

    def source(fails_at=None):
        lines = [code(*step) for step in steps]
        if fails_at is not None:
            lines.insert(fails_at, "raise ValueError")
        return program(*lines)

    with Onyx(project.path) as onyx:
        project.write("other", program("await count.set(1)", "await log.append('0')"))
        await onyx.run("other")
        await first(project, onyx, source())
        for turn in range(3):
            chance.choice(steps)[1] = chance.randint(1, 3)
            fails_at = chance.choice([None, chance.randint(1, len(steps))]) if turn < 2 else None
            outcome = await retry(project, onyx, source(fails_at))
            if fails_at is None:
                assert outcome.status == "completed", outcome.error
                assert (stored(onyx, "count"), stored(onyx, "log")) == expected(steps), source()
            else:
                assert outcome.error.type == "ValueError", outcome.error
        versions = [onyx.namespace(name).version() for name in ("count", "log")]
        assert (await retry(project, onyx, source())).status == "completed"
        assert [onyx.namespace(name).version() for name in ("count", "log")] == versions
