//go:build linux

package nested

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

// This file is for gVisor. Its cgroup v2 refuses the device filter of runc 1.1, so the guest gets version 1.

const restricted = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// plainControllers are mounted whole. gVisor enforces none of them, but containerd looks for each that it has.
var plainControllers = []string{"cpu", "cpuacct", "cpuset", "devices", "job", "memory"}

// A PidsCgroup counts the workload's processes, containers included. It takes the place of RLIMIT_NPROC, which does
// not bind a process that has CAP_SYS_ADMIN.
type PidsCgroup struct {
	// max is the cgroup's pids.max.
	max *os.File
}

// MountCgroups mounts the hierarchies of cgroup v1, and moves the calling thread into the cgroup that it returns. The
// guest sees that cgroup as the top of its hierarchy, so an engine makes its own below it.
func MountCgroups() (*PidsCgroup, error) {
	if err := unix.Mount("tmpfs", stub.CgroupDir, "tmpfs", restricted, "mode=755,size=4k"); err != nil {
		return nil, fmt.Errorf("mount %s: %w", stub.CgroupDir, err)
	}
	for _, controller := range plainControllers {
		if err := mountHierarchy(controller, path.Join(stub.CgroupDir, controller)); err != nil {
			return nil, err
		}
	}
	const shown = stub.CgroupDir + "/pids"
	if err := mountWorkloadPids(shown); err != nil {
		return nil, err
	}
	if err := os.WriteFile(shown+"/tasks", []byte(strconv.Itoa(unix.Gettid())), 0); err != nil {
		return nil, err
	}
	limit, err := os.OpenFile(shown+"/pids.max", os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	return &PidsCgroup{max: limit}, nil
}

// mountHierarchy creates the directory at, and mounts one controller there.
func mountHierarchy(controller, at string) error {
	if err := os.Mkdir(at, 0o755); err != nil {
		return err
	}
	if err := unix.Mount("cgroup", at, "cgroup", restricted, controller); err != nil {
		return fmt.Errorf("mount the %s cgroup controller: %w", controller, err)
	}
	return nil
}

// mountWorkloadPids makes a cgroup below the top one, which can have no limit, and mounts only that at the path at.
func mountWorkloadPids(at string) error {
	const top, workload = dir + "/pids", dir + "/pids/workload"
	if err := mountHierarchy("pids", top); err != nil {
		return err
	}
	for _, name := range []string{workload, at} {
		if err := os.Mkdir(name, 0o755); err != nil {
			return err
		}
	}
	bindErr := unix.Mount(workload, at, "", unix.MS_BIND, "")
	unmountErr := unix.Unmount(top, unix.MNT_DETACH)
	if err := errors.Join(bindErr, unmountErr); err != nil {
		return fmt.Errorf("mount %s: %w", at, err)
	}
	return os.Remove(top)
}

// Limit allows the workload that many processes and threads, beside the thread that called [MountCgroups].
func (c *PidsCgroup) Limit(processes int) error {
	_, err := c.max.WriteAt([]byte(strconv.Itoa(processes+1)), 0)
	return err
}
