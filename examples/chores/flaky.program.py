"""A hunt for tests that pass only sometimes."""

import xml.etree.ElementTree as ET
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

from onyx_vm import checkpoint, program, run, sh


@dataclass
class Flake:
    test: str
    failures: int
    cause: str


@program
async def flaky(
    command: Annotated[str, "writes a JUnit report to $REPORT"] = 'pytest --junitxml="$REPORT"',
    times: int = 10,
) -> list[Flake]:
    """Run the tests again and again, and have an agent explain each one that both passed and failed."""
    passed: set[str] = set()
    failures: dict[str, list[str]] = defaultdict(list)
    for number in range(1, times + 1):
        report = await sh(f'export REPORT=$(mktemp -u); ({command}) >&2; cat "$REPORT"', name="tests")
        for case in ET.fromstring(report.stdout).iter("testcase"):
            test = f"{case.get('classname')}.{case.get('name')}"
            if faults := [*case.iter("failure"), *case.iter("error")]:
                failures[test].append(faults[0].text or faults[0].get("message", ""))
            elif case.find("skipped") is None:
                passed.add(test)
        await checkpoint(f"round {number}", data={"flaky": len(passed & failures.keys())})

    flakes = []
    for test in sorted(passed & failures.keys()):
        prompt = f"{test} fails only sometimes. Read it, and say why. One failure:\n\n{failures[test][0]}"
        flakes.append(Flake(test, len(failures[test]), await run("explain", type="read", prompt=prompt)))
    return flakes
