//go:build linux

package procmem

import "time"

// censusInterval is how often a UserKernel looks beyond the kernel's own process, which is the costly part.
const censusInterval = 250 * time.Millisecond

// A UserKernel measures a guest whose kernel is a process, as gVisor's is. That process keeps every page of the
// guest in files of memfd_create(2), and all the guest's other objects in its own heap.
type UserKernel struct {
	kernel int

	// The rest is from the last census.
	censused time.Time
	files    holdings
	overhead int64
	tasks    int
}

// NewUserKernel takes the kernel's process, once that has started its guest.
func NewUserKernel(kernel int) *UserKernel { return &UserKernel{kernel: kernel} }

// Measure returns a Sample without Holders, since only the guest knows its processes.
func (u *UserKernel) Measure(int64) Sample {
	if time.Since(u.censused) > censusInterval {
		u.takeCensus()
	}
	var inOpen int64
	for inode, path := range u.files.open {
		bytes, _ := sizeOfOpen(inode, path)
		inOpen += bytes
	}
	// The open files lack what is only mapped, or newer than the census. The resident pages lack what is not mapped.
	kernel := readProcess(u.kernel)
	return Sample{Workload: kernel.private + max(inOpen, kernel.shared), Overhead: u.overhead, Tasks: u.tasks}
}

func (u *UserKernel) takeCensus() {
	u.files = holdings{}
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
	u.censused = time.Now()
}
