#!/bin/sh
# The git side of `worktree()`. Arguments: ACTION TOKEN NAME, then those of the action.
#
# Each action is one command, so that it can hold a lock against other runs, which the system releases if it
# is killed. Each can be repeated from wherever a kill left it. Under the shared git folder, in onyx/:
#
#     NAME.owner   the token of the `worktree()` call that has this name
#     NAME.base    the commit that it started from
#     NAME.target  the branch that the checkout was on, which is the one to merge into; empty for none
#     NAME.ready   it is fully made; lists the untracked files that `copy` and `setup` left, which are no work
#     merging      a merge is under way: in which worktree, and from which commit
#     merging.*    the files that it is about to add to the checkout, and to change there
#
# Worktrees are made in the folder $ONYX_TREES, and $ONYX_BORROW names the packages that `setup` gets.
# borrow.sh is put before this script.
# It exits with 42 on a conflict, and prints the files.

set -eu
say() { printf '%s\n' "$@"; }
git() { command git -c core.hooksPath=/dev/null -c gc.auto=0 -c maintenance.auto=false "$@"; }
there() { git -C "$path" "$@"; }
has() { git rev-parse -q --verify "$1^{commit}" >/dev/null; }
lock() {
    exec 9>"$records/lock"
    if command -v flock >/dev/null; then flock 9; else perl -e 'open L, ">&=9"; flock L, 2 or die'; fi
}
use() { name=$1 path=$ONYX_TREES/$1 branch=refs/heads/onyx/$1 record=$records/$1; }
is_ours() { [ "$(cat "$record.owner" 2>/dev/null)" = "$token" ]; }
is_ready() { [ -f "$record.ready" ] && [ -f "$path/.git" ]; }
current_branch() { git symbolic-ref -q HEAD || true; }
target_branch() { cat "$record.target" 2>/dev/null || current_branch; }
is_merged() {
    for holder in HEAD "$record_base" "$(target_branch)"; do
        if git merge-base --is-ancestor "$1" "$holder" 2>/dev/null; then return 0; fi
    done
    return 1
}
is_elsewhere() { grep -qsvxF "$path/.git" "$common/worktrees/$name/gitdir"; }
lines() { tr '\0' '\n'; }
untracked() { there -c core.quotePath=true ls-files --others --exclude-standard; }
new_files() { untracked | grep -vxFf "$record.ready" || true; }

# Not `git worktree prune`: in the sandbox, the user's own worktrees look as if they were gone.
wipe() {
    rm -f "$record.ready" "$common/$branch.lock"
    rm -rf "$path" 2>/dev/null || { chmod -R u+w "$path"; rm -rf "$path"; }
    for own in "$common/worktrees/$name"*; do
        if [ ! -s "$own/gitdir" ] || [ "$(cat "$own/gitdir")" = "$path/.git" ]; then rm -rf "$own"; fi
    done
}
forget() { rm -f "$record.base" "$record.target" "$record.owner"; }
remove() { wipe; git update-ref -d "$branch"; forget; }

