#!/bin/sh
# Sets up one of a pair of labs, and runs each job that its console names. Usage: pair.sh ADDRESS
set -eu

modprobe -a virtio_net crc32_generic ib_uverbs rdma_rxe libnvdimm nd_pmem dax_pmem device_dax
ip address add "$1/24" dev eth0
ip link set eth0 mtu 9000 up
rdma link add rxe0 type rxe netdev eth0

exec </dev/ttyS0
: >/run/exchange/ready
while read -r number; do
    job=/run/exchange/$number
    (
        set +e
        sh "$job/command" "$job" >>"$job/stdout" 2>>"$job/stderr"
        echo $? >"$job/status"
    ) </dev/null &
done
