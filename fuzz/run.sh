#!/bin/sh
# Runs targets under libFuzzer, each for so long. Usage: run.sh FOLDER SECONDS [TARGET...]
set -eu

folder=$1
seconds=$2
shift 2
triple=x86_64-unknown-linux-gnu

RUSTFLAGS=-Cpasses=sancov-module
for flag in level=4 inline-8bit-counters pc-table trace-compares; do
    RUSTFLAGS="$RUSTFLAGS -Cllvm-args=-sanitizer-coverage-$flag"
done
# Naming the target keeps those flags from build scripts.
RUSTFLAGS=$RUSTFLAGS cargo build --locked --profile fuzz --target "$triple" --target-dir "$folder" \
    --package quickmatch-fuzz --example guided --features libfuzzer-sys

cd "$folder"
guided=$triple/fuzz/examples/guided
all=$("$guided")
status=0
[ $# = 0 ] || all=$*
for name in $all; do
    if FUZZ_TARGET=$name "$guided" -max_total_time="$seconds" -timeout=10 -malloc_limit_mb=512 \
        -artifact_prefix="$name-" "corpus/$name" >"$name.log" 2>&1; then
        echo "$name: $(tail -n 1 "$name.log")"
    else
        echo "$name FAILED: see $folder/$name.log"
        status=1
    fi
done
exit "$status"