create() {
    has "$1" || { say "There is no commit $1 to start a worktree from." >&2; exit 1; }
    start=$(git rev-parse "$1^{commit}") wanted=$name number=1
    shift
    lock
    if mine=$(grep -lxF "$token" "$records"/*.owner 2>/dev/null); then
        use "$(basename "$mine" .owner)"
        # Two tests can draw the same token, each with a home of its own. The first keeps its worktree.
        if [ ! -e "$path" ] && is_elsewhere; then rm "$mine"; mine=; fi
    fi
    if [ -z "$mine" ]; then
        while [ -e "$path" ] || has "$branch"; do
            number=$((number + 1))
            use "$wanted-$number"
        done
        current_branch >"$record.target"
        say "$token" >"$record.owner"
    fi
    if ! is_ready; then
        mkdir -p "$common/info" "$ONYX_TREES"
        if [ "$ONYX_TREES" = "$PWD/.onyx/worktrees" ]; then
            hidden='**/.onyx/worktrees/'
            grep -qsxF "$hidden" "$common/info/exclude" || say '' "$hidden" >>"$common/info/exclude"
        fi
        wipe
        has "$branch" || { say "$start" >"$record.base"; git update-ref "$branch" "$start"; }
        git worktree add -q --no-checkout "$path" "onyx/$name" >&2
        exec 9>&-
        there reset -q --hard
        mkdir -p "$path/$prefix"
        for each; do
            [ -e "$each" ] || continue
            mkdir -p "$(dirname "$path/$prefix$each")"
            cp -RpH "./$each" "$(dirname "$path/$prefix$each")/"
        done
        borrow "$ONYX_BORROW"
        say new
    fi
    say "$name" "$path/$prefix"
}

ready() {
    borrow 'node_modules .venv venv'
    { say /; untracked; } >"$record.listing"
    mv "$record.listing" "$record.ready"
}

# What a merge that was killed has left, in its worktree and in the checkout.
mend() {
    [ -s "$records/merging" ] || return 0
    { read -r folder; read -r work; read -r merged || merged=; } <"$records/merging"
    if [ -n "$merged" ]; then
        own=$(git rev-parse --git-dir)
        rm -f "$own/index.lock" "$own/HEAD.lock" "$own/ORIG_HEAD.lock"
        if ref=$(git symbolic-ref -q HEAD); then rm -f "$common/$ref.lock"; fi
        # Files that it had written look like the user's own changes until the index has them.
        git -C "$top" -c core.quotePath=false diff --name-only --no-renames --diff-filter=d HEAD "$merged" |
            while read -r file; do
                now=$(git -C "$top" hash-object -- "$file" 2>/dev/null) || continue
                [ "$now" != "$(git rev-parse "$merged:$file")" ] || git -C "$top" add -f -- ":(literal)$file"
            done
    elif [ -f "$folder/.git" ]; then
        (path=$folder; unstick; there reset -q --hard "$work")
    fi
    rm "$records/merging"
}

# Git leaves what it has written when a write fails, as on a full disk. So note what it may write: the files
# that differ, except those with changes of the user's, for which it refuses before it writes anything.
differing() { git -C "$top" diff -z --name-only --no-renames "$@" | lines; }
note_files() {
    { say /; differing HEAD; differing --cached; } >"$records/merging.dirty"
    differing --diff-filter=a "$1" "$2" |
        { grep -vxFf "$records/merging.dirty" || [ $? = 1 ]; } >"$records/merging.changed"
    differing --diff-filter=A "$1" "$2" | while IFS= read -r file; do
        if [ -d "$top/$file" ] || { [ ! -e "$top/$file" ] && [ ! -L "$top/$file" ]; }; then say "$file"; fi
    done >"$records/merging.added"
}
# It deletes first, to make room for what it restores.
take_back() (
    cd "$top" || exit
    written=$(differing HEAD | grep -xFf "$records/merging.changed")
    { cat "$records/merging.added"; say "$written"; } | while IFS= read -r file; do
        if [ -L "$file" ] || [ -f "$file" ]; then rm -f -- "$file"; fi
        case $file in */*) rmdir -p -- "${file%/*}" 2>/dev/null ;; esac
    done
    # Git writes the index after the files, and moves the branch after that.
    staged=$(differing --cached | grep -vxFf "$records/merging.dirty")
    with_files() { say "$1" | tr '\n' '\0' | { shift; git --literal-pathspecs "$@"; }; }
    [ -z "$staged" ] || with_files "$staged" reset -q --pathspec-from-file=- --pathspec-file-nul HEAD || exit
    [ -z "$written" ] || with_files "$written" checkout-index -f -z --stdin
)
unstick() {
    own=$(there rev-parse --absolute-git-dir)
    rm -f "$own"/*.lock "$common/refs/heads/onyx/${path##*/}.lock"
}

conflict() { say "$1" >&2; say "${2-}"; exit 42; }
unmerged() { there -c core.quotePath=false diff --name-only --diff-filter=U; }

commit_pending() {
    if ! is_ours || ! is_ready; then say "The worktree $path is gone." >&2; exit 1; fi
    lock
    mend
    unstick
    if [ -n "$(unmerged)" ] && there diff --diff-filter=U | grep -q '^[ +]*<<<<<<< '; then
        conflict "$path still has conflict markers." "$(unmerged)"
    fi
    there add --update
    new_files | there update-index --add --stdin
    if there rev-parse -q --verify MERGE_HEAD >/dev/null || ! there diff --cached --quiet; then
        there commit -q --allow-empty-message -m "$1"
    fi
    # An agent may have left the branch. It follows, if that loses nothing.
    if there merge-base --is-ancestor "$branch" HEAD; then there update-ref "$branch" HEAD; fi
}
commit() { commit_pending "$1"; there rev-parse HEAD; }

check_branch() {
    wanted=$(target_branch) now=$(current_branch)
    if [ -n "$wanted" ] && [ "$now" != "$wanted" ]; then
        conflict "The checkout has left the branch ${wanted#refs/heads/}, from which this work started. \
Run \`git switch ${wanted#refs/heads/}\` and merge again, or \`git merge onyx/$name\` where you want it."
    elif [ -z "$wanted" ] && [ -n "$now" ]; then
        conflict "The checkout was on no branch when this work started, and is now on ${now#refs/heads/}. \
Run \`git merge onyx/$name\` where you want it."
    fi
}

