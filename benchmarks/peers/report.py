"""The figures as Markdown, and as a chart."""

import math
import os
import platform
import sqlite3
import subprocess
from dataclasses import dataclass
from html import escape
from importlib.metadata import version
from pathlib import Path

from peers.rows import Row
from peers.trial import PEERS_PYTHON, System

MOST_SCALING = 11
NOTES = """\
Each figure is the best of three fresh processes. A peer that takes over 3 s runs again only if it leads or
is close, and one that takes over 8 s at most twice. The scripted model is in another process. It checks every
request for the whole history, and reads the clocks from outside, after a warm-up. A ratio is the best peer's
figure over Onyx's; where Onyx has several entries, the slowest counts, in bold.

Onyx is the `onyx run` command, with its sandbox, journal, fsync and budget on, and its host and guest added
up. Every agent streams, and its one tool is a function that returns 1 KB; for Onyx that is a function of the
program, so each call crosses into the guest. The peers use Chat Completions on the OpenAI client's aiohttp
transport, except at process start and under "default settings"; a lone Agno agent uses its blocking API,
which is cheaper still. The floors have no validation or retries: an aiohttp loop, and a SQLite commit.

The 20,000 deltas come as fast as the server can write them, so each system reads many at once. At a model's
pace every system pays more for each, to wake up. The peers hand each delta to the caller, and Onyx's loop
hands it to the host, which does not show it.

What is on disk when a step or a round returns:

- **Onyx, a step:** it is committed to SQLite as the program goes on, before the host takes the program's
  next request, and then survives `kill -9`. It does not wait for an fsync: one covers all steps so far,
  before the next model request, command or result.
- **DBOS, and a LangGraph graph with `durability="sync"`, a step:** it is committed to SQLite in WAL mode,
  with an fsync. With their fsync off they promise what Onyx does for a step. The graph's parallel nodes
  are sure to be on disk only once all have returned.
- **LangGraph `@task`, a step:** nothing for sure. Its write goes to a background thread.
- **Onyx, a round:** every message and the cost, with an fsync before each request. A harness tool that
  writes would add a second.
- **The peers, a round:** nothing. They store only in the row "Stored", each in its SQLite store as it comes.
  pydantic-ai has none.
"""
_STYLE = """
svg { --page: #fff; --ink: #1f2328; --soft: #59636e; --ahead: #0969da; --behind: #bc4c00 }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --ink: #f0f6fc; --soft: #9198a1; --ahead: #4493f8; --behind: #db6d28 }
}
text { font: 13px system-ui, sans-serif; fill: var(--ink) } .soft { fill: var(--soft) }
.page { fill: var(--page) } .ahead { fill: var(--ahead) } .behind { fill: var(--behind) }
line { stroke: var(--soft) } .target { stroke: var(--ink); stroke-width: 2 }
"""


@dataclass(frozen=True)
class Result:
    row: Row
    values: dict[System, float | None]
    """None where the system failed."""

    def of(self, side: str) -> list[tuple[System, float | None]]:
        entries = [entry for entry in self.values.items() if entry[0].side == side]
        return entries if side == "onyx" else sorted(entries, key=lambda entry: entry[1] or math.inf)

    @property
    def ratio(self) -> float | None:
        ours, peers = [value for _, value in self.of("onyx")], self.of("peer")
        return peers[0][1] / max(ours) if all(ours) and peers and peers[0][1] else None


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _cell(entries: list[tuple[System, float | None]]) -> str:
    named = ((system.name.removeprefix("Onyx").lstrip(", "), value) for system, value in entries)
    return " · ".join(f"{name} {_number(value) if value else 'failed'}".strip() for name, value in named)


def _ratios(result: Result) -> str:
    if not result.ratio:
        return ""
    each = [f"{result.of('peer')[0][1] / value:.2f}×" for _, value in result.of("onyx")]
    return " · ".join(f"**{text}**" if text == f"{result.ratio:.2f}×" else text for text in each)


def _verdict(target: str, met: object) -> str:
    return f"{target}: {'met' if met else 'missed'}"


