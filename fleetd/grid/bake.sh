#!/bin/sh
# Runs `setup` as a pod would, and writes the variables that it changed to $1. $2 names the secrets.
# shellcheck disable=SC1091,SC2013,SC2154
set -e
cd ../work
. ../baked/env
for name in $2; do
    if [ -f "/run/secrets/$name" ]; then export "$name=$(cat "/run/secrets/$name")"; fi
done
export -p >/tmp/fleetd-before
if command -v bash >/dev/null; then shell="bash -o pipefail"; else shell="sh"; fi
keep='/bin/sh -c "export -p" >/tmp/fleetd-after'
$shell -ec "trap '$keep' EXIT; . ../baked/setup; $keep"
for name in $(sed -n 's/^export \([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p' /tmp/fleetd-after); do
    case $name in PWD | OLDPWD | SHLVL | _) continue ;; esac
    old=$(env -i /bin/sh -c ". /tmp/fleetd-before; printf %s. \"\${$name-unset}\"")
    new=$(env -i /bin/sh -c ". /tmp/fleetd-after; printf %s. \"\${$name-unset}\"")
    [ "$old" = "$new" ] || printf "export %s='%s'\n" "$name" "$(printf %s "${new%.}" | sed "s/'/'\"'\"'/g")"
done >"$1"
rm /tmp/fleetd-before /tmp/fleetd-after
for name in $2; do
    eval "value=\${$name-}"
    case $(cat "$1") in *"${value:-$name is not set}"*) echo "setup exports the secret $name" && exit 1 ;; esac
done
