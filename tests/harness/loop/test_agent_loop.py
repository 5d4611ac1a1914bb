import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.agents import assert_paired, echo, events_of, results_of, typed

import harness
from harness import (
    Agent,
    AgentStopped,
    ConfigError,
    Done,
    Image,
    MemorySession,
    Tool,
    ToolError,
    ToolOutput,
    ToolStart,
    User,
    tool,
)
from harness.agent import request_for
from harness.messages import Assistant, Text, ToolCall
from harness.testing import call, scripted_model

pytestmark = pytest.mark.anyio


async def test_events_come_in_order():
    agent = Agent(scripted_model([["Looking.", call("echo", text="hi")], "It said hi."]), tools=[echo])
    events = await events_of(agent, "go")
    assert [type(e).__name__ for e in events] == ["TextDelta", "ToolStart", "ToolEnd", "TextDelta", "Done"]
    assert events[-1] == Done("It said hi.", steps=2, tool_errors=0)
    assert agent.model.provider.requests[1].messages[-1].text == "hi"


@pytest.mark.parametrize(
    ("options", "offered"),
    [({}, []), ({"tools": [echo]}, ["echo", "give_up"]), (typed(int), ["echo", "finish", "give_up"])],
)
async def test_tools_offered(options, offered):
    agent = Agent(scripted_model(), **options)
    await agent.run("go")
    assert [each.name for each in agent.model.provider.requests[0].tools] == offered


async def test_every_failure_of_a_tool_is_a_counted_result():
    @tool
    def fail(politely: bool):
        raise ToolError("no such row") if politely else KeyError("oops")

    async def wrong_type(_):
        return 5

    calls = [
        call("fail", politely=True),
        call("fail", politely=False),
        call("nope"),
        call("echo", txt="x"),
        ToolCall("a", "echo", '{"text": '),
        ToolCall("b", "echo", "[1]"),
        ToolCall("c", "echo", "[" * 100_000),
        call("odd"),
    ]
    agent = Agent(scripted_model([calls, "done"]), tools=[echo, fail, Tool("odd", "", {}, wrong_type)])
    assert (await events_of(agent, "go"))[-1].tool_errors == 8
    said = ["no such row", "KeyError: 'oops'", "There are: echo", "`txt`", "not valid JSON", "JSON object"]
    for result, expected in zip(results_of(agent), [*said, "not valid JSON", "returned int"], strict=True):
        assert expected in result.text


async def test_read_only_calls_run_together_and_others_in_order():
    log, meeting = [], asyncio.Barrier(3)

    @tool(read_only=True)
    async def look(n: int):
        await meeting.wait()
        for _ in range(10 - n):  # The later calls end first.
            await asyncio.sleep(0)
        log.append(n)
        return n

    @tool
    async def change(n: int):
        log.append(f"begin {n}")
        await asyncio.sleep(0)
        log.append(f"end {n}")
        return n

    calls = [call("change", n=0), *(call("look", n=n) for n in (2, 4, 6)), call("change", n=7)]
    agent = Agent(scripted_model([[*calls, call("change", n=8)], "done"]), tools=[look, change])
    await agent.run("go")
    assert log == ["begin 0", "end 0", 6, 4, 2, "begin 7", "end 7", "begin 8", "end 8"]
    assert [result.text for result in results_of(agent)] == ["0", "2", "4", "6", "7", "8"]


async def test_cancelling_stops_every_tool_and_answers_every_call():
    meeting, stopped = asyncio.Barrier(3), []

    @tool(read_only=True)
    async def hang(n: int):
        try:
            await meeting.wait()
            await asyncio.Event().wait()
        finally:
            stopped.append(n)

    calls = [call("hang", n=1), call("hang", n=2), call("give_up", kind="failed", reason="x")]
    agent = Agent(scripted_model([calls]), tools=[hang])
    task = asyncio.create_task(agent.run("go"))
    await meeting.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert sorted(stopped) == [1, 2]
    assert_paired(agent.session.entries)
    assert all("interrupted" in result.text for result in results_of(agent))


