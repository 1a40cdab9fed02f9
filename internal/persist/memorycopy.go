package persist

import (
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// leaseMemoryDir returns a private directory in memory, which goes with its lease.
func (s *Store) leaseMemoryDir() (_ *state.Lease, dir string, _ error) {
	tmpfs, err := hostfs.Resolve(s.opts.MemoryDir)
	if err != nil || !hostfs.IsInMemory(tmpfs) {
		return nil, "", &provider.Obstacle{
			Reason: s.opts.MemoryDir + " is not a tmpfs, so a memory image would reach a disk",
			Remedy: "set Config.MemoryDir",
		}
	}
	lease, err := s.opts.State.Acquire(state.Record{MemoryDir: tmpfs})
	if err != nil {
		return nil, "", err
	}
	dir = filepath.Join(lease.Memory(), "image")
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, "", errors.Join(err, lease.Remove())
	}
	return lease, dir, nil
}

// memoryCopies holds the decrypted images that are in use or kept warm. The zero value is empty.
type memoryCopies struct {
	// mu guards byKey, and the users and warmTimer of each copy.
	mu    sync.Mutex
	byKey map[memoryKey]*memoryCopy
}

type memoryKey struct{ namespace, snapshot string }

// A memoryCopy is a snapshot's memory, decrypted. Sandboxes that use it at one time share it.
type memoryCopy struct {
	store *Store
	key   memoryKey

	users int
	// warmTimer, while it is set, counts as one of the users.
	warmTimer *time.Timer

	// filling guards the rest, which are zero until fill has succeeded.
	filling sync.Mutex
	lease   *state.Lease
	dir     string
}

// acquireMemoryCopy returns the copy of a snapshot's memory, which may be empty yet. It must be released.
func (n *Namespace) acquireMemoryCopy(id string) *memoryCopy {
	all, key := &n.store.memoryCopies, memoryKey{n.Name, id}
	all.mu.Lock()
	defer all.mu.Unlock()
	if all.byKey == nil {
		all.byKey = map[memoryKey]*memoryCopy{}
	}
	if all.byKey[key] == nil {
		all.byKey[key] = &memoryCopy{store: n.store, key: key}
	}
	all.byKey[key].users++
	return all.byKey[key]
}

// fill has write put the image in a new directory, unless another user has done that.
func (c *memoryCopy) fill(write func(dir string) error) error {
	c.filling.Lock()
	defer c.filling.Unlock()
	if c.lease != nil {
		return nil
	}
	lease, dir, err := c.store.leaseMemoryDir()
	if err != nil {
		return err
	}
	if err := write(dir); err != nil {
		return errors.Join(err, lease.Remove())
	}
	c.lease, c.dir = lease, dir
	return nil
}

// keepWarm holds the copy for [Options.KeepWarm] from now.
func (c *memoryCopy) keepWarm() {
	all, period := &c.store.memoryCopies, c.store.opts.KeepWarm
	if period == 0 {
		return
	}
	all.mu.Lock()
	defer all.mu.Unlock()
	if c.warmTimer != nil {
		c.warmTimer.Reset(period)
		return
	}
	c.users++
	c.warmTimer = time.AfterFunc(period, c.stopKeepingWarm)
}

func (c *memoryCopy) stopKeepingWarm() {
	all := &c.store.memoryCopies
	all.mu.Lock()
	timer := c.warmTimer
	c.warmTimer = nil
	all.mu.Unlock()
	if timer != nil {
		timer.Stop()
		c.release()
	}
}

// DropWarmMemory deletes the decrypted images that no sandbox is using.
func (s *Store) DropWarmMemory() {
	s.memoryCopies.mu.Lock()
	copies := slices.Collect(maps.Values(s.memoryCopies.byKey))
	s.memoryCopies.mu.Unlock()
	for _, c := range copies {
		c.stopKeepingWarm()
	}
}

// release deletes the copy with its last user. It may be called on nil.
func (c *memoryCopy) release() {
	if c == nil {
		return
	}
	all := &c.store.memoryCopies
	all.mu.Lock()
	c.users--
	isLast := c.users == 0
	if isLast {
		delete(all.byKey, c.key)
	}
	all.mu.Unlock()
	if !isLast || c.lease == nil {
		return
	}
	if err := c.lease.Remove(); err != nil {
		c.store.opts.Logger.Warn("cannot remove a decrypted memory image", "error", err)
	}
}
