# shellcheck shell=sh
# Runs one step to its end, and writes its marker. runner.sh loads it for the runner.
#
# A phase is one of the user's commands. An attempt has up to three: `prepare`, `ready` and `run`. Each step runs in a
# subshell, so its variables are its own. Starting processes is most of what a short cell costs, so few are started.
# shellcheck disable=SC2154

SHORT_CELL_STATUS=9
FULL_DISK_STATUS=10
STEPS_PER_MKDIR=25

# select_step STEP: sets the variables that name the step's files.
select_step() {
    step=$1 step_folder=$data/attempts/$1 log=$data/attempts/$1/log.txt tag=step/$1
    log_pipe=$root/pipe${slot:+.$slot} phase_file=$root/phase${slot:+.$slot}
    # What `setup` leaves running keeps its pipe open, so the attempts use another.
    is_attempt || log_pipe=$root/pipe.$step
    # For the same reason, its logger outlasts a runner that a handover replaces.
    if [ "$step" = setup ]; then logger_tag="logger"; else logger_tag="runner"; fi
}

is_attempt() { [ "$step" != setup ] && [ "$step" != check ]; }

# add_to_log TEXT: on a line of its own.
add_to_log() {
    if [ -s "$log" ] && [ -n "$(tail -c 1 "$log")" ]; then echo >>"$log"; fi
    printf 'fleetd: %s\n' "$1" >>"$log"
}

# Fails the step, because one of the runner's own files could not be written.
fail_for_room() {
    read_clock
    ended=$now exit_code=1 cause=exit write_failed=yes
    return 1
}

# Sets $session, once the command has started.
read_session() {
    session=
    if [ -f "$step_folder.pid" ]; then read -r session <"$step_folder.pid"; fi
}

# Succeeds only if the command certainly left no process behind. After a very short command it is enough to look at
# the few pids that were given out since it began, which is much quicker than `find_processes`.
left_no_process() {
    [ -n "$session" ] && [ $((ended - began)) -lt 20 ] && [ -r /proc/loadavg ] || return 1
    read -r _ _ _ _ newest_pid </proc/loadavg
    [ "$newest_pid" -ge "$session" ] && [ $((newest_pid - session)) -lt 100 ] || return 1
    pid=$session
    while [ $((pid += 1)) -le "$newest_pid" ]; do
        if { read -r _ _ _ parent _ <"/proc/$pid/stat"; } 2>/dev/null && [ "$parent" != "$monitor_pid" ]; then
            return 1
        fi
    done
    # One of those processes may have forked and exited meanwhile.
    read -r _ _ _ _ pid </proc/loadavg && [ "$pid" = "$newest_pid" ]
}

# If the monitor is ending the command, waits up to 30 seconds for it to finish, and sets $cause.
wait_for_monitor() {
    polls=0
    while [ -f "$step_folder.cause" ] && [ ! -f "$step_folder.ended" ] && [ $((polls += 1)) -lt 600 ]; do
        sleep 0.05
    done
    if [ -f "$step_folder.cause" ]; then read -r cause <"$step_folder.cause"; fi
}

# Ends whatever the command left running, and waits until the log is complete.
clean_up_phase() {
    read_session
    left_no_process || kill_processes "$tag" "$session" "$log" "$log_pipe"
    if [ "$cause" != exit ]; then kill "$logger_pid" 2>/dev/null; fi
    wait "$logger_pid"
    case $? in 1 | 2) write_failed=log ;; esac
}

phase_passed() { [ "$exit_code" = 0 ] && [ "$cause" = exit ]; }

# run_phase PHASE TIMEOUT: sets $exit_code, $cause and $ended.
run_phase() {
    phase=$1 phase_timeout=$2
    read_clock
    overwrite "$phase_file" "$step $phase $phase_timeout $now $defer_reports" || fail_for_room || return
    # Through a pipe, because a command that writes to /dev/stderr would empty a file.
    FLEETD_TAG=$nonce/$logger_tag cat <"$log_pipe" >>"$log" &
    logger_pid=$!
    # File 9 is open only so that `find_processes` can recognise the command's children.
    (launch "$phase" "$step_folder.pid" "$tag") </dev/null >"$log_pipe" 2>&1 9>>"$log"
    exit_code=$? cause=exit
    read_clock
    ended=$now
    # A pod that shuts down sends TERM to every process. Wait for the runner's own, so that the cell is not blamed.
    if [ "$exit_code" = 143 ] && [ ! -f "$step_folder.cause" ]; then sleep 1; fi
    overwrite "$phase_file" "$step over $logger_pid"
    wait_for_monitor
    # What a successful `setup` leaves running, such as a server, is meant for the cells.
    if [ "$phase" != setup ] || ! phase_passed; then clean_up_phase; fi
    overwrite "$phase_file" ""
    phase_passed
}

