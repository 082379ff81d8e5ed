#!/bin/sh
# Packs a release that unpacks over /usr/local, and prints its path. Usage: dist.sh BINARIES OUT
set -eu

binaries=$1
out=$2
source=$(dirname "$0")/..
name=$("$binaries/quickmatch" --version | tr ' ' -)-x86_64-linux
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
root=$scratch/$name
umask 022

for program in "$source"/cli/src/bin/*.rs quickmatch; do
    install -Dt "$root/bin" "$binaries/$(basename "$program" .rs)"
done
install -Dm644 -t "$root/lib/systemd/system" "$source/packaging/quickmatch.service"
install -Dm644 -t "$root/share/doc/quickmatch" "$source/README.md" "$source/LICENSE"
install -Dm644 -t "$root/share/doc/quickmatch/docs" "$source"/docs/*

completions() {
    mkdir -p "$root/share/$(dirname "$2")"
    "$binaries/quickmatch" completions "$1" >"$root/share/$2"
}
completions bash bash-completion/completions/quickmatch
completions zsh zsh/site-functions/_quickmatch
completions fish fish/vendor_completions.d/quickmatch.fish

mkdir -p "$out"
tar -C "$scratch" --sort=name --owner=0 --group=0 --numeric-owner -czf "$out/$name.tar.gz" "$name"
echo "$out/$name.tar.gz"
