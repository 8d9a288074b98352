# shellcheck shell=sh
# Starts a group's service, and sees to it that the server which its cells reach is that service and no other.
# runner.sh loads it for the runner.
#
# job/ports prints the ports that the grid's commands name for the service. Pods on one machine take turns for them.
# job/launcher.COMMAND says that this command uses a program such as docker, whose servers are not its children.
# shellcheck disable=SC2034,SC2046,SC2086,SC2154

DYING_SERVER_SECONDS=30 # for the last service's server to close its port, which a container does late
KILLED_SERVER_SECONDS=3 # for that of a pod that is being released
REPLACED_SERVER_SECONDS=10 # for a service to end an old server by itself, as with `docker rm -f`
RECHECK_TIMEOUT=1000

start_service() {
    rm -f "$root/service.stranger"
    open_service_log || fail_for_room || return
    FLEETD_TAG=$nonce/logger cat <"$root/pipe.service" >>"$root/service.log" &
    (launch service "$root/service.pid" service) </dev/null >"$root/pipe.service" 2>&1 &
    service_pid=$!
    overwrite "$root/service" "$service_pid $group"
}

# Copies the end of the service's log to the step's, and says if a port was the trouble.
explain_service_failure() {
    { echo "--- the end of the service's log" && tail -n 30 "$root/service.log"; } >>"$log" 2>/dev/null
    advice="Serve on \$FLEETD_PORT, which is this pod's own"
    if [ "$taken_port" = 0 ]; then
        add_to_log "the service found its port in use, so another server may answer there. $advice"
    elif [ "$taken_port" = "${pod_port:-none}" ]; then
        add_to_log "\$FLEETD_PORT ($taken_port) is in use by $stranger, which is not this service. End that program"
    elif [ "${taken_port#/}" != "$taken_port" ]; then
        add_to_log "the socket $taken_port is in use by $stranger, which is not this service. $advice"
    elif [ -n "$taken_port" ]; then
        add_to_log "port $taken_port is in use by $stranger, which is not this service. $advice"
    fi
}

# Fails the attempt, whose service's port is taken.
refuse_service() {
    read_clock
    ended=$now exit_code=1 cause=service
    return 1
}

failed_to_bind() {
    grep -qiE 'address (is )?(already )?in use|EADDRINUSE|port is already allocated|couldn.t bind' "$root/service.log"
}

print_named_ports() (
    FLEETD_PHASE=service
    load_variables service
    source_if_present "$FLEETD_LAUNCH_ROOT/job/ports"
)

