"""Keeping a fork up to date with its source. No model takes part: a conflict goes to a person."""

from pathlib import Path

from harness.errors import ToolError
from harness.learned.changes import changing
from harness.learned.files import File, Tree, digest, encode, read_tree, readable
from harness.learned.folders import UNNAMED, Project
from harness.learned.history import MERGER
from harness.learned.proposals import Proposal, Rewrite, Texts, is_declined, proposals
from harness.learned.three_way import Conflict, in_style_of, merge, merge_words
from harness.skills.learned import Learned, spellings
from harness.skills.skill import MAIN, Skill, main_file, parse_skill, relocate


def update_fork(project: Project, source: Skill) -> None:
    """Merge what has changed in the source. Raises ToolError if the fork must not be served."""
    name, files = source.name, source.files()
    base, copy = read_tree(project.skills / ".pristine" / name), read_tree(project.skills / name)
    for path, file in base.items():
        if path not in copy or (file.data.strip() and not copy[path].data.strip()):
            raise ToolError(f"its {path} is {'empty' if path in copy else 'gone'}.")
    if base == files or is_declined(project, key := digest({name: files})):
        return
    with changing(project, MERGER, f"merge upstream into {name}") as draft:
        learned = Learned(draft, name)
        # Another process may have merged it while this one waited for the lock.
        if draft.tree(learned.pristine) != base:
            return
        old, new = (relocate(each, spellings(source, project), learned.folder) for each in (base, files))
        tree, conflicts, notes = _merge_trees(old, new, learned.tree)
        try:
            parse_skill(readable(tree.get(main_file(tree) or MAIN), MAIN), str(learned.folder), "learned")
        except ValueError as error:
            raise ToolError(f"merged with its source, it would not load: {error}.") from None
        draft.put_tree(learned.pristine, files)
        draft.put_tree(learned.folder, tree)
        draft.change.keys, draft.change.evidence = [key], "; ".join(notes)
        if conflicts:
            title = f"keep the fork's lines in {name}, where its source conflicts"
            why = "Both changed these lines. Agents get the source's, unless you approve the fork's."
            action = Rewrite({str(learned.folder / file): texts for file, texts in conflicts.items()})
            proposal = Proposal(MERGER, UNNAMED, title, why, action)
            draft.put(proposal.path(project), encode(proposal))


def conflicts_of(project: Project) -> dict[str, str]:
    """The fork's name, by the id of each proposal that would keep its lines."""
    return {
        each.id: Path(file).relative_to(project.skills).parts[0]
        for each in proposals(project)
        if isinstance(each.action, Rewrite)
        for file in each.action.files
        if Path(file).is_relative_to(project.skills)
    }


def _merge_trees(base: Tree, upstream: Tree, copy: Tree) -> tuple[Tree, Texts, list[str]]:
    """The merged files, in which upstream wins each conflict; how the copy would have those; and notes."""
    tree, conflicts, notes = {}, {}, []
    for name in sorted({*base, *upstream, *copy}):
        old, theirs, ours = base.get(name), upstream.get(name), copy.get(name)
        if ours is None or ours == old:
            ours = theirs
        elif theirs is None and old:
            notes.append(f"{name} was deleted upstream; the changed copy is kept")
        elif theirs and theirs not in (old, ours):
            if old and old.text and theirs.text is not None and ours.text:
                served, kept = _merge_text(old.text, theirs.text, ours.text)
                if served != kept:
                    conflicts[name] = (served, kept)
                executable = theirs.executable if ours.executable == old.executable else ours.executable
                ours = File(in_style_of(ours.text, served).encode(), executable)
            else:
                notes.append(f"{name} changed on both sides and cannot be merged; the copy is kept")
        if ours:
            tree[name] = ours
    return tree, conflicts, notes


def _merge_text(base: str, upstream: str, copy: str) -> tuple[str, str]:
    pieces = [
        merge_words(each) if isinstance(each, Conflict) else each for each in merge(base, upstream, copy)
    ]
    return (
        "".join(each if isinstance(each, str) else each.first for each in pieces),
        "".join(each if isinstance(each, str) else each.second for each in pieces),
    )
