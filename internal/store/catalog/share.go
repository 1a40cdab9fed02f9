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
	// leaseSuffix ends the name of the local file that holds the entry of this machine's last lease on a name.
	leaseSuffix = ".lease"
	// releaseTimeout bounds the requests that give up a lease or a notice, which are made even after a cancellation.
	releaseTimeout = 10 * time.Second
)

// ErrNotShared reports a save that the remote store did not accept, and may accept later.
var ErrNotShared = errors.New("the remote store failed")

// Sharing says how to keep a catalog's names in a remote store. The catalog's own heads are then only a cache.
type Sharing struct {
	Remote Remote
	// Namespace keeps apart the names of catalogs that use one remote.
	Namespace string
	LeaseTime time.Duration
	// OnLost is called once a claim's lease may have ended, and again every second until the claim is released.
	OnLost func(*NameLock, error)
}

func (c *NameLock) leasePath() string {
	return strings.TrimSuffix(c.path, manifestSuffix) + leaseSuffix
}

// lastLease returns the lease that this machine last had on the claimed name. If there was none, mine is zero.
func (c *Catalog) lastLease(claim *NameLock, s Sharing) *lease {
	text, _ := os.ReadFile(claim.leasePath())
	mine, _ := parseEntry(string(text))
	dir := remoteNames + FileName("in", s.Namespace) + "/" + FileName(claim.Kind, claim.Name) + "/"
	return &lease{Sharing: s, bucket: bucket{s.Remote, c}, mine: mine, dir: dir}
}

// ReuseLease lets claim save under the lease that a dead process of this machine had. The save fails if another
// machine has taken over the name.
func (c *Catalog) ReuseLease(claim *NameLock, s Sharing) {
	if l := c.lastLease(claim, s); l.mine != (entry{}) {
		claim.lease = l
	}
}

// Share extends claim to all machines until it is released, by taking and renewing a lease. Unless isForRemoval is
// set, Share also brings the name's head up to date.
func (c *Catalog) Share(ctx context.Context, claim *NameLock, s Sharing, isForRemoval bool) error {
	err := c.share(ctx, claim, s, isForRemoval)
	switch {
	case errors.Is(err, ErrInUse):
		return claim.withName(err)
	case err != nil:
		return fmt.Errorf("share %s %q: %w", claim.Kind, claim.Name, err)
	}
	return nil
}

// withName adds the claimed name to an error that starts with ErrInUse.
func (c *NameLock) withName(err error) error { return fmt.Errorf("%w (%s %q)", err, c.Kind, c.Name) }

// share does the work of Share, whose errors lack the name.
func (c *Catalog) share(ctx context.Context, claim *NameLock, s Sharing, isForRemoval bool) error {
	l := c.lastLease(claim, s)
	began := time.Now()
	heads, err := l.acquire(ctx)
	if err != nil {
		return err
	}
	claim.lease = l
	claim.TookOver = l.tookOver
	claim.startRenewing(began)
	if err := hostfs.WriteFile(claim.leasePath(), []byte(l.mine.String())); err != nil {
		return err
	}
	if isForRemoval {
		return nil
	}
	return c.Do(ctx, func(t *Tx) error { return t.syncHead(ctx, claim, heads) })
}

// startRenewing runs keepLease in the background until c.stopRenewing is called.
func (c *NameLock) startRenewing(acquired time.Time) {
	ctx, stop := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	c.stopRenewing = func() {
		stop()
		<-stopped
	}
	go func() {
		defer close(stopped)
		c.keepLease(ctx, acquired)
	}()
}

// keepLease renews the lease until ctx ends. If the lease is lost, it calls OnLost every second instead.
func (c *NameLock) keepLease(ctx context.Context, acquired time.Time) {
	l := c.lease
	err := l.renewUntilLost(ctx, acquired)
	if err == nil {
		return
	}
	l.OnLost(c, err)
	for wake.Sleep(ctx, time.Second) {
		l.OnLost(c, err)
	}
}

// renewUntilLost renews the lease, which was last written at the time renewed. It returns why the lease was lost, or
// nil if ctx ends first. The lease counts as lost a sixth of its time early, since machines' clocks differ.
func (l *lease) renewUntilLost(ctx context.Context, renewed time.Time) error {
	var err error // of the last attempt
	pause := l.LeaseTime / 3
	for !errors.Is(err, errTakenOver) {
		began := time.Now().Add(pause)
		end := renewed.Add(l.LeaseTime * 5 / 6)
		if began.After(end) {
			return fmt.Errorf("the name's lease could not be renewed: %w", cmp.Or(err, context.DeadlineExceeded))
		}
		if !wake.Sleep(ctx, pause) {
			return nil
		}
		attempt, cancel := context.WithTimeout(ctx, min(time.Until(end), l.LeaseTime/6))
		err = l.renew(attempt)
		cancel()
		if err != nil {
			pause = l.LeaseTime / 30
			continue
		}
		renewed = began
		pause = l.LeaseTime / 3
	}
	return err
}

