#!/bin/sh
# A Linux guest's first process: drivers, a shell on the console, and the agent.
set -eu

mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
for module in /modules/*; do
    insmod "$module"
done

setsid cttyhack sh <>/dev/console &
exec /bin/agent
