#!/bin/sh
# Puts a commit's files in the checkout. Arguments: BRANCH HEAD SHOWN WANTED ADVANCE PATHSPEC...
# Its first line says whether an earlier try was killed, and whether it stashed changes. The files in this
# folder that had changed follow.
# Exits with 43 if it would overwrite an untracked file, whose name it prints.
# The unquoted `echo` joins two lines into one.
# shellcheck disable=SC2005,SC2046,SC2086,SC2116

branch=$1 head=$2 shown=$3 wanted=$4 advance=$5; shift 5
at=$(git rev-parse HEAD --symbolic-full-name HEAD)
case $(echo $at) in
    "$head refs/heads/$branch" | "$wanted refs/heads/$branch") ;;
    *) echo "Something else has moved $PWD from $branch at $head." >&2; exit 1 ;;
esac
printf %s "${was_killed:+killed }"
if git diff --quiet "$shown" -- :/ "$@"; then
    echo
    # Only the command's own outputs, which PATHSPEC leaves out, can still differ.
    [ "$shown" != "$wanted" ] || [ -n "$advance$*" ] || exit 0
else
    changed=$(git diff --relative --name-only "$shown" -- . "$@")
    if ! git diff --quiet "$wanted" -- :/ "$@"; then
        identify; git stash push -q -m "autoresearch undid these changes"; printf stashed
    fi
    printf '\n%s\n' "$changed"
fi
git diff --cached --relative --name-only --no-renames --diff-filter=D "$wanted" | while read -r new; do
    if [ -e "$new" ] || [ -L "$new" ]; then echo "$new"; exit 43; fi
    # So would a new folder.
    while [ "$new" != "${new%/*}" ]; do
        new=${new%/*}
        if [ -d "$new" ] && [ ! -L "$new" ]; then break; fi
        [ -z "$(git --literal-pathspecs ls-files --others -- "$new")" ] || { echo "$new"; exit 43; }
    done
done
git read-tree --reset -u "$wanted"
[ -z "$advance" ] || git update-ref -m autoresearch HEAD "$wanted"
