// Boots a jailed Linux guest with firecracker-go-sdk, snapshots it, restores it with no jail, and
// presses Ctrl-Alt-Del. Usage: VMM JAILER FOLDER KERNEL INITRD DISK BOOT_ARGS TAP MMDS
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/vsock"
)

const (
	user      = 4244
	agentPort = 52
	patience  = 4 * time.Minute
	poll      = 300 * time.Millisecond
)

func main() {
	log.SetFlags(log.Lshortfile)
	if len(os.Args) != 10 {
		log.Fatal("nine arguments are needed")
	}
	vmm, jailer, folder, mmds := os.Args[1], os.Args[2], os.Args[3], os.Args[9]
	jail := filepath.Join(folder, filepath.Base(vmm), "first", "root")
	// Its end kills the VMMs, and so ends every wait.
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()

	config := configure(os.Args[4], os.Args[5], os.Args[6], os.Args[7], os.Args[8], mmds)
	config.JailerCfg = &sdk.JailerConfig{
		ID:             "first",
		UID:            sdk.Int(user),
		GID:            sdk.Int(user),
		NumaNode:       sdk.Int(0),
		ExecFile:       vmm,
		JailerBinary:   jailer,
		ChrootBaseDir:  folder,
		ChrootStrategy: sdk.NewNaiveChrootStrategy(config.KernelImagePath),
		CgroupVersion:  "2",
		Stdout:         os.Stderr,
	}
	vm := must(sdk.NewMachine(ctx, config))
	vm.Handlers.FcInit = vm.Handlers.FcInit.Append(
		sdk.NewSetMetadataHandler(map[string]string{"colour": "red"}),
		sdk.NewCreateBalloonHandler(0, true, 1),
	)
	check(vm.Start(ctx))
	fmt.Println("state:", *must(vm.DescribeInstanceInfo(ctx)).State)
	fmt.Println("disk:", run(ctx, jail, "mount /dev/vda /mnt; cat /mnt/greeting"))

	check(vm.UpdateMetadata(ctx, map[string]string{"colour": "green"}))
	run(ctx, jail, "ip link set eth0 up; ip address add 10.9.4.2/24 dev eth0; ip route add "+mmds+" dev eth0")
	fmt.Println("metadata:", run(ctx, jail, "wget -qO- http://"+mmds+"/colour"))

	check(vm.UpdateBalloon(ctx, 8))
	for *must(vm.GetBalloonStats(ctx)).ActualMib < 8 {
		time.Sleep(poll)
	}
	fmt.Println("balloon:", *must(vm.GetBalloonConfig(ctx)).AmountMib, "MiB")

	run(ctx, jail, "printf remembered >/tmp/note")
	check(vm.PauseVM(ctx))
	check(vm.CreateSnapshot(ctx, "memory", "state"))
	check(vm.StopVMM())
	_ = vm.Wait(ctx) // It reports the signal.

	clone := restore(ctx, vmm, jail)
	fmt.Println("restored:", run(ctx, jail, "cat /tmp/note"))
	fmt.Println("network:", run(ctx, jail, "ping -c1 -W60 10.9.4.1 | grep -o '1 packets received'"))
	check(clone.Shutdown(ctx))
	check(clone.Wait(ctx))
}

func configure(kernel, initrd, disk, bootArgs, tap, mmds string) sdk.Config {
	link := sdk.StaticNetworkConfiguration{HostDevName: tap, MacAddress: "06:00:0a:09:04:02"}
	return sdk.Config{
		SocketPath:        "api",
		KernelImagePath:   kernel,
		InitrdPath:        initrd,
		KernelArgs:        bootArgs,
		Drives:            sdk.NewDrivesBuilder(disk).Build(),
		NetworkInterfaces: sdk.NetworkInterfaces{{StaticConfiguration: &link, AllowMMDS: true}},
		MmdsAddress:       net.ParseIP(mmds),
		VsockDevices:      []sdk.VsockDevice{{ID: "agent", Path: "vsock", CID: 3}},
		MachineCfg:        models.MachineConfiguration{VcpuCount: sdk.Int64(1), MemSizeMib: sdk.Int64(192)},
		Seccomp:           sdk.SeccompConfig{Enabled: true},
	}
}

// The snapshot names its disk and its socket as they were in the jail, so the VMM runs there.
func restore(ctx context.Context, vmm, jail string) *sdk.Machine {
	check(os.RemoveAll(filepath.Join(jail, "vsock")))
	socket := filepath.Join(jail, "api2")
	command := sdk.VMCommandBuilder{}.WithBin(vmm).WithSocketPath(socket).WithStderr(os.Stderr).Build(ctx)
	command.Dir = jail
	snapshot := sdk.WithSnapshot(filepath.Join(jail, "memory"), filepath.Join(jail, "state"))
	clone := must(sdk.NewMachine(ctx, sdk.Config{SocketPath: socket}, sdk.WithProcessRunner(command), snapshot))
	check(clone.Start(ctx))
	check(clone.ResumeVM(ctx))
	return clone
}

// What a command prints, once the guest's agent is there to run it.
func run(ctx context.Context, jail, command string) string {
	peer := must(vsock.DialContext(ctx, filepath.Join(jail, "vsock"), agentPort,
		vsock.WithRetryTimeout(patience), vsock.WithRetryInterval(poll), vsock.WithDialTimeout(patience),
		vsock.WithConnectionMsgTimeout(patience), vsock.WithAckMsgTimeout(patience)))
	defer peer.Close()
	must(io.WriteString(peer, command+"\x00"))
	printed, succeeded := strings.CutSuffix(string(must(io.ReadAll(peer))), "\x00")
	if !succeeded {
		log.Fatalf("`%s` failed: %s", command, printed)
	}
	return strings.TrimSpace(printed)
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}
