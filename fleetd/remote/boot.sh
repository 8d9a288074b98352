#!/bin/sh
# A rented pod's start command: arm the watchdog, save the image's environment, serve SSH.
# It never exits, because the provider would restart the container and go on billing.
root=/fleetd
data=$root/data
umask 077
mkdir -p "$data/markers" "$root/ssh"
image_path=$PATH
PATH=$PATH:/usr/sbin:/usr/bin:/sbin:/bin

have() { command -v "$1" >/dev/null 2>&1; }
say() { echo "fleetd: $*"; }

# Posts JSON $2 to $1 with the pod's own key, by whichever client the image has.
post() {
    if have curl; then
        echo "header = \"Authorization: Bearer $RUNPOD_API_KEY\"" |
            curl -fsS -m 20 -K - -A fleetd -H 'Content-Type: application/json' -d "$2" "$1" && return
    fi
    if have wget; then
        # Some builds of busybox crash on -T.
        if have timeout; then wget="timeout 20 wget"; else wget="wget -T 20"; fi
        $wget -q -O - -U fleetd --header "Authorization: Bearer $RUNPOD_API_KEY" \
            --header 'Content-Type: application/json' --post-data "$2" "$1" && return
    fi
    python=$(command -v python3 || command -v python) || return 1
    "$python" -c 'import os, sys, urllib.request as web
head = {"Authorization": "Bearer " + os.environ["RUNPOD_API_KEY"], "Content-Type": "application/json"}
head["User-Agent"] = "fleetd"
print(web.urlopen(web.Request(sys.argv[1], sys.argv[2].encode(), head), timeout=20).read().decode())' "$1" "$2" 2>/dev/null
}

# Asks for action $1 by REST, then by GraphQL field $2: accounts differ in which a pod may use.
ask() {
    say "asking the provider to $1 this pod"
    post "$FLEETD_API/pods/$RUNPOD_POD_ID/action" "{\"action\":\"$1\"}" >/dev/null && sleep 10
    reply=$(post "${FLEETD_API%/v2}/graphql" \
        "{\"query\":\"mutation { $2(input: {podId: \\\"$RUNPOD_POD_ID\\\"}) $3 }\"}") &&
        case $reply in *'"errors"'*) ;; *) sleep 10 ;; esac
}

terminate() { ask terminate podTerminate ""; }

park() {
    # Its last line tells the daemon when the bill stopped.
    date +%s >"$data/last_seen"
    while sleep 1; do date +%s; done >>"$data/last_seen" &
    ask stop podStop "{ id }"
    kill $!
    rm -f "$data/last_seen"
}

has_results() {
    for marker in "$data"/markers/[0-9]*; do
        [ -f "$marker" ] && read -r _ _ ended _ <"$marker" && [ -n "$ended" ] && return 0
    done
    return 1
}

is_busy() { [ -f "$root/busy" ] && read -r pid <"$root/busy" && [ -n "$pid" ] && kill -0 "$pid" 2>/dev/null; }

watchdog() {
    started=$(date +%s)
    idle_ends=$((started + FLEETD_LEASE)) tries=0
    # A pod that starts with results on it is here to be fetched, whatever its old timers say.
    if has_results; then grace=$FLEETD_GRACE; else grace=; fi
    reachable=$started
    while sleep 1; do
        now=$(date +%s) lease_ends='' share_ends=''
        for timers in "$data/timers" "$root/timers"; do
            if [ -f "$timers" ]; then read -r lease_ends share_ends <"$timers"; fi
        done
        share_ends=${share_ends:-$FLEETD_DEADLINE}
        [ -f "$root/ssh/up" ] || [ $((now - started)) -ge "$FLEETD_BOOT_TIMEOUT" ] || reachable=$now
        if [ -n "$grace" ] && [ ! -f "$root/timers" ] && [ "$now" -lt $((reachable + grace)) ]; then continue; fi
        if is_busy; then idle_ends=$((now + FLEETD_LEASE)); fi
        # The daemon can't be heard until sshd is up and its port is listed.
        [ -f "$root/timers" ] || [ "$idle_ends" -ge $((reachable + FLEETD_LEASE + 15)) ] ||
            idle_ends=$((reachable + FLEETD_LEASE + 15))
        if [ "$now" -lt "$share_ends" ] && { [ "$now" -lt "${lease_ends:-0}" ] || [ "$now" -lt "$idle_ends" ]; }; then
            tries=0
            continue
        fi
        if ! has_results; then
            terminate
            park
        elif [ "$FLEETD_CAN_PARK" = 1 ]; then
            park
            if [ "$now" -ge "$share_ends" ] && [ "$tries" -ge 2 ]; then terminate; fi
        elif [ "$now" -ge "$share_ends" ]; then
            terminate
            park
        else
            continue
        fi
        tries=$((tries + 1))
        [ "$tries" -le 3 ] || sleep 10
    done
}

install_sshd() {
    say "this image has no sshd; installing one"
    if have apt-get; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends openssh-server
    elif have apk; then
        apk add --no-cache openssh-server
    else
        for manager in dnf microdnf yum zypper; do
            if have "$manager"; then "$manager" install -y openssh-server tar findutils && return; fi
        done
        say "no known package manager; use an image that has sshd"
        return 1
    fi
}

rm -f "$root/busy" "$root/ssh/up" "$root/timers"
while :; do (watchdog); done &

(
    PATH=$image_path
    unset FLEETD_HOST_KEY RUNPOD_API_KEY PUBLIC_KEY PWD OLDPWD
    export -p
) >"$root/image.env"
printf '%s\n' "$FLEETD_HOST_KEY" >"$root/ssh/host_key"
printf '%s\n' "$PUBLIC_KEY" >"$root/ssh/authorized_keys"
cat >"$root/ssh/config" <<END
HostKey $root/ssh/host_key
AuthorizedKeysFile $root/ssh/authorized_keys
PermitRootLogin prohibit-password
PasswordAuthentication no
ChallengeResponseAuthentication no
StrictModes no
PidFile none
ClientAliveInterval 30
END
umask 022

until have sshd || install_sshd; do sleep 10; done
mkdir -p /run/sshd
# sshd refuses a locked account even a key login.
if grep -qs '^root:!' /etc/shadow; then sed -i 's/^root:![^:]*/root:*/' /etc/shadow; fi
echo >"$root/ssh/up"
trap 'exit 0' TERM
while :; do
    "$(command -v sshd)" -D -e -f "$root/ssh/config" &
    wait $!
    say "sshd ended; starting it again"
    sleep 2
done
