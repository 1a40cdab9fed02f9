package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/hostfs"
)

const (
	// leaseSuffix is that of a file which names the lease that this machine last had.
	leaseSuffix = ".lease"
	timeToLetGo = 10 * time.Second
)

// Sharing makes a remote store the home of a catalog's names. Its own heads are then a cache.
type Sharing struct {
	Remote Remote
	// Namespace keeps apart the catalogs that have one remote.
	Namespace string
	LeaseTime time.Duration
	// OnLost is called, again and again, from when a claim's lease may have ended until its release.
	OnLost func(*Claim, error)
}

func (c *Claim) leasePath() string { return strings.TrimSuffix(c.path, manifestSuffix) + leaseSuffix }

// lastLease has a zero entry if this machine has none.
func (c *Catalog) lastLease(claim *Claim, s Sharing) *lease {
	text, _ := os.ReadFile(claim.leasePath()) // then there is none
	last, _ := parseEntry(string(text))
	return &lease{Sharing: s, catalog: c, mine: last, dir: remoteNames + FileName("in", s.Namespace) + "/" + FileName(claim.Kind, claim.Name) + "/"}
}

// ShareAsBefore lets a claim save under the lease that a dead process had, unless another machine has taken that over.
func (c *Catalog) ShareAsBefore(claim *Claim, s Sharing) {
	if l := c.lastLease(claim, s); l.mine != (entry{}) {
		claim.lease = l
	}
}

// Share extends a claim to all machines until its release, and brings its head up to date.
func (c *Catalog) Share(ctx context.Context, claim *Claim, s Sharing) (err error) {
	defer func() {
		if errors.Is(err, ErrInUse) {
			err = fmt.Errorf("%s %q is %w", claim.Kind, claim.Name, err)
		} else if err != nil {
			err = fmt.Errorf("share %s %q: %w", claim.Kind, claim.Name, err)
		}
	}()
	l, began := c.lastLease(claim, s), time.Now()
	heads, err := l.acquire(ctx)
	if err != nil {
		return err
	}
	claim.lease = l
	renewing, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	claim.stopRenewing = func() {
		stop()
		<-stopped
	}
	go func() {
		defer close(stopped)
		claim.keepLease(renewing, began)
	}()
	if err := hostfs.WriteFile(claim.leasePath(), []byte(claim.lease.mine.String())); err != nil {
		return err
	}
	return c.Do(ctx, func(t *Tx) error { return t.catchUp(ctx, claim, heads) })
}

// keepLease gives up a sixth of the lease early, for clocks that differ.
func (c *Claim) keepLease(ctx context.Context, renewed time.Time) {
	l := c.lease
	wait := func(pause time.Duration) bool {
		select {
		case <-time.After(pause):
			return true
		case <-ctx.Done():
			return false
		}
	}
	var err error
	for pause := l.LeaseTime / 3; !errors.Is(err, errTakenOver); {
		began, end := time.Now().Add(pause), renewed.Add(l.LeaseTime*5/6)
		if began.After(end) {
			err = fmt.Errorf("its lease could not be renewed: %w", cmp.Or(err, context.DeadlineExceeded))
			break
		}
		if !wait(pause) {
			return
		}
		attempt, cancel := context.WithTimeout(ctx, min(time.Until(end), l.LeaseTime/6))
		if err, pause = l.renew(attempt), l.LeaseTime/30; err == nil {
			renewed, pause = began, l.LeaseTime/3
		}
		cancel()
	}
	for l.OnLost(c, err); wait(time.Second); {
		l.OnLost(c, err)
	}
}

// catchUp takes the remote's head. If it has never had one, it gets this machine's.
func (t *Tx) catchUp(ctx context.Context, c *Claim, heads []entry) error {
	local, localErr := c.Head()
	if len(heads) == 0 {
		if errors.Is(localErr, ErrNotFound) {
			return nil
		}
		s, err := t.Load(local.Snapshot)
		if err = cmp.Or(localErr, err); err != nil {
			return err
		}
		return t.share(ctx, c, s, local)
	}
	latest, err := c.lease.get(ctx, heads[len(heads)-1])
	switch {
	case err != nil:
		return err
	case latest.Head == nil && errors.Is(localErr, ErrNotFound):
		return nil
	case latest.Head == nil:
		return t.forgetHere(c)
	}
	s, err := t.Load(latest.Head.Snapshot)
	if err != nil {
		if s, err = t.Pull(ctx, latest.Head.Snapshot, c.lease.Remote); errors.Is(err, ErrNotFound) {
			err = fmt.Errorf("its last save is missing: %v", err) //nolint:errorlint // the name itself was found
		}
	}
	if err != nil || local.Snapshot == s.ID {
		return err
	}
	return t.advanceHere(c, s, *latest.Head)
}

func (t *Tx) share(ctx context.Context, c *Claim, s Snapshot, head Head) error {
	if _, err := t.Push(ctx, s, c.lease.Remote); err != nil {
		return err
	}
	return t.publish(ctx, c, &head)
}

// publish also deletes the cover of the save before, which has the key to its memory.
func (t *Tx) publish(ctx context.Context, c *Claim, head *Head) error {
	if err := c.lease.publish(ctx, head); err != nil {
		return fmt.Errorf("%s %q: %w", c.Kind, c.Name, err)
	}
	if old, err := c.Head(); err == nil && (head == nil || head.Snapshot != old.Snapshot) {
		if _, pinned := t.Standing(old.Snapshot); !pinned {
			_ = c.lease.Remote.Delete(ctx, remoteCovers+old.Snapshot) // nothing refers to it
		}
	}
	return nil
}

// letGo leaves the lease to expire while a save is still owed.
func (c *Claim) letGo() {
	if c.stopRenewing != nil {
		c.stopRenewing()
	}
	if writer, _ := readWriter(c.writerPath()); writer == "" {
		c.EndLease()
	}
}

// EndLease lets other machines have a name that was taken with [Catalog.ShareAsBefore].
func (c *Claim) EndLease() {
	if c.lease != nil {
		ctx, cancel := context.WithTimeout(context.Background(), timeToLetGo)
		defer cancel()
		c.lease.release(ctx)
		c.lease = nil
		os.Remove(c.leasePath())
	}
}
