//go:build linux

package vmboot

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// restricted are the mount flags of a filesystem that should hold no programs or devices.
const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// mount mounts a filesystem that has no source device.
func mount(kind, target string, flags uintptr, options string) error {
	return mountFrom(kind, kind, target, flags, options)
}

// mountFrom creates the directory target, and mounts source on it.
func mountFrom(source, kind, target string, flags uintptr, options string) error {
	if err := os.MkdirAll(target, 0o755); err != nil {
		return err
	}
	switch err := unix.Mount(source, target, kind, flags, options); {
	case errors.Is(err, unix.ENODEV):
		return lacksDriver(kind, err)
	case err != nil:
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

// devicePath returns the device of the disk with the given index. The changes disk has index 0.
func devicePath(index int) string { return "/dev/vd" + string(rune('a'+index)) }

// diskDir returns the directory of the initramfs where the disk with the given index is mounted.
func diskDir(index int) string { return "/" + string(rune('a'+index)) }

// mountDisk mounts a disk's ext4 filesystem at diskDir(index).
func mountDisk(index int, flags uintptr, options string) error {
	device, err := awaitDevice(devicePath(index), os.O_RDONLY, "virtio_blk or virtio_mmio")
	if err != nil {
		return err
	}
	defer device.Close()
	return mountFrom(device.Name(), "ext4", diskDir(index), flags|unix.MS_NODEV|unix.MS_NOATIME, options)
}

// systemMounts are the filesystems that a container has, in the order in which they are mounted.
var systemMounts = []struct {
	kind, target string
	flags        uintptr
	options      string
}{
	{"proc", "/proc", restricted, ""},
	{"sysfs", "/sys", restricted | unix.MS_RDONLY, ""},
	{"tmpfs", "/dev", unix.MS_NOSUID, "mode=755,size=64m"},
	{"devpts", "/dev/pts", unix.MS_NOSUID | unix.MS_NOEXEC, "ptmxmode=0666,mode=0620,gid=5"},
	{"tmpfs", stub.SharedMemoryDir, restricted, "mode=1777"},
}

// deviceNodes are the character devices in the guest's /dev.
var deviceNodes = map[string]struct{ major, minor uint32 }{
	"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "tty": {5, 0},
	"net/tun": {10, 200},
}

// deviceLinks map the symbolic links in the guest's /dev to their targets.
var deviceLinks = map[string]string{
	"ptmx":   "pts/ptmx",
	"fd":     "/proc/self/fd",
	"stdin":  "/proc/self/fd/0",
	"stdout": "/proc/self/fd/1",
	"stderr": "/proc/self/fd/2",
}

// mountSystem gives the guest the /proc, /sys and /dev of a container, with none of the machine's own devices.
func mountSystem(cfg bootconfig.Config) error {
	for _, m := range systemMounts {
		if err := mount(m.kind, m.target, m.flags, m.options); err != nil {
			return err
		}
	}
	if err := populateDev(); err != nil {
		return err
	}
	if err := stub.SetSysctls(stub.Sysctls(stub.AllGroups)); err != nil {
		return err
	}
	readOnly := []string{"/proc/sysrq-trigger", "/proc/irq"}
	if !cfg.Containers { // a container engine writes there
		readOnly = append(readOnly, "/proc/sys")
	}
	for _, path := range readOnly {
		if unix.Mount(path, path, "", unix.MS_BIND, "") != nil {
			continue // not every kernel has each path
		}
		if err := unix.Mount("", path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|restricted, ""); err != nil {
			return err
		}
	}
	return nil
}

// populateDev creates deviceNodes and deviceLinks.
func populateDev() error {
	if err := os.Mkdir("/dev/net", 0o755); err != nil {
		return err
	}
	for name, node := range deviceNodes {
		if err := unix.Mknod("/dev/"+name, unix.S_IFCHR, int(unix.Mkdev(node.major, node.minor))); err != nil {
			return err
		}
		if err := os.Chmod("/dev/"+name, 0o666); err != nil {
			return err
		}
	}
	for name, target := range deviceLinks {
		if err := os.Symlink(target, "/dev/"+name); err != nil {
			return err
		}
	}
	return nil
}

// newCgroup creates the workload's cgroup with its limits. The guest sees that cgroup alone, read-only, so only the
// returned descriptor can change it.
func newCgroup(cfg bootconfig.Config) (*os.File, error) {
	const top, workload = stub.CgroupDir, stub.CgroupDir + "/workload"
	// Without nsdelegate, the workload could mount its own cgroup and lift its limits.
	if err := mount("cgroup2", top, restricted, "nsdelegate"); err != nil {
		return nil, err
	}
	if err := os.Mkdir(workload, 0o755); err != nil {
		return nil, err
	}
	for controller, needed := range map[string]bool{"memory": true, "pids": true, "cpu": cfg.CPUs > 0} {
		if err := os.WriteFile(top+"/cgroup.subtree_control", []byte("+"+controller), 0); err != nil && needed {
			return nil, lacksDriver("the "+controller+" cgroup controller", err)
		}
	}
	cgroup, err := os.Open(workload)
	if err != nil {
		return nil, err
	}
	limits := provider.Limits{Memory: cfg.Memory, Processes: cfg.Processes, CPUs: cfg.CPUs}
	if err := guest.LimitCgroup(cgroup, limits); err != nil {
		return nil, fmt.Errorf("the kernel lacks %w", err)
	}
	return cgroup, showOnly(workload, top)
}

// showOnly replaces the mount at top with a read-only one of its directory dir.
func showOnly(dir, top string) error {
	clone, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	if err := unix.Unmount(top, unix.MNT_DETACH); err != nil {
		return err
	}
	if err := unix.MoveMount(clone, "", unix.AT_FDCWD, top, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return err
	}
	return unix.Mount("", top, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|restricted, "")
}
