#!/bin/bash
# Runs one experiment. Arguments: COMMAND METRIC DEVICE LOG PYTHON_FOLDER...
# Prints how often the metric was given, and its last lines. As errors it prints the end of the log. Of a
# progress bar it takes the last frame. The metric wall_time is the time of the command alone.
# Status 255 says that the machine failed, and not the experiment.

command=$1 metric=$2 device=$3 log=.onyx/autoresearch/$4; shift 4
[ -z "$device" ] || export CUDA_VISIBLE_DEVICES="$device"
# Python would miss an edit that keeps a file's size and comes within the same second.
for folder; do rm -f "$folder"/__pycache__/*.pyc; done
{ [ -d "${log%/*}" ] || mkdir -p "${log%/*}"; } && : >"$log" || exit 255
TIMEFORMAT=%3R
seconds=$({ time bash -c "$command" >"$log" 2>&1 </dev/null; } 2>&1); code=$?
export LC_ALL=C
frames=$'s/\r*$//; s/.*\r//'
if [ "$metric" = wall_time ]; then
    seconds=${seconds##*$'\n'}
    printf '1\nwall_time: %s\n' "${seconds/,/.}"
else
    sed "$frames"$'; s/\e\\[[0-9;?]*[a-zA-Z]//g' "$log" | grep -aoE "${metric}[\"']?[[:blank:]]*[:=]" | wc -l
    sed "$frames" "$log" | grep -aF -e "$metric" -e peak_vram_mb | tail -n 100 | cut -c 1-4000
fi
tail -n 50 "$log" | sed "$frames" | cut -c 1-400 >&2
exit $((code == 255 ? 1 : code))