// syncHead makes the local head and the last of the bucket's heads agree. It pulls the bucket's save, or pushes a save
// that this machine has made without sharing since it last saw the bucket's.
func (t *Tx) syncHead(ctx context.Context, c *NameLock, heads []entry) error {
	latest, err := c.lease.lastHead(ctx, heads)
	if err != nil {
		return err
	}
	local, localErr := c.Head()
	if isNewerFormat(localErr) {
		return localErr
	}
	isAhead := localErr == nil && !local.IsShared
	place := last(heads).String()
	switch {
	case errors.Is(localErr, ErrNotFound) && latest == nil:
		return nil
	case len(heads) == 0, isAhead && (latest == nil || local.Follows == place):
		if localErr != nil {
			return localErr
		}
		s, err := t.Load(local.Snapshot)
		if err != nil {
			return err
		}
		return t.advanceShared(ctx, c, s, local)
	case isAhead:
		return errors.New("this machine and the remote store each have a save that the other lacks; " +
			"to take the store's, remove the name without sharing")
	case place < local.Follows:
		return objects.Corrupt("the remote store has gone back to an older save than this machine has seen")
	case latest == nil:
		return t.forgetLocal(c)
	case place == local.Follows:
		return nil
	}
	s, err := t.loadOrPull(ctx, latest.Snapshot, c.lease.Remote)
	if err != nil {
		return err
	}
	latest.Follows = place
	latest.IsShared = true
	return t.advanceLocal(c, s, *latest)
}

// loadOrPull returns a shared name's last save. If this store cannot load the save, it is pulled as a loose snapshot.
func (t *Tx) loadOrPull(ctx context.Context, id string, remote Remote) (Snapshot, error) {
	if s, err := t.Load(id); err == nil {
		return s, nil
	}
	p := t.newPull(id, remote)
	p.leavesMemory = t.Bucket != nil
	s, err := p.run(ctx, t.addLoose)
	if errors.Is(err, ErrNotFound) {
		return s, objects.Corrupt("the name's last save is missing: %v", err)
	}
	return s, err
}

// advanceShared makes head, which points at s, the name's head in the bucket and then in this store.
func (t *Tx) advanceShared(ctx context.Context, c *NameLock, s Snapshot, head Head) error {
	place, err := t.pushSave(ctx, c, s, head)
	switch {
	case errors.Is(err, errTakenOver):
		return c.withName(err)
	case err != nil:
		return fmt.Errorf("%w: %w", ErrNotShared, err)
	}
	head.Follows = place.String()
	head.IsShared = true
	return t.advanceLocal(c, s, head)
}

// pushSave sends the save s and its head to the bucket, and returns the head's entry.
func (t *Tx) pushSave(ctx context.Context, c *NameLock, s Snapshot, head Head) (entry, error) {
	if err := c.lease.markSave(ctx, s.ID); err != nil {
		return entry{}, err
	}
	if _, err := t.Push(ctx, s, c.lease.Remote); err != nil {
		return entry{}, err
	}
	// These two fields describe only a local copy of the head.
	head.Follows = ""
	head.IsShared = false
	return t.publish(ctx, c, &head)
}

// publish is like [lease.publish], and then deletes the covers of the name's other saves: those that have a mark, the
// save of the local head, and those in superseded.
func (t *Tx) publish(ctx context.Context, c *NameLock, head *Head, superseded ...string) (entry, error) {
	// The marks are listed first. If the bucket then accepts the head, none of them can be a later holder's.
	marked, err := c.lease.markedSaves(ctx)
	if err != nil {
		return entry{}, err
	}
	place, err := c.lease.publish(ctx, head)
	if err != nil {
		return place, err
	}
	superseded = append(superseded, marked...)
	if old, err := c.Head(); err == nil { // a save of the first release has no mark
		superseded = append(superseded, old.Snapshot)
	}
	if head != nil {
		superseded = slices.DeleteFunc(superseded, func(id string) bool { return id == head.Snapshot })
	}
	t.dropSaves(ctx, c.lease, superseded)
	return place, nil
}

// forgetShared removes the claimed name from the bucket, and reports whether the bucket had it, whole or damaged.
func (t *Tx) forgetShared(ctx context.Context, c *NameLock) (had bool, _ error) {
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
		t.dropSaves(ctx, c.lease, marked) // these are first saves that failed
		return false, nil
	default:
		superseded = []string{latest.Snapshot} // this machine's own head may be older
	}
	_, err = t.publish(ctx, c, nil, superseded...)
	return true, err
}

// stopSharing stops renewing the lease, and releases it. While a sandbox has unsaved changes, the lease is left
// to expire instead, so that this machine has time to recover them.
func (c *NameLock) stopSharing() {
	if c.stopRenewing != nil {
		c.stopRenewing()
	}
	if writer, _ := readWriter(c.writerPath()); writer == "" {
		c.ReleaseRemoteLease()
	}
}

// ReleaseRemoteLease releases the claim's lease, so that other machines can have the name at once. Call it for a lease
// that came from [Catalog.ReuseLease].
func (c *NameLock) ReleaseRemoteLease() {
	if c.lease != nil {
		ctx, cancel := context.WithTimeout(context.Background(), releaseTimeout)
		defer cancel()
		c.lease.release(ctx)
		c.lease = nil
		os.Remove(c.leasePath())
	}
}
