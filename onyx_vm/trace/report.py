"""What `onyx trace` prints: why a run failed, its tree, and its source with the cost of each line."""

import copy
import functools
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal

from onyx_vm.console import clock_time
from onyx_vm.model.records import branch_of
from onyx_vm.model.runs import LIVE
from onyx_vm.snapshots.interruptions import warnings
from onyx_vm.trace.failure import Explanation, explain
from onyx_vm.trace.outline import Line, heading, savings, table, usage
from onyx_vm.trace.prefixes import Spoiled, spoiled_prefixes
from onyx_vm.trace.reader import Trace
from onyx_vm.trace.tree import Node, Tree
from onyx_vm.trace.words import brief, dollars, duration, files_changed, spent

_BAR = 8
_GENERATIONS = 10


def overview(trace: Trace, width: int, *, fold: bool = True) -> Iterator[Line]:
    tree, record = trace.tree, trace.record
    if explanation := explain(trace):
        yield from _failure(explanation, width)
    yield heading(tree, record.status, trace.now)
    if tree.top and (tree.top.calls or tree.top.saved):
        yield [(usage(tree.top), "")]
    if (outcome := record.outcome) and outcome.files_changed:
        yield [(files_changed(outcome.first_files, outcome.files_changed, record.id), "")]
    for note in [*warnings(outcome.cut_short, outcome.unrecorded), *outcome.undone] if outcome else ():
        yield from ([(line, "yellow")] for line in note.split("\n"))
    if record.launch.retry_of:
        yield [(f"A retry of {record.launch.retry_of}.", "")]
    if (place := record.launch.place) and place.remote:
        yield [(f"Its changes are on the branch {branch_of(record.id)} of {place.remote}.", "")]
        if place.left_out:
            yield [(f"These are only in {place.host}: {', '.join(place.left_out)}.", "yellow")]
    if trace.generation:
        yield [(f"The steps are those of generation {trace.generation.number}.", "")]
    elif record.first_seq > 1:
        yield from _generations(trace, fold)
    yield []
    yield from table(tree, tree.nodes.values(), trace.now, live=record.status in LIVE, width=width, fold=fold)
    if record.status == "completed" and tree.outcome and tree.outcome.result is not None:
        yield []
        yield [("Result: ", "bold"), (brief(tree.outcome.result, 1000), "")]
    elif record.status == "interrupted" and not explanation:
        yield []
        yield [("Carry on with: ", "bold"), (f"onyx resume {shlex.quote(record.id)}", "")]


def _generations(trace: Trace, fold: bool) -> Iterator[Line]:
    earlier = trace.earlier()
    shown = earlier[-_GENERATIONS:] if fold else earlier
    if len(shown) < len(earlier):
        yield [(f"… {len(earlier) - len(shown):,} earlier generations (--all shows them)", "dim")]
    for each in shown:
        cost = spent(each.cost, each.unconfirmed)
        facts = f"{clock_time(each.start)} · {duration(each.end - each.start)} · {cost}"
        yield [(f"Generation {each.number}", "bold"), (f" · {facts}", "")]
    others = " --generation N shows an earlier one." if earlier else ""
    yield [(f"The steps are those since its last restart().{others}", "")]


def _failure(why: Explanation, width: int) -> Iterator[Line]:
    error = why.error
    yield [(error.type, "bold red"), (f": {error.message}", "")]
    place = (f"at {error.file}:{error.line}" if error.file else "", f"in {error.step}" if error.step else "")
    yield [("  " + ", ".join(filter(None, place)), "dim")]
    if why.source:
        yield []
    for number, text in why.source:
        at_fault = number == error.line
        yield [(f"{'>' if at_fault else ' '} {number:>4} │ ", "red" if at_fault else "dim"), (text, "")]
    room = max(width, 160) - 2
    causes = [f"  {step}: {evidence}" for step, evidence in why.causes]
    if why.more_causes:
        causes.append(f"  and {why.more_causes:,} more")
    sections = {
        "Traceback": why.traceback.split("\n") if why.traceback else [],
        "Variables": [f"  {line}" for line in error.variables],
        "Possible causes": causes,
        f"Last calls of {why.step}": [f"  {brief(call, room)}" for call in why.calls],
        "Last state writes": [f"  {brief(write, room)}" for write in why.writes],
    }
    for title, items in sections.items():
        if items:
            yield []
            yield [(title, "bold")]
        for item in items:
            yield [(item, "")]
    yield []
    for purpose, command in why.commands:
        yield [(f"{purpose}: ", "bold"), (command, "")]
    yield []


