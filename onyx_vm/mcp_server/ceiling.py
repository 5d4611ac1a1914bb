"""One budget for all the runs of a server: each holds a share of it, and gives back what it did not spend.

A daily budget is also one for all of a user's servers.
"""

import time
from contextlib import nullcontext
from dataclasses import dataclass
from decimal import Decimal

from harness.errors import HarnessError
from onyx_vm.mcp_server.shares import DailyShares
from onyx_vm.model.records import DAY, Limit
from onyx_vm.model.runs import LIVE
from onyx_vm.service import Onyx


@dataclass(eq=False)
class Share:
    run: str
    limit: Limit
    """The run's budget, which includes `before`."""
    before: Decimal
    """What the run had spent when it took this share."""


class Ceiling:
    def __init__(self, onyx: Onyx, limit: Limit) -> None:
        self.limit = limit
        self.shares: list[Share] = []
        self._onyx = onyx
        self._spent = Decimal(0)
        self._daily = DailyShares() if limit.daily and limit.dollars is not None else None

    def free(self) -> Decimal | None:
        """Neither spent nor held. None if there is no ceiling."""
        with self._daily.alone() if self._daily else nullcontext():
            return self._free()

    def _free(self) -> Decimal | None:
        if self.limit.dollars is None:
            return None
        held = sum((share.limit.dollars or 0) - share.before for share in self.shares)
        used = self._used_today(self._daily) if self._daily else self._spent + held
        return max(self.limit.dollars - used, Decimal(0))

    def take(self, run: str, wanted: Decimal | None, before: Decimal, usual: Limit | None) -> Share:
        """Unless it wants more, a run gets half of what is free, and stays within its `usual` budget."""
        with self._daily.alone() if self._daily else nullcontext():
            share = Share(run, self._limit_for(wanted, before, usual), before)
            if self._daily:
                self._daily.hold(run, share.limit.dollars or Decimal(0))
        self.shares.append(share)
        return share

    def _limit_for(self, wanted: Decimal | None, before: Decimal, usual: Limit | None) -> Limit:
        free = self._free()
        if wanted is not None and free is not None and wanted > free:
            holders = ", ".join(share.run for share in self.shares)
            held = f" Runs at work hold part of it: {holders}." if holders else ""
            if self._daily:
                held += " The user's other servers spend from it too."
            raise HarnessError(
                f"A budget of ${wanted} is over what is free: ${free:.4f} of this server's {self.limit}."
                f"{held} Ask for less. Only the user can raise the ceiling, with `onyx mcp --budget`."
            )
        if wanted is not None:
            limit = Limit(before + wanted)
        elif free is None:
            limit = usual or Limit()
        else:
            limit = Limit(before + free / 2)
            if usual and usual.dollars is not None and not usual.daily:
                limit = Limit(max(before, min(usual.dollars, before + free / 2)))
        return limit

    def give_back(self, share: Share, cost: Decimal) -> None:
        """`cost` is all that the run has spent."""
        self.shares.remove(share)
        if self._daily:
            self._daily.release(share.run)
        self._spent += cost - share.before

    def _used_today(self, daily: DailyShares) -> Decimal:
        """By this project, and by every server's runs elsewhere. A share that is held counts in full."""
        since = time.time() - DAY
        recent = [
            run for run in self._onyx.runs(everywhere=True) if run.updated > since or run.status in LIVE
        ]
        shares = daily.all({run.id for run in recent})
        used = {run.id: run.cost for run in recent if run.project == self._onyx.project or run.id in shares}
        for run in recent:
            # As after a server was killed, and `onyx serve` resumed its run, which still has its share.
            if run.id in shares and run.status in LIVE:
                used[run.id] = max(run.cost, run.launch.budget.dollars or Decimal(0))
        used |= {run: budget for run, budget in shares.items() if budget is not None}
        return sum(used.values(), Decimal(0))
