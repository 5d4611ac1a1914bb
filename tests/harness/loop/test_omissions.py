import base64
from dataclasses import replace

import pytest
from support.agents import echo, events_of
from support.server import APIS, Failure, ModelServer, call

from harness import Agent, tool
from harness.errors import ProviderError
from harness.events import Retry
from harness.messages import Image, User
from harness.tools.base import ToolOutput

pytestmark = pytest.mark.anyio

GOOD, BAD = Image("image/png", b"a good one"), Image("image/png", b"a bad one")


def holds(request, image):
    return base64.b64encode(image.data) in request.raw


@tool
async def look() -> ToolOutput:
    return ToolOutput("page.png", (BAD,))


@pytest.mark.parametrize("api", APIS)
async def test_a_refused_image_becomes_a_note_and_the_others_stay(api):
    def script(request):
        if holds(request, BAD):
            return Failure(400, "Could not process it")
        return [call("look"), call("echo", text="a"), "ok", "again"][request.turn]

    with ModelServer(script, api=api) as server:
        agent = Agent(server.model(), tools=[look, echo])
        events = await events_of(agent, User("Look.", (GOOD,)))
        assert events[-1].result == "ok"
        assert "in place of 1 image" in [each for each in events if isinstance(each, Retry)][-1].reason
        assert sum(holds(each, BAD) for each in server.requests) == 2
        # As when a chat is continued in a new process.
        assert await Agent(server.model(), tools=[look], session=agent.session).run("And?") == "again"
        assert holds(server.requests[4], GOOD)
        assert "An image is left out" in server.requests[-1].results[0]


@pytest.mark.parametrize(
    "refusal", [Failure(500, "image input is not supported"), Failure(404, "No endpoints")]
)
async def test_a_model_that_cannot_see(refusal):
    with ModelServer(lambda request: refusal if b"image_url" in request.raw else "I cannot see.") as server:
        assert await Agent(server.model()).run(User("Look.", (GOOD, BAD))) == "I cannot see."
        assert server.requests[-1].prompt.count("An image is left out") == 2


async def test_a_refusal_for_another_cause_is_raised():
    with ModelServer(lambda _: Failure(400, "No such option")) as server:
        with pytest.raises(ProviderError, match="No such option"):
            await Agent(server.model()).run(User("Look.", (GOOD,)))
        assert server.count == 2


@pytest.mark.parametrize(
    "complaint",
    [
        "tools.1.custom.input_schema: JSON schema is invalid",
        "Invalid schema for function 'mcp__odd': no",
        "* GenerateContentRequest.tools[0].function_declarations[1].parameters: no",
    ],
)
async def test_an_optional_tool_that_is_refused_is_left_out_by_name(complaint):
    fine, odd = (replace(echo, name=name, optional=True) for name in ("mcp__fine", "mcp__odd"))
    replies = [call("mcp__fine", text="a"), "ok"]
    with ModelServer(lambda r: Failure(400, complaint) if odd.name in r.tools else replies[r.turn]) as server:
        events = await events_of(Agent(server.model(), tools=[fine, odd]), "go")
        assert "without the tool mcp__odd." in events[0].reason
        assert (events[-1].result, server.count) == ("ok", 3)
        with pytest.raises(ProviderError):
            await Agent(server.model(), tools=[fine, replace(odd, optional=False)]).run("go")


@pytest.mark.parametrize(
    ("temperature", "complaint"),
    [(0, "Unsupported parameter: 'temperature'"), (1.5, "temperature: range: 0..1")],
)
async def test_a_temperature_is_sent_unless_the_model_refuses_it(temperature, complaint):
    with ModelServer([Failure(400, complaint), "ok"]) as server:
        assert await Agent(server.model(), temperature=temperature).run("go") == "ok"
        assert [each.body.get("temperature") for each in server.requests] == [temperature, None]


@pytest.mark.parametrize(("used", "requests"), [(2_000, 2), (9_000, 1)])
async def test_too_many_tokens_for_a_minute_lower_the_output_limit(used, requests):
    def script(request):
        said = (
            f"Request too large on tokens per minute (TPM): Limit 8000, Requested {used + request.max_output}"
        )
        return Failure(413, said) if used + request.max_output > 8000 else "ok"

    with ModelServer(script) as server:
        if requests == 2:
            assert await Agent(server.model()).run("go") == "ok"
        else:
            with pytest.raises(ProviderError, match="Limit 8000") as caught:
                await Agent(server.model()).run("go")
            assert caught.value.kind == "bad_request"
        assert server.count == requests
