package pool

import (
	"context"
	"log/slog"
	"time"

	"github.com/sandbox/sandbox/internal/capacity"
)

// Config describes a pool.
type Config struct {
	// Min members are kept ready. Each claim that finds none raises that by one, up to Max.
	Min, Max int
	// MayClone allows a seed, and HasWarmUp makes one worth a try.
	MayClone, HasWarmUp bool

	Launcher Launcher
	Budget   *capacity.Budget
	Logger   *slog.Logger
}

// StartOptions say how one member is to start.
type StartOptions struct {
	// IsEvictable is set unless a claim is waiting for the member. Evict is then as in [capacity.Request].
	IsEvictable bool
	Evict       func()
	// IsFirst is set until a member has started afresh. Only then need a registry be asked about the image.
	IsFirst bool
}

// A Launcher starts the members of one configuration.
type Launcher interface {
	// Start starts a member afresh.
	Start(context.Context, StartOptions) (Member, error)
	// ReportFailure is told of a refill that failed. The pool will try again.
	ReportFailure(error)
}

// A Member is a sandbox in a pool.
type Member interface {
	// BootTime is how long the sandbox took to start.
	BootTime() time.Duration
	// Memory returns the bytes that it uses.
	Memory() int64

	// WarmUp prepares a member that was started afresh.
	WarmUp(context.Context) error
	// TakeSeed takes a memory snapshot.
	TakeSeed(context.Context) (Seed, error)
	// Disconnect takes away the network that the warm-up had. It fails if the sandbox has ended.
	Disconnect(context.Context) error

	// Answers asks the guest whether it lives. IsAlive is quicker, where the engine can vouch for the guest.
	Answers(context.Context) bool
	IsAlive(context.Context) bool
	// MakeShareFirm stops the budget from evicting the member. It reports false if that has happened.
	MakeShareFirm() bool

	// Ended is closed when the sandbox ends. End ends it, and Discard also waits for its release.
	Ended() <-chan struct{}
	End(cause error)
	Discard(cause error) error
}

// A Seed is a memory snapshot of a member that has been warmed up.
type Seed interface {
	// Clone starts a member from the snapshot.
	Clone(context.Context, StartOptions) (Member, error)
	// Remove deletes the snapshot, even if the context has ended.
	Remove(context.Context) error
}
