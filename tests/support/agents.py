"""What the tests of the agent loop share."""

from harness import Output, tool
from harness.messages import Assistant, ToolResult


@tool(read_only=True)
async def echo(text: str) -> str:
    """Say it back."""
    return text


def typed(kind):
    return {"tools": [echo], "output": Output.of(kind)}


async def events_of(agent, prompt=None, **options):
    return [event async for event in agent.stream(prompt, **options)]


def results_of(agent):
    return [entry for entry in agent.session.entries if isinstance(entry, ToolResult)]


def assert_paired(messages):
    """Written apart from the product's own pairing code, so that it can judge it."""
    expected = []
    for message in messages:
        if isinstance(message, ToolResult):
            assert expected, f"{message} has no call"
            assert message.call_id == expected.pop(0)
        else:
            assert not expected, f"{expected} have no result"
            expected = [call.id for call in message.calls] if isinstance(message, Assistant) else []
    assert not expected, f"{expected} have no result"


class Ledger:
    """A meter that writes down what it is asked and told."""

    def __init__(self, allow=None):
        self.allow, self.asked, self.settled = allow, [], []

    async def reserve(self, model, input_tokens, max_output, purpose="turn"):
        self.asked.append((purpose, input_tokens, max_output))
        self.max_output = self.allow or max_output
        return self

    def settle(self, usage):
        self.settled.append(usage)
