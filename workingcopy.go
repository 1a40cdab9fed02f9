package sandbox

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/store/state"
)

// A workingCopy is a snapshot's memory, decrypted. Sandboxes that use it at one time share it.
type workingCopy struct {
	owner *shared
	key   [2]string
	// These are guarded by owner.mu. While the timer is set, it is one of the users.
	users int
	timer *time.Timer

	filling sync.Mutex
	lease   *state.Lease // nil until it is filled
	dir     string
}

func (m *Manager) workingCopy(id string) *workingCopy {
	m.mu.Lock()
	defer m.mu.Unlock()
	key := [2]string{m.space.name, id}
	if m.copies[key] == nil {
		m.copies[key] = &workingCopy{owner: m.shared, key: key}
	}
	m.copies[key].users++
	return m.copies[key]
}

func (c *workingCopy) fill(write func(dir string) error) error {
	c.filling.Lock()
	defer c.filling.Unlock()
	if c.lease != nil {
		return nil
	}
	lease, dir, err := c.owner.leaseMemory()
	if err != nil {
		return err
	}
	if err := write(dir); err != nil {
		return errors.Join(err, lease.Remove())
	}
	c.lease, c.dir = lease, dir
	return nil
}

// keepWarm holds the copy for [Config.KeepWarm] from now.
func (c *workingCopy) keepWarm() {
	s := c.owner
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.cfg.KeepWarm == 0:
	case c.timer == nil:
		c.users++
		c.timer = time.AfterFunc(s.cfg.KeepWarm, c.letCool)
	default:
		c.timer.Reset(s.cfg.KeepWarm)
	}
}

func (c *workingCopy) letCool() {
	c.owner.mu.Lock()
	timer := c.timer
	c.timer = nil
	c.owner.mu.Unlock()
	if timer != nil {
		timer.Stop()
		c.release()
	}
}

// dropWarmCopies spares those that sandboxes are using.
func (s *shared) dropWarmCopies() {
	s.mu.Lock()
	all := slices.Collect(maps.Values(s.copies))
	s.mu.Unlock()
	for _, c := range all {
		c.letCool()
	}
}

// release may be called on nil.
func (c *workingCopy) release() {
	if c == nil {
		return
	}
	c.owner.mu.Lock()
	c.users--
	isLast := c.users == 0
	if isLast {
		delete(c.owner.copies, c.key)
	}
	c.owner.mu.Unlock()
	if isLast && c.lease != nil {
		if err := c.lease.Remove(); err != nil {
			c.owner.cfg.Logger.Warn("cannot remove a decrypted memory image", "error", err)
		}
	}
}