def _line(result: Result) -> str:
    row, ratio, peers = result.row, result.ratio, result.of("peer")
    targets = [_verdict(f"{row.target:g}×", ratio and ratio >= row.target)] if row.target else []
    if row.limit:
        within = all(value and value <= row.limit for _, value in result.of("onyx"))
        targets.append(_verdict(f"at most {row.limit:g}", within))
    cells = [f"{row.title}, {row.unit}", _cell(result.of("onyx")), _cell(peers[:1])]
    cells += [
        _ratios(result),
        " · ".join(targets),
        _cell(peers[1:]),
        _cell(result.of("floor")),
    ]
    return f"| {' | '.join(cells)} |"


def _scaling(results: list[Result]) -> str:
    cpu = [each.of("onyx")[0][1] for each in results if (each.row.name, each.row.figure) == ("scale", "cpu")]
    if not cpu or not all(cpu):
        return ""
    times = cpu[1] / cpu[0]
    verdict = _verdict(f"at most {MOST_SCALING}", times <= MOST_SCALING)
    return f"Ten times the agents cost Onyx {times:.1f} times the CPU ({verdict})."


def _machine() -> str:
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip(": \t")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    names = [
        line.partition("==")[0].partition("[")[0]
        for line in Path(__file__).with_name("requirements.txt").read_text().split()
    ]
    script = (
        f"from importlib.metadata import version; print(', '.join(n + ' ' + version(n) for n in {names}))"
    )
    peers = subprocess.check_output([PEERS_PYTHON, "-c", script], text=True).strip()
    return (
        f"Hardware: {processor or platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GB, "
        f"{platform.system()} {platform.release().partition('-')[0]}.\n"
        f"Versions: Python {platform.python_version()}, SQLite {sqlite3.sqlite_version}, "
        f"onyx-vm {version('onyx-vm')}, {peers}."
    )


def markdown(results: list[Result]) -> str:
    head = [
        "| Less is better | Onyx | Best peer | Ratio | Target | Other peers | Floor |",
        "| --- " * 7 + "|",
    ]
    lines = [_line(each) for each in results if not _repeats(each, results)]
    return "\n\n".join(filter(None, ["\n".join(head + lines), _scaling(results), _machine(), NOTES]))


def _repeats(result: Result, results: list[Result]) -> bool:
    """The row that 10,000 agents are held against is also among those of 1,000."""
    return result is not next(each for each in results if each.row.title == result.row.title)


def chart(results: list[Result]) -> str:
    """A bar for each ratio, on a logarithmic scale."""
    shown = [each for each in results if each.ratio]
    ends = [math.log(value) for each in shown for value in (each.ratio, each.row.target or 1)]
    low, high, height = min(*ends, 0), max(*ends, 1), 64 + 26 * len(shown)

    def x(ratio: float) -> float:
        return round(370 + 350 * (math.log(ratio) - low) / (high - low), 1)

    title = "How many times better than the best peer"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 {height}" role="img">',
        f"<title>{title}</title><style>{_STYLE}</style>",
        f'<rect class="page" width="900" height="{height}" rx="6"/>',
        f'<text x="16" y="26" style="font-weight: 600">{title}</text>',
        '<text class="soft" x="884" y="26" text-anchor="end">log scale; a tick marks the target</text>',
    ]
    for place, each in enumerate(shown):
        y, ratio, target = 48 + 26 * place, each.ratio, each.row.target
        side = "ahead" if ratio >= 1 else "behind"
        left, right = sorted((x(1), x(ratio)))
        label = f'{ratio:.1f}× <tspan class="soft">{escape(each.of("peer")[0][0].name)}</tspan>'
        parts += [
            f'<text x="356" y="{y + 13}" text-anchor="end">{escape(each.row.title)}</text>',
            f'<rect class="{side}" x="{left}" y="{y}" width="{right - left:.1f}" height="17"/>',
            f'<text x="{max(right, x(target or 1)) + 8:.1f}" y="{y + 13}">{label}</text>',
        ]
        if target:
            parts.append(
                f'<line class="target" x1="{x(target)}" x2="{x(target)}" y1="{y - 2}" y2="{y + 19}"/>'
            )
    return "\n".join([*parts, f'<line x1="{x(1)}" x2="{x(1)}" y1="42" y2="{height - 16}"/>', "</svg>\n"])