# run_preparation PHASE CAUSE: runs a phase that comes before the cell. If it fails, so does the attempt, with CAUSE.
run_preparation() {
    mark_preparing || return
    if run_phase "$1" "$setup_timeout" && rm -f "$step_folder.pid"; then return 0; fi
    # The code that `timeout` uses.
    if [ "$cause" != exit ]; then exit_code=124; fi
    cause=$2
    return 1
}

run_prepare() {
    note_listeners prepare
    before_prepare
    run_preparation prepare prepare || { clear_for_second_try prepare && run_preparation prepare prepare; }
    after_prepare
    if phase_passed; then
        true >"$root/job/prepared.$group"
        adopt_new_listeners prepare
        return 0
    fi
    # A full disk may have cut it short.
    rm -f "$root/job/exports.$group"
    return 1
}

# Runs `prepare` and starts the service for the attempt's group of cells, unless that is done already.
prepare_group() {
    is_attempt || return 0
    if [ "$joins" = yes ]; then
        take_inputs && accept_inputs
        return
    fi
    # The previous group's service stops first, so that `prepare` finds the GPU free.
    if [ -f "$root/service" ] && { ! service_is_running || [ "$service_group" != "$group" ]; }; then
        stop_service
        port_may_linger=yes
    fi
    take_updates && take_inputs || return
    undo_group_edits
    enter_cache || return
    is_prepared=yes
    if [ -f "$root/job/prepare" ] && [ ! -f "$root/job/prepared.$group" ]; then
        run_prepare || is_prepared=no
        accept_shipped_files prepare
    fi
    if [ "$is_prepared" = yes ] && [ -f "$root/job/service" ] && ! service_is_running; then
        note_entries service
        serve_group || is_prepared=no
        note_what_it_made service
        accept_shipped_files service
    fi
    mark_unrepeated_edits
    accept_inputs
    [ "$is_prepared" = yes ]
}

start_checkpoint_uploads() {
    has_checkpoint_addresses "$step" || return 0
    FLEETD_TAG=$nonce/runner/saver/$step sh "$root/bucket.sh" keep_saving "$step" </dev/null &
    uploader_pid=$!
}

stop_checkpoint_uploads() {
    [ -n "$uploader_pid" ] || return 0
    kill "$uploader_pid" 2>/dev/null
    has_checkpoint "$step" || return 0
    kill_processes "runner/saver/$step"
    rm -rf "$data/checkpoints/$step/parts"
}

# If the cell failed by itself, and so was not killed while saving, its next attempt gets its latest checkpoint.
upload_last_checkpoint() {
    [ -n "$uploader_pid" ] && has_checkpoint "$step" || return 0
    if [ "$cause" = exit ] && [ "$exit_code" != 0 ] && [ "$exit_code" -le 128 ] && [ ! -f "$root/halted" ]; then
        sh "$root/bucket.sh" save "$step" </dev/null
    fi
}

# While cells are very short, the monitor reports them once a second, which costs the pod and the daemon far less.
report_marker() { if [ "$defer_reports" = no ]; then notify_watchers; fi; }

mark_preparing() {
    if [ "$has_prepared" = no ]; then publish_marker "$step" "$began -" || fail_for_room || return; fi
    has_prepared=yes
}

mark_running() {
    read_clock
    if [ "$has_prepared" = yes ]; then
        # At least 1, because 0 means that nothing was prepared.
        prepare_time=$((now - began + 1))
        replace_marker "$step" "$now $prepare_time" || fail_for_room || return
    else
        printf %s "$now 0" >"$data/markers/$step" || fail_for_room || return
    fi
    began=$now has_begun=yes
    if [ -n "$slot" ]; then tell_runner "started $slot"; fi
    report_marker
}

# publish_outcome OUTCOME: writes the whole marker, with the reserve if need be. Another pod's cell may take the room.
publish_outcome() {
    for pause in 0 1 2 4 8; do
        if replace_marker "$step" "$began $prepare_time $1$newline"; then return; fi
        release_reserve
        reserve_is_free=yes
        sleep "$pause"
    done
    exit 1
}

