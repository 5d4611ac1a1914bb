"""Show a run: why it failed, then its steps with time, tokens and cost. With STEP, that step in full."""

import argparse
import asyncio
import gc
import itertools
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from harness.atomic import write_privately
from harness.errors import HarnessError
from onyx_vm.cli.arguments import add_run
from onyx_vm.console import print_json, say
from onyx_vm.model.records import Row
from onyx_vm.model.runs import LIVE
from onyx_vm.service import Onyx
from onyx_vm.trace import report
from onyx_vm.trace.lines import Lines, schema
from onyx_vm.trace.outline import COLOURS, show, usage
from onyx_vm.trace.prefixes import spoiled_prefixes
from onyx_vm.trace.progress import Progress
from onyx_vm.trace.reader import Trace
from onyx_vm.trace.transcript import Transcript
from onyx_vm.trace.tree import Node
from onyx_vm.trace.words import duration, spent

POLL_SECONDS = 0.1
PIPE_WIDTH = 160


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_run(parser, nargs="?", default="last")
    add("step", nargs="?", metavar="STEP", help="a step's path, the end of one, or an agent's name")
    add("--json", action="store_true", help="print one JSON object a line")
    add("--all", action="store_true", help="show every step in the tree")
    add("--generation", type=int, metavar="N", help="show only the Nth part of a run that used restart()")
    view = parser.add_mutually_exclusive_group().add_argument
    view("--follow", action="store_true", help="follow the run until it stops")
    view("--cost", action="store_true", help="show the cost, time and calls of each source line")
    view("--request", type=int, metavar="N", help="show STEP's Nth model request; -1 is the last")
    view("--html", type=Path, metavar="FILE", help="save the trace as one web page")
    view("--otel", action="store_true", help="send the run to your OpenTelemetry collector")
    view("--schema", action="store_true", help="print the JSON Schema of --json")


def main(args: argparse.Namespace) -> int:
    if args.schema:
        print_json(schema(), indent=1)
        return 0
    if args.request is not None and not args.step:
        raise HarnessError(f"Name a step before --request. `onyx trace {args.run}` lists the steps.")
    if args.step and (args.cost or args.html or args.otel):
        raise HarnessError("--cost, --html and --otel take a whole run. Leave out STEP.")
    if not args.follow:
        gc.disable()  # A large journal makes many objects, and no cycles.
    onyx = Onyx()
    trace = onyx.trace(args.run, args.generation)
    if args.step and args.generation is None and not args.json:
        trace = trace.holding(args.step)
    if args.html:
        _write_page(trace, args.html)
    elif args.otel:
        from onyx_vm.trace.otel import export_stored

        say(f"Sent {export_stored(trace):,} spans.")
    elif args.cost:
        _costs(trace.catch_up(), args.json)
    elif args.request is not None:
        from onyx_vm.trace.requests import sent_request

        body = sent_request(trace.catch_up(), trace.find(args.step), args.request, onyx.config)
        print_json(body, indent=0 if args.json else 2)
    elif args.json:
        _lines(trace, args.step, args.follow, whole=args.generation is None)
    elif args.step:
        _step(trace.catch_up(), trace.find(args.step), args.follow)
    else:
        if args.follow and trace.record.status in LIVE:
            asyncio.run(_watch(trace))
        width = shutil.get_terminal_size((PIPE_WIDTH, 0)).columns
        show(report.overview(trace.catch_up(), width, fold=not args.all), sys.stdout)
    return 0


def _batches(trace: Trace, follow: bool) -> Iterator[list[Row]]:
    yield from trace.advance()
    while follow and trace.record.status in LIVE:
        time.sleep(POLL_SECONDS)
        yield from trace.advance()


def _lines(trace: Trace, name: str | None, follow: bool, whole: bool) -> None:
    step = ""
    if name:
        step = Trace(trace.store, trace.record, trace.generation).holding(name).catch_up().find(name).step
    lines = Lines()
    for rows in itertools.chain(trace.history() if whole else (), _batches(trace, follow)):
        for row in rows:
            if not step or row.step == step or row.step.startswith(f"{step}/"):
                print_json(lines.of(row))
        sys.stdout.flush()


def _step(trace: Trace, node: Node, follow: bool) -> None:
    status = "unfinished" if node.status == "open" and trace.record.status not in LIVE else node.status
    facts = [node.source, duration(node.seconds(trace.now))]
    if node.calls:
        facts += [spent(node.cost, node.unconfirmed_cost), usage(node)]
    title = [(f"{node.step} ", "bold"), (status, COLOURS.get(status, "yellow"))]
    show([title, [(" · ".join(facts), "")], []], sys.stdout)
    transcript = Transcript()

    def tell(rows: list[Row]) -> None:
        show([line for row in rows if row.step == node.step for line in transcript.lines(row)], sys.stdout)

    tell(trace.rows(steps=[node.step]))
    for rows in _batches(trace, True) if follow and node.end is None else ():
        tell(rows)
        if node.end:
            break


async def _watch(trace: Trace) -> None:
    progress = Progress(sys.stdout)
    try:
        while trace.record.status in LIVE:
            for rows in trace.advance():
                for row in rows:
                    progress.observe(row)
            await asyncio.sleep(POLL_SECONDS)
    finally:
        progress.close(leave_tree=False)


def _costs(trace: Trace, as_json: bool) -> None:
    if not as_json:
        return show(report.profile(trace), sys.stdout)
    spoiled = spoiled_prefixes(trace)
    for source, line in report.costs_by_line(trace).items():
        figures = {"cost_usd": line.cost, "seconds": line.seconds, "calls": line.calls, "times": line.times}
        figures |= {"unconfirmed_usd": line.unconfirmed, "cache_saved_usd": line.cache_saved}
        figures |= {"batch_saved_usd": line.batch_saved}
        print_json({"source": source, **figures, "spoiled_prefix": spoiled.get(source)})
    return None


def _write_page(trace: Trace, path: Path) -> None:
    from onyx_vm.ui.page import saved_page

    try:
        write_privately(path, saved_page(trace))
    except OSError as error:
        raise HarnessError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}. It holds the run's source, prompts and results.")
