//go:build linux

package guest

import (
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// workloadCapabilities are all the capabilities that root in the workload can have: enough to own the guest's files
// and processes, and nothing over mounts, devices, networks or the agent.
var workloadCapabilities = []int{
	unix.CAP_AUDIT_WRITE, unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_KILL,
	unix.CAP_NET_BIND_SERVICE, unix.CAP_SETFCAP, unix.CAP_SETGID, unix.CAP_SETPCAP, unix.CAP_SETUID,
	unix.CAP_SYS_CHROOT,
}

// engineCapabilities are added in a guest that may run containers. Those that no container engine needs stay out, such
// as the ones over modules, raw devices, the clock and reboots.
var engineCapabilities = []int{
	unix.CAP_BPF, unix.CAP_DAC_READ_SEARCH, unix.CAP_IPC_LOCK, unix.CAP_IPC_OWNER, unix.CAP_MKNOD, unix.CAP_NET_ADMIN,
	unix.CAP_NET_RAW, unix.CAP_SYS_ADMIN, unix.CAP_SYS_NICE, unix.CAP_SYS_PTRACE, unix.CAP_SYS_RESOURCE,
}

// narrowBoundingSet drops all capabilities but those in kept from the calling thread's bounding set.
func narrowBoundingSet(kept []int) error {
	for capability := 0; ; capability++ {
		held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, uintptr(capability), 0, 0, 0)
		if errors.Is(err, unix.EINVAL) {
			return nil // past the kernel's last capability
		}
		if err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
		if held != 1 || slices.Contains(kept, capability) {
			continue
		}
		if err := unix.Prctl(unix.PR_CAPBSET_DROP, uintptr(capability), 0, 0, 0); err != nil {
			return fmt.Errorf("drop capability %d: %w", capability, err)
		}
	}
}

// narrowOwnSets empties the calling thread's inheritable set, which an engine may have filled and which root's
// programs would get despite the bounding set. It also drops CAP_SYS_ADMIN from the effective set, so that the
// thread's forks count against the process limit.
func narrowOwnSets() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData // the low and the high 32 capabilities
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	before := sets
	sets[0].Effective &^= 1 << unix.CAP_SYS_ADMIN
	sets[0].Inheritable = 0
	sets[1].Inheritable = 0
	if sets == before {
		return nil
	}
	return unix.Capset(&header, &sets[0])
}
