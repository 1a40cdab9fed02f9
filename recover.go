package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// A Recovery is what became of a persistent sandbox, or of one with volumes, whose owner died.
type Recovery struct {
	// Listing is the sandbox as it was. Its name and volumes can be used again.
	Listing
	// Latest says that its files were saved as they were at the end. Otherwise its last save stands.
	Latest bool `json:"latest"`
	// Err, if set, wraps [ErrNotSaved] and says what was lost, and why.
	Err error `json:"-"`
}

// recoveringNote says that a lease's holder is saving what a dead sandbox left, so that its names are about to be free.
// leavingNote says that its owner has run out of time, and is about to leave that to the next [Open].
const (
	recoveringNote = state.Note[bool]("recovering.json")
	leavingNote    = state.Note[bool]("leaving.json")
)

var errOwnerDied = errors.New("its owner died")

// Recovered lists what [Open] brought back, in all namespaces. What is found later comes as an [EventRecovered].
func (m *Manager) Recovered() []Recovery { return slices.Clone(m.recovered) }

// recoverAbandoned takes only leases that no live process holds.
func (s *shared) recoverAbandoned(ctx context.Context) (all []Recovery) {
	var mu sync.Mutex
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for lease, err := range s.state.Abandoned() {
		group.Go(func() error {
			var recovery *Recovery
			if err == nil {
				recovery, err = s.recover(ctx, lease)
			}
			if err != nil && ctx.Err() == nil {
				s.cfg.Logger.WarnContext(ctx, "cannot reclaim an abandoned sandbox", "error", err)
			}
			mu.Lock()
			defer mu.Unlock()
			if recovery != nil {
				all = append(all, *recovery)
			}
			return nil
		})
		if ctx.Err() != nil {
			break
		}
	}
	_ = group.Wait() // none fails
	return all
}

// recover ends a lease. It returns nil if nothing of it was to last.
func (s *shared) recover(ctx context.Context, lease *state.Lease) (*Recovery, error) {
	j, _ := readJournal(lease)
	listed := j.listingOr(lease)
	providerName := cmp.Or(j.providerOr(lease.Record.Provider), listed.Provider)
	e := s.engine(providerName)
	switch {
	case providerName == "":
		return nil, s.dropScratch(ctx, lease)
	case e == nil:
		lease.Abandon() // for a manager that has its provider
		return nil, nil
	}
	if err := reclaim(ctx, e, lease); err != nil {
		return nil, err
	}
	m, err := s.in(listed.Namespace)
	if err != nil {
		return nil, lease.Remove()
	}
	m.recoverLog(ctx, listed.Log)
	b := newBox(m, e, lease)
	defer b.hurry()
	releaseNames := sync.OnceFunc(func() {
		for _, name := range b.names() {
			name.release()
		}
	})
	defer releaseNames()
	_ = recoveringNote.Write(lease, true) // without it, a name that is wanted meanwhile is merely in use
	_ = leavingNote.Remove(lease)         // which would only make an Open wait
	if err := b.revive(ctx, listed, j, b.takeBack); err != nil {
		lease.Abandon()
		return nil, err
	}
	if len(b.names()) == 0 && remainsNote.Exists(lease) { // its owner died as it was keeping them
		_, err := s.keepRemains(ctx, lease)
		return nil, err
	}
	if len(b.names()) == 0 {
		return nil, lease.Remove()
	}
	// In a lease of version 1, only the names' marks keep the trees.
	_ = m.space.catalog.Do(ctx, func(t *catalog.Tx) error { return t.KeepTreesFor(ctx, lease.ID, j.lowerTrees()) })

	shortfall, failure := b.salvage(ctx)
	if mustWait(ctx, failure) {
		lease.Abandon()
		return nil, failure
	}
	if err := reclaim(ctx, e, lease); err != nil {
		return nil, err
	}
	listed = b.withKeptName(listed)
	outcome, err := b.endLease(ctx, failure, errOwnerDied, func() {
		for _, name := range b.names() {
			name.EndLease()
		}
		releaseNames()
	})
	listed.Losses = b.Info().Losses
	recovery := &Recovery{Listing: listed, Latest: failure == nil, Err: errors.Join(shortfall, outcome)}
	s.emit(Event{Kind: EventRecovered, Sandbox: listed, Err: recovery.Err})
	return recovery, err
}

// A claimer gives a revived sandbox one of the names that it had, or nil if that is not to be saved.
type claimer func(ctx context.Context, kind, name string) (*nameLock, error)

