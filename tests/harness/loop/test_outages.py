"""What counts as an outage for a list of models, and what the first model finds when it is back."""

import asyncio
from dataclasses import replace

import pytest
from support.agents import Ledger, echo
from support.billing import BillingServer
from support.server import Failure, ModelServer, Raw, Reply

from harness import Agent
from harness.errors import ProviderError
from harness.loop import fallbacks, retry
from harness.providers import silence
from harness.testing import call, scripted_model

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retry, "back_off", lambda attempt: 0)
    monkeypatch.setattr(silence, "SILENT_SECONDS", 0.05)


def before_another(model):
    return replace(model, fallbacks=(scripted_model(lambda _: "second", name="b/second"),))


async def test_a_silent_server_is_left_and_asked_only_once_whether_it_is_up(monkeypatch):
    monkeypatch.setattr(silence, "ANSWER_SECONDS", 0.5)
    monkeypatch.setattr(fallbacks, "PATIENCE_SECONDS", 0.5)
    checks = []
    with ModelServer(lambda _: Reply("first", delay=60)) as server:
        server.routes["/v1/models"] = lambda seen: checks.append(seen) or Raw(b"{}", delay=60)
        model = before_another(server.model())
        assert await asyncio.gather(*(Agent(model).run("go") for _ in range(3))) == ["second"] * 3
        assert (server.count, len(checks)) == (3, 1)


@pytest.mark.parametrize("check", [Raw(b"{}"), Failure(404)])
async def test_a_slow_server_that_is_up_is_waited_for(check):
    with ModelServer([Reply("first", delay=0.4)]) as server:
        server.routes["/v1/models"] = lambda seen: check
        assert await Agent(before_another(server.model())).run("go") == "first"


def is_probe(seen):
    return seen.prompt != "go"


async def test_a_server_that_stalls_after_its_headers_is_left_after_one_probe(monkeypatch):
    monkeypatch.setattr(silence, "SILENT_SECONDS", 0.3)
    monkeypatch.setattr(fallbacks, "PATIENCE_SECONDS", 0.3)
    with ModelServer(lambda _: Raw(b"", stall=True)) as server:
        model, meter = before_another(server.model()), Ledger()
        answers = await asyncio.gather(*(Agent(model, meter=meter).run("go") for _ in range(3)))
    assert answers == ["second"] * 3
    assert list(map(is_probe, server.requests)) == [False, False, False, True]
    assert [purpose for purpose, *_ in meter.asked].count("probe") == 1


async def test_a_server_that_dies_in_the_middle_of_a_reply_is_left(monkeypatch):
    monkeypatch.setattr(silence, "ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(fallbacks, "PATIENCE_SECONDS", 0.1)
    with ModelServer([Reply("fir", stall=True)]) as server:
        server.routes["/v1/models"] = lambda seen: Raw(b"{}", delay=60)
        assert await Agent(before_another(server.model())).run("go") == "second"


async def test_one_missed_answer_does_not_end_a_reply_that_has_begun():
    misses = iter([True, False, True, False])

    async def is_down():
        return next(misses, False)

    assert await silence.watch(asyncio.sleep(0.4, "piece"), is_down, times=2) == "piece"


@pytest.mark.parametrize(
    ("opening", "to_a_probe"),
    [(b"", "ok"), (b"", Failure(429)), (b"", Reply("queued", delay=60)), (b": thinking\n\n", None)],
)
async def test_a_model_that_reasons_in_silence_is_waited_for(monkeypatch, opening, to_a_probe):
    """Also if the server has one slot, so that a probe has to queue."""
    monkeypatch.setattr(silence, "SILENT_SECONDS", 0.2)
    answer = b'data: {"choices": [{"delta": {"content": "first"}, "finish_reason": "stop"}]}\n\n'
    probes = []

    def script(seen):
        if is_probe(seen):
            return probes.append(seen) or to_a_probe
        return Raw([opening, answer], pause=0.8)

    with ModelServer(script) as server:
        assert await Agent(before_another(server.model())).run("go") == "first"
    assert len(probes) == (0 if opening else 1)


async def test_a_wait_for_money_is_no_part_of_an_outage(monkeypatch):
    class Slow(Ledger):
        async def reserve(self, *arguments):
            await asyncio.sleep(0.6 if not self.asked else 0)
            return await super().reserve(*arguments)

    monkeypatch.setattr(fallbacks, "PATIENCE_SECONDS", 0.5)
    first = scripted_model([ProviderError("retry", "HTTP 503", status=503), "first"])
    assert await Agent(before_another(first), meter=Slow()).run("go") == "first"


async def test_a_request_to_ask_again_at_once_is_met_however_late_it_comes(monkeypatch):
    monkeypatch.setattr(fallbacks, "PATIENCE_SECONDS", 0)
    first = scripted_model([ProviderError("retry", "expired", retry_after=0), "first"])
    assert await Agent(before_another(first)).run("go") == "first"


async def test_a_model_that_is_back_gets_its_prompt_in_the_same_blocks():
    """Its cache entries and the signatures of its thinking depend on them."""

    def script(seen):
        if "other" in seen.text:
            return "done"
        return [call("echo", text="a"), Failure(402), "done"][seen.turn]

    def stand_in(request):
        model.health.avoid_until = 0
        return call("echo", text="b")

    with BillingServer(script) as server:
        model = replace(server.model(), fallbacks=(scripted_model(stand_in, name="b/second"),))
        brief = "A line of the brief.\n" * 800
        await asyncio.gather(*(Agent(model, tools=[echo]).run(brief + own) for own in ("mine", "other")))
    first, _, last = (seen.body["messages"][0]["content"] for seen in server.requests if "mine" in seen.text)
    assert len(first) == 2 and [block["text"] for block in first] == [block["text"] for block in last]


@pytest.mark.parametrize(("fault", "ending"), [("quota", "retry"), ("overflow", "overflow")])
async def test_a_fallback_that_is_too_small_fails_no_agent(fault, ending):
    small = scripted_model(lambda _: ProviderError("overflow", "too long"), name="b/second")
    first = scripted_model(lambda _: ProviderError(fault, "no"))
    with pytest.raises(ProviderError) as caught:
        await Agent(replace(first, fallbacks=(small,))).run("go")
    assert caught.value.kind == ending
