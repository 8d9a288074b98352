#!/bin/sh
# Runs one step (setup, check or an attempt) to its end, and writes its marker. The runner sources it in a
# subshell, after common.sh, so that little has to be started between two cells.
# shellcheck disable=SC2154

step=$1
folder=$data/attempts/$step
log=$folder/log.txt
tag=step/$step
pipe=$root/pipe
case $step in
setup | check) limit=$setup_limit variables=/dev/null pipe=$root/pipe.$step group= ;;
*)
    variables=$data/spool/$step
    read -r _ group limit <"$variables"
    ;;
esac

# Sets $session, once the command has started.
session() {
    session=
    if [ -f "$folder.pid" ]; then read -r session <"$folder.pid"; fi
}

# Prints a count that grows with the work done: CPU ticks, and bytes moved in units of 16 KiB.
effort() {
    if [ ! -r /proc/self/stat ]; then
        ps -ax -o pgid=,time= | awk -v group="$session" '$1 == group {
            n = split($2, part, ":"); total += (part[n - 1] * 60 + part[n]) * 100 } END { print int(total) }'
        return
    fi
    pids=
    if serving; then family service "$server" ""; fi
    served=$pids total=0
    family "$tag" "$session" "$log" "$pipe"
    for pid in $pids $served; do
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
    use=$(nvidia-smi ${FLEETD_CARDS:+-i "$FLEETD_CARDS"} --query-gpu=utilization.gpu,memory.used \
        --format=csv,noheader,nounits) && [ -d "$folder" ] || return
    echo "$use" | awk -F, '$1 ~ /^ *[0-9]+$/ { printf "%d ", $1 } END { print "" }' >"$folder.use.new" &&
        mv -f "$folder.use.new" "$folder.use"
    # Memory in use shows that the cell found the card, though not that it is working now.
    if echo "$use" | grep -qE '^ *[1-9][0-9]*,'; then
        echo >"$folder.active" && echo used >"$folder.gpu"
    elif echo "$use" | grep -qE ', *([2-9][0-9]{2}|[0-9]{4,})'; then
        echo used >"$folder.gpu"
    elif [ ! -f "$folder.gpu" ] && echo "$use" | grep -qE '^ *0'; then
        echo idle >"$folder.gpu"
    fi
}

# Ends the command of phase $1 at its limit $2, on a stall, or when its service has died.
monitor() {
    active=$began probed=$began size=0 spent=0 cause='' unserved=0 sampler='' over=0
    while [ -z "$cause" ] && sleep 1; do
        if [ -f "$folder.over" ]; then
            # A stray that could not be found still holds the log's pipe.
            [ $((over += 1)) -lt 5 ] || kill "$scribe"
            continue
        fi
        [ -z "$hushed" ] || poke "$root"/news.*
        hushed=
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
        if [ "$has_gpu" ] && { [ "$probed" = "$now" ] || [ -z "$sampler" ]; } && ! alive "$sampler"; then
            sample_gpu &
            sampler=$!
        fi
        [ "$2" = 0 ] || [ $((now - began)) -lt "$2" ] || cause=timeout
        if [ "$1" = run ] && [ -f "$root/job/service" ] && ! serving && [ $((unserved += 1)) -ge 3 ]; then cause=outage; fi
    done
    [ -n "$cause" ] || return
    echo "$cause" >"$folder.cause"
    end_family "$tag" "$session" "$log" "$pipe"
}

