package firecracker

import (
	"cmp"
	"fmt"
	"math"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/kernel"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxVCPUs = 32
	// maxDisks is what the interrupts allow, beside the writable one.
	maxDisks = 14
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
	{Module: "virtio_balloon"}, // without it there is no resizing
	{Module: "ext4", Mark: "EXT4-fs"},
	{Module: "overlay", Mark: "overlayfs: "},
}

// hardware is what a machine's snapshot keeps of it, and is stored with that.
type hardware struct {
	VCPUs     int64 `json:"vcpus"`
	MemoryMiB int64 `json:"memoryMiB"`
	// Built are the limits that it was sized for.
	Built provider.Limits `json:"built"`
	// Throttle is that of each disk. It alone can change.
	Throttle throttle `json:"throttle,omitzero"`
	// Journalled is false for a machine that the first release booted. Its disk has no journal,
	// its overlays have user.overlay marks, and its agent writes out only when it ends.
	Journalled bool `json:"journalled,omitzero"`
}

type throttle struct {
	BytesPerSecond int64 `json:"bytesPerSecond,omitzero"`
	OpsPerSecond   int64 `json:"opsPerSecond,omitzero"`
}

// A machine is all that one guest runs on.
type machine struct {
	hardware
	limits          provider.Limits
	changes         string
	diskSize        int64
	layers, mounted []disk.Layers
	inventory       inventory
	packer          disk.Packer
	kernelArgs      string
	boot            bootconfig.Config
	agent           agent.Options
}

func newMachine(cfg provider.Config, layers []disk.Layers, kernelArgs string) (*machine, error) {
	limits := cfg.Limits
	m := &machine{
		hardware: hardware{
			VCPUs:     min(cmp.Or(int64(math.Ceil(limits.CPUs)), maxVCPUs), int64(runtime.NumCPU()), maxVCPUs),
			MemoryMiB: guestMiB(limits.Memory), Built: limits, Journalled: true,
		},
		limits: limits, changes: filepath.Join(cfg.Dirs.Work, "disk"), diskSize: cmp.Or(limits.Disk, largestDisk),
		layers: layers, kernelArgs: kernelArgs,
		boot: bootconfig.Config{
			AllowNewPrivileges: cfg.AllowNewPrivileges, HasBase: cfg.Base != "",
			Memory: limits.Memory, Processes: limits.Processes,
		},
	}
	if limits.CPUs < float64(m.VCPUs) {
		m.boot.CPUs = limits.CPUs
	}
	for _, l := range layers {
		m.boot.LayersPerDisk = append(m.boot.LayersPerDisk, l.Count)
	}
	if limits.Memory == 0 {
		var host unix.Sysinfo_t
		if err := unix.Sysinfo(&host); err != nil {
			return nil, err
		}
		m.MemoryMiB = int64(host.Totalram) * int64(host.Unit) * 3 / 4 >> 20
	}
	return m, nil
}

func guestMiB(limit int64) int64 { return (limit + limit/32 + kernelMemory) >> 20 }

// balloonMiB leaves the kernel its share, which goes by the size that it booted with.
func (m *machine) balloonMiB() int64 { return (m.Built.Memory - m.limits.Memory) >> 20 }

func (m *machine) commandLine() string {
	return strings.Join(append([]string{baseKernelArgs, m.kernelArgs, "--"}, m.boot.Args()...), " ")
}

// slots is how many mounts the machine has room for.
func (m *machine) slots() int { return min(maxSlots, maxDisks-len(m.layers)) }

func (m *machine) checkRoomFor(mounts int) error {
	if mounts > m.slots() {
		return fmt.Errorf("%w: a microVM whose image and snapshot take %d disks has room for %d mounts", provider.ErrLimit, len(m.layers), m.slots())
	}
	return nil
}

// hostMemory is the monitor's limit.
func (m *machine) hostMemory() int64 {
	return (m.MemoryMiB-m.balloonMiB())<<20 + m.MemoryMiB<<20/64 + monitorMemory
}
