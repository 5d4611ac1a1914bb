#!/bin/sh
# Lets a worktree use the packages that are installed in the checkout. worktrees.sh sets $top and $path.
#
# One link to the whole folder would not do: its workspace packages and editable installs lead to the
# checkout's code, and an installer would change the user's environment. So the worktree gets small folders
# of its own, which refer to the checkout's packages and to the worktree's code.
# shellcheck disable=SC2154

# Copies the input, with the worktree's path in place of the checkout's.
relocate() {
    FROM=$top TO=$path LC_ALL=C awk '{
        done = ""; rest = $0; from = ENVIRON["FROM"]
        while (at = index(rest, from)) {
            done = done substr(rest, 1, at - 1); rest = substr(rest, at + length(from))
            done = done (rest ~ /^($|[\/"\047])/ ? ENVIRON["TO"] : from)
        }
        print done rest
    }'
}

# Links each entry of the folder $1, which passes the tests that follow, from the folder $2.
link_entries() (
    from=$1 to=$2
    shift 2
    mkdir -p "$to"
    find "$from/" -mindepth 1 -maxdepth 1 ! -type l "$@" -exec sh -c 'ln -s "$@" "$0/"' "$to" {} +
    # A relative link, as npm makes for a workspace, now leads into the worktree.
    find "$from/" -mindepth 1 -maxdepth 1 -type l -exec sh -c 'cp -P "$@" "$0/"' "$to" {} +
    find "$from/" -mindepth 1 -maxdepth 1 -type l \( -lname '/*' -o -lname '../*' \) ! -path '*/.bin/*' |
        while IFS= read -r link; do
            copy=$to/${link##*/}
            case $(readlink "$link") in
                /*) ln -sfn "$(readlink "$link" | relocate)" "$copy" ;;
                *) # One that leaves the checkout, as `npm link` makes, must still lead there.
                    real=$(cd -P "$link" 2>/dev/null && pwd) || continue
                    case $real in "$top" | "$top"/*) ;; *) ln -sfn "$real" "$copy" ;; esac ;;
            esac
        done
)

borrow_node_modules() {
    # Tools write their caches here, so those are left for the worktree to make.
    link_entries "$1" "$2" ! -name '@*' \( ! -name '.*' -o -name .pnpm -o -name .bun -o -name .store -o -name .prisma \)
    for inner in "$1"/@* "$1/.bin"; do
        if [ -d "$inner" ] && [ ! -L "$inner" ]; then link_entries "$inner" "$2/${inner##*/}"; fi
    done
}

borrow_venv() {
    link_entries "$1" "$2" \( -name share -o -name etc -o -name include \)
    cp "$1/pyvenv.cfg" "$2/"
    link_entries "$1/bin" "$2/bin"
    # A script names its interpreter.
    find "$1/bin/" -type f -maxdepth 1 -exec grep -lI '' {} + 2>/dev/null | while IFS= read -r script; do
        copy=$2/bin/${script##*/}
        rm "$copy"
        relocate <"$script" >"$copy"
        chmod +x "$copy"
    done
    for packages in "$1"/lib/*/site-packages; do
        [ -d "$packages" ] || continue
        layer=$2${packages#"$1"}
        mkdir -p "$layer"
        say "$packages" >"$layer/0-checkout.pth" # Python reads these in the order of their names.
        for file in "$packages"/*.pth "$packages"/*editable*.py "$packages"/*.egg-link; do
            if [ -f "$file" ]; then relocate <"$file" >"$layer/${file##*/}"; fi
        done
    done
}

is_installed() {
    case $1 in */node_modules) [ -d "$1" ] ;; *) [ -f "$1/pyvenv.cfg" ] && [ -d "$1/bin" ] ;; esac
}

project_folders() {
    say "" "$prefix"
    there ls-files -z '*/package.json' '*/pyproject.toml' '*/setup.py' '*/requirements.txt' |
        tr '\0' '\n' | sed 's|[^/]*$||'
}

# Borrows the folders whose names are in $1. Each is made under another name first, so that a kill leaves no
# half of one. All of the checkout's are listed, borrowed or not, and commands in the worktree cannot write them.
borrow() {
    list=$(there rev-parse --absolute-git-dir)/onyx-borrowed
    : >"$list"
    project_folders | sort -u | while IFS= read -r folder; do
        for kind in node_modules .venv venv; do
            theirs=$top/$folder$kind ours=$path/$folder$kind draft=$path/$folder.onyx-borrowing
            is_installed "$theirs" || continue
            say "$folder$kind" >>"$list"
            case " $1 " in *" $kind "*) ;; *) continue ;; esac
            if [ -e "$ours" ] || [ -L "$ours" ]; then continue; fi
            rm -rf "$draft"
            if [ $kind = node_modules ]; then borrow_node_modules "$theirs" "$draft"; else borrow_venv "$theirs" "$draft"; fi
            say '*' >"$draft/.gitignore"
            : >"$draft/.onyx-borrowed"
            mv "$draft" "$ours"
        done
    done
}
