"""Which steps may have caused a run's error, and the evidence for each."""

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from onyx_vm.model.protocol import Failure, Result, RunAgent
from onyx_vm.trace.reader import Trace
from onyx_vm.trace.tree import Node
from onyx_vm.trace.words import brief

SEARCHED_RESULTS = 1000
"""Those of the last agents."""
SHORTEST_QUOTE = 3


class Cause(NamedTuple):
    node: Node
    evidence: str


@functools.lru_cache(4)
def causes(trace: Trace, seq: int) -> list[Cause]:
    """The likeliest first. `seq` is the trace's last row, and the cache's key: the page asks each second."""
    nodes, outcome = trace.tree.nodes, trace.tree.outcome
    if outcome is None or (error := outcome.error) is None:
        return []
    chain = [nodes[step] for step in dict.fromkeys((error.step, *error.causes)) if step in nodes]
    raised = [Cause(node, "its error led to this one") for node in chain]
    if steps := [each for each in raised if each.node.kind != "program"]:
        return steps
    if outcome.status != "failed":
        return raised
    inside = f"{chain[0].step}/" if chain else ""
    ended = [node for node in nodes.values() if node.step.startswith(inside) and not node.is_bookkeeping]
    ended.sort(key=lambda node: node.changed, reverse=True)
    return _suspects(trace, error, ended) or raised


def _suspects(trace: Trace, error: Failure, ended: list[Node]) -> list[Cause]:
    """The program's own code raised. Any step that failed may be why, even one whose error it has dropped."""
    message = " ".join(error.message.split())
    failed = _failed(ended, error)
    if quoted := [node for node in failed if _is_in(node.error.partition(": ")[2].rstrip("…"), message)]:
        return [Cause(node, "the message quotes its error") for node in quoted]
    named = [node for node in failed if _is_in(node.name, message)]
    agents = [node for node in ended if (node.kind, node.status) == (RunAgent.kind, "ok")]
    found: dict[str, Cause] = {}
    for nodes, evidence in (
        (named, "it failed, and the message names it"),
        (_with_result_in(trace, agents[:SEARCHED_RESULTS], message), "the message quotes its result"),
        ([node for node in agents if _is_in(node.name, message)], "the message names it"),
        (failed, "it failed earlier"),
    ):
        for node in nodes:
            found.setdefault(node.step, Cause(node, evidence))
    return list(found.values())


def _failed(ended: list[Node], error: Failure) -> list[Node]:
    """Without the programs that only passed on the run's error, or that of one of their steps."""
    failed = [node for node in ended if node.status == "failed"]
    own = brief(f"{error.type}: {error.message}")
    passed_on = {(node.parent, node.error) for node in failed}
    return [
        node
        for node in failed
        if node.kind != "program" or (node.error != own and (node.step, node.error) not in passed_on)
    ]


def _with_result_in(trace: Trace, agents: list[Node], message: str) -> list[Node]:
    rows = trace.rows(kinds=[Result.kind], steps=[node.step for node in agents]) if agents else []
    return [
        trace.tree.nodes[row.step]
        for row in reversed(rows)
        if any(_is_in(" ".join(text.split()), message) for text in _texts(row.read(Result).value))
    ]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_in(text: str, message: str) -> bool:
    """A name or a word must stand alone: `clerk` is not in `clerk#3`."""
    if len(text) < SHORTEST_QUOTE or text not in message:
        return False
    return " " in text or bool(re.search(rf"(?<!\w){re.escape(text)}(?![\w#])", message))
