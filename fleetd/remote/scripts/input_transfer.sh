# shellcheck shell=sh
# Brings inputs to the pod, from the daemon or from the bucket, and checks them. It needs inputs.sh and disk.sh.
# shellcheck disable=SC2034,SC2154

# Of the sorted checksums of the input's files. `checksum_of` in input_archive.py computes the same.
# shellcheck disable=SC2086
print_tree_checksum() (
    cd "$input/tree" || exit
    choose_sha256
    print_checksums . | sed -n 's/^\\\{0,1\}\([0-9a-f]\{64\}\) .*/\1/p' | LC_ALL=C sort | $sha256 | cut -d ' ' -f 1
)

# Makes the input usable if it has arrived whole, and otherwise deletes what has arrived.
verify_input() {
    found_checksum=$(print_tree_checksum)
    # A check outlives its link. If another has passed meanwhile, a cell may have moved the files, and be using them.
    if is_usable_input; then return 0; fi
    if [ "$found_checksum" != "$input_checksum" ]; then
        empty_input
        return 1
    fi
    list_input_files "$input/tree" >"$input/listing.new" && mv -f "$input/listing.new" "$input/listing"
}

# From the daemon: `runner.sh input COMMAND`, which remote/input_link.py calls.

# list: the disk's size and free room, and the state of each input.
input_list() {
    echo "disk $(print_free -k "$root/work")"
    for about in "$root"/inputs/*/about; do
        digest=${about%/about} digest=${digest##*/} state=partial
        select_input "$digest" || continue
        if [ -f "$input/changed" ]; then state=changed; fi
        if [ -f "$input/unfetched" ]; then state=unfetched; fi
        if is_usable_input || is_in_bucket; then state=ready; fi
        echo "input $digest $state"
    done
}

# describe_input DIGEST: stdin is the lines of `about`.
describe_input() {
    IFS= read -r first_line && IFS= read -r second_line && mkdir -p "$root/inputs/$1" || return 1
    printf '%s\n' "$first_line" "$second_line" >"$root/inputs/$1/about.new" &&
        mv -f "$root/inputs/$1/about.new" "$root/inputs/$1/about" && select_input "$1"
}

# begin DIGEST: lists the files that an earlier upload left, so that this one can go on from there.
input_begin() {
    # What an earlier link began may still be writing.
    kill_processes upload
    describe_input "$1" || return
    if [ -f "$input/changed" ]; then empty_input; fi
    if is_usable_input; then echo whole; else mkdir -p "$input/tree" && { list_input_files "$input/tree" || true; }; fi
}

# unpack DIGEST: stdin is an archive of some of its files.
input_unpack() { select_input "$1" && FLEETD_TAG=$nonce/upload exec tar -xof - -C "$input/tree"; }

# append DIGEST: stdin is a line with a file's name and mode, and then the rest of that file.
input_append() {
    select_input "$1" && IFS= read -r line && chmod "${line%% *}" "$input/tree/${line#* }" || return
    FLEETD_TAG=$nonce/upload exec cat >>"$input/tree/${line#* }"
}

# verify DIGEST
input_verify() {
    select_input "$1" || return
    # So that the daemon does not take the checksums of a large input for a dead link.
    while sleep 10 >/dev/null && kill -0 $$; do echo waiting; done 2>/dev/null </dev/null &
    heartbeat_pid=$!
    if verify_input; then echo whole; fi
    kill "$heartbeat_pid"
}

# offer DIGEST: stdin is the lines of `about`, and then the addresses of its parts in the bucket.
input_offer() { describe_input "$1" && (umask 077 && cat >"$input/urls.new") && mv -f "$input/urls.new" "$input/urls"; }

# drop DIGEST...: deletes those that no step needs.
input_drop() {
    find_needed_inputs
    for digest; do
        if is_needed_input "$digest" || ! select_input "$digest"; then continue; fi
        # A service that has the files open would keep their room, and its cells have all ended.
        if service_is_running && grep -qsx "$service_group" "$input/groups" && ! has_unfinished_step; then
            stop_service
        fi
        empty_input
        rm -rf "$input"
    done
}

has_unfinished_step() {
    for staged in "$data"/spool/*; do
        [ -f "$staged" ] || continue
        read_marker "$data/markers/${staged##*/}" && { [ "$began" = back ] || [ -n "$outcome" ]; } || return 0
    done
    return 1
}

# From the bucket, by the pod itself, so that it works while the daemon is away.

# Whether the input fits. One that no step waits for yet must leave a tenth of the disk, or 5 GiB, to the running cells.
# planner/inputs.py has the same rule.
input_fits() {
    # shellcheck disable=SC2046
    set -- $(print_free -k "$input")
    [ $# = 2 ] || return 0
    spare_kib=$(($1 / 10 < 5242880 ? $1 / 10 : 5242880))
    if [ -f "$input/wanted" ]; then spare_kib=0; fi
    [ $(($2 - spare_kib)) -ge $((input_size / 1024)) ]
}

# empty_other_inputs FILE: those that have this file, and that no step needs. Their addresses stay.
empty_other_inputs() (
    for file in "$root"/inputs/*/"$1"; do
        digest=${file%/*} digest=${digest##*/}
        if ! is_needed_input "$digest" && select_input "$digest" && is_in_bucket; then empty_input; fi
    done
)

# Fails if it has to wait for room.
fetch_input() {
    empty_input
    empty_other_inputs groups
    input_fits || empty_other_inputs listing
    if ! input_fits && [ ! -f "$input/wanted" ]; then return 1; fi
    if input_fits && mkdir "$input/tree"; then sh "$root/bucket.sh" input "${input##*/}" | tar -xof - -C "$input/tree"; fi
    verify_input || true >"$input/unfetched"
    rm -f "$input/wanted"
}

is_next_large_input() { is_usable_input && [ ! -f "$input/placed" ] && [ "$input_size" -ge 1048576 ]; }

# Fetches the first input that a step needs and the pod lacks, but only one large input ahead of time.
# One that was changed may be in use until a step asks for it.
fetch_next_input() {
    find_needed_inputs
    for only_wanted in yes no; do
        for digest in $needed_inputs; do
            select_input "$digest" || continue
            if [ "$only_wanted" = no ] && is_next_large_input; then return 1; fi
            if is_usable_input || ! is_in_bucket; then continue; fi
            if [ -f "$input/wanted" ] || { [ "$only_wanted" = no ] && [ ! -f "$input/changed" ]; }; then
                fetch_input
                return
            fi
        done
    done
    return 1
}

# The fetcher ends with the runner.
ensure_input_fetcher() {
    if [ -f "$root/inputs/.fetcher" ] && read -r fetcher_pid its_runner <"$root/inputs/.fetcher"; then
        if [ "$its_runner" = $$ ] && is_alive "$fetcher_pid"; then return 0; fi
    fi
    (
        while is_alive $$; do fetch_next_input || sleep 1; done </dev/null >/dev/null 2>&1 &
        echo "$! $$" >"$root/inputs/.fetcher"
    )
}

# Waits until the input is here, its download has failed, or the cell is cancelled. bucket.sh gives up on a stall.
fetch_for_step() {
    with_input_lock ensure_input_fetcher
    is_usable_input && return 0
    printf 'fetching %s\n' "$input_path" >"$step_folder.note"
    true >"$input/wanted" || fail_for_room || return
    mark_preparing || return
    while ! is_usable_input && is_in_bucket && [ ! -f "$step_folder.stop" ]; do
        sleep 0.2
        ensure_input_fetcher
    done
    rm -f "$step_folder.note" "$input/wanted"
}
