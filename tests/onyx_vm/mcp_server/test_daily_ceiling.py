"""The shares of a daily ceiling hold when servers overlap, or die."""

from decimal import Decimal

import pytest

from harness.errors import HarnessError
from onyx_vm.mcp_server.ceiling import Ceiling
from onyx_vm.model.records import Limit
from onyx_vm.service import Onyx

DAILY = Limit(Decimal(5), daily=True)


def test_a_second_resume_of_a_run_leaves_its_share_alone(project):
    with Onyx(project.path) as onyx:
        first, second = Ceiling(onyx, DAILY), Ceiling(onyx, DAILY)
        share = first.take("a", Decimal(4), Decimal(0), None)
        with pytest.raises(HarnessError, match="already running"):
            second.take("a", Decimal("0.5"), Decimal(0), None)
        assert second.free() == 1
        first.give_back(share, Decimal(0))


def test_a_run_that_outlives_its_server_keeps_its_share(project):
    with Onyx(project.path) as onyx:
        gone = Ceiling(onyx, DAILY)
        gone.give_back(gone.take("a", Decimal(4), Decimal(0), None), Decimal(0))
        project.write("main", "\n@program\nasync def main() -> None:\n    await sleep(60)")
        project.start("run", "main", "--id", "a", "--budget", 4)
        project.wait_for("sleep", run="a")
        assert Ceiling(onyx, DAILY).free() == 1
