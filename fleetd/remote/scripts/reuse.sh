# shellcheck shell=sh
# What the runner notes so that another run can take the pod over, and what it does after such a handover.
#
# job/entries lists what is in the folders that hold shipped files. made.COMMAND names the entries that appeared there
# during that command. job/reads.COMMAND prints the paths that the command may read. job/inputs.COMMAND is a checksum
# of those and of its variables, from before an earlier command ran again.
# shellcheck disable=SC1090,SC1091,SC2034,SC2154

# The user's variables may replace any others, and may take awk off the PATH.
FLEETD_AWK=$(command -v awk)
# Prints NAME=VALUE for the variables that are not a shell's or a step's own. A line break becomes the character 036.
FLEETD_PRINT_VARIABLES='BEGIN { for (name in ENVIRON) {
    if (name !~ /^[A-Za-z_][A-Za-z0-9_]*$/ || name ~ /^(_|PWD|OLDPWD|SHLVL|AWKPATH|AWKLIBPATH|XDG_SESSION_ID)$/) continue
    if (name ~ /^(SSH_(CLIENT|CONNECTION|TTY)|FLEETD_(OUT|CACHE|PROGRESS|CHECKPOINT|TAG|SERVER|EXPORTS))$/) continue
    value = ENVIRON[name]; gsub(/\n/, "\036", value); print name "=" value } }'

# Differs once the machine or the container has restarted.
print_boot() {
    cat /proc/sys/kernel/random/boot_id || sysctl -n kern.boottime
    sed 's/.*) //' /proc/1/stat | cut -d ' ' -f 20
} 2>/dev/null

# print_entries [TEST...]: the tests are those of `find`.
print_entries() { if [ -f "$root/job/entries" ]; then (cd "$root/work" && . "$root/job/entries") 2>/dev/null; fi; }

# note_entries COMMAND: before it runs. If a restart cut it short, the note from its first start still holds.
note_entries() { [ -f "$root/made.$1.before" ] || print_entries >"$root/made.$1.before"; }

# note_what_it_made COMMAND
note_what_it_made() {
    print_new "$(cat "$root/made.$1.before")" "$(print_entries)" >>"$root/made.$1"
    rm -f "$root/made.$1.before"
}

# print_inputs download|prepare|service
print_inputs() {
    choose_sha256
    {
        (FLEETD_PHASE=$1 && load_variables inputs && exec "$FLEETD_AWK" "$FLEETD_PRINT_VARIABLES") | sort
        (FLEETD_PHASE=$1 && load_variables inputs && . "$FLEETD_LAUNCH_ROOT/job/reads.$FLEETD_PHASE") | print_contents
    } 2>/dev/null | $sha256
}

