// Package engine is the manager's side of a provider: it remembers the provider's probe, and has the provider
// clear up after a sandbox. It imports no provider. The packages below it are what the providers are built from.
package engine

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

const (
	// probeRetry is how long a failed probe stands, since its cause may pass.
	probeRetry = time.Minute
	// CleanupTimeout bounds a step of clearing up. It leaves an engine time to write out a guest's files.
	CleanupTimeout = 2 * time.Minute
)

// An Engine is a provider with the result of its probe. It is safe for concurrent use.
type Engine struct {
	provider.Provider
	state *state.Dir

	// probing guards the rest. It is a channel so that a context can give up on it.
	probing  chan struct{}
	probed   time.Time
	caps     provider.Capabilities
	obstacle *provider.Obstacle
}

// A Set holds a manager's engines, in the configured order.
type Set []*Engine

// NewSet probes no provider until its capabilities are wanted.
func NewSet(providers []provider.Provider, dir *state.Dir) Set {
	var set Set
	for _, p := range providers {
		set = append(set, &Engine{Provider: p, state: dir, probing: make(chan struct{}, 1)})
	}
	return set
}

// Named returns the engine of that name, or nil.
func (s Set) Named(name string) *Engine {
	for _, e := range s {
		if e.Name() == name {
			return e
		}
	}
	return nil
}

// For returns the engine of that name if it can act on a lease, and otherwise nil. The lease of a sandbox on another
// machine needs the same way there.
func (s Set) For(lease *state.Lease, name string) *Engine {
	if e := s.Named(name); e != nil && e.Record().Via == lease.Record.Via {
		return e
	}
	return nil
}

// Record returns that of a lease for the engine.
func (e *Engine) Record() state.Record {
	record := state.Record{Provider: e.Name()}
	if relayed, ok := e.Provider.(provider.Relayed); ok {
		record.Via = relayed.Via()
	}
	return record
}

// String lists the engines' names.
func (s Set) String() string {
	var names []string
	for _, e := range s {
		names = append(names, e.Name())
	}
	return strings.Join(names, ", ")
}

// Capabilities returns what the engine can do on this host, or else why it can do nothing. Both are copies.
func (e *Engine) Capabilities(ctx context.Context) (provider.Capabilities, *provider.Obstacle) {
	select {
	case e.probing <- struct{}{}:
		defer func() { <-e.probing }()
	case <-ctx.Done():
		return provider.Capabilities{}, asObstacle(ctx.Err())
	}
	if e.probed.IsZero() || e.obstacle != nil && time.Since(e.probed) > probeRetry {
		caps, err := e.probe(ctx)
		if ctx.Err() != nil {
			return provider.Capabilities{}, asObstacle(ctx.Err())
		}
		e.probed = time.Now()
		e.caps, e.obstacle = caps, asObstacle(err)
	}
	if e.obstacle != nil {
		return provider.Capabilities{}, new(*e.obstacle)
	}
	return description.CloneCapabilities(e.caps), nil
}

// probe runs under a lease, since a probe may start a sandbox that a crash would leave behind.
func (e *Engine) probe(ctx context.Context) (provider.Capabilities, error) {
	lease, err := e.state.Acquire(e.Record())
	if err != nil {
		return provider.Capabilities{}, err
	}
	caps, err := e.Probe(ctx, lease.Dirs)
	return caps, errors.Join(err, e.RemoveLease(ctx, lease))
}

func asObstacle(err error) *provider.Obstacle {
	if err == nil {
		return nil
	}
	if obstacle, ok := errors.AsType[*provider.Obstacle](err); ok {
		return obstacle
	}
	return &provider.Obstacle{Reason: err.Error()}
}

// ReclaimLease ends the processes, mounts and cgroups of a lease, and leaves its files. It works even
// if ctx has ended. If it fails, it abandons the lease, so that a later recovery tries again.
func (e *Engine) ReclaimLease(ctx context.Context, lease *state.Lease) error {
	ctx, cancel := CleanupContext(ctx)
	defer cancel()
	if err := e.Reclaim(ctx, lease.Dirs); err != nil {
		lease.Abandon()
		return fmt.Errorf("reclaim sandbox %s: %w", lease.ID, err)
	}
	return nil
}

// RemoveLease frees all that a lease stands for, its files included.
func (e *Engine) RemoveLease(ctx context.Context, lease *state.Lease) error {
	if err := e.ReclaimLease(ctx, lease); err != nil {
		return err
	}
	return lease.Remove()
}

// CleanupContext returns a context that ignores the end of ctx, and ends after CleanupTimeout.
func CleanupContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), CleanupTimeout)
}
