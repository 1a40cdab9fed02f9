package provider

import (
	"context"
	"time"
)

// Resizer is implemented by the instances of an engine that declares [Resize].
type Resizer interface {
	// Resize applies limits, which differ from the present limits only in Memory and CPUs, and only where the present
	// limits set those. Resize is never called during a save. If Memory is below what the workload holds, the error
	// wraps [ErrLimit]. After an error either the old limits still apply, or the sandbox has ended.
	Resize(ctx context.Context, limits Limits) error
}

// Meter is implemented by the instances of an engine that can measure a sandbox.
type Meter interface {
	// Usage returns the host's own measurements, without Disk. It does not wait for the guest.
	Usage() Usage
	// DiskUsage returns the bytes that count against the disk limit, and may ask the guest for them. It is called only
	// for a sandbox that has a disk limit.
	DiskUsage(ctx context.Context) (int64, error)
}

// RemoteMeter takes the place of [Meter] for an engine that is [Capabilities.Remote].
type RemoteMeter interface {
	// Measure returns what the sandbox uses, and may ask the guest.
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

// Watchdog is implemented by instances that learn of their end before [Instance.Done] is closed.
type Watchdog interface {
	// IsDoomed reports whether the sandbox has been killed. It does not wait for the guest.
	IsDoomed() bool
}