# Becomes the job's script $1, in a new session whose id goes to file $2, with tag $3.
# The user's variables may replace any of ours, so all that is needed later goes into the arguments.
# shellcheck disable=SC1090,SC2016,SC2034
launch() {
    FLEETD_PHASE=$1 FLEETD_EXPORTS=$root/job/exports
    [ "$1" != prepare ] || FLEETD_EXPORTS=$root/job/exports.$group
    case $1 in
    setup | prepare)
        # Saved twice over, because the script may call `exit` or set a trap of its own.
        keep='/bin/sh -c "export -p" >"$FLEETD_EXPORTS"'
        code="echo \$\$ >\"\$1\"; shift; trap '$keep' EXIT; . \"\$0\"; $keep"
        ;;
    ready) code='echo $$ >"$1"; shift; until (set -u; . "$0") >/dev/null 2>&1; do kill -0 "$FLEETD_SERVER"; sleep 0.2; done' ;;
    *) code='echo $$ >"$1"; shift; set -u; . "$0"' ;;
    esac
    # shellcheck disable=SC2086
    set -- "$root" "$variables" "$folder" "$nonce/$3" "$group" "${server-}" "$data/checkpoints/$step/out" \
        $new_session "$shell" $strictly -ec "$code" "$root/job/$1" "$2"
    for FLEETD_FILE in "$1/image.env" "$1/job/env"; do
        if [ -f "$FLEETD_FILE" ]; then . "$FLEETD_FILE"; fi
    done
    # Each list holds every variable, so a later one replaces an earlier.
    FLEETD_KEPT=$FLEETD_EXPORTS
    for FLEETD_FILE in "$1/job/exports" "$1/job/exports.$5" "$2"; do
        if [ -f "$FLEETD_FILE" ]; then . "$FLEETD_FILE"; fi
    done
    cd "$1/work" || exit
    export FLEETD_EXPORTS="$FLEETD_KEPT" FLEETD_OUT="$3/out" FLEETD_PROGRESS="$3.progress" FLEETD_TAG="$4" FLEETD_SERVER="$6"
    export FLEETD_CHECKPOINT="$7"
    shift 7
    exec "$@"
}

# After a very short command it is enough to look at the few pids that were given out since it began.
left_nothing() {
    [ -n "$session" ] && [ $((ended - began)) -lt 20 ] && [ -r /proc/loadavg ] || return 1
    read -r _ _ _ _ newest </proc/loadavg
    [ "$newest" -ge "$session" ] && [ $((newest - session)) -lt 100 ] || return 1
    pid=$session
    while [ $((pid += 1)) -le "$newest" ]; do
        if { read -r _ _ _ parent _ <"/proc/$pid/stat"; } 2>/dev/null && [ "$parent" != "$watcher" ]; then return 1; fi
    done
    # One of them may have forked and ended meanwhile.
    read -r _ _ _ _ pid </proc/loadavg && [ "$pid" = "$newest" ]
}

# Runs the job's script $1 with limit $2, and sets $code, $cause and $ended.
run_phase() {
    # Through a pipe, because `>/dev/stderr` would empty a file.
    cat <"$pipe" >>"$log" &
    scribe=$!
    monitor "$1" "$2" >/dev/null 2>&1 &
    watcher=$!
    # shellcheck disable=SC2094
    (launch "$1" "$folder.pid" "$tag") </dev/null >"$pipe" 2>&1 9>>"$log"
    code=$? cause=exit
    clock
    ended=$now
    if [ -f "$folder.cause" ]; then
        read -r cause <"$folder.cause"
        wait "$watcher"
    fi
    # What a good setup leaves running, such as a server, is meant for the cells.
    if [ "$1 $code $cause" != "setup 0 exit" ]; then
        session
        echo >"$folder.over"
        left_nothing || end_family "$tag" "$session" "$log" "$pipe"
        [ "$cause" = exit ] || kill "$scribe" 2>/dev/null
        wait "$scribe"
    fi
    kill "$watcher" 2>/dev/null
    [ "$code $cause" = "0 exit" ]
}

# Runs a phase that comes before the cell. If it fails, so does the attempt, with cause $2.
before_cell() {
    [ -n "$prepared" ] || mark "$step" "$began -" || exit 1
    prepared=yes
    run_phase "$1" "$setup_limit" && rm -f "$folder.over" "$folder.pid" && return
    [ "$cause" = exit ] || code=124
    cause=$2
    return 1
}

