"""What the page shows of a run, as data. The server and the saved file both give it these."""

import shlex
from collections.abc import Callable, Iterable
from typing import Any

from harness.errors import HarnessError
from onyx_vm.model.records import RESUMABLE, Changed, ModelRequest, Row, Signal
from onyx_vm.model.runs import LIVE, RunRecord
from onyx_vm.service import changed_files, killed_steps
from onyx_vm.snapshots.changes import CHANGE_KINDS, changes_in
from onyx_vm.snapshots.interruptions import warnings
from onyx_vm.trace.failure import explain
from onyx_vm.trace.questions import open_questions
from onyx_vm.trace.reader import Trace
from onyx_vm.trace.report import costs_by_line
from onyx_vm.trace.words import brief
from onyx_vm.ui import markup
from onyx_vm.ui.checkpoints import checkpoints
from onyx_vm.ui.entries import entries
from onyx_vm.ui.state import state

MOST_GENERATIONS = 1000
MOST_PATHS = 50


def listed(record: RunRecord) -> dict[str, Any]:
    """A row of the list of runs."""
    launch, outcome = record.launch, None if record.status in LIVE else record.outcome
    given = ", ".join(f"{name}={brief(value, 60)}" for name, value in (launch.input | launch.words).items())
    row = record.summary() | {"input": brief(given)}
    if outcome and (error := outcome.error):
        row["error"] = brief(f"{error.type}: {error.message}")
    elif outcome and (summary := outcome.run_summary) and summary.fell_short:
        row |= {"fell_short": True, "error": brief(summary.outcome)}
    return row


def overview(trace: Trace, since: int = 0) -> dict[str, Any]:
    """With only the steps that have changed after the row `since`."""
    tree, record, now = trace.tree, trace.record, trace.now
    live, outcome = record.status in LIVE, tree.outcome
    signals = trace.rows(kinds=[Signal.kind]) if record.status != "completed" else []
    cancels = (row.seq for row in signals if row.read(Signal).action == "cancel")
    return record.summary() | {
        "seq": tree.seq,
        "first_seq": trace.first_seq,
        "generation": len(trace.earlier()) + 1,
        "earlier": trace.earlier()[-MOST_GENERATIONS:],
        "live": live,
        "now": now,
        "retry_of": record.launch.retry_of,
        "budget": str(record.launch.budget),
        "spent": tree.spent - tree.unconfirmed,
        "unconfirmed": tree.unconfirmed,
        "reserved": tree.reserved if live else 0,
        "left": tree.left(now),
        "agents": tree.agents,
        "paused": sorted(tree.paused) if live else [],
        "cancelled_at": next(cancels, None),
        "result": markup.value(outcome.result) if outcome and outcome.result is not None else None,
        "summary": outcome and outcome.run_summary,
        "failure": explain(trace),
        "questions": open_questions(trace.store, record) if _is_asking(trace) else [],
        "nodes": [node for node in tree.nodes.values() if node.changed > since],
        "doing": {step: tree.doing(node) for step, node in tree.open.items()} if live else {},
    }


def _is_asking(trace: Trace) -> bool:
    can_go_on = trace.record.status in (*LIVE, *RESUMABLE)
    return can_go_on and any(node.kind == "ask" for node in trace.tree.open.values())


def step(trace: Trace, name: str, since: int = 0) -> dict[str, Any]:
    """The entries after the row `since`. `began` tells the step from one of another generation."""
    if (node := trace.tree.nodes.get(name)) is None:
        return {"began": 0, "seq": 0, "entries": []}
    earlier = trace.rows(kinds=[ModelRequest.kind], steps=[name]) if since else []
    rows = trace.rows(steps=[name], since=since + 1)
    new = entries(rows, node.kind, sum(row.seq <= since for row in earlier))
    return {"began": node.seq, "seq": trace.tree.seq, "entries": list(new)}


def source(trace: Trace) -> dict[str, Any]:
    files = [{"file": each.file, "lines": markup.python_lines(each.text)} for each in trace.tree.modules]
    return {"files": files, "costs": costs_by_line(trace)}


def changes(trace: Trace) -> dict[str, Any]:
    """The steps that changed files, with the first few paths of each."""
    unrecorded = killed_steps.record_for_a_reader(trace.store, trace.record)
    rows = trace.catch_up().rows(kinds=CHANGE_KINDS)
    paths: dict[str, dict[str, None]] = {}
    for row in rows:
        if row.kind == Changed.kind and row.step:
            for each in row.read(Changed).files:
                paths.setdefault(row.step, {})[each.path] = None
    steps = [{"step": name, "paths": [*own][:MOST_PATHS], "count": len(own)} for name, own in paths.items()]
    found = changes_in(rows)
    notes = warnings(found.cut_short, found.unrecorded + unrecorded)
    return {"steps": steps, "off": found.off, "warnings": notes, "seq": rows[-1].seq if rows else 0}


async def diffs(trace: Trace, names: Iterable[str]) -> dict[str, Any]:
    """Of each of those steps. No name stands for the whole run, or for an earlier generation alone."""
    rows = trace.rows(kinds=CHANGE_KINDS)
    return {name: await _diff(trace, name, rows) for name in names}


async def _diff(trace: Trace, name: str, rows: list[Row]) -> dict[str, Any]:
    if not (name or trace.generation):
        past = (trace.of(each).catch_up() for each in trace.earlier())
        rows = [row for each in past for row in each.rows(kinds=CHANGE_KINDS)] + rows
    found = changes_in(rows, [name] if name else [])
    # The command knows only the newest generation's steps.
    command = shlex.join(
        ["onyx", "diff", trace.record.id, *([name] if name and not trace.generation else [])]
    )
    try:
        body = markup.patch(await changed_files.patch(trace.store, trace.record, found), command)
    except HarnessError as error:
        body = markup.plain(str(error))
    return {
        "body": body,
        "not_stored": [each.path for each in found.files if not each.stored],
        "beside": sorted({other for each in found.files for other in each.beside}) if name else [],
    }


PANELS: dict[str, Callable[[Trace], object]] = {
    "source": source,
    "state": state,
    "checkpoints": checkpoints,
    "changes": changes,
}
