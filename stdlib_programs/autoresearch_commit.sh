#!/bin/sh
# Commits a worktree's changes on top of BEST, on no branch. Arguments: BEST LIKE MESSAGE REFS EDITABLE EXCLUDE...
# EDITABLE has a pattern on each line. Other new files are what the agent's commands left, and stay out.
# Prints the commit, or nothing if it would have the files of BEST or LIKE. Then it prints the changed files
# that are not editable.
# shellcheck disable=SC2086

best=$1 like=$2 message=$3 refs=$4 editable=$5; shift 5
git reset -q "$best"
git add --update -- . "$@"
set -f; IFS='
'
git ls-files -z --others --exclude-standard -x __pycache__ -- $editable "$@" | git update-index -z --add --stdin
tree=$(git write-tree)
known=$(git rev-parse "$best^{tree}" "$like^{tree}")
case $known in *"$tree"*) exit 0 ;; esac
identify
commit=$(git commit-tree --no-gpg-sign -p "$best" -m "$message" "$tree")
git -c core.filesRefLockTimeout=10000 update-ref "$refs/$commit" "$commit"
echo "$commit"
set --
for pattern in $editable; do set -- "$@" ":(exclude)$pattern"; done
git diff-tree -r --relative --name-only "$best" "$commit" -- . "$@"