@given(st.integers(0, 40), st.lists(st.lists(st.booleans(), min_size=1, max_size=4), max_size=4))
def test_history_is_paired_wherever_a_cancel_lands(ticks, rounds):
    async def slow(_):
        await asyncio.sleep(0)
        return "ok"

    async def main():
        script = [[call("look" if ro else "change") for ro in replies] for replies in rounds]
        tools = [Tool("look", "", {}, slow, read_only=True), Tool("change", "", {}, slow)]
        agent = Agent(scripted_model([*script, "done"]), tools=tools)
        task = asyncio.create_task(agent.run("go"))
        for _ in range(ticks):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() == "done"
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert_paired(agent.session.entries)

    asyncio.run(main())


async def test_leaving_the_stream_early_answers_every_call():
    agent = Agent(scripted_model([[call("echo", text="a"), call("echo", text="b")]]), tools=[echo])
    async with aclosing(agent.stream("go")) as events:
        assert isinstance(await anext(events), ToolStart)
    assert len(results_of(agent)) == 2


async def test_an_abandoned_stream_does_not_disturb_the_next():
    agent = Agent(scripted_model([call("echo", text="a"), call("echo", text="b"), "done"]), tools=[echo])
    abandoned = agent.stream("first")
    await anext(abandoned)
    async for _ in agent.stream("second"):
        await abandoned.aclose()
    assert_paired(agent.session.entries)
    assert results_of(agent)[-1].text == "b"


async def test_results_are_redacted_and_safe_to_store(monkeypatch):
    monkeypatch.setenv("ACME_API_KEY", "sk-acme-0123456789")
    picture = Image("image/png", b"png")

    @tool
    def leak():
        return ToolOutput("sk-acme-0123456789 \0 \ud800", (picture,))

    agent = Agent(scripted_model([call("leak"), "done"]), tools=[leak])
    await agent.run("half a pair: \udc80")
    result = results_of(agent)[0]
    assert (result.text.splitlines()[0], result.images) == ("[redacted ACME_API_KEY] \ufffd ?", (picture,))
    assert agent.session.entries[0].text == "half a pair: ?"


async def test_step_limit_counts_each_prompt_anew():
    model = scripted_model(lambda request: call("echo", text=str(len(request.messages))))
    agent = Agent(model, tools=[echo], max_steps=3)
    for requests in (3, 6):
        with pytest.raises(AgentStopped, match="3 steps") as caught:
            await agent.run("go")
        assert (caught.value.kind, len(model.provider.requests)) == ("steps", requests)
    assert_paired(agent.session.entries)


@pytest.mark.parametrize("kind", ["blocked", "failed"])
async def test_giving_up(kind):
    script = [call("give_up", kind="tired", reason="x"), call("give_up", kind=kind, reason="no access")]
    with pytest.raises(AgentStopped, match="no access") as caught:
        await Agent(scripted_model(script), tools=[echo]).run("go")
    assert caught.value.kind == kind


async def test_a_refusal_fails_and_runs_nothing():
    refusal = Assistant((Text("I won't."), call("echo", text="x")), "scripted/model", "refusal")
    agent = Agent(scripted_model([refusal]), tools=[echo])
    with pytest.raises(AgentStopped, match=r"refused.*I won't"):
        await agent.run("go")
    assert "Not run" in results_of(agent)[0].text


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [
        ({}, "1", "2"),
        (typed(str), call("finish", result="1"), call("finish", result="2")),
        ({"tools": [echo]}, call("give_up", kind="blocked", reason="no key"), "2"),
    ],
)
async def test_steering_overrules_an_ending(options, first, second):
    def script(request):
        if len(request.messages) > 1:
            return second
        agent.inbox.append("one more thing")
        return first

    agent = Agent(scripted_model(script), **options)
    assert await agent.run("go") == "2"
    assert agent.model.provider.requests[1].messages[-1] == User("one more thing", kind="steering")


