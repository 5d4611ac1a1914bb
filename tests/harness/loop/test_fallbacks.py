from collections import Counter
from dataclasses import replace

import pytest
from support.agents import Ledger, echo, events_of

from harness import Agent
from harness.errors import ProviderError
from harness.events import Retry
from harness.loop import retry
from harness.messages import Assistant, Text, Usage
from harness.testing import call, scripted_model

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(retry, "back_off", lambda attempt: 0)


def failing(kind, status, name="a/first", **options):
    return scripted_model(
        lambda _: ProviderError(kind, f"{name} {kind}", status=status, **options), name=name
    )


def asked(model):
    return len(model.provider.requests)


@pytest.mark.parametrize(
    ("first", "tries"),
    [
        (failing("retry", 503), 2),
        (failing("retry", 429, retry_after=40), 1),
        (failing("quota", 402), 1),
        (failing("auth", 401), 1),
        (failing("bad_request", 404), 1),
    ],
)
async def test_the_next_model_serves_and_the_first_is_tried_again_later(first, tries):
    second = scripted_model(name="b/second", max_output=500)
    both = replace(first, fallbacks=(second,))
    events = await events_of(Agent(both), "go")
    assert events[-1].result == "ok"
    assert [each for each in events if isinstance(each, Retry)][-1].reason.startswith(
        "Falling back to b/second"
    )
    assert (asked(first), second.provider.requests[0].max_output) == (tries, 500)

    await Agent(both).run("go")
    assert (asked(first), asked(second)) == (tries, 2)
    first.health.avoid_until -= 301
    await Agent(both).run("go")
    assert asked(first) == 2 * tries


async def test_a_refused_request_is_not_sent_to_the_others():
    second = scripted_model(name="b/second")
    with pytest.raises(ProviderError, match="bad_request"):
        await Agent(replace(failing("bad_request", 400), fallbacks=(second,))).run("go")
    assert asked(second) == 0


@pytest.mark.parametrize(("kind", "status", "ending"), [("retry", 503, "retry"), ("auth", 401, "quota")])
async def test_when_all_are_down_the_error_tells_of_each(kind, status, ending):
    first, second = failing("quota", 402), failing(kind, status, "b/second")
    with pytest.raises(ProviderError) as caught:
        await Agent(replace(first, fallbacks=(second,))).run("go")
    assert (caught.value.kind, str(caught.value)) == (ending, f"a/first quota\nb/second {kind}")
    assert asked(first) == 1


async def test_one_models_count_is_no_bound_for_another():
    counted = Assistant((Text("a"), call("echo", text="a")), "scripted/model", usage=Usage(10, 1))
    model = replace(scripted_model([counted, "ok"]), fallbacks=(scripted_model(name="b/second"),))
    await Agent(model, tools=[echo], meter=(meter := Ledger())).run("word " * 1000)
    assert meter.asked[1][1] > 5000


@pytest.mark.parametrize(
    ("others", "ending", "turns", "probes"), [("ok", "bad_request", 8, 4), (None, "retry", 16, 2)]
)
async def test_a_request_that_breaks_the_server_is_told_from_an_outage(others, ending, turns, probes):
    def script(request):
        is_poison = request.messages[0].text == "poison"
        return ProviderError("retry", "HTTP 500", status=500) if is_poison or not others else others

    with pytest.raises(ProviderError) as caught:
        await Agent(scripted_model(script), meter=(meter := Ledger())).run("poison")
    assert caught.value.kind == ending
    assert Counter(purpose for purpose, *_ in meter.asked) == {"turn": turns, "probe": probes}


@pytest.mark.parametrize(
    "replies",
    [
        "----+",  # The outage ends at the first probe,
        "-" * 17 + "+",  # or at the last.
        "----+-+-+-+",  # The request gets through at its last turn.
        "----+-+-+--" + "-" * 6,  # A probe that fails shows that the server is at fault.
    ],
)
async def test_a_server_that_fails_at_random_fails_no_agent(replies):
    fault = ProviderError("retry", "HTTP 500", status=500)
    model = scripted_model([*("ok" if each == "+" else fault for each in replies), "4"])
    assert await Agent(model).run("go") == "4"


async def test_a_request_that_breaks_one_server_goes_to_all_the_others_first():
    others = (failing("retry", 500, name="b/second"), scripted_model(lambda _: "third", name="c/third"))
    agent = Agent(replace(failing("retry", 500), fallbacks=others), meter=(meter := Ledger()))
    assert await agent.run("go") == "third" and len(meter.asked) == 5
