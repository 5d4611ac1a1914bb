#!/bin/sh
# Clears the locks that a killed git has left.

# shellcheck disable=SC2034
was_killed=yes
own=$(git rev-parse --git-dir)
rm -f "$own/index.lock" "$own/HEAD.lock" "$(git rev-parse --git-path "$(git symbolic-ref -q HEAD).lock")"
