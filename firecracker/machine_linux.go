package firecracker

import (
	"cmp"
	"context"
	"math"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/disk"
	"github.com/sandbox/sandbox/internal/kernel"
	"github.com/sandbox/sandbox/internal/vmboot"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/provider/agent"
)

const (
	maxVCPUs = 32
	// maxDisks is what the interrupts allow, beside the writable one.
	maxDisks = 15
	maxSlots = 8
	// A machine needs a size, so these stand for "unlimited".
	largestDisk = 256 << 30
	// kernelMemory and a 32nd of the rest are what the guest's kernel and the agent take.
	kernelMemory = 112 << 20

	// A panic resets the machine at once, and Firecracker takes a reset for an exit.
	baseKernelArgs = "console=ttyS0 loglevel=3 panic=-1 reboot=k pci=off random.trust_cpu=on " +
		"i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce cryptomgr.notests"
)

var drivers = []kernel.Driver{
	{Module: "virtio_mmio", Mark: "virtio-mmio\x00"},
	{Module: "virtio_blk", Mark: "virtio_blk\x00"},
	{Module: "vmw_vsock_virtio_transport", Mark: "vmw_vsock_virtio_transport\x00"},
	{Module: "crc32c_generic"}, // ext4 asks for it by name
	{Module: "tun"},            // without it there is no egress
	{Module: "ext4", Mark: "EXT4-fs"},
	{Module: "overlay", Mark: "overlayfs: "},
}

// A machine is the hardware of one guest.
type machine struct {
	vCPUs, memoryMiB int64
	changes          string
	diskSize         int64
	layers, mounted  []disk.Layers
	packer           disk.Packer
	kernelArgs       string
	boot             vmboot.Config
	agent            agent.Options
}

func newMachine(ctx context.Context, cfg provider.Config, layers []disk.Layers, kernelArgs string) (*machine, error) {
	limits := cfg.Limits
	m := &machine{
		vCPUs:   min(cmp.Or(int64(math.Ceil(limits.CPUs)), maxVCPUs), int64(runtime.NumCPU()), maxVCPUs),
		changes: filepath.Join(cfg.Dirs.Work, "disk"), diskSize: cmp.Or(limits.Disk, largestDisk),
		layers: layers, kernelArgs: kernelArgs,
		boot: vmboot.Config{
			AllowNewPrivileges: cfg.AllowNewPrivileges, HasBase: cfg.Base != "",
			Memory: limits.Memory, Processes: limits.Processes,
		},
	}
	if limits.CPUs < float64(m.vCPUs) {
		m.boot.CPUs = limits.CPUs
	}
	for _, l := range layers {
		m.boot.LayersPerDisk = append(m.boot.LayersPerDisk, l.Count)
	}
	memory := limits.Memory + limits.Memory/32 + kernelMemory
	if limits.Memory == 0 {
		var host unix.Sysinfo_t
		if err := unix.Sysinfo(&host); err != nil {
			return nil, err
		}
		memory = int64(host.Totalram) * int64(host.Unit) * 3 / 4
	}
	m.memoryMiB = memory >> 20
	if cfg.Resume != nil {
		return m, nil
	}
	return m, disk.Create(ctx, m.changes, m.diskSize, cfg.Dirs.Cache)
}

func (m *machine) commandLine() string {
	return strings.Join(append([]string{baseKernelArgs, m.kernelArgs, "--"}, m.boot.Args()...), " ")
}

// slots is how many mounts the machine has room for.
func (m *machine) slots() int { return min(maxSlots, maxDisks-len(m.layers)) }

// hostMemory is the monitor's limit.
func (m *machine) hostMemory() int64 {
	memory := m.memoryMiB << 20
	return memory + memory/64 + monitorMemory
}
