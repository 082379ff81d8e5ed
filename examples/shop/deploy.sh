#!/bin/sh
# Deploys the shop, and publishes its front end. Usage: deploy.sh [PROGRAM [DEPLOY_FLAG...]]
set -eu

program=${1-}
[ $# = 0 ] || shift
if [ -z "$program" ]; then
    root=$(dirname "$0")/../..
    cargo build --release --manifest-path "$root/Cargo.toml" --package quickmatch-shop --example shop
    program=${CARGO_TARGET_DIR:-$root/target}/release/examples/shop
fi
code=$(mktemp -d)
trap 'rm -r "$code"' EXIT
cp "$program" "$code/bootstrap"

for service in ads cart catalog checkout currency email frontend payment recommendation shipping; do
    quickmatch deploy "$code" --name "shop-$service" --env "SHOP_SERVICE=$service" \
        --tag quickmatch:service=8080 "$@"
done
quickmatch publish shop-frontend 8080
