# shellcheck shell=sh
# The orders that the daemon can give. `orders_script` in wire.py writes calls to these functions, and each call is
# safe to repeat. It needs spool.sh and halt.sh.
# shellcheck disable=SC2154

deferred_step=

# timers LEASE SHARE PARK: sets the watchdog's deadlines, in seconds from now.
timers() {
    now=$(date +%s)
    lease_ends=$((now + $1)) share_ends=$((now + $2)) park_at=$((now + $3))
    # On both disks: $data outlives a restart, and $root may have room when $data is full.
    deadlines="$lease_ends $share_ends$newline$park_at"
    for disk in "$root" "$data"; do
        if echo "$deadlines" >"$disk/timers.$$" && mv -f "$disk/timers.$$" "$disk/timers"; then continue; fi
        rm -f "$disk/timers.$$"
        if [ -s "$disk/timers" ]; then overwrite "$disk/timers" "$deadlines"; fi
    done 2>/dev/null
}

# defer STEP: tells the daemon that the disk had no room for an order about this step, so that it is sent again.
defer() {
    deferred_step=$1
    echo "deferred $1"
}

# forget STEP...: deletes attempts that the daemon has fetched. Their claims stay, so they can't be staged again.
# Steps are ten digits, so the list can be split at spaces, and `$step*` matches no other step.
# shellcheck disable=SC2086
forget() (
    cd "$data" || exit 0
    paths=
    for step; do paths="$paths spool/$step markers/$step attempts/$step* checkpoints/$step"; done
    exec rm -rf $paths 2>/dev/null
)

is_taken_back() { read -r claimant <"$data/claims/$1" && [ "$claimant" = back ]; }

# take_back STEP...: withdraws those attempts that have not started.
take_back() {
    for step; do
        if claim "$step" back || is_taken_back "$step"; then
            overwrite "$data/markers/$step" back || defer "$step"
        elif ! is_claimed "$step"; then
            defer "$step"
        fi
    done 2>/dev/null
    notify_watchers
    # The runner may be keeping slots free for one of them.
    wake_readers "$root/wake" "$caches/wake"
}

# allow STEP ADDRESSES: stores the attempt's presigned bucket addresses, for bucket.sh.
allow() {
    if is_claimed "$1"; then return 0; fi
    if (umask 077 && printf %s "$2" >"$data/attempts/$1.urls") 2>/dev/null; then return 0; fi
    rm -f "$data/attempts/$1.urls"
    defer "$1"
}

# needs STEP DIGEST...: stores which inputs the attempt needs, for inputs.sh.
needs() {
    step=$1
    shift
    if is_staged "$step" || { echo "$*" >"$data/attempts/$step.inputs"; } 2>/dev/null; then return 0; fi
    rm -f "$data/attempts/$step.inputs"
    defer "$step"
}

# stage STEP TEXT: writes the attempt's spool file, which the runner does not see until `commit`.
stage() {
    if is_claimed "$1"; then return 0; fi
    # Once one has found no room, the rest wait too.
    if [ -z "$deferred_step" ] && { printf %s "$2" >"$data/inbox/$1"; } 2>/dev/null; then return 0; fi
    rm -f "$data/inbox/$1"
    defer "$1"
}

# Queues the staged attempts, and wakes the runner.
commit() {
    set -- "$data"/inbox/*
    if [ -f "$1" ]; then mv -f "$@" "$data/spool/" || exit 1; fi
    wake_readers "$root/wake" "$caches/wake"
}

halt() { halt_runner; }
