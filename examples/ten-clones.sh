#!/bin/sh
# Prepares one VM, and runs a shell command in ten clones of it. It needs a running server.
# Usage: ten-clones.sh [COMMAND]
set -eu

# shellcheck disable=SC2016 # It is for the guest's shell to expand.
command=${1:-'echo "$(cat /tmp/note), $(od -An -N8 -tx8 /dev/urandom | tr -d " ")"'}
template=ten-clones-$$

vm() {
    "${QUICKMATCH:-quickmatch}" vm "$@"
}

# A shell that reads its console. Whatever it has done by the snapshot, every clone starts with.
original=$(vm create --memory 128 --ttl 600 -- sh)
vm send "$original" 'echo "made once" >/tmp/note; echo ready'
said=
until [ -n "$said" ]; do
    said=$(vm console "$original")
    sleep 0.1
done
vm snapshot "$original" "$template"
vm delete "$original"
trap 'vm delete-template "$template"' EXIT

clones=$(vm restore "$template" --count 10 --ttl 600)
for clone in $clones; do
    vm send "$clone" "$command
exit"
done
for clone in $clones; do
    printf '%s: ' "$clone"
    vm console --follow "$clone"
    vm delete "$clone"
done
