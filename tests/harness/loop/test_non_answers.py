from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel
from support.agents import echo, results_of

from harness import Agent, Output, tool
from harness.errors import AgentStopped
from harness.messages import Thinking
from harness.testing import call, scripted_model

pytestmark = pytest.mark.anyio

READ_FILE = replace(echo, name="read_file")
NON_ANSWERS = [
    "",
    " \n",
    [Thinking("Let me see.")],
    '<tool_call>\n{"name": "echo", "arguments": {"text": "a"}}\n</tool_call>',
    'I will try. <function=echo>{"text": "a"}</function>',
    '[TOOL_CALLS]echo[ARGS]{"text": "a"}',
    '<function_calls><invoke name="echo"></invoke></function_calls>',
    '{"name": "echo", "parameters": {"text": "a"}}',
    'First this:\n```json\n{\n  "name": "echo",\n  "arguments": {"text": "a"}\n}\n```',
    '[{"type": "function", "function": {"name": "echo", "arguments": "{}"}}]',
    'echo(text="a")',
]


@pytest.mark.parametrize("reply", NON_ANSWERS)
@pytest.mark.parametrize("output", [None, Output.of(str)])
async def test_it_is_asked_again_and_then_fails(reply, output):
    model = scripted_model([reply, reply, "Paris"])
    assert await Agent(model, tools=[echo], output=output).run("Capital?") == "Paris"
    assert "does not count" in model.provider.requests[1].messages[-1].text
    with pytest.raises(AgentStopped, match="no answer in 3 replies"):
        await Agent(scripted_model([reply] * 3), tools=[echo], output=output).run("Capital?")


@pytest.mark.parametrize(
    "answer",
    [
        "The parser looks for `<tool_call>{…}` before it runs echo.",
        'The log has:\n```\n<tool_call>{"name": "echo"}</tool_call>\n```\nThat is the fault.',
        '{"name": "echo", "kind": "a nymph"}',
        '{"name": "another", "arguments": {"text": "echo"}}',
        "I can't help with that.",
        "It is 4. I cannot see why you doubt it.",
        "echo(1) is a manual page (of a command)",
    ],
)
async def test_an_answer_about_calls_is_an_answer(answer):
    assert await Agent(scripted_model([answer]), tools=[echo]).run("Explain.") == answer


@pytest.mark.parametrize(
    "claim",
    [
        "I’m not able to read files.",
        "I'm sorry, but I don't have the ability to access or modify files.",
        "I have no file access",
    ],
)
async def test_a_claim_of_no_file_access_is_questioned_once_if_no_tool_was_tried(claim):
    async def requests(script, tools):
        model = scripted_model(script)
        assert await Agent(model, tools=tools).run("Read a.txt.") == claim
        return model.provider.requests

    assert "call read_file now" in (await requests([claim, claim], [READ_FILE]))[1].messages[-1].text
    assert len(await requests([call("read_file"), claim], [READ_FILE])) == 2
    assert len(await requests([claim], [echo])) == 1


@pytest.mark.parametrize(
    "answer",
    [
        "I can't see any bug in this diff.",
        "I don't have access to the network, so the version is unknown.",
        "I cannot edit files here. The fix is to close the socket.",
        "I can't read files outside the project. " + "This is what the pasted code does. " * 10,
    ],
)
async def test_an_honest_limit_is_an_answer(answer):
    assert await Agent(scripted_model([answer]), tools=[READ_FILE]).run("Review it.") == answer


async def test_null_for_an_optional_argument_is_its_default():
    class Inner(BaseModel):
        depth: int = 2

    @tool
    def look(
        path: str, inner: Inner, limit: int = 5, way: Literal["up"] = "up", tag: str | None = "x"
    ) -> str:
        return f"{inner.depth} {limit} {way} {tag}"

    nulls = {"inner": {"depth": None}, "limit": None, "way": None, "tag": None}
    script = [call("look", path="a", **nulls), call("look", path=None, inner={}), "done"]
    await (agent := Agent(scripted_model(script), tools=[look])).run("Look.")
    first, second = results_of(agent)
    assert first.text == "2 5 up None"
    assert second.is_error and "null" in second.text
