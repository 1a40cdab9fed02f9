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
	// maxDisks is how many read-only disks the machine's interrupts allow, beside the writable disk.
	maxDisks = 14
	// maxSlots is how many of those disks are slots for mounts, at most.
	maxSlots = 8
	// largestDisk is the size of the writable disk when there is no limit.
	largestDisk = 256 << 30
	// kernelMemory, plus a 32nd of the workload's memory, is what the guest's kernel and the agent take.
	kernelMemory = 112 << 20

	// baseKernelArgs make a panic reset the machine at once. Firecracker exits on a reset.
	baseKernelArgs = "console=ttyS0 loglevel=3 panic=-1 reboot=k pci=off random.trust_cpu=on " +
		"i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce cryptomgr.notests"
)

// drivers are what the guest's kernel needs. Those without a Mark are optional.
var drivers = []kernel.Driver{
	{Module: "virtio_mmio", Mark: "virtio-mmio\x00"},
	{Module: "virtio_blk", Mark: "virtio_blk\x00"},
	{Module: "vmw_vsock_virtio_transport", Mark: "vmw_vsock_virtio_transport\x00"},
	{Module: "crc32c_generic"},                                             // ext4 asks for it by name
	{Module: "tun", Mark: "Universal TUN/TAP", Optional: true},             // for egress
	{Module: "virtio_balloon", Mark: "virtio_balloon\x00", Optional: true}, // for resizing
	{Module: "ext4", Mark: "EXT4-fs"},
	{Module: "overlay", Mark: "overlayfs: "},
}

// containerDrivers are what dockerd's bridges need. The guest cannot load a module later, when dockerd asks for it.
var containerDrivers = []kernel.Driver{
	{Module: "veth", Mark: "veth\x00"},
	{Module: "bridge", Mark: "forward_delay\x00"},
	{Module: "iptable_filter", Mark: "iptable_filter"},
	{Module: "iptable_nat", Mark: "iptable_nat"},
	{Module: "xt_nat", Mark: "DNAT\x00"},
	{Module: "xt_MASQUERADE", Mark: "MASQUERADE\x00"},
	{Module: "xt_addrtype", Mark: "addrtype\x00"},
	{Module: "xt_conntrack"}, {Module: "xt_tcpudp"}, {Module: "br_netfilter"}, {Module: "iptable_raw"},
}

// hardware is the part of a machine that a memory snapshot fixes. It is stored with the snapshot, as JSON.
type hardware struct {
	VCPUs     int64 `json:"vcpus"`
	MemoryMiB int64 `json:"memoryMiB"`
	// Built are the limits that the machine was sized for.
	Built provider.Limits `json:"built"`
	// Throttle applies to each disk. It is the only field that a restore can change.
	Throttle throttle `json:"throttle,omitzero"`
	// Journalled is false for a machine that the first release booted. Its disk has no journal, its overlays have
	// user.overlay attributes, and its agent writes out the disk only when it ends.
	Journalled bool `json:"journalled,omitzero"`
}

// A machine describes everything that one guest runs on. A [vm] is a machine that is running.
type machine struct {
	hardware
	// limits are the current limits, which a resize can make smaller than Built.
	limits provider.Limits
	// changes is the path of the writable disk, which has diskSize bytes.
	changes  string
	diskSize int64
	// layers are the read-only disks of the root, and mounted those of the mounts.
	layers, mounted []disk.Layers
	inventory       inventory
	packer          disk.Packer
	kernelArgs      string
	boot            bootconfig.Config
	agent           agent.Options
}

// newMachine sizes a machine for cfg.Limits. Without a memory limit, it gets three quarters of the host's memory.
func newMachine(cfg provider.Config, layers []disk.Layers, kernelArgs string) (*machine, error) {
	limits := cfg.Limits
	wantedCPUs := cmp.Or(int64(math.Ceil(limits.CPUs)), maxVCPUs)
	m := &machine{
		hardware: hardware{
			VCPUs:      min(wantedCPUs, int64(runtime.NumCPU()), maxVCPUs),
			MemoryMiB:  guestMiB(limits.Memory),
			Built:      limits,
			Journalled: true,
		},
		limits:     limits,
		changes:    filepath.Join(cfg.Dirs.Work, "disk"),
		diskSize:   cmp.Or(limits.Disk, largestDisk),
		layers:     layers,
		kernelArgs: kernelArgs,
		boot: bootconfig.Config{
			AllowNewPrivileges: cfg.AllowNewPrivileges, Containers: cfg.Containers, HasBase: cfg.Base != "",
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

// A throttle limits the speed of a disk. Zero means no limit.
type throttle struct {
	BytesPerSecond int64 `json:"bytesPerSecond,omitzero"`
	OpsPerSecond   int64 `json:"opsPerSecond,omitzero"`
}

// guestMiB returns the size of a machine whose workload may hold limit bytes.
func guestMiB(limit int64) int64 { return (limit + limit/32 + kernelMemory) >> 20 }

// balloonMiB returns the size of the balloon for the current limits. The guest's kernel keeps its whole share, which
// depends on the size that the machine booted with.
func (m *machine) balloonMiB() int64 { return (m.Built.Memory - m.limits.Memory) >> 20 }

// commandLine returns the kernel's command line. The kernel passes what follows "--" to the agent.
func (m *machine) commandLine() string {
	return strings.Join(append([]string{baseKernelArgs, m.kernelArgs, "--"}, m.boot.Args()...), " ")
}

// slots returns how many mounts the machine has room for.
func (m *machine) slots() int { return min(maxSlots, maxDisks-len(m.layers)) }

// checkRoomFor returns a [provider.ErrLimit] if the machine has too few slots for that many mounts.
func (m *machine) checkRoomFor(mounts int) error {
	if mounts > m.slots() {
		return fmt.Errorf("%w: a microVM whose image and snapshot take %d disks has room for %d mounts",
			provider.ErrLimit, len(m.layers), m.slots())
	}
	return nil
}

// hostMemory returns the memory limit of the monitor's cgroup, in bytes.
func (m *machine) hostMemory() int64 {
	return (m.MemoryMiB-m.balloonMiB())<<20 + m.MemoryMiB<<20/64 + monitorMemory
}
