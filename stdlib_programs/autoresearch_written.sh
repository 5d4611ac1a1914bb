#!/bin/sh
# Prints the untracked files and folders that were written after the file $1. Installed packages are left out.
# shellcheck disable=SC3013

git ls-files -z --others --directory -x .onyx -x node_modules -x .venv -x venv -x __pycache__ | tr '\0' '\n' |
    while IFS= read -r path; do
        case $path in
            */) [ -z "$(find "./$path" -type f -cnewer "$1" -print -quit)" ] || printf '%s\n' "${path%/}" ;;
            *) if [ ! -L "$path" ] && [ "$path" -nt "$1" ]; then printf '%s\n' "$path"; fi ;;
        esac
    done
