#!/bin/sh
# Makes one NVDIMM a block device for a DAX file system, and the other a DAX device.
set -eu

bus=/sys/bus/nd

# claim REGION KIND DRIVER: labels the region's namespace, unless the other lab has.
claim() {
    namespace=namespace$1.0
    [ -z "$(cat "$bus/devices/$namespace/holder")" ] || return 0
    seed=$(cat "$bus/devices/region$1/$2_seed")
    echo "$namespace" >$bus/drivers/nd_pmem/unbind
    cat /proc/sys/kernel/random/uuid >"$bus/devices/$seed/uuid"
    # Each lab keeps the kernel's page descriptors in its own memory.
    echo ram >"$bus/devices/$seed/mode"
    echo "$namespace" >"$bus/devices/$seed/namespace"
    echo "$seed" >"$bus/drivers/$3/bind"
}

modprobe nfit
cat $bus/devices/ndbus0/wait_probe >/dev/null
claim 0 pfn nd_pmem
claim 1 dax dax_pmem
cat $bus/devices/ndbus0/wait_probe >/dev/null
test -b /dev/pmem0 -a -c /dev/dax1.0
