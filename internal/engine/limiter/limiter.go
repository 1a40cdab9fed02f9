//go:build linux

// Package limiter holds a sandbox to its limits on memory and processes where no cgroup can be had.
//
// [Run] works in the supervisor, outside the guest, so it depends neither on the agent nor on an owner that may be
// stopped. The owner follows it through a [Client].
//
// A meter measures the sandbox from /proc. It relies on running in the supervisor: process 1 of a PID namespace that
// holds the sandbox and nothing else, with a /proc of that namespace and with every capability over the guest. Any
// process may end while it is read, and what cannot be read counts as nothing.
package limiter

// A Config says what to enforce. A limit that is zero is not enforced.
type Config struct {
	// SharesKernel says that the guest's processes are the host's, so that the limiter can kill them.
	// Otherwise the limiter has the Client ask the agent to kill them.
	SharesKernel bool
	// Tmpfs lists the guest's filesystems in memory, if SharesKernel is set.
	Tmpfs  []string
	Memory Memory
	// Tasks is the count of processes and threads on the host past which the sandbox ends.
	Tasks int
}

// Memory holds the limits on memory, in bytes.
type Memory struct {
	// Threshold is the workload's use past which processes are killed.
	Threshold int64
	// Ceiling is the use that ends the sandbox. It is compared with all that the limiter cannot free by itself.
	Ceiling int64
	// CannotFree keeps a sandbox that is between Threshold and Ceiling from being ended, however long it stays there.
	CannotFree bool `json:"IsExcused"`
}

// Usage is a sandbox's use of memory, in bytes.
type Usage struct {
	// Workload is what is compared with [Memory.Threshold]. Total has the engine's overhead too.
	Workload, Total int64
}
