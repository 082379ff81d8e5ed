#!/bin/sh
# Deploys hello-python to a throwaway server and calls it. Usage: demo.sh [QUICKMATCH_BINARY]
set -eu

binary=${1:-quickmatch}
example=$(dirname "$0")/hello-python
scratch=$(mktemp -d)

"$binary" serve --listen 127.0.0.1:0 --data-dir "$scratch/data" >"$scratch/ready" 2>"$scratch/log" &
server=$!
trap 'kill "$server" 2>/dev/null && wait "$server"; rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM

# The server prints one line when it is ready.
until [ -s "$scratch/ready" ]; do
    if ! kill -0 "$server" 2>/dev/null; then
        cat "$scratch/log" >&2
        exit 1
    fi
    sleep 0.1
done
cat "$scratch/ready"
variables=$("$binary" env --data-dir "$scratch/data")
eval "$variables"

show() {
    printf '\n$ quickmatch %s\n' "$*"
    "$binary" "$@"
}

# The first call starts cold from the template, and the second finds that instance warm.
show deploy "$example" --name hello
show invoke hello '{"name":"Quickmatch"}' --json
show invoke hello '{"name":"Quickmatch"}' --json

# With this tag, an instance is rewound to its template after every call.
show deploy "$example" --name fresh --tag quickmatch:isolation=fresh
show invoke fresh '{"name":"Quickmatch"}' --json
show invoke fresh '{"name":"Quickmatch"}' --json
