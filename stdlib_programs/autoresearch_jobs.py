"""Runs the command of autoresearch here, over ssh or on a pool, and brings back only what matters."""

import shlex

from autoresearch_git import Outage, git
from autoresearch_records import FOLDER, Problem

from onyx_vm import CommandResult, sh

UNREACHABLE = 255
SSH = ["ssh", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=15"]

# Prints the lines with the metric, and as errors the end of the log. Of a progress bar, the last frame.
JOB = rf"""
command=$1 metric=$2 device=$3 log={FOLDER}/run.log; shift 3
[ -z "$device" ] || export CUDA_VISIBLE_DEVICES="$device"
# Python would miss an edit that keeps a file's size and comes within the same second.
for folder; do rm -f "$folder"/__pycache__/*.pyc; done
mkdir -p {FOLDER} && : >$log || exit {UNREACHABLE}
bash -c "$command" >$log 2>&1 </dev/null; code=$?
export LC_ALL=C
frames() {{ sed $'s/\r*$//; s/.*\r//' $log; }}
frames | grep -aF -e "$metric" -e peak_vram_mb | tail -n 100 | cut -c 1-4000
frames | tail -n 50 | cut -c 1-400 >&2
exit $((code == {UNREACHABLE} ? 1 : code))
"""
# The job ends with the connection: its watcher reads a heartbeat, and kills all that bears the job's mark.
WATCHED = rf"""
cd "$1" || exit {UNREACHABLE}
mark=$1; shift
stop() {{
    [ -z "$job" ] || kill -9 -- "-$job"
    for _ in 1 2; do kill -9 $(grep -lszxF "ONYX_JOB=$mark" /proc/[0-9]*/environ | cut -d / -f 3); done
}} 2>/dev/null
job=; stop
touch {FOLDER}/had
grep -vxFf {FOLDER}/sent {FOLDER}/had | while read -r gone; do rm -f -- "$gone"; done
cp {FOLDER}/sent {FOLDER}/had
set -m
ONYX_JOB=$mark bash -c "$@" </dev/null & job=$!
(while read -r -t 60; do :; done; stop) <&0 >/dev/null 2>&1 & watcher=$!
set +m
wait $job; code=$?
disown $watcher; kill $watcher; stop
exit $code
"""
WITH_HEARTBEAT = 'exec "$@" < <(exec 2>&-; while echo; do sleep 5; done)'
# A worker has the best commit's files. It runs a copy, so that nothing flows back into the workspace.
PATCHED = rf"""
copy=$(mktemp -d) && trap 'rm -rf "$copy"' EXIT &&
    git ls-files -z --cached --others --exclude-standard | tar -cf - --null -T - | tar -xf - -C "$copy" &&
    cd "$copy" && git init -q && patch=$(cat) || exit {UNREACHABLE}
[ -z "$patch" ] || echo "$patch" | base64 -d | git apply || exit {UNREACHABLE}
bash -c "$@"
"""


async def run_here(problem: Problem, job: list[str], cwd: str) -> CommandResult:
    return await sh(["bash", "-c", *job], cwd=cwd, timeout=problem.timeout, check=False, name="measure")


async def run_on_pool(problem: Problem, job: list[str], best: str, commit: str) -> CommandResult:
    patch = await git('git diff-tree -p --binary --relative "$1" "$2" | base64', best, commit)
    command = ["bash", "-c", PATCHED, "bash", *job]
    return await sh(
        command, input=patch, on=problem.pool, timeout=problem.timeout, check=False, name="measure"
    )


async def run_remotely(
    problem: Problem, job: list[str], cwd: str, there: str, extras: list[str]
) -> tuple[CommandResult, list[str]]:
    """Also returns the tracked files that the command changed there."""
    listing = f"{FOLDER}/sent"
    tracked = await git(f"mkdir -p {FOLDER}; git ls-files | tee {listing}", cwd=cwd)
    await rsync(problem, cwd, there, [tracked, listing, *extras], "--recursive")
    line = shlex.join(["bash", "-lc", WATCHED, "bash", there, *job])
    command = ["bash", "-c", WITH_HEARTBEAT, "bash", *SSH, str(problem.remote), line]
    done = await sh(command, using="ssh", timeout=problem.timeout, check=False, name="measure")
    differing = await rsync(problem, cwd, there, [tracked], "--dry-run", "--out-format=%n")
    return done, [name for name in differing.splitlines() if not name.endswith("/")]


async def rsync(problem: Problem, cwd: str, there: str, names: list[str], *options: str) -> str:
    command = ["rsync", "--links", "--perms", "--checksum", "--timeout=300", "--files-from=-", *options]
    command += ["--rsh", shlex.join(SSH), ".", f"{problem.remote}:{there}/"]
    listing = "".join(f"./{name}\n" for name in "\n".join(names).splitlines())
    done = await sh(command, input=listing, cwd=cwd, using="ssh", check=False, rerun=True, name="rsync")
    if done.code:
        raise Outage(f"Could not copy to {problem.remote}: {done.stderr.strip()[-1000:]}")
    return done.stdout
