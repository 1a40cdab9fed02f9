package fileops

import (
	"context"
	"fmt"
	"io/fs"
	"sync"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const maxPendingChanges = 16 << 10

// ErrChangesLost ends a watch whose reader fell too far behind.
var ErrChangesLost = fmt.Errorf("%w: changes came faster than they were read", provider.ErrLimit)

// Changes is a [provider.Watcher] that is fed by Add, which never waits.
type Changes struct {
	// Stop is called by Close.
	Stop func()

	mu      sync.Mutex // guards the fields below
	changed wake.Cond
	pending []provider.FileEvent
	// isPlacing is set between the two halves of a draft's rename.
	isPlacing bool
	err       error
}

// Add queues a change, unless it repeats the last one or concerns a draft.
func (c *Changes) Add(change provider.FileEvent) {
	c.mu.Lock()
	defer c.mu.Unlock()
	isPlaced := c.isPlacing && change.Op == provider.FileCreated && !IsDraft(change.Path)
	c.isPlacing = IsDraft(change.Path) && change.Op == provider.FileRenamed
	switch n := len(c.pending); {
	case c.err != nil, IsDraft(change.Path), n > 0 && c.pending[n-1] == change:
		return
	case n >= maxPendingChanges:
		c.err = ErrChangesLost
	case isPlaced: // to a watcher, a whole file that is put in place has been written
		c.pending = append(c.pending, change, provider.FileEvent{Path: change.Path, Op: provider.FileWritten})
	default:
		c.pending = append(c.pending, change)
	}
	c.changed.Broadcast()
}

// Fail makes Next return err, after the changes that are queued.
func (c *Changes) Fail(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err == nil {
		c.err = err
	}
	c.changed.Broadcast()
}

// Next implements [provider.Watcher].
func (c *Changes) Next(ctx context.Context) (provider.FileEvent, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.pending) == 0 {
		if c.err != nil {
			return provider.FileEvent{}, c.err
		}
		if err := c.changed.Wait(ctx, &c.mu); err != nil {
			return provider.FileEvent{}, err
		}
	}
	change := c.pending[0]
	c.pending = c.pending[1:]
	return change, nil
}

// Close implements [provider.Watcher].
func (c *Changes) Close() error {
	c.Fail(fs.ErrClosed)
	c.Stop()
	return nil
}
