"""Whether what a step saw in the earlier run is what it would see now."""

import fnmatch
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from harness.confinement.paths import within
from onyx_vm.host.context import Context
from onyx_vm.host.recovery.outside import HEAD, Outside
from onyx_vm.host.recovery.previous_run import PreviousRun
from onyx_vm.host.recovery.rewinding import Rewinder
from onyx_vm.host.recovery.work import Work
from onyx_vm.host.step import Step
from onyx_vm.host.tracking.access import Access
from onyx_vm.model import marks, protocol
from onyx_vm.model.protocol import Body
from onyx_vm.model.records import Changed, FileChange, Looked, Sight
from onyx_vm.model.versions import is_noted, overlap
from onyx_vm.snapshots.objects import SnapshotMissing

FOLLOWS_A_RERUN = "it comes after a step that ran again"
_KNOWN_READS = (Sight.FILE, Sight.NAMES, Sight.LINES)


@dataclass
class Assumption:
    """`work` was kept before it was known whether `other` would be. A dry run finds out."""

    work: Work
    other: Work
    is_kept: bool
    why: str
    """Why `work` runs again, if the assumption is wrong."""


class Judge:
    def __init__(self, context: Context, previous: PreviousRun, outside: Outside, rewinder: Rewinder) -> None:
        self._tracker, self._outside, self._rewinder = context.tracker, outside, rewinder
        self._writes_elsewhere = bool(context.run.launch.permissions.write)
        self._made_then = previous.changes
        self._permitted_then = previous.record.launch.permissions
        self.assumptions: list[Assumption] = []
        self.in_replay: set[Work] = set()
        """Those that have been matched, and are on their way to being kept."""
        self._writers: defaultdict[tuple[str, str], list[tuple[int, Changed, FileChange]]] = defaultdict(list)
        """By root and path, with the `seq` of each."""
        for work in {work for owners in rewinder.owners.values() for work in owners}:
            for seq, changed in work.changes.items():
                for change in changed.files:
                    self._writers[changed.root, change.path].append((seq, changed, change))
        self._noted = {
            key for key, each in self._writers.items() if is_noted(each[0][2].after or each[0][2].before)
        }

    @property
    def is_blind(self) -> bool:
        """Steps may have changed files that no snapshot shows."""
        return bool(self._outside.unknown or self._tracker.off or self._writes_elsewhere)

    # Changes by the steps of the new run

    def objection(self, work: Work, seq: int, look: Looked, now: int, source: str) -> str:
        """Why that call cannot be kept, if it cannot. `now` is what it comes after in the new run."""
        if self.is_blind and now & marks.RAN_AGAIN:
            return FOLLOWS_A_RERUN
        if self._outside.unknown or (look.sight is Sight.NOTHING and not look.path):
            return ""
        then = marks.read(look.after) & ~marks.RAN_AGAIN
        if not now & marks.RAN_AGAIN:
            for other in self._owners(self._rewinder.adopt(then & ~now, work, source)):
                self.assumptions.append(Assumption(work, other, False, f"it now comes before {other.step}"))
        if look.sight in _KNOWN_READS:
            then |= self._written_beside(work, seq, look)
            now |= self._written_anew(look)
        new = now & ~then & ~marks.RAN_AGAIN
        for change in self._differences(look.root, then & ~now, new, then & now, work.run):
            if self._sees(look, change):
                return f"an earlier step has left {_shown(change.path)} different"
        # An agent that starts anew repeats its commands. If one had the network, that is for `doubts`.
        if look.sight in _KNOWN_READS and not work.unusable and not self.is_online(work):
            return self._outside_objection(work, seq, look)
        return ""

    def follows_a_difference(self, step: Step[Body]) -> bool:
        """For a step of which it is not known what it saw, such as a person's answer."""
        if not step.follows_a_rerun:
            return False
        rewinder = self._rewinder
        new = sum(1 << mark for mark in marks.each(step.after) if mark and mark not in rewinder.changes)
        roots = {*rewinder.roots, *(each.root for _, each in self._tracker.changes.values())}
        return self.is_blind or any(self._differences(root, rewinder.replaced, new) for root in roots)

    def is_settled(self, read: Access) -> bool:
        """Whether the files that it reads are already as a fresh run would find them."""
        rewinder = self._rewinder
        if self._outside.unknown or (place := self._tracker.locate(read.path)) is None:
            return not any(within(read.path, [root]) for root in rewinder.remade)
        settled = (rewinder.kept | rewinder.adopted) & ~rewinder.absent
        writes = self._writes_seen_by(Looked(read.sight, *place, read.text))
        return place[0] not in rewinder.remade and all(settled >> each.mark & 1 for _, each, _ in writes)

    def _differences(self, root: str, old: int, new: int, common: int = 0, run: str = "") -> list[FileChange]:
        """How the files differ if the changes `new` are made in place of `old`, among those of `common`.

        With `run`, the old ones are as that run made them, although a later retry may have replaced them.
        """
        rewinder = self._rewinder
        old &= ~(rewinder.kept | rewinder.adopted | rewinder.fixed)
        if not (old or new):
            return []
        pairs = self._versions(root, old, new, run)
        same = {each.path for each in pairs if each.before == each.after}
        # Changes that end alike still leave a file different, if a common one follows only one of them.
        writes = (each for path in same for _, each, _ in self._writers.get((root, path), ()))
        if among := sum({1 << each.mark for each in writes}) & common:
            again = self._versions(root, old | among, new | among, run)
            pairs += [each for each in again if each.path in same]
        return [each for each in pairs if each.before != each.after]

    def _versions(self, root: str, old: int, new: int, run: str) -> list[FileChange]:
        """Each file that either set of changes touches, as `old` leaves it and as `new` does."""
        before = _net(root, _in_order(self._made_then[run], old) if run else self._rewinder.in_order(old))
        after = _net(root, _in_order(self._tracker.changes, new))
        return [
            FileChange(
                path,
                before[path].after if path in before else after[path].before,
                after[path].after if path in after else before[path].before,
            )
            for path in before | after
        ]

    def _written_beside(self, work: Work, seq: int, look: Looked) -> int:
        """The changes that it is known to have read, whether or not it waited for them."""
        written, made = 0, self._made_then[work.run]
        for _, changed, change in self._writes_seen_by(look):
            came_first = changed.mark in made and made[changed.mark][0] < seq
            if came_first and not self._rewinder.kept >> changed.mark & 1:
                others = self._rewinder.owners[changed.mark]
                if other := next((each for each in others if each in self.in_replay), None):
                    if other is not work:
                        why = f"it read {change.path}, which {other.step} writes again"
                        self.assumptions.append(Assumption(work, other, True, why))
                else:
                    written |= 1 << changed.mark
        return written

    def _written_anew(self, look: Looked) -> int:
        made = (each for _, each in self._tracker.changes.values() if each.mark not in self._rewinder.changes)
        live = (each for each in made if each.root == look.root)
        return sum(1 << each.mark for each in live if any(overlap(look.path, one.path) for one in each.files))

    def _writes_seen_by(self, look: Looked) -> Iterator[tuple[int, Changed, FileChange]]:
        keys = [*self._noted, (look.root, look.path)] if look.sight is Sight.FILE else list(self._writers)
        if look.sight is Sight.FILE and os.path.isdir(f"{self._tracker.folder(look.root)}/{look.path}"):
            keys = list(self._writers)
        for root, path in dict.fromkeys(keys):
            if root == look.root and overlap(path, look.path):
                yield from (each for each in self._writers.get((root, path), ()) if self._sees(look, each[2]))

    def _owners(self, of: int) -> Iterator[Work]:
        return (work for mark in marks.each(of) for work in self._rewinder.owners[mark])

    # Changes by someone else

    def is_online(self, work: Work) -> bool:
        """Whether it may have had an effect beyond this machine. Without snapshots, that is not recorded."""
        if work.looks or isinstance(work.body, protocol.File | protocol.Worktree):
            return work.looked_online
        permitted = self._permitted_then
        has_network = bool(permitted.net or permitted.hosts)
        if isinstance(body := work.body, protocol.Sh):
            return body.has_credential or permitted.unconfined or (has_network and body.net is not False)
        return has_network or permitted.unconfined

    def _outside_objection(self, work: Work, seq: int, look: Looked) -> str:
        for change in self._outside.since(work.run, look.root).values():
            if not self._sees(look, change):
                continue
            why = f"{_shown(change.path)} was changed"
            later = (each for when, each, _ in self._writers.get((look.root, change.path), ()) if when > seq)
            writers = [other for each in later for other in self._rewinder.owners[each.mark]]
            if not (finished := [other for other in writers if not other.unusable]):
                return why
            # The user changed what was written after this read. That is the writer's question.
            self.assumptions += [
                Assumption(work, other, True, why) for other in finished if other is not work
            ]
        return ""

    def doubts(self, work: Work) -> list[str] | None:
        """The files that someone has changed, and that it wrote or a command of it may have seen.

        None if there is no doubt. Without snapshots there is doubt, and no file can be named.
        """
        outside = self._outside
        if work.unusable or work.is_scaffold:
            return None
        if outside.unknown:
            return [] if work.may_use_files else None
        paths = {
            os.path.join(changed.root, change.path)
            for changed in work.changes.values()
            for change in changed.files
            if change.path in outside.since(work.run, changed.root)
        }
        reads = (look for look in work.looks.values() if look.sight in _KNOWN_READS)
        for look in reads if work.looked_online else ():
            changes = outside.since(work.run, look.root).values()
            paths.update(os.path.join(look.root, each.path) for each in changes if self._sees(look, each))
        commands = (look for look in work.looks.values() if look.sight is Sight.TREE)
        for root, uses_git in {(look.root, look.uses_git) for look in commands}:
            paths.update(
                os.path.join(root, path)
                for path in outside.unexpected(work.run, root)
                if path != HEAD or (uses_git and not isinstance(work.body, protocol.Worktree))
            )
        return sorted(paths) or None

    def _sees(self, look: Looked, change: FileChange) -> bool:
        if change.path == HEAD:
            return look.uses_git
        if not overlap(look.path, change.path):
            return False
        if is_noted(change.before) or is_noted(change.after):
            return True
        if look.sight is Sight.NAMES:
            return not (change.before and change.after) and _may_match(look.pattern, change.path)
        if look.sight is Sight.LINES:
            return self._may_hold(look.pattern, change)
        return True

    def _may_hold(self, pattern: str, change: FileChange) -> bool:
        """Only for a pattern of plain words can Python tell what ripgrep would find."""
        if not re.fullmatch(r"(?:[\w |:=,'\"/<>@#-]|\\[.()\[\]])+", pattern):
            return True
        try:
            texts = [self._tracker.objects.content(each) for each in (change.before, change.after)]
        except SnapshotMissing:
            return True
        return any(b"\0" in text or re.search(pattern, text.decode(errors="replace"), re.I) for text in texts)


def _may_match(glob: str, path: str) -> bool:
    name = glob.rpartition("/")[2]
    if not name or re.search(r"[{}!\\\[]", glob):
        return True
    return any(fnmatch.fnmatch(part, name) for part in path.split("/"))


def _in_order(made: dict[int, tuple[int, Changed]], of: int) -> list[Changed]:
    return [changed for _, changed in sorted(made[mark] for mark in marks.each(of) if mark in made)]


def _net(root: str, made: Iterable[Changed]) -> dict[str, FileChange]:
    net: dict[str, FileChange] = {}
    for changed in made:
        if changed.root == root:
            for change in [*changed.files, *([FileChange(HEAD, "", changed.head)] if changed.head else [])]:
                net[change.path] = FileChange(change.path, net.get(change.path, change).before, change.after)
    return net


def _shown(path: str) -> str:
    return "git's HEAD" if path == HEAD else path