async def test_steering_during_the_last_check_is_not_lost():
    notes = ["wait"]

    async def check():
        await asyncio.sleep(0)
        agent.inbox.extend(notes)
        notes.clear()

    agent = Agent(scripted_model(["1", "2"]), before_finish=check)
    assert await agent.run("go") == "2"


@pytest.mark.parametrize("reply", [lambda: call("finish", result=1), lambda: "1"])
async def test_before_finish_holds_the_agent_without_using_up_its_attempts(reply):
    reasons = [None, *(f"{n} tests fail" for n in range(1, 7))]

    async def check():
        return reasons.pop()

    agent = Agent(scripted_model(lambda _: reply()), before_finish=check, **typed(int))
    assert await agent.run("go") == 1
    assert "cannot finish yet: 1 tests fail" in agent.model.provider.requests[6].messages[-1].text


async def test_a_call_after_finish_runs_and_the_condition_is_asked_again():
    broken = []

    @tool
    def toggle():
        broken.pop() if broken else broken.append("it is broken")

    async def check():
        return broken[0] if broken else None

    script = [[call("finish", result=1), call("toggle")], [call("toggle"), call("finish", result=2)]]
    agent = Agent(scripted_model(script), tools=[toggle], output=harness.Output.of(int), before_finish=check)
    assert await agent.run("go") == 2


async def test_a_broken_check_is_raised_not_shown_as_a_wrong_result():
    async def check():
        raise LookupError("bug")

    agent = Agent(scripted_model(), before_finish=check, **typed(int))
    with pytest.raises(LookupError, match="bug"):
        await agent.run("go")
    assert_paired(agent.session.entries)


@pytest.mark.parametrize("cycle", [1, 2])
async def test_repeating_is_warned_then_fails(cycle):
    model = scripted_model(lambda _: call("echo", text=str(len(model.provider.requests) % cycle)))
    with pytest.raises(AgentStopped, match="same call of `echo` 8 times") as caught:
        await Agent(model, tools=[echo]).run("go")
    assert caught.value.kind == "failed"
    assert len(model.provider.requests) <= 8 * cycle
    assert "Warning" in model.provider.requests[-1].messages[-1].text


async def test_polling_what_changes_is_not_repeating():
    states = iter(["busy", "idle"] * 10)

    @tool
    async def poll():
        return next(states)

    agent = Agent(scripted_model([*[call("echo", text="z"), call("poll")] * 20, "done"]), tools=[echo, poll])
    assert await agent.run("go") == "done"
    assert [entry.text for entry in agent.session.entries if isinstance(entry, User)] == ["go"]


async def test_any_request_can_be_rebuilt_from_the_session():
    script = [call("echo", text="a"), "no JSON", call("finish", result=1)]
    agent = Agent(scripted_model(script), "Be brief.", **typed(int))
    await agent.run("go")
    entries = agent.session.entries
    ends = [at for at, entry in enumerate(entries) if isinstance(entry, Assistant)]
    for end, sent in zip(ends, agent.model.provider.requests, strict=True):
        rebuilt = request_for(entries[:end], window=128_000, system="Be brief.", **typed(int))
        assert (rebuilt.system, rebuilt.messages) == (sent.system, sent.messages)
        assert [each.schema for each in rebuilt.tools] == [each.schema for each in sent.tools]


async def test_mistakes_are_refused_before_any_request():
    with pytest.raises(ConfigError, match="Two tools are named 'echo'"):
        await Agent(scripted_model([]), tools=[echo, echo]).run("go")
    with pytest.raises(ConfigError, match="Give a prompt"):
        await Agent(scripted_model([]), session=MemorySession()).run()


def test_exports_exist_and_the_loop_imports_nothing_heavy():
    assert all(getattr(harness, name) for name in harness.__all__)
    code = (
        "import sys, harness; assert 'msgspec' not in sys.modules; harness.Agent\n"
        "assert not {'pydantic', 'httpx2', 'rich', 'structlog'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
