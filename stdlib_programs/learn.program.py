import json
from datetime import timedelta
from typing import Literal

from pydantic import BaseModel

from onyx_vm import BudgetExceeded, checkpoint, program, restart, sleep, tool


class Outcome(BaseModel):
    name: str
    agent: str
    status: Literal["done", "skipped", "failed"]
    report: list[str]


@program
async def learn(
    passes: list[str] | None = None, agent: str | None = None, forever: bool = False
) -> list[Outcome]:
    """Turn recent work into memory and skills, and tidy both. With `forever`, again at the set cadence."""
    plan = json.loads(await tool("learn_plan", passes=passes, agent=agent))
    if forever and plan["hours"] is None:
        return []
    outcomes = []
    for step in plan["steps"]:
        try:
            outcomes.append(Outcome.model_validate_json(await tool("learn_pass", **step)))
        except BudgetExceeded as error:
            outcomes.append(Outcome(**step, status="skipped", report=[str(error)]))
            break
    if forever:
        if worked := [outcome for outcome in outcomes if outcome.status != "skipped"]:
            await checkpoint("a round of learning is done", data=worked)
        await sleep(timedelta(hours=plan["hours"]))
        await restart(passes=passes, agent=agent, forever=True)
    return outcomes
