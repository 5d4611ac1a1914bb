"""A lasting agent that stays silent unless something needs attention."""

import re
import time
from datetime import UTC, datetime
from datetime import time as TimeOfDay
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Field, NonNegativeFloat

from onyx_vm import AgentError, RunSummary, State, ToolFailed, checkpoint, files, program, run, state
from stdlib_programs.prompts import clip, sections
from stdlib_programs.waking import wakings

DAY = 86_400
KEPT_ALERTS = 10
QUIET = re.compile(r"\A\W*(HEARTBEAT_OK|NO_REPLY)\b[*`.!]*|[*`]*\b(HEARTBEAT_OK|NO_REPLY)\W*\Z")

ALL_CLEAR = re.compile(
    r"(\W*((all|everything)( is| looks)? (well|fine|good|ok|okay|clear|quiet)"
    r"|nothing (new|to report|needs attention)|no (issues|problems|alerts)( found)?))*\W*",
    re.IGNORECASE,
)

BEAT = """\
This is a routine check. Go through the checklist, looking at how \
things are right now; if there is none, look over the working folder for anything plainly broken. Your \
reply interrupts a person. If something needs their attention, and they have not been told already, say in \
a few lines what it is and what to do. Otherwise reply with HEARTBEAT_OK and nothing else."""


class Alert(BaseModel):
    time: float
    text: str


class Pulse(BaseModel):
    beats: int = 0
    alerts: list[Alert] = []

    def run_summary(self) -> RunSummary:
        outcome = f"Checks made: {self.beats}. Recent alerts: {len(self.alerts)}."
        return RunSummary(outcome, details=[alert.text for alert in self.alerts])


@program
async def heartbeat(
    checklist: Annotated[str, "A file, read again at each beat."] = "HEARTBEAT.md",
    interval: Annotated[NonNegativeFloat, "Seconds between beats. 0 turns it off."] = 1800,
    active_from: Annotated[TimeOfDay, "Such as 08:00."] = TimeOfDay.min,
    active_until: TimeOfDay = TimeOfDay.max,
    timezone: Annotated[ZoneInfo | None, "Such as Europe/Paris. By default, this machine's."] = None,
    beats: Annotated[int | None, Field(gt=0), "Stop after this many."] = None,
) -> Pulse:
    """Wake on an interval, have a cheap model go through a checklist, and checkpoint only what matters."""
    pulse = state(f"heartbeat.{'-'.join(checklist.split())}", Pulse)
    if interval == 0:
        return await pulse.get()
    hours = {"active_from": active_from, "active_until": active_until, "timezone": timezone}
    async for message in wakings(interval, beats, {"checklist": checklist, "interval": interval, **hours}):
        now = datetime.now(UTC).astimezone(timezone)
        if message or is_between(now.time(), active_from, active_until):
            await beat(pulse, checklist, message, now)
    return await pulse.get()


async def beat(pulse: State[Pulse], checklist: str, message: str, now: datetime) -> None:
    items = await read_checklist(checklist)
    if items is not None and is_blank(items) and not message:
        return
    last = await pulse.get()
    alerts = [alert for alert in last.alerts if alert.time > time.time() - DAY]
    told = [clip(alert.text, 500) for alert in alerts]
    prompt = BEAT + sections(checklist=items, already_told=told, they_just_asked=message)
    prompt += f"\n\nIt is {now:%A %Y-%m-%d %H:%M %Z}."
    try:
        text = attention(await run("heartbeat", prompt=prompt, type="read", model="fast", max_steps=20))
    except AgentError as error:
        text = f"The heartbeat could not do its check: {error}"
    if text and (message or all(text != alert.text for alert in alerts)):
        await checkpoint(text, name="attention")
        alerts.append(Alert(time=time.time(), text=text))
    await pulse.set(Pulse(beats=last.beats + 1, alerts=alerts[-KEPT_ALERTS:]))


async def read_checklist(path: str) -> str | None:
    try:
        return (await files.read(path)).removeprefix("\ufeff")
    except ToolFailed:
        if await files.exists(path):
            raise
        return None


def is_blank(checklist: str) -> bool:
    """Only headings and empty bullets."""
    return all(
        re.fullmatch(r"#+(\s.*)?|[-*+]?\s*(\[[ xX]?\])?", line.strip()) for line in checklist.splitlines()
    )


def is_between(now: TimeOfDay, start: TimeOfDay, end: TimeOfDay) -> bool:
    return start <= now < end if start < end else not end <= now < start


def attention(reply: str) -> str:
    """What a person should read: all that stands beside a quiet token, unless it only says the same again."""
    rest, tokens = QUIET.subn("", reply.strip())
    return "" if tokens and ALL_CLEAR.fullmatch(rest) else rest.strip()
