//go:build linux

// Package limiter holds a sandbox to its limits on memory and processes where no cgroup can be had.
//
// [Run] works in the supervisor, outside the guest, so it depends neither on the agent nor on an owner that may
// be stopped. The owner follows it through a [Client].
package limiter

// A Config says what to enforce. A limit that is zero is not enforced.
type Config struct {
	// SharesKernel says that the guest's processes are the host's, so that the limiter can kill them.
	// Otherwise it has the Client ask the agent to.
	SharesKernel bool
	// Tmpfs lists the guest's filesystems in memory, if it SharesKernel.
	Tmpfs  []string
	Memory Memory
	// Tasks is the count of processes and threads on the host past which the sandbox ends.
	Tasks int
}

// Memory is the limits on memory, in bytes.
type Memory struct {
	// Threshold is the workload's use past which processes are killed.
	Threshold int64
	// Ceiling is the use that ends the sandbox. It is compared with all that the limiter cannot free by itself.
	Ceiling int64
	// IsExcused keeps a sandbox that is between the two from being ended, however long it stays there.
	IsExcused bool
}

// Usage is in bytes.
type Usage struct {
	// Workload is what is compared with [Memory.Threshold]. Total has the engine's overhead too.
	Workload, Total int64
}

// A request goes from the Client to Run, as a line of JSON.
type request struct {
	// ID, if not zero, asks for a report with the same.
	ID      int
	Memory  *Memory
	Measure bool
	// HasShed answers a report's Shed.
	HasShed bool
}

// A report goes the other way.
type report struct {
	ID    int
	Kills int
	Usage Usage
	// Shed asks for the agent to kill a process.
	Shed bool
	// Ending comes just before the limiter kills the sandbox.
	Ending ending
}

// An ending is why the limiter killed a sandbox.
type ending string

const (
	outOfMemory  ending = "memory"
	tooManyTasks ending = "tasks"
)