mark_ended() {
    gpu=unknown
    if [ -f "$step_folder.gpu" ]; then read -r gpu <"$step_folder.gpu"; fi
    if [ -f "$root/halted" ] && [ "$exit_code" != 0 ]; then cause=halt; fi
    outcome="$ended $exit_code ${cause:-timeout} ${gpu:-unknown}${disk_full:+ disk=$disk_full}"
    # A marker has no room for a socket's path.
    case $taken_port in /*) taken_port=0 ;; esac
    outcome="$outcome${taken_port:+ port=$taken_port}${files_state:+ files=$files_state}"
    outcome="$outcome${out_of_memory:+ memory=out}"
    reserve_is_free=${disk_full:+yes}
    if [ "$has_begun" = no ] || ! echo " $outcome" >>"$data/markers/$step"; then publish_outcome "$outcome"; fi
    if [ -n "$reserve_is_free" ]; then take_reserve; fi
    if ! was_short; then defer_reports=no; fi
    report_marker
}

was_short() { [ $((ended - began)) -lt 10 ] && [ "$exit_code" = 0 ] && [ -z "$disk_full" ]; }

run_cell() {
    start_checkpoint_uploads
    if [ -f "$root/shipped/restored" ]; then files_state=restored; fi
    if [ -f "$root/shipped/changed" ]; then files_state=changed; fi
    run_phase run "$timeout"
    if [ -f "$root/job/service" ]; then check_service_after_cell; fi
    stop_checkpoint_uploads
    check_inputs_after_cell
}

check_service_after_cell() {
    if ! phase_passed; then
        # A service that is crashing may take a moment to exit.
        sleep 0.2
        service_is_running || cause=outage
    fi
    if [ -f "$root/service.stranger" ] || ! check_service_ports; then
        # The cell may have had another server's answers. So may its checkpoint, and so may its neighbours.
        true >"$root/service.stranger"
        cause=outage
        rm -rf "$data/checkpoints/$step/out"
        stop_service
    fi
    phase_passed || explain_service_failure
}

run_setup() {
    note_listeners setup
    before_setup
    run_phase setup "$setup_timeout" || { clear_for_second_try setup && run_phase setup "$setup_timeout"; }
    if phase_passed; then adopt_new_listeners setup; fi
    after_setup
}

run_check() {
    run_phase check "$setup_timeout"
    accept_shipped_files check
}

has_step_folders() { [ -d "$step_folder/out" ] && [ -d "$data/checkpoints/$step/out" ]; }

# Creates the folders of this step and of the next few attempts, which saves each of those a process. Creating them for
# every waiting attempt would slow down a cancel, which has to delete them.
create_step_folders() (
    cd "$data" || exit
    set -- "attempts/$step/out" "checkpoints/$step/out"
    for staged in spool/*; do
        [ $(($# / 2)) -lt "$STEPS_PER_MKDIR" ] || break
        next_step=${staged#spool/}
        if [ ! -f "$staged" ] || is_claimed "$next_step"; then continue; fi
        set -- "$@" "attempts/$next_step/out" "checkpoints/$next_step/out"
    done
    exec mkdir -p "$@"
)

create_step_files() {
    has_step_folders || create_step_folders
    has_step_folders || fail_for_room || return
    [ -p "$log_pipe" ] || mkfifo "$log_pipe" || fail_for_room
}

# run_step STEP DEFER_REPORTS HAS_ROOM JOINS. JOINS is "yes" if its group is prepared, and has cells running.
# Its status is 1 when the runner can't go on, as after a failed `setup`, $SHORT_CELL_STATUS after a cell that passed
# within 0.1 s, and $FULL_DISK_STATUS if a disk is still full.
# shellcheck disable=SC2034
run_step() (
    exec 3<&-
    select_step "$1"
    defer_reports=$2 joins=$4 has_prepared=no has_begun=no prepare_time=0 write_failed=no
    spool_file='' group='' uploader_pid='' taken_port='' port_may_linger=no files_state='' must_restart=no
    if is_attempt; then
        spool_file=$data/spool/$step
        read -r _ group timeout <"$spool_file"
    fi
    count_memory_kills
    earlier_kills=$memory_kills
    read_clock
    began=$now
    if [ "$3" = no ]; then
        fail_for_room
    elif create_step_files && prepare_group && mark_running; then
        if is_attempt; then run_cell; else "run_$step"; fi
    fi
    check_disks
    excuse_for_download_ahead
    if [ -n "$slot" ] && [ "$disk_full" = work ]; then tell_runner "full $step"; fi
    check_memory "$earlier_kills"
    if is_attempt && [ "$has_begun" = yes ]; then
        if [ -n "$slot" ]; then inspect_working_folder; else restore_working_folder; fi
    fi
    upload_last_checkpoint
    mark_ended

    if ! is_attempt; then
        phase_passed && [ -z "$disk_full" ]
        exit
    fi
    if [ -f "$step_folder.urls" ] && [ "$cause" != halt ]; then sh "$root/bucket.sh" result "$step" </dev/null & fi
    if [ "$must_restart" = yes ]; then exit 1; fi
    if [ "$disk_full" = work ]; then exit "$FULL_DISK_STATUS"; fi
    if was_short; then exit "$SHORT_CELL_STATUS"; fi
)
