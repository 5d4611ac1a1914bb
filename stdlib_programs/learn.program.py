import json
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel

from onyx_vm import BudgetExceeded, RunSummary, program, tool


class Outcome(BaseModel):
    name: str
    agent: str
    status: Literal["done", "skipped", "failed"]
    report: list[str]


class Round(list[Outcome]):
    def run_summary(self) -> RunSummary:
        failed = sum(each.status == "failed" for each in self)
        lines = [
            f"{each.name} for {each.agent}: {line}" if each.agent else f"{each.name}: {line}"
            for each in self
            for line in each.report
        ]
        if not lines:
            return RunSummary("There was nothing new to learn.")
        outcome = f"{failed} of the round's passes failed." if failed else "A round of learning is done."
        return RunSummary(outcome, fell_short=failed > 0, details=lines, next_command="onyx learn queue")


@program
async def learn(
    passes: list[str] | None = None, agent: str | None = None
) -> Annotated[list[Outcome], AfterValidator(Round)]:
    """Turn recent work into memory and skills, and tidy both."""
    plan = json.loads(await tool("learn_plan", passes=passes, agent=agent))
    outcomes = []
    for step in plan["steps"]:
        try:
            outcomes.append(Outcome.model_validate_json(await tool("learn_pass", **step)))
        except BudgetExceeded as error:
            outcomes.append(Outcome(**step, status="skipped", report=[str(error)]))
            break
    return outcomes
