package provider

import (
	"context"
	"time"
)

// Resizer is implemented by the instances of an engine that declares [Resize].
type Resizer interface {
	// Resize is given limits that differ from the present ones only in Memory and
	// CPUs, and only where those are set. It is never called during a save. Memory
	// below what the workload holds is an error that wraps [ErrLimit]. After an
	// error the old limits stand, or the sandbox has ended.
	Resize(ctx context.Context, limits Limits) error
}

// Meter is implemented by the instances of an engine that can measure a sandbox.
type Meter interface {
	// Usage is the host's own measure, without Disk. It does not wait for the guest.
	Usage() Usage
	// DiskUsage may ask the guest. It is called only where there is a disk limit.
	DiskUsage(ctx context.Context) (int64, error)
}

// RemoteMeter takes the place of [Meter] for an engine that is [Capabilities.Remote].
type RemoteMeter interface {
	// Measure may ask the guest.
	Measure(ctx context.Context) (Usage, error)
}

// Usage is what a sandbox takes from the host. A figure that cannot be measured is zero.
type Usage struct {
	// CPU is the processor time so far, the engine's included.
	CPU time.Duration `json:"cpu"`
	// Memory is the bytes that the host cannot take back, the engine's included.
	Memory int64 `json:"memory"`
	// Disk is the bytes that count against the disk limit, as the guest reports them.
	Disk int64 `json:"disk"`
}

// Watchdog is implemented by instances that can tell of their end sooner than Done does.
type Watchdog interface {
	// IsDoomed reports whether the sandbox has been killed. It does not wait for the guest.
	IsDoomed() bool
}
