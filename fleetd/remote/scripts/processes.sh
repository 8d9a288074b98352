# shellcheck shell=sh
# Finds and ends the processes of a step, of the service or of the runner. It needs spool.sh.
#
# Every process of a pod carries FLEETD_TAG=NONCE/..., so no process is ever killed by name. The tag alone is not
# enough, because a child can clear its environment, so a step's session and open files identify it too.
# shellcheck disable=SC2154

# macOS has no /proc.
has_proc() { [ -r /proc/self/stat ]; }

# is_alive PID: a zombie is not.
is_alive() {
    [ -n "$1" ] || return 1
    if ! has_proc; then
        kill -0 "$1" 2>/dev/null
        return
    fi
    # A zombie has no program. This is quicker than `read`, but can't see into another user's process.
    if [ -e "/proc/$1/exe" ]; then return 0; fi
    { read -r process_stat <"/proc/$1/stat"; } 2>/dev/null || return 1
    case $process_stat in *") Z "*) return 1 ;; esac
}

# print_matches TAG SESSION LOG PIPE: prints a path under /proc/PID/ for each process that matches any of them.
# shellcheck disable=SC3013
print_matches() {
    match_tag=$1 match_session=${2-} match_log=${3-} match_pipe=${4-}
    # Not -F, with which busybox stops at the first NUL.
    grep -ls "FLEETD_TAG=${nonce:?}/$match_tag" /proc/[0-9]*/environ
    if [ -n "$match_session" ]; then grep -lsE "\) [^Z] [0-9]+ [0-9]+ $match_session " /proc/[0-9]*/stat; fi
    [ -n "$match_log" ] || return 0
    for process in /proc/[0-9]*; do
        if [ "$process/fd/9" -ef "$match_log" ] || [ "$process/fd/2" -ef "$match_pipe" ] ||
            [ "$process/fd/1" -ef "$match_pipe" ]; then
            echo "$process/"
        fi
    done
}

# find_processes TAG [SESSION [LOG PIPE]]: sets $pids to the matching processes and their descendants, except this one.
find_processes() {
    pids=
    if ! has_proc; then
        if [ -n "${2-}" ] && kill -0 "-$2" 2>/dev/null; then pids=-$2; fi
        return 0
    fi
    matches=$(print_matches "$@")
    while [ -n "$matches" ]; do
        parents=
        for match in $matches; do
            pid=${match#/proc/}
            pid=${pid%%/*}
            case " $pids $$ " in *" $pid "*) continue ;; esac
            pids="$pids $pid" parents="$parents|$pid"
        done
        [ -n "$parents" ] || break
        matches=$(grep -lsE "\) [^Z] (${parents#|}) " /proc/[0-9]*/stat)
    done
}

# kill_processes TAG [SESSION [LOG PIPE]]: sends TERM, allows two seconds to clean up, and then sends KILL and sets
# $had_to_kill.
# shellcheck disable=SC2034,SC2086
kill_processes() {
    find_processes "$@"
    [ -n "$pids" ] || return 0
    # Remembered, because a child that was found through its parent can't be found once the parent has died.
    signalled=$pids
    kill -TERM $pids 2>/dev/null
    # A stopped process does not act on TERM.
    kill -CONT $pids 2>/dev/null
    for round in 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15; do
        if [ "$round" = 1 ]; then sleep 0.02; else sleep 0.2; fi
        find_processes "$@"
        for pid in $signalled; do
            if grep -qsE '\) [^Z] ' "/proc/$pid/stat"; then pids="$pids $pid"; fi
        done
        [ -n "$pids" ] || return 0
        if [ "$round" -gt 10 ]; then
            had_to_kill=yes
            kill -KILL $pids 2>/dev/null
        fi
    done
}

# Sets $service_pid and $service_group.
# shellcheck disable=SC2034
service_is_running() {
    [ -f "$root/service" ] && read -r service_pid service_group <"$root/service" && is_alive "$service_pid"
}

# release_ports pod|service. A service has up to two processes that hold ports, and each reads one line.
release_ports() { wake_readers "$root/hold.$1" "$root/hold.$1"; }

stop_service() {
    [ -f "$root/service" ] || return 0
    # After a reboot the saved pid may belong to any process, so on Linux the tag and the pipe identify the service.
    if has_proc || ! service_is_running; then service_pid=; fi
    kill_processes service "$service_pid" "$root/pipe.service" "$root/pipe.service"
    rm -f "$root/service"
    release_ports service
}

# lock_is_held FILE: sets $runner_pid. A runner keeps `wake` open, which tells it from a process that reused its pid.
lock_is_held() {
    [ -f "$1" ] && read -r runner_pid <"$1" || return 1
    # shellcheck disable=SC3013
    if has_proc; then [ "/proc/$runner_pid/fd/3" -ef "$root/wake" ]; else kill -0 "$runner_pid" 2>/dev/null; fi
}

# Sets $runner_pid.
runner_is_running() {
    for lock in "$root"/lock.*; do
        if lock_is_held "$lock"; then return 0; fi
    done
    return 1
}

# Prints the attempts whose cell has begun and not ended.
print_running_cells() {
    for marker in "$data"/markers/[0-9]*; do
        if read_marker "$marker" && [ -n "${prepare_time#-}" ] && [ -z "$outcome" ]; then echo "${marker##*/}"; fi
    done
}

# find_log_pipe STEP: sets $log_pipe to that of the slot that runs the step, or else to the runner's.
find_log_pipe() {
    log_pipe=$root/pipe
    for phase_file in "$root"/phase.*; do
        if [ -f "$phase_file" ] && read -r phase_step _ <"$phase_file" && [ "$phase_step" = "$1" ]; then
            log_pipe=$root/pipe.${phase_file##*.}
        fi
    done
}

# end_step STEP CAUSE [WORD]: completes the marker of a step that was killed, unless the step has done so itself.
end_step() {
    if read_marker "$data/markers/$1" && [ -z "$outcome" ]; then
        publish_marker "$1" "$began 0 $began 0 $2 unknown${3:+ $3}"
    fi
}

# end_unfinished_steps CAUSE: kills whatever a dead runner left running, and completes its markers.
end_unfinished_steps() {
    for marker in "$data"/markers/*; do
        read_marker "$marker" || continue
        if [ "$began" = back ] || [ -n "$outcome" ]; then continue; fi
        step=${marker##*/} session=
        has_proc || read -r session <"$data/attempts/$step.pid"
        find_log_pipe "$step"
        kill_processes step "$session" "$data/attempts/$step/log.txt" "$log_pipe"
        end_step "$step" "$1"
    done
    stop_service
    kill_processes step
}
