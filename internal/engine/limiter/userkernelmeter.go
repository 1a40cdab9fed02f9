//go:build linux

package limiter

import "time"

// scanInterval is how often a userKernelMeter lists processes and descriptors, which is the costly part of a
// measurement.
const scanInterval = 250 * time.Millisecond

// A userKernelMeter measures a guest whose kernel is a process, as gVisor's is. That process keeps every page of the
// guest in files of memfd_create(2), and all the guest's other objects in its own heap.
type userKernelMeter struct {
	kernel int

	// The remaining fields are from the last scanProcesses.
	scannedAt time.Time
	files     sharedObjects
	overhead  int64
	tasks     int
}

// newUserKernelMeter returns a meter for the kernel's process, which must have started its guest.
func newUserKernelMeter(kernel int) *userKernelMeter { return &userKernelMeter{kernel: kernel} }

// Measure returns a sample without Candidates, since only the guest knows its processes.
func (u *userKernelMeter) Measure(int64) sample {
	if time.Since(u.scannedAt) > scanInterval {
		u.scanProcesses()
	}
	var inOpen int64
	for inode, path := range u.files.open {
		bytes, _ := sizeOfOpen(inode, path)
		inOpen += bytes
	}
	// The open files lack what is only mapped, or newer than the last scan. The resident pages lack what is not mapped.
	kernel := readProcess(u.kernel)
	return sample{Workload: kernel.private + max(inOpen, kernel.shared), Overhead: u.overhead, Tasks: u.tasks}
}

// scanProcesses lists the kernel's open files, and counts the tasks and the overhead of all the sandbox's processes on
// the host.
func (u *userKernelMeter) scanProcesses() {
	u.files = sharedObjects{}
	u.files.readDescriptors(u.kernel)

	processes := listProcesses(u.kernel)
	u.tasks = countTasks(processes)
	u.overhead = int64(u.tasks) * taskCost
	for _, space := range byAddressSpace(processes) {
		u.overhead += space[0].pageTables
		if space[0].pid != u.kernel {
			u.overhead += space[0].private
		}
	}
	u.scannedAt = time.Now()
}
