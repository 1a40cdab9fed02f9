//go:build linux

package vmboot

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/provider"
)

const inert = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

func mount(kind, target string, flags uintptr, options string) error {
	return mountFrom(kind, kind, target, flags, options)
}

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

func devicePath(index int) string { return "/dev/vd" + string(rune('a'+index)) }

func diskDir(index int) string { return "/" + string(rune('a'+index)) }

func mountDisk(index int, flags uintptr, options string) (dir string, _ error) {
	device, err := awaitDevice(devicePath(index), os.O_RDONLY, "virtio_blk or virtio_mmio")
	if err != nil {
		return "", err
	}
	defer device.Close()
	dir = diskDir(index)
	return dir, mountFrom(device.Name(), "ext4", dir, flags|unix.MS_NODEV|unix.MS_NOATIME, options)
}

// mountSystem gives the guest what a container has, and none of the machine's devices.
func mountSystem() error {
	errs := []error{
		mount("proc", "/proc", inert, ""),
		mount("sysfs", "/sys", inert|unix.MS_RDONLY, ""),
		mount("tmpfs", "/dev", unix.MS_NOSUID, "mode=755,size=64m"),
		os.Mkdir("/dev/net", 0o755),
		mount("devpts", "/dev/pts", unix.MS_NOSUID|unix.MS_NOEXEC, "ptmxmode=0666,mode=0620,gid=5"),
		mount("tmpfs", "/dev/shm", inert, "mode=1777,size=64m"),
	}
	for name, number := range map[string][2]uint32{
		"null": {1, 3}, "zero": {1, 5}, "full": {1, 7}, "random": {1, 8}, "urandom": {1, 9}, "tty": {5, 0}, "net/tun": {10, 200},
	} {
		errs = append(errs, unix.Mknod("/dev/"+name, unix.S_IFCHR, int(unix.Mkdev(number[0], number[1]))), os.Chmod("/dev/"+name, 0o666))
	}
	for name, target := range map[string]string{
		"ptmx": "pts/ptmx", "fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	} {
		errs = append(errs, os.Symlink(target, "/dev/"+name))
	}
	for _, path := range []string{"/proc/sys", "/proc/sysrq-trigger", "/proc/irq"} {
		if unix.Mount(path, path, "", unix.MS_BIND, "") == nil { // not every kernel has each
			errs = append(errs, unix.Mount("", path, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|inert, ""))
		}
	}
	return errors.Join(errs...)
}

// newCgroup makes the workload's, where only the agent can reach it.
func newCgroup(cfg bootconfig.Config) (*os.File, error) {
	const top, workload = "/sys", "/sys/workload"
	// Without nsdelegate, the workload could mount its own cgroup and lift its limits.
	if err := mount("cgroup2", top, inert, "nsdelegate"); err != nil {
		return nil, err
	}
	defer unix.Unmount(top, unix.MNT_DETACH) //nolint:errcheck // sysfs will cover it anyway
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
	if err := guest.LimitCgroup(cgroup, provider.Limits{Memory: cfg.Memory, Processes: cfg.Processes, CPUs: cfg.CPUs}); err != nil {
		return nil, fmt.Errorf("the kernel lacks %w", err)
	}
	return cgroup, nil
}