# Of the files that stdin names, and of those in the folders that it names. For a file over 1 MiB, the time will do.
# shellcheck disable=SC2086
print_contents() (
    cd "$root/work" || exit
    set --
    while IFS= read -r path; do
        if [ -f "$path" ] || [ -d "$path" ]; then set -- "$@" "$path"; fi
    done
    [ $# -gt 0 ] || exit
    {
        find -L "$@" -maxdepth 1 -type f ! -size +2048 -exec $sha256 {} +
        find -L "$@" -maxdepth 1 -type f -size +2048 -exec stat -L "$stat_option" "$stat_format" {} +
    } | sort
)

# note_inputs download|prepare|service. If the earlier command failed the last time, the note from then still holds.
note_inputs() { [ -f "$root/job/inputs.$1" ] || print_inputs "$1" >"$root/job/inputs.$1"; }

# inputs_have_changed download|prepare|service
inputs_have_changed() {
    [ -f "$root/job/inputs.$1" ] || return 1
    read -r noted <"$root/job/inputs.$1"
    rm -f "$root/job/inputs.$1"
    [ "$noted" != "$(print_inputs "$1")" ]
}

has_prepared_a_group() {
    set -- "$root"/job/exports.*
    [ -f "$1" ]
}

# remove_what_it_made COMMAND OPTIONS: the options are those of `rm`.
remove_what_it_made() {
    grep -s '^\./' "$root/made.$1" | tr '\n' '\000' | (cd "$root/work" && xargs -0 rm "$2") 2>/dev/null
}

# Ends a service that a handover kept. Its files go too, because `ready` may wait for one. A folder may be a cache.
discard_service() {
    stop_service
    remove_what_it_made service -f
    port_may_linger=yes
}

# The next attempt runs `prepare` and starts the service, whatever its group.
forget_groups() {
    discard_service
    rm -f "$root"/job/prepared.* "$root"/job/exports.* "$root"/job/inputs.*
    if [ -f "$root/shipped/editor" ]; then echo none >"$root/shipped/editor"; fi
}

has_downloaded_a_group() {
    set -- "$root"/job/downloaded.*
    [ -f "$1" ]
}

before_setup() {
    if has_downloaded_a_group; then note_inputs download; fi
    if has_prepared_a_group; then note_inputs prepare; fi
    if service_is_running; then note_inputs service; fi
    true >"$root/job/exports"
    accept_shipped_files
    note_entries setup
}

after_setup() {
    note_what_it_made setup
    accept_shipped_files setup
    phase_passed || return 0
    read_session
    find_processes "$tag" "$session" "$log" "$log_pipe"
    if [ -n "$pids" ]; then true >"$root/job/left_process"; fi
    if inputs_have_changed download; then forget_groups; forget_caches; fi
    if inputs_have_changed prepare; then forget_groups; fi
    if inputs_have_changed service; then discard_service; fi
}

# A service that is running now was kept by a handover.
before_prepare() {
    rm -f "$root/job/inputs.service"
    if service_is_running; then note_inputs service; fi
    rm -f "$root/job/exports.$group"
    note_entries prepare
}

# If `prepare` failed, it may have needed the GPU that the service holds.
after_prepare() {
    note_what_it_made prepare
    rm -f "$root/job/again.prepare"
    [ -f "$root/job/inputs.service" ] || return 0
    if inputs_have_changed service || ! phase_passed; then discard_service; fi
}

# clear_for_second_try setup|prepare: for a command such as `git clone`, which fails on what it made for the earlier run.
clear_for_second_try() {
    [ -f "$root/job/again.$1" ] && [ -s "$root/made.$1" ] && [ ! -f "$step_folder.cause" ] || return 1
    rm -f "$root/job/again.$1" "$step_folder.pid"
    tail -n 20 "$log" | grep -qiE 'already exists|File exists' || return 1
    add_to_log "removing what $1 made in the working folder the last time, and trying again"
    if [ "$1" = setup ]; then
        forget_groups
        forget_caches
        true >"$root/job/exports"
    else
        discard_service
        rm -f "$root/job/exports.$group"
    fi
    note_what_it_made "$1"
    remove_what_it_made "$1" -rf
    rm -f "$root/made.$1"
    note_entries "$1"
    # The first try may have patched some.
    restore_shipped_files
    rm -f "$step_folder.note" "$root/shipped/restored"
}

# The last runner's holds are still there, so no other pod has had these ports.
keep_ports() {
    read_pod_port
    if [ -n "$pod_port" ]; then announce_ports pod "$pod_port"; fi
    service_is_running && [ -f "$root/service.ports" ] || return 0
    . "$root/service.ports"
    set --
    for port in $ports $own_ports; do [ "$port" = "$pod_port" ] || set -- "$@" "$port"; done
    if [ $# -gt 0 ]; then announce_ports service "$@"; fi
    ports='' own_ports=''
}

skip_setup() {
    accept_shipped_files
    mkdir -p "$data/attempts/setup/out"
    echo "fleetd: this pod has run this setup already, so it is skipped" >"$data/attempts/setup/log.txt"
    read_clock
    publish_marker setup "$now 0 $now 0 exit unknown"
}