# take_turn: waits until no other pod holds the service's ports. A dead pod gets as long as a service may take to start.
take_turn() {
    set --
    for port in $ports; do [ "$port" = "$pod_port" ] || set -- "$@" "$port"; done
    [ $# -gt 0 ] || return 0
    # Polls are counted, not seconds, so that a machine that stalls just as the other pod ends fails no cell.
    dead_polls=0 noted_port=
    until hold_ports service "$@"; do
        if [ "$held_port" != "$noted_port" ]; then
            noted_port=$held_port port_may_linger=yes
            echo "waits $held_port" >"$step_folder.note"
            notify_watchers
        fi
        if is_held_by_live_pod "$held_port"; then dead_polls=0; else dead_polls=$((dead_polls + 1)); fi
        if [ $((dead_polls * 100)) -gt "$setup_timeout" ]; then
            taken_port=$held_port stranger="a dead pod's service"
            break
        fi
        sleep 1
    done
    rm -f "$step_folder.note"
    [ -z "$taken_port" ]
}

# wait_for_free_ports SECONDS [CONDITION]: fails if a stranger is still there then, or once CONDITION fails.
wait_for_free_ports() {
    [ -n "$ports" ] || return 0
    read_clock
    give_up_at=$((now + $1 * 100))
    # A survey starts many processes, and the ports are nearly always free.
    while [ -n "$(print_listeners $ports)" ] && survey_listeners && find_stranger $ports; do
        read_clock
        [ "$now" -lt "$give_up_at" ] && "${2-true}" || return 1
        taken_port=
        sleep 0.5
    done
}

is_starting() { service_is_running && ! failed_to_bind; }

# Tries `ready` again, and keeps in $called only the ports that were called meanwhile.
keep_ports_called_by_ready() {
    [ -n "$called" ] || return 0
    connections=$(print_connections)
    run_phase recheck "$RECHECK_TIMEOUT"
    rm -f "$step_folder.pid" "$step_folder.cause" "$step_folder.ended"
    called=$(print_new "$(print_new "$(print_ports_called "$connections")" "$called")" "$called")
}

drop_ports_called_in_a_pause() {
    [ -n "$called" ] || return 0
    connections=$(print_connections)
    sleep 1
    called=$(print_new "$(print_ports_called "$connections")" "$called")
}

# The ports that `ready` calls, for a service that has no listener. Others call ports too, so a port counts only if it
# is called in each of three more tries, and not in a pause. The pause comes between tries, so that another program's
# burst of calls that spans the tries also shows in the pause.
find_ports_that_ready_calls() {
    called=$(print_ports_called "$connections")
    keep_ports_called_by_ready
    drop_ports_called_in_a_pause
    keep_ports_called_by_ready
    keep_ports_called_by_ready
}

# For a service that is ready, though no command names its port and it has no listener. Something else may have
# answered: then the service is still loading, or it has failed to bind.
check_unnamed_port() {
    find_ports_that_ready_calls
    if find_stranger $called; then return 1; fi
    sleep 1
    read_clock
    give_up_at=$((now + setup_timeout))
    while survey_listeners && [ -z "$own_ports" ] && twin_ports=$(print_twin_ports) && [ -n "$twin_ports" ]; do
        read_clock
        if [ "$now" -ge "$give_up_at" ] || ! is_starting; then find_stranger $twin_ports && return 1; fi
        sleep 1
    done
}

# Fails if a stranger listens on a port of the service, or if the service could not bind and so has no listener.
has_only_own_listeners() {
    survey_listeners
    if find_stranger $ports $own_ports; then return 1; fi
    if [ -n "$own_ports" ] || [ -n "$(print_guarded_listeners)" ] || ! failed_to_bind; then return 0; fi
    taken_port=0
    return 1
}

print_guarded_listeners() { if [ -n "$ports$own_ports" ]; then print_listeners $ports $own_ports; fi; }

# For `check_service_ports`, in this step and in others, which may read it at any moment.
remember_listeners() {
    printf "ports='%s' own_ports='%s' earlier_ids='%s' guarded='%s'\n" \
        "$ports" "$own_ports" "$earlier_ids" "$(print_guarded_listeners)" >"$root/service.ports.$step" &&
        mv -f "$root/service.ports.$step" "$root/service.ports"
}

try_service() {
    stop_service
    taken_port=
    # The files are made first, so that a full disk can't leave a service that nothing stops.
    { [ -p "$root/pipe.service" ] || mkfifo "$root/pipe.service"; } && echo >"$root/service" || fail_for_room || return
    take_turn || refuse_service || return
    earlier_ids=$(print_listener_ids)
    if [ "$port_may_linger" = yes ]; then pause=$DYING_SERVER_SECONDS; else pause=$KILLED_SERVER_SECONDS; fi
    wait_for_free_ports "$pause"
    taken_port=
    start_service || return
    # `ready` is not tried while it could reach a stranger.
    wait_for_free_ports "$REPLACED_SERVER_SECONDS" is_starting || refuse_service || return
    if [ -z "$ports" ]; then connections=$(print_connections); fi
    if ! run_preparation ready service; then
        if has_only_own_listeners || [ "$taken_port" = 0 ]; then find_stranger $(print_twin_ports); fi
        return 1
    fi
    if [ -z "$ports" ] && survey_listeners && [ -z "$own_ports" ]; then
        check_unnamed_port || refuse_service || return
    fi
    has_only_own_listeners || refuse_service || return
    # The pod has held its $FLEETD_PORT from the start.
    if [ -n "$own_ports" ] && [ "$own_ports" != "$pod_port " ]; then announce_ports service $own_ports; fi
    remember_listeners || fail_for_room
}

# Starts the service and waits until it is ready, or fails the attempt.
serve_group() {
    mark_preparing || return
    ports=$(print_named_ports 2>/dev/null | tr -s / | grep -E '^([0-9]+|/[A-Za-z0-9_./+@:=,-]+)$' |
        sort -u | tr '\n' ' ')
    if try_service; then return 0; fi
    # The failure may have shown a port that no command names. If a pod has it, this one can wait for its turn.
    if [ -n "$taken_port" ] && ! contains "$ports" "$taken_port" && is_held_by_another "$taken_port"; then
        ports="$ports $taken_port"
        rm -f "$step_folder.pid" "$step_folder.cause" "$step_folder.ended"
        if try_service; then return 0; fi
    fi
    stop_service
    explain_service_failure
    return 1
}

# After a cell: fails if a stranger has turned up since the service was ready. It starts processes, so while cells are
# very short it looks once a second.
# shellcheck disable=SC1091
check_service_ports() {
    if service_is_running && [ $((began / 100)) = $((ended / 100)) ] && was_short; then return 0; fi
    . "$root/service.ports"
    if service_is_running && [ -n "$guarded" ] && [ "$guarded" = "$(print_guarded_listeners)" ]; then return 0; fi
    if [ -z "$ports$own_ports" ] && ! failed_to_bind; then return 0; fi
    # A server that has died leaves its port to anyone.
    ports="$ports $own_ports"
    has_only_own_listeners || return 1
    remember_listeners
    return 0
}
