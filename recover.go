package sandbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/state"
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

var errRestarted = errors.New("the host may have restarted before the files reached its disk")

const recoveringNote = state.Note[bool]("recovering.json")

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
	e := s.engine(lease.Record.Provider)
	switch {
	case lease.Record.Provider == "":
		return nil, s.dropScratch(ctx, lease)
	case e == nil:
		lease.Abandon() // for a manager that has its provider
		return nil, nil
	}
	if err := reclaim(ctx, e, lease); err != nil {
		return nil, err
	}
	listed, _ := listingNote.Read(lease) // without one, it never started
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
	j, hasJournal := journalNote.Read(lease)
	if err := b.revive(ctx, listed, j); err != nil {
		lease.Abandon()
		return nil, err
	}
	if len(b.names()) == 0 {
		return nil, lease.Remove()
	}

	var shortfall error
	if err = errRestarted; !hasJournal || j.Boot != "" && j.Boot == hostfs.BootID() {
		shortfall, err = b.salvage(ctx)
	}
	if err != nil && ctx.Err() != nil || errors.Is(err, catalog.ErrNotShared) {
		lease.Abandon()
		return nil, err
	}
	if err := reclaim(ctx, e, lease); err != nil {
		return nil, err
	}
	recovery := &Recovery{Listing: listed, Latest: err == nil, Err: errors.Join(shortfall, b.giveUp(err))}
	for _, name := range b.names() {
		name.EndLease()
	}
	releaseNames() // whoever takes one waits for the lease
	b.clearWriters()
	err = lease.Remove()
	s.emit(Event{Kind: EventRecovered, Sandbox: listed, Err: recovery.Err})
	return recovery, err
}

// revive gives a box as much of a dead sandbox as a save needs, and those of its
// names that nothing has used or removed since.
func (b *box) revive(ctx context.Context, listed Listing, j journal) (err error) {
	b.info.Name, b.info.Log, b.info.Persistence, b.info.ImageID = listed.Name, listed.Log, listed.Persistence, j.ImageID
	if b.name, err = b.takeBack(ctx, catalog.Sandbox, listed.Name); err != nil {
		return err
	}
	mounts := j.Settings.Mounts
	if len(j.Layers) != 1+len(mounts) {
		j.Layers, mounts = make([]journaledLayer, 1+len(listed.Volumes)), nil
		for _, volume := range listed.Volumes {
			mounts = append(mounts, Mount{Volume: volume})
		}
	}
	b.base.Tree, b.parent = j.Layers[0].Lower, j.Layers[0].Parent
	for i, had := range mounts {
		m := &mount{Mount: had, lower: catalog.Checkout{Tree: j.Layers[i+1].Lower}, parent: j.Layers[i+1].Parent}
		if m.volume, err = b.takeBack(ctx, catalog.Volume, had.Volume); err != nil {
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
	taken, err := m.space.catalog.Take(kind, name)
	if writer := m.space.catalog.Writer(kind, name); writer != "" && (err == nil || recoveringNote.IsIn(m.state, writer)) {
		if err == nil {
			taken.Release()
		}
		if err := m.recoverWriter(ctx, writer); err != nil {
			return nil, fmt.Errorf("%s %q: its last owner died: %w", kind, name, err)
		}
		taken, err = m.space.catalog.Take(kind, name)
	}
	if err == nil {
		err = m.share(ctx, taken, false)
	}
	if err != nil {
		return nil, err
	}
	return &nameLock{Claim: taken}, nil
}

func (s *shared) recoverWriter(ctx context.Context, id string) error {
	lease, err := s.state.Await(ctx, id)
	if err != nil {
		return err
	}
	if name := lease.Record.Provider; name != "" && s.engine(name) == nil {
		lease.Abandon()
		return fmt.Errorf("%w: what it left is saved by a manager that has the provider %.64q", ErrInUse, name)
	}
	_, err = s.recover(ctx, lease)
	return err
}