@dataclass
class LineCost:
    cost: Decimal = Decimal(0)
    seconds: float = 0
    calls: int = 0
    times: int = 0
    unconfirmed: Decimal = Decimal(0)
    cache_saved: Decimal = Decimal(0)
    batch_saved: Decimal = Decimal(0)


def costs_by_line(trace: Trace) -> dict[str, LineCost]:
    """For each `file:line`, the steps that it began, with all that ran inside them, in every generation."""
    costs = {} if trace.generation else copy.deepcopy(_earlier_costs(trace, trace.first_seq))
    _add_costs(costs, trace.tree, trace.now)
    return costs


@functools.lru_cache(4)
def _earlier_costs(trace: Trace, first_seq: int) -> dict[str, LineCost]:
    """Kept until the next restart, since the page asks again at each change."""
    costs: dict[str, LineCost] = {}
    for generation in trace.earlier():
        past = trace.of(generation).catch_up()
        _add_costs(costs, past.tree, past.now)
    return costs


def _add_costs(costs: dict[str, LineCost], tree: Tree, now: float) -> None:
    for node in tree.nodes.values():
        if node.parent and not _is_counted_above(tree, node):
            line = costs.setdefault(node.source, LineCost())
            line.cost += node.cost
            line.unconfirmed += node.unconfirmed_cost
            line.cache_saved += node.cache_saved
            line.batch_saved += node.batch_saved
            line.seconds += node.seconds(now)
            line.calls += node.calls
            line.times += 1


def _is_counted_above(tree: Tree, node: Node) -> bool:
    """A program that calls itself would be counted once for each level."""
    return any(each.parent and each.source == node.source for each in tree.enclosing(node.parent))


def profile(trace: Trace) -> Iterator[Line]:
    tree = trace.tree
    costs, total = costs_by_line(trace), tree.top.cost if tree.top else Decimal(0)
    if not trace.generation:
        total += sum(each.cost for each in trace.earlier())
    spoiled = spoiled_prefixes(trace)
    yield heading(tree, trace.record.status, trace.now)
    for module in tree.modules:
        yield []
        yield [
            (f"{'COST':>9} {'':{_BAR}}{'TIME':>8}{'CALLS':>7}{'TIMES':>7}  ", "dim"),
            (module.file, "bold"),
        ]
        for number, text in enumerate(module.text.removesuffix("\n").split("\n"), 1):
            figures, bar = " " * (_BAR + 32), ""
            if line := costs.get(f"{module.file}:{number}"):
                bar = "█" * round(_BAR * line.cost / total) if total else ""
                figures = f"{dollars(line.cost - line.unconfirmed) if line.calls else '':>9} {bar:{_BAR}}"
                figures += f"{duration(line.seconds):>8}{line.calls or '':>7}{line.times:>7}"
            yield [(figures, "yellow" if bar else ""), (f" {number:>4} │ ", "dim"), (text, "")]
            for note in _notes(line, spoiled.get(f"{module.file}:{number}")) if line else ():
                yield [(f"{'':{_BAR + 38}}└ ", "dim"), (note, "cyan")]


def _notes(line: LineCost, spoiled: Spoiled | None) -> list[str]:
    money = savings(line.cache_saved, line.batch_saved)
    if line.unconfirmed:
        money.insert(0, f"{dollars(line.unconfirmed)} unconfirmed")
    notes = [" · ".join(money)] if money else []
    return [*notes, str(spoiled)] if spoiled else notes
