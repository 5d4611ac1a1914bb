"""Damaged input for the parsers that we wrote: each gives a value or its own error, and nothing else."""

import json
import re
from contextlib import suppress
from random import Random

import msgspec
import pytest
from support.server import APIS, ModelServer, Raw, Reply, Thinking, Usage, call
from support.wire import STREAMS

from harness import HarnessError, JsonlSession, User
from harness.errors import ProviderError
from harness.front_matter import parse
from harness.messages import Assistant, Image, Summary, Text, ToolResult
from harness.providers.base import Request

pytestmark = pytest.mark.anyio

ODD_VALUES = [None, True, -1, 10**30, 1.5, "", "x", "\ud800", [], [None], [[]], {}, {"type": 1}]
ODD_BYTES = [
    b"",
    b"\0",
    b"\xff",
    b"\r",
    b"\n",
    b"\n\n",
    b'"',
    b"\\",
    b"[" * 3000,
    b": ",
    b"---",
    b"\t",
    b"*a",
]
VALUE = re.compile(rb'(?<=":) ?(?:"[^"\\]*"|\d+|null|\[[^][]*\]|\{[^{}]*\})')


def damaged(data, random):
    """Mostly still JSON, with a value of another shape, since broken JSON all takes one path."""
    for _ in range(random.randint(1, 3)):
        values, lines = list(VALUE.finditer(data)), data.splitlines(keepends=True)
        choice, at = random.random(), random.randrange(len(data) + 1)
        if choice < 0.5 and values:
            start, end = random.choice(values).span()
            data = data[:start] + json.dumps(random.choice(ODD_VALUES)).encode() + data[end:]
        elif choice < 0.7 and lines:
            lines[random.randrange(len(lines))] = random.choice(lines)
            data = b"".join(lines)
        else:
            data = data[:at] + random.choice(ODD_BYTES) + data[at + random.randrange(4) :]
    return data


@pytest.mark.parametrize("api", APIS)
async def test_streams(api):
    events, ending = STREAMS[api](
        Reply(Thinking("Hm", "sig"), "Hi é", call("f", a=1), piece=4), Usage(9, 2, 3)
    )
    whole, random, replies = b"".join(events + ending), Random(api), []
    with ModelServer(lambda _: Raw(damaged(whole, random)), api=api, record=False) as server:
        model = server.model()
        for _ in range(ROUNDS := 300):
            with suppress(ProviderError):
                replies.append(await model.provider.complete(Request("", [User("Hello")])))
    assert 0 < len(replies) < ROUNDS
    for reply in replies:
        assert msgspec.json.decode(msgspec.json.encode(reply), type=Assistant) == reply
        assert reply.usage is None or model.price.cost(reply.usage) >= 0


def test_session_files(tmp_path):
    session = JsonlSession(path := tmp_path / "session.jsonl")
    asked = call("echo", text="a")
    first = User("語", (Image("image/png", b"\xff"),))
    for entry in (
        first,
        Assistant((Text("Hi"), asked), "m"),
        ToolResult(asked.id, "echo", "ok"),
        Summary("s", 3),
    ):
        session.append(entry)
    whole, random, outcomes = path.read_bytes(), Random(0), set()
    for _ in range(400):
        path.write_bytes(data := damaged(whole, random))
        try:
            entries = JsonlSession(path).entries
        except HarnessError as error:
            assert str(path) in str(error) and path.read_bytes() == data
            outcomes.add("refused")
        else:
            assert JsonlSession(path).entries == entries
            outcomes.add("loaded")
    assert outcomes == {"refused", "loaded"}


HEADER = b"""---
name: "a \\u00e9"
description: >
  Does: things # and more
tools: [Read, 'Grep']
metadata:
  list:
    - &a {"b": "c"}
---
Body
"""


def test_front_matter():
    random, refusals = Random(0), set()
    for _ in range(3000):
        try:
            fields, body = parse(damaged(HEADER, random).decode(errors="replace"))
        except ValueError as error:
            refusals.add(str(error)[:16])
        else:
            json.dumps([fields, body], ensure_ascii=False).encode()
    assert refusals == {"the front matter"}