start_service() {
    end_service
    [ -p "$root/pipe.service" ] || mkfifo "$root/pipe.service"
    FLEETD_TAG=$nonce/scribe cat <"$root/pipe.service" >"$root/service.log" &
    (launch service "$root/service.pid" service) </dev/null >"$root/pipe.service" 2>&1 &
    server=$!
    echo "$server $group" >"$root/service"
}

show_service_log() { { echo "--- the end of the service's log" && tail -n 30 "$root/service.log"; } >>"$log" 2>/dev/null; }

start_saving() {
    [ -f "$folder.urls" ] && grep -qs '^index ' "$folder.urls" || return 0
    FLEETD_TAG=$nonce/runner/saver sh "$root/bucket.sh" keep_saving "$step" </dev/null &
    saver=$!
}

# The next attempt of a cell that failed by itself wants its latest checkpoint.
stop_saving() {
    [ -n "$saver" ] || return 0
    kill "$saver" 2>/dev/null
    has_saved "$step" || return 0
    end_family runner/saver "" ""
    if [ "$cause" = exit ] && [ "$code" != 0 ] && [ "$code" -le 128 ] && [ ! -f "$root/halted" ]; then
        sh "$root/bucket.sh" save "$step" </dev/null
    fi
}

get_ready() {
    [ -n "$group" ] || return 0
    # The last group's service goes first, so that `prepare` finds the GPU free.
    if [ -f "$root/service" ] && { ! serving || [ "$served_group" != "$group" ]; }; then end_service; fi
    if [ -f "$root/job/prepare" ] && [ ! -f "$root/job/prepared.$group" ]; then
        before_cell prepare prepare || return 1
        echo >"$root/job/prepared.$group"
    fi
    if [ ! -f "$root/job/service" ] || serving; then return 0; fi
    start_service
    before_cell ready service && return
    end_service
    show_service_log
    return 1
}

[ -d "$folder/out" ] && [ -d "$data/checkpoints/$step/out" ] || mkdir -p "$folder/out" "$data/checkpoints/$step/out" || exit 1
[ -p "$pipe" ] || mkfifo "$pipe" || exit 1
clock
began=$now prepared='' lead=0 hushed='' saver=''
# News of very short cells is gathered for a moment, which costs both ends far less.
if [ -n "$group" ] && [ -f "$root/hush" ] && read -r told <"$root/hush" && [ $((now - told)) -lt 40 ]; then hushed=yes; fi
if get_ready; then
    clock
    [ -z "$prepared" ] || lead=$((now - began + 1))
    began=$now
    mark "$step" "$began $lead" "$hushed" || exit 1
    case $step in setup | check) phase=$step ;; *) phase=run ;; esac
    start_saving
    if ! run_phase "$phase" "$limit" && [ "$phase" = run ] && [ -f "$root/job/service" ]; then
        # A service on its way out may still be a process, so it is given a moment.
        sleep 0.2
        serving || cause=outage
        show_service_log
    fi
    stop_saving
fi
gpu=unknown
if [ -f "$folder.gpu" ]; then read -r gpu <"$folder.gpu"; fi
if [ -f "$root/halted" ] && [ "$code" != 0 ]; then cause=halt; fi
if [ $((ended - began)) -ge 10 ] || [ "$code" != 0 ] || [ -z "$group" ]; then
    hushed=
    : >"$root/hush"
elif [ -z "$hushed" ]; then
    echo "$ended" >"$root/hush"
fi
mark "$step" "$began $lead $ended $code ${cause:-timeout} ${gpu:-unknown}" "$hushed" || exit 1
if [ -f "$folder.urls" ] && [ "$cause" != halt ]; then sh "$root/bucket.sh" result "$step" </dev/null & fi
case $step in setup | check) [ "$code $cause" = "0 exit" ] ;; esac
