from contextlib import closing

import pytest

from onyx_vm.model.protocol import StateAt
from onyx_vm.store import open_store
from onyx_vm.store.database import SPAN


@pytest.mark.usefixtures("both_stores")
def test_appends_of_several_processes_all_land_once_beside_updates(project):
    project.write(
        "main",
        """
        class Board(BaseModel):
            count: int = 0
            rows: list[tuple[int, int]] = []
        board = state("board", Board)
        def bump(b): b.count += 1
        @program
        async def main(me: int) -> int:
            for start in range(0, 200, 20):
                appends = [board.append((me, n)) for n in range(start, start + 20)]
                await asyncio.gather(*appends, board.update(bump))
            return sum(who == me for who, _ in (await board.get()).rows)
        """,
    )
    started = [project.start("run", "main", "--json", f"me={me}") for me in range(3)]
    assert [project.finish(process).result for process in started] == [200] * 3
    board = project.onyx("state", "get", "board").json
    assert board["count"] == 30
    assert sorted(board["rows"]) == [[me, n] for me in range(3) for n in range(200)]
    assert project.onyx("state", "list", "--json").json[0]["version"] == 630


def test_appends_at_once_keep_their_order_and_leave_a_snapshot_to_read_from(project):
    done = project.run("""
        @program
        async def main() -> list[int]:
            rows = state("rows", list[int])
            await asyncio.gather(*(rows.append(n) for n in range(300)))
            return await rows.get()
    """)
    assert done.result == project.onyx("state", "get", "rows").json == list(range(300))
    with closing(open_store()) as store:
        assert store.query("SELECT id % ? FROM state WHERE snapshot IS NOT NULL", SPAN) == [(300,)]


def test_only_the_new_item_is_validated_unless_a_rule_sees_the_whole(project):
    done = project.run("""
        from pydantic import ConfigDict, Field, field_validator, model_validator
        checked = []
        class Row(BaseModel):
            n: int
            @field_validator("n")
            @classmethod
            def count(cls, n):
                checked.append(n)
                return n
        class Inner(BaseModel):
            model_config = ConfigDict(str_strip_whitespace=True, populate_by_name=True)
            words: list[str] = Field([], alias="a/b")
            rows: list[Row] = []
        class Outer(BaseModel):
            inner: Inner = Inner()
            first: Row | None = None
        class Unique(BaseModel):
            names: list[str] = []
            @model_validator(mode="after")
            def once(self):
                assert len(set(self.names)) == len(self.names), "twice"
                return self
        class Short(BaseModel):
            names: list[str] = Field([], max_length=1)
        class Paired(BaseModel):
            names: list[str] = []
            most: int = 1
            @field_validator("most")
            @classmethod
            def holds(cls, most, info):
                assert len(info.data["names"]) <= most, "too many"
                return most
        @program
        async def main() -> list:
            outer, said = state("outer", Outer), []
            for n in range(100):
                await outer.append(Row(n=n), to="inner.rows")
            await outer.append(" word ", to="inner.words")
            work = len(checked)
            await state("by", dict[str, list[int]], {"k": []}).append("7", to="k")
            tries = [(outer, {"n": "x"}, "inner.rows"), (outer, 1, None)]
            tries += [(outer, 1, "typo"), (outer, 1, "first")]
            for model in (Unique, Short, Paired):
                await state(model.__name__, model).append("a")
                tries.append((state(model.__name__, model), "a", None))
            for where, item, to in tries:
                try:
                    await where.append(item, to=to)
                except (StateError, InvalidProgram) as error:
                    said.append(str(error))
            inner = (await outer.get()).inner
            return [work, inner.words, len(inner.rows), await state("by", dict).get(), said]
    """)
    work, words, rows, by, said = done.result
    assert work < 300 and (words, rows, by) == (["word"], 100, {"k": [7]})
    hints = (
        "inner.rows.100.n",
        "Say which list",
        "no field 'typo'",
        "no list at first",
        "twice",
        "at most 1",
        "too many",
    )
    assert [hint in text for hint, text in zip(hints, said, strict=True)] == [True] * 7


ROWS = """
    @program
    async def main() -> list[int]:
        rows = state("rows", list[int])
        await asyncio.gather(*(rows.append(n) for n in range(4)))
        await ask("Go on?")
        await rows.append(4)
        await rows.append(5)
        return await rows.get()
"""


@pytest.mark.parametrize(("meanwhile", "result"), [(None, [0, 1, 2, 3, 4, 5]), ("reset", [4, 5])])
def test_an_append_after_a_stop_meets_what_is_there_by_then(project, meanwhile, result):
    assert project.run(ROWS).code == 3
    if meanwhile:
        project.onyx("state", meanwhile, "rows")
    project.onyx("answer", "last", "yes")
    assert project.onyx("resume", "last", "--json").result == result


@pytest.mark.parametrize("added", ["", "await rows.get(); "])
def test_a_retry_repeats_no_append(project, added):
    source = ROWS.replace('await ask("Go on?")', "pass")
    assert project.run(source).result == list(range(6))
    project.write(
        "main",
        source.replace("await asyncio", f"{added}await asyncio").replace(
            "return", "await rows.append(6); return"
        ),
    )
    project.onyx("retry", "last")
    assert project.onyx("state", "get", "rows").json == list(range(7))
    answers = [row.read(StateAt) for row in project.rows("last", "state")]
    assert added or all(each.since == each.version - 1 for each in answers if each.written)


def test_appends_cannot_pass_the_limit_of_a_value(project):
    done = project.run("""
        @program
        async def main() -> list:
            rows = state("rows", list[str])
            appends = [rows.append("x" * 12_000_000) for _ in range(3)]
            ends = await asyncio.gather(*appends, return_exceptions=True)
            return [len(await rows.get()), "over the limit" in str(ends[2])]
    """)
    assert done.result == [2, True]
