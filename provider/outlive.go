package provider

import (
	"context"
	"time"
)

// Outlive means that a sandbox can run on with no owner, and that another process can adopt it.
const Outlive Feature = "outlive"

// Outliver is implemented by the instances of an engine that declares [Outlive].
type Outliver interface {
	// SetTerms says how long the sandbox runs on once its owner has gone. Meanwhile it has no network, and its limits
	// hold. It then ends as at any owner's death. Terms with a zero For take that back, and Close ends the sandbox
	// whatever the terms. SetTerms is called again after each mount and resize, which an adopter must know of.
	SetTerms(ctx context.Context, terms Terms) error
	// Detach is like Close, but leaves the sandbox running under its terms.
	Detach()
}

// Terms bound the time that a sandbox spends with no owner.
type Terms struct {
	// For counts from when the owner goes.
	For time.Duration `json:"for"`
	// Deadline, if set, is the end of the sandbox's lifetime.
	Deadline time.Time `json:"deadline,omitzero"`
}

// End returns when a sandbox is to end whose owner went at the time since.
func (t Terms) End(since time.Time) time.Time {
	end := since.Add(t.For)
	if !t.Deadline.IsZero() && t.Deadline.Before(end) {
		return t.Deadline
	}
	return end
}

// Adopter is implemented by a [Provider] that declares [Outlive]. Its Reclaim ends a sandbox that has no owner.
type Adopter interface {
	// Unowned describes the sandbox that used dirs, whose owner has gone. It may be called before Probe.
	Unowned(dirs Dirs) Unowned
	// Adopt takes over a sandbox that runs with no owner, in this process or another, and perhaps in a later release.
	// cfg has the sandbox's ID, Dirs, KeepMark, Limits and Binds, and the new owner's Observe. info is what the
	// sandbox's first instance reported. The error wraps [ErrDead] if the sandbox has ended, or cannot be taken over.
	// After any other error it runs on.
	Adopt(ctx context.Context, cfg Config, info Info) (Instance, error)
}

// Unowned is the time that a sandbox spends with no owner. It is zero for a sandbox that ended with its owner.
type Unowned struct {
	// Until is when the sandbox ended or, if IsRunning, when it will.
	Since     time.Time `json:"since"`
	Until     time.Time `json:"until"`
	IsRunning bool      `json:"-"`
}
