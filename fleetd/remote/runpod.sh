# shellcheck shell=sh
# RunPod's part of the start command, after watchdog.sh: it serves SSH.
# It never exits, because the provider would restart the container and go on billing.
# shellcheck disable=SC2034,SC2154
pod_key=$RUNPOD_API_KEY

# Asks for action $1 by REST, then by GraphQL field $2: accounts differ in which a pod may use.
ask() {
    say "asking the provider to $1 this pod"
    call POST "$FLEETD_API/pods/$RUNPOD_POD_ID/action" "{\"action\":\"$1\"}" >/dev/null && sleep 10
    reply=$(call POST "${FLEETD_API%/v2}/graphql" \
        "{\"query\":\"mutation { $2(input: {podId: \\\"$RUNPOD_POD_ID\\\"}) $3 }\"}") &&
        case $reply in *'"errors"'*) ;; *) sleep 10 ;; esac
}

terminate() { ask terminate podTerminate ""; }
ask_to_stop() { ask stop podStop "{ id }"; }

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

arm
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
