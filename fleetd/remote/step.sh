#!/bin/sh
# Runs one step (setup, check or an attempt) to its end, and writes its marker.
root=${0%/*}
# shellcheck source=fleetd/remote/common.sh
. "$root/common.sh"

step=$1
folder=$data/attempts/$step
log=$folder/log.txt
tag=step/$step
read -r setup_limit limit stall <"$root/job/limits"
case $step in
setup | check) command=$root/job/$step limit=$setup_limit variables=/dev/null ;;
*) command=$root/job/run variables=$data/spool/$step ;;
esac

# Sets $session, once the command has started.
session() {
    session=
    if [ -f "$folder.pid" ]; then read -r session <"$folder.pid"; fi
}

# Prints a count that grows with the work done: CPU ticks, and bytes moved in units of 16 KiB.
effort() {
    family "$tag" "$session" "$log"
    if [ ! -r /proc/self/stat ]; then
        ps -ax -o pgid=,time= | awk -v group="$session" '$1 == group {
            n = split($2, part, ":"); total += (part[n - 1] * 60 + part[n]) * 100 } END { print int(total) }'
        return
    fi
    total=0
    for pid in $pids; do
        read -r line <"/proc/$pid/stat" || continue
        # shellcheck disable=SC2086
        set -- ${line##*) }
        total=$((total + ${12} + ${13} + ${14} + ${15}))
        { read -r _ taken && read -r _ given; } <"/proc/$pid/io" && total=$((total + (taken + given) / 16384))
    done
    echo "$total"
}

# On its own, because nvidia-smi can hang on a sick host and the timeout must still fire.
sample_gpu() {
    while sleep "$probe"; do
        use=$(nvidia-smi ${FLEETD_CARDS:+-i "$FLEETD_CARDS"} --query-gpu=utilization.gpu,memory.used \
            --format=csv,noheader,nounits) || continue
        # Memory in use shows that the cell found the card, though not that it is working now.
        if echo "$use" | grep -qE '^ *[1-9][0-9]*,'; then
            echo >"$folder.active" && echo used >"$folder.gpu"
        elif echo "$use" | grep -qE ', *([2-9][0-9]{2}|[0-9]{4,})'; then
            echo used >"$folder.gpu"
        elif [ ! -f "$folder.gpu" ] && echo "$use" | grep -qE '^ *0'; then
            echo idle >"$folder.gpu"
        fi
    done
}

monitor() {
    active=$began probed=$began size=0 spent=0 cause=
    while [ -z "$cause" ] && sleep 1; do
        clock
        session
        if [ $((now - probed)) -ge $((probe * 100)) ]; then
            was=$spent had=$size
            spent=$(effort) size=$(($(wc -c <"$log")))
            # Under 2% of a core is a loop that polls, not work. A fall means that a child came and went.
            if [ "$size" != "$had" ] || [ -f "$folder.active" ] || [ "$spent" -lt "$was" ] ||
                [ $((spent - was)) -ge $((probe * 2)) ]; then
                active=$now
                rm -f "$folder.active"
            fi
            probed=$now
            [ $((now - active)) -lt "$stall" ] || cause=stall
        fi
        [ "$limit" = 0 ] || [ $((now - began)) -lt "$limit" ] || cause=timeout
    done
    [ -n "$cause" ] || return
    echo "$cause" >"$folder.cause"
    end_family "$tag" "$session" "$log"
}

if have bash; then set -- "$(command -v bash)" -o pipefail; else set -- "$(command -v sh)"; fi
if [ "$step" = setup ]; then
    # Saved twice over, because setup may call `exit` or set a trap of its own.
    # shellcheck disable=SC2016
    keep='/bin/sh -c "export -p" >"$FLEETD_EXPORTS"'
    set -- "$@" -ec "trap '$keep' EXIT; . \"\$0\"; $keep" "$command"
else
    set -- "$@" -eu "$command"
fi
# shellcheck disable=SC2016
set -- /bin/sh -c 'echo $$ >"$0"; exec "$@"' "$folder.pid" "$@"
if have setsid; then
    set -- "$(command -v setsid)" "$@"
else
    set -- "$(command -v perl)" -MPOSIX -e 'setsid; exec @ARGV' "$@"
fi

mkdir -p "$folder/out" || exit 1
clock
began=$now
mark "$step" "$began" || exit 1
probe=$((stall / 400))
[ "$probe" -ge 1 ] || probe=1
[ "$probe" -le 10 ] || probe=10
monitor >/dev/null 2>&1 &
helpers=$!
if [ "${FLEETD_CARDS-all}" ] && have nvidia-smi; then
    sample_gpu >/dev/null 2>&1 &
    helpers="$helpers $!"
fi

# The user's variables may replace any of ours, so all that is needed later goes into the arguments.
# shellcheck disable=SC1090,SC1091,SC2094
(
    set -- "$root" "$variables" "$folder/out" "$nonce/$tag" "$@"
    for FLEETD_FILE in "$1/image.env" "$1/job/env" "$1/job/exports" "$2"; do
        if [ -f "$FLEETD_FILE" ]; then . "$FLEETD_FILE"; fi
    done
    cd "$1/work" || exit
    export FLEETD_EXPORTS="$1/job/exports" FLEETD_OUT="$3" FLEETD_TAG="$4"
    shift 4
    exec "$@"
) </dev/null >>"$log" 2>&1 9>>"$log"
code=$?
clock
ended=$now

cause=exit gpu=unknown
if [ -f "$folder.cause" ]; then
    read -r cause <"$folder.cause"
    wait "${helpers%% *}"
fi
# shellcheck disable=SC2086
kill $helpers 2>/dev/null
if [ -f "$folder.gpu" ]; then read -r gpu <"$folder.gpu"; fi
if [ -f "$root/halted" ] && [ "$code" != 0 ]; then cause=halt; fi
session
# What a good setup leaves running, such as a server, is meant for the cells.
[ "$step $code $cause" = "setup 0 exit" ] || end_family "$tag" "$session" "$log"
mark "$step" "$began $ended $code ${cause:-timeout} ${gpu:-unknown}" || exit 1
case $step in setup | check) [ "$code $cause" = "0 exit" ] ;; esac
