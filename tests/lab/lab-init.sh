#!/bin/sh
# The lab's first process. If it fails, the kernel panics and QEMU ends.
set -eu

mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done

# The outer machine's files, under a layer of memory that takes all writes.
mount -t tmpfs -o size=90% layers /mnt
mkdir -p /mnt/outer /mnt/upper /mnt/work /root
mount -t 9p -o ro,trans=virtio,msize=512000,cache=loose root /mnt/outer
mount -t overlay -o lowerdir=/mnt/outer,upperdir=/mnt/upper,workdir=/mnt/work root /root

cd /root
mount --move /dev dev
mkdir -p dev/pts dev/shm scratch lib/modules
mount -t devpts devpts dev/pts
mount -t proc proc proc
mount -t sysfs sys sys
mount -t debugfs debug sys/kernel/debug
mount -t cgroup2 cgroup sys/fs/cgroup
for folder in dev/shm run scratch; do
    mount -t tmpfs -o size=90% scratch "$folder"
done
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
chmod 666 dev/kvm dev/net/tun
echo '+cpu +cpuset +io +memory +pids' >sys/fs/cgroup/cgroup.subtree_control
ip link set lo up
# As systemd would. A connection between two functions takes the server a dozen.
# shellcheck disable=SC3045 # BusyBox has it.
ulimit -n 524288

mkdir run/exchange
mount -t 9p -o trans=virtio,msize=512000 exchange run/exchange
cp /bin/busybox run

# The kernel loads any other module when it is first needed.
packages=$(readlink run/exchange/packages)
mount --bind ".$packages/lib/modules" lib/modules
ln -sf "$packages/bin/kmod" sbin/modprobe

# shellcheck disable=SC2016 # The next shell expands it.
exec switch_root . /run/busybox sh -c '
    cd /run/exchange
    /bin/sh command </dev/null >>stdout 2>>stderr
    echo $? >status
    poweroff -nf'