# The merge is made in the worktree, and the checkout only ever moves forward to it.
merge() {
    commit_pending "$1"
    work=$(there rev-parse HEAD)
    for _ in 1 2 3 4 5; do
        check_branch
        target=$(git rev-parse HEAD)
        if git merge-base --is-ancestor "$work" "$target"; then say "$target"; return; fi
        say "$path" "$work" >"$records/merging"
        if ! why=$(there merge --no-ff --no-commit "$target" 2>&1); then
            files=$(unmerged)
            mend
            conflict "$why" "$files"
        fi
        merged=$work
        if ! git merge-base --is-ancestor "$target" "$work"; then
            merged=$(git commit-tree "$(there write-tree)" -p "$target" -p "$work" -m "Merge onyx/$name")
        fi
        there reset -q --hard "$merged"
        note_files "$target" "$merged"
        (check_branch) || { there reset -q --hard "$work"; rm "$records/merging"; exit 42; }
        say "$path" "$work" "$merged" >"$records/merging"
        why=$(LC_ALL=C git merge -q --ff-only --no-autostash --no-overwrite-ignore "$merged" 2>&1) && code=0 || code=1
        if [ "$code" = 0 ]; then rm "$records/merging"; say "$merged"; return; fi
        if ! is_refusal "$why" && [ "$(git rev-parse HEAD)" = "$target" ]; then give_up "$why"; fi
        rm "$records/merging"
        there reset -q --hard "$work"
        # Git that is not ours may have been at work in the checkout just then.
        case $why in *.lock*) sleep 1 ;; *) [ "$(git rev-parse HEAD)" != "$target" ] || break ;; esac
    done
    conflict "$why" "$(say "$why" | sed -n 's/^[[:blank:]]//p')"
}

is_refusal() {
    case $1 in *'would be overwritten'* | *'would be removed'* | *'would lose'* | *'File exists'*) ;; *) return 1 ;; esac
}
give_up() {
    rm "$records/merging"
    state="Your checkout is as it was."
    take_back || state="Some files of the checkout could not be put back. Make room on the disk, and run there: \
git restore --source=HEAD --staged --worktree --pathspec-from-file='$records/merging.changed'"
    there reset -q --hard "$work" || true
    say "$1" "The merge failed, and the work is kept on onyx/$name. $state" >&2
    exit 1
}

# The first few ignored files that were written since it was made. Caches and installed packages are no work.
ignored_output() (
    cd "$path" || exit
    folders='node_modules|\.?venv|__pycache__|\.[^/]*cache|\.[nt]ox|\.hypothesis|\.nyc_output|[^/]*\.egg-info'
    folders="$folders|coverage|htmlcov"
    caches="(^|/)($folders|\.coverage[^/]*|[^/]*\.tsbuildinfo|\.DS_Store)(/|\$)"
    git ls-files -z --others --ignored --exclude-standard --directory | lines | grep -vE "$caches" |
        while IFS= read -r each; do find "./${each%/}" -type f -cnewer "$record.ready"; done |
        grep -vE "$caches" | cut -c3- | sort -u |
        awk 'NR <= 5 { printf "%s%s", (NR > 1 ? ", " : ""), $0 } END { if (NR > 5) printf " and %d more", NR - 5 }'
)

# A submodule's repository is deleted with the worktree, even if a merged commit refers to it.
submodule_work() {
    [ ! -f "$path/.gitmodules" ] || there submodule foreach -q --recursive 'git rev-list -1 HEAD --not --remotes --tags'
}

# Prints why it is kept, or an empty line. Further lines tell what became of one that is not.
leave() {
    lock
    is_ours || return 0
    mend
    record_base=$(cat "$record.base" 2>/dev/null) || record_base=HEAD
    output=
    if is_ready; then
        pending=$(there status --porcelain --untracked-files=no --ignore-submodules=none)$(new_files)
        [ -z "$pending" ] || { say "has uncommitted changes"; return; }
        work=$(there rev-parse HEAD) output=$(ignored_output)
        is_merged "$work" || { say "has commits that are not merged"; return; }
        [ -z "$(submodule_work)" ] || { say "has commits in a submodule that are not pushed"; return; }
        if [ -n "$output" ] && [ "$work" = "$record_base" ]; then
            say "has ignored files that no commit holds ($output)"
            return
        fi
    fi
    if has "$branch" && ! is_merged "$branch"; then say "has commits that are not merged"; return; fi
    say ""
    [ -z "$output" ] || say "The worktree of onyx/$name is merged, and was deleted with its ignored files: $output."
    if has "$branch" && [ "$(git rev-parse "$branch")" != "$record_base" ] && [ -z "$(target_branch)" ]; then
        wipe
        forget
        say "The checkout was on no branch, so the branch onyx/$name is kept, to hold the merged work."
    else
        remove
    fi
}

discard() { lock; if is_ours; then mend; remove; fi; }

main() {
    action=$1 token=$2
    cd -P .
    top=$(git rev-parse --show-toplevel)
    prefix=$(git rev-parse --show-prefix)
    common=$(cd -P "$(git rev-parse --git-common-dir)" && pwd)
    records=$common/onyx
    mkdir -p "$records"
    if ! git var GIT_COMMITTER_IDENT >/dev/null 2>&1; then
        export GIT_AUTHOR_NAME=Onyx GIT_AUTHOR_EMAIL=onyx@localhost
        export GIT_COMMITTER_NAME=Onyx GIT_COMMITTER_EMAIL=onyx@localhost
    fi
    use "$3"
    shift 3
    "$action" "$@"
}
main "$@" </dev/null
