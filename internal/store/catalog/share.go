package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// leaseSuffix is that of a file which names the lease that this machine last had.
	leaseSuffix = ".lease"
	timeToLetGo = 10 * time.Second
)

// ErrNotShared is a save that the remote store did not take, and may take later.
var ErrNotShared = errors.New("the remote store failed")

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
	mine, _ := parseEntry(string(text))
	return &lease{Sharing: s, bucket: bucket{s.Remote, c}, mine: mine, dir: remoteNames + FileName("in", s.Namespace) + "/" + FileName(claim.Kind, claim.Name) + "/"}
}

// ShareAsBefore lets a claim save under the lease that a dead process had, unless another machine has taken that over.
func (c *Catalog) ShareAsBefore(claim *Claim, s Sharing) {
	if l := c.lastLease(claim, s); l.mine != (entry{}) {
		claim.lease = l
	}
}

// Share extends a claim to all machines until its release. Unless the name is
// to be removed, it brings its head up to date.
func (c *Catalog) Share(ctx context.Context, claim *Claim, s Sharing, isForRemoval bool) (err error) {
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
	claim.lease, claim.TookOver = l, l.tookOver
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
	if err := hostfs.WriteFile(claim.leasePath(), []byte(claim.lease.mine.String())); err != nil || isForRemoval {
		return err
	}
	return c.Do(ctx, func(t *Tx) error { return t.catchUp(ctx, claim, heads) })
}

// keepLease gives up a sixth of the lease early, for clocks that differ.
func (c *Claim) keepLease(ctx context.Context, renewed time.Time) {
	l := c.lease
	var err error
	for pause := l.LeaseTime / 3; !errors.Is(err, errTakenOver); {
		began, end := time.Now().Add(pause), renewed.Add(l.LeaseTime*5/6)
		if began.After(end) {
			err = fmt.Errorf("its lease could not be renewed: %w", cmp.Or(err, context.DeadlineExceeded))
			break
		}
		if !wake.After(ctx, pause) {
			return
		}
		attempt, cancel := context.WithTimeout(ctx, min(time.Until(end), l.LeaseTime/6))
		if err, pause = l.renew(attempt), l.LeaseTime/30; err == nil {
			renewed, pause = began, l.LeaseTime/3
		}
		cancel()
	}
	for l.OnLost(c, err); wake.After(ctx, time.Second); {
		l.OnLost(c, err)
	}
}

// catchUp takes the remote's head, or gives it one that this machine has saved alone since.
func (t *Tx) catchUp(ctx context.Context, c *Claim, heads []entry) error {
	latest, err := c.lease.lastHead(ctx, heads)
	if err != nil {
		return err
	}
	local, localErr := c.Head()
	if isNewer(localErr) {
		return localErr
	}
	isAhead := localErr == nil && !local.IsShared
	switch place := last(heads).String(); {
	case errors.Is(localErr, ErrNotFound) && latest == nil:
		return nil
	case len(heads) == 0, isAhead && (latest == nil || local.Follows == place):
		s, err := t.Load(local.Snapshot)
		if err = cmp.Or(localErr, err); err != nil {
			return err
		}
		return t.advanceShared(ctx, c, s, local)
	case isAhead:
		return errors.New("this machine and the remote store each have a save that the other lacks; to take the store's, remove the name without sharing")
	case place < local.Follows:
		return objects.Corrupt("the remote store has gone back to an older save than this machine has seen")
	case latest == nil:
		return t.forgetHere(c)
	case place == local.Follows:
		return nil
	}
	s, err := t.Load(latest.Snapshot)
	if err != nil {
		if s, err = t.pullWith(ctx, latest.Snapshot, c.lease.Remote, t.addLoose); errors.Is(err, ErrNotFound) {
			err = objects.Corrupt("its last save is missing: %v", err)
		}
	}
	if err != nil {
		return err
	}
	latest.Follows, latest.IsShared = last(heads).String(), true
	return t.advanceHere(c, s, *latest)
}

func (t *Tx) advanceShared(ctx context.Context, c *Claim, s Snapshot, head Head) error {
	var place entry
	err := c.lease.markSave(ctx, s.ID)
	if err == nil {
		_, err = t.Push(ctx, s, c.lease.Remote)
	}
	if head.Follows, head.IsShared = "", false; err == nil {
		place, err = t.publish(ctx, c, &head)
	}
	switch {
	case errors.Is(err, errTakenOver):
		return fmt.Errorf("%s %q is %w", c.Kind, c.Name, err)
	case err != nil:
		return fmt.Errorf("%w: %w", ErrNotShared, err)
	}
	head.Follows, head.IsShared = place.String(), true
	return t.advanceHere(c, s, head)
}

// publish also deletes the covers of the name's other saves, of which superseded are some.
func (t *Tx) publish(ctx context.Context, c *Claim, head *Head, superseded ...string) (entry, error) {
	// The marks are listed first. If the head is then taken, none of them can be a later holder's.
	marked, err := c.lease.markedSaves(ctx)
	if err != nil {
		return entry{}, err
	}
	place, err := c.lease.publish(ctx, head)
	if err != nil {
		return place, err
	}
	superseded = append(superseded, marked...)
	if old, err := c.Head(); err == nil { // which has no mark if the first release saved it
		superseded = append(superseded, old.Snapshot)
	}
	if head != nil {
		superseded = slices.DeleteFunc(superseded, func(id string) bool { return id == head.Snapshot })
	}
	t.dropSaves(ctx, c.lease, superseded)
	return place, nil
}

// forgetShared reports whether the remote store had the name, whole or damaged.
func (t *Tx) forgetShared(ctx context.Context, c *Claim) (had bool, _ error) {
	marked, err := c.lease.markedSaves(ctx)
	if err != nil {
		return false, err
	}
	heads, err := c.lease.confirm(ctx)
	if err != nil {
		return false, err
	}
	latest, err := c.lease.lastHead(ctx, heads)
	var superseded []string
	switch {
	case errors.Is(err, objects.ErrCorrupt):
	case err != nil:
		return false, err
	case latest == nil:
		t.dropSaves(ctx, c.lease, marked) // of first saves that failed
		return false, nil
	default:
		superseded = []string{latest.Snapshot} // this machine's own head may be older
	}
	_, err = t.publish(ctx, c, nil, superseded...)
	return true, err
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