// revive gives a box as much of a dead sandbox as a save needs. j is zero if there is no journal.
func (b *box) revive(ctx context.Context, listed Listing, j journal, claim claimer) (err error) {
	b.info.Name, b.info.Log, b.info.Persistence, b.info.ImageID = listed.Name, listed.Log, listed.Persistence, j.ImageID
	b.keepLevel, b.createdFrom = j.Keep, j.Settings.From
	if b.name, err = claim(ctx, catalog.Sandbox, listed.Name); err != nil {
		return err
	}
	if b.name == nil {
		if b.spare, err = claim(ctx, catalog.Sandbox, spareName(b.lease.ID)); err != nil {
			return err
		}
	}
	mounts := j.Settings.Mounts
	if len(j.Layers) == 0 {
		j.Layers = make([]journaledLayer, 1+len(listed.Volumes))
		for _, volume := range listed.Volumes {
			mounts = append(mounts, Mount{Volume: volume})
		}
	}
	b.base.Tree, b.parent = j.Layers[0].Lower, j.Layers[0].Parent
	for i, had := range mounts {
		m := &mount{Mount: had, lower: catalog.Checkout{Tree: j.Layers[i+1].Lower}, parent: j.Layers[i+1].Parent}
		if m.volume, err = claim(ctx, catalog.Volume, had.Volume); err != nil {
			return err
		}
		b.mounts = append(b.mounts, m)
	}
	if len(b.names()) == 0 {
		return nil
	}
	if b.spec, err = j.Settings.with(Spec{}); err == nil {
		b.identity, err = j.Settings.identity()
	}
	caps, obstacle := b.shared.probe(ctx, b.engine)
	if b.info.Capabilities = caps; obstacle != nil {
		return fmt.Errorf("recover sandbox %s: %w", b.lease.ID, obstacle)
	}
	return err
}

// takeBack returns nil if the name is no longer this sandbox's to write.
func (b *box) takeBack(ctx context.Context, kind, name string) (*nameLock, error) {
	space := b.manager().space
	// Another process may hold it for a moment, to see who had it.
	for deadline := time.Now().Add(b.shared.cfg.KillGrace); name != "" && space.catalog.Writer(kind, name) == b.lease.ID; time.Sleep(5 * time.Millisecond) {
		taken, err := space.catalog.Take(kind, name)
		switch {
		case err == nil && space.catalog.Writer(kind, name) == b.lease.ID:
			if s, isShared := b.manager().sharing(); isShared {
				space.catalog.ShareAsBefore(taken, s)
			}
			return &nameLock{Claim: taken}, nil
		case err == nil:
			taken.Release()
		case !errors.Is(err, ErrInUse) || ctx.Err() != nil || time.Now().After(deadline):
			return nil, err
		}
	}
	return nil, nil
}

// take shares the lock that is given, or else takes a new one. If the name's last
// holder died, what that left is saved first.
func (m *Manager) take(ctx context.Context, kind, name string, held *nameLock) (*nameLock, error) {
	if held != nil {
		held.others.Add(1)
		return held, nil
	}
	taken, recovered, err := m.takeAfterRecovery(ctx, kind, name)
	if err != nil {
		return nil, err
	}
	if err := m.share(ctx, taken, false); err != nil {
		return nil, err
	}
	lock := &nameLock{Claim: taken}
	if err := m.bringUpToDate(ctx, lock, recovered); err != nil {
		lock.release()
		return nil, err
	}
	return lock, nil
}

// takeAfterRecovery also returns the id of the dead sandbox that it last recovered or waited for, if any.
func (m *Manager) takeAfterRecovery(ctx context.Context, kind, name string) (_ *catalog.Claim, recovered string, _ error) {
	var deadline time.Time
	for {
		taken, err := m.space.catalog.Take(kind, name)
		writer := m.space.catalog.Writer(kind, name)
		isEnding := func() bool { return recoveringNote.IsIn(m.state, writer) || leavingNote.IsIn(m.state, writer) }
		switch {
		case writer != "" && writer != recovered && (err == nil || isEnding()):
			if err == nil {
				taken.Release()
			}
			if err := m.recoverWriter(ctx, writer); err != nil {
				return nil, "", fmt.Errorf("%s %q: its last owner died: %w", kind, name, err)
			}
			recovered, deadline = writer, time.Now().Add(m.cfg.KillGrace)
		case errors.Is(err, ErrInUse) && (writer == "" || writer == recovered) && time.Now().Before(deadline) && ctx.Err() == nil:
			time.Sleep(5 * time.Millisecond) // whoever ended the lease is about to release the name
		default:
			return taken, recovered, err
		}
	}
}

// bringUpToDate gives a name that has just been taken the newest files there are, or else notes what it lacks.
func (m *Manager) bringUpToDate(ctx context.Context, name *nameLock, recovered string) error {
	if name.TookOver {
		why := "the machine that had it stopped renewing its lease"
		if _, err := m.noteFallback(ctx, name, why); err != nil {
			return err
		}
	}
	if recovered != "" && m.space.catalog.Writer(name.Kind, name.Name) == recovered {
		why := "sandbox " + recovered + " had it, and ended without a save"
		if _, err := m.noteFallback(ctx, name, why); err != nil {
			return err
		}
		if err := name.ClearWriter(recovered); err != nil {
			return err
		}
	}
	return m.retryRemains(ctx, name)
}

func (s *shared) recoverWriter(ctx context.Context, id string) error {
	lease, err := s.state.Await(ctx, id)
	if err != nil {
		return err
	}
	j, _ := readJournal(lease)
	if name := j.providerOr(lease.Record.Provider); name != "" && s.engine(name) == nil {
		lease.Abandon()
		return fmt.Errorf("%w: what it left is saved by a manager that has the provider %.64q", ErrInUse, name)
	}
	_, err = s.recover(ctx, lease)
	return err
}

// awaitLeaving waits for the owners that are about to abandon a sandbox, so that [Open] finds it.
func (s *shared) awaitLeaving(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, reclaimTimeout)
	defer cancel()
	for id := range leavingNote.Each(s.state) {
		if lease, err := s.state.Await(ctx, id); err == nil {
			lease.Abandon()
		}
	}
}
