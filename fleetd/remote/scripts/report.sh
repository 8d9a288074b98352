# shellcheck shell=sh
# What the pod tells the daemon. `parse_report` in wire.py reads it. It needs spool.sh, processes.sh and files.sh.
# shellcheck disable=SC2154

# print_report [heartbeat]: the clock, whether the runner is alive, and every marker. A heartbeat adds progress.
print_report() {
    read_clock
    if runner_is_running; then echo "report $now 1"; else echo "report $now 0"; fi
    print_markers
    print_notes
    print_caches
    if [ "${1-}" = heartbeat ]; then print_heartbeat; fi
    echo end
}

# Prints "markers/STEP:MARKER" for each marker. A pod may have hundreds, and `read` takes one byte at a time, so grep
# goes first. If grep fails, as it may when memory is short, the shell reads them: a missing marker means a lost
# attempt.
print_markers() {
    if marker_lines=$(cd "$data" && unset GREP_OPTIONS && exec grep -rs . markers); then
        printf '%s\n' "$marker_lines"
        return
    fi
    for marker in "$data"/markers/*; do
        read_marker "$marker" || continue
        echo "markers/${marker##*/}:$began${prepare_time:+ $prepare_time}${outcome:+ $outcome}"
    done
}

print_notes() {
    for notes in "$data"/attempts/*.note; do
        step=${notes##*/}
        [ -s "$data/markers/${step%.note}" ] || continue
        while read -r note; do printf 'note %s\n' "$note"; done 2>/dev/null <"$notes"
    done
}

print_heartbeat() {
    echo beat
    for marker in "$data"/markers/[0-9]*; do
        if read_marker "$marker" && [ -n "$prepare_time" ] && [ -z "$outcome" ]; then print_progress "${marker##*/}"; fi
    done
}

# print_progress STEP: a running attempt's GPU use, whether it has a checkpoint, and the ends of its progress and log.
print_progress() {
    step=$1 step_folder=$data/attempts/$1
    if [ -f "$step_folder.use" ] && read -r gpu_use <"$step_folder.use"; then echo "gpu $gpu_use"; fi
    if has_checkpoint "$step"; then
        if checkpoint_goes_to_bucket "$step"; then echo pushing; else echo saving; fi
    fi
    printf 'progress %s ' "$step"
    tail_on_one_line 100 "$step_folder.progress"
    printf '\nlog '
    tail_on_one_line 2000 "$step_folder/log.txt"
    echo
}

# tail_on_one_line BYTES FILE
tail_on_one_line() { if [ -s "$2" ]; then tail -c "$1" "$2" 2>/dev/null | tr '\r\n' '\t\f'; fi; }

# Asks for a heartbeat every 3 seconds, until this watcher ends or a newer one replaces it.
request_heartbeats() {
    while sleep 3 && kill -0 $$ && [ -p "$root/news.$$" ]; do echo heartbeat; done
    echo quit
}

# Waits for a request, and sets $request. One report answers all that are waiting, so a burst of changes costs little.
read_requests() {
    read -r request <&3
    # In the background, because the pipe may be full.
    echo last >&3 &
    while read -r next_request <&3 && [ "$next_request" != last ]; do request=${next_request:-$request}; done
    wait $!
}

# Prints a report whenever a marker changes, and a heartbeat in between.
stream_reports() {
    # Earlier watchers are dropped: a watcher whose link is dead stops reading, and must not block the runner.
    rm -f "$root"/news.*
    if ! mkfifo "$root/news.$$" 2>/dev/null; then
        # The disk has no room for the pipe.
        while print_report heartbeat; do sleep 1; done
        return
    fi
    exec 3<>"$root/news.$$"
    request_heartbeats >&3 2>/dev/null &
    request=
    while [ "$request" != quit ] && print_report "$request"; do read_requests; done
}
