package persist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

// A Recovery is what became of a sandbox with names whose owner died.
type Recovery struct {
	Listing description.Listing
	// Latest says that its files were saved as they were at the end. Err says what was lost.
	Latest bool
	Err    error
}

const (
	// recoveringNote says that a lease's holder is salvaging the sandbox, so that its names are about to be free.
	recoveringNote = state.Note[bool]("recovering.json")
	// leavingNote says that a lease's owner has run out of time, and is about to leave the save to the next Open.
	leavingNote = state.Note[bool]("leaving.json")
)

var errOwnerDied = errors.New("the sandbox's owner died")

// isEnding reports whether the sandbox with an id is about to give up its names.
func (s *Store) isEnding(id string) bool {
	return recoveringNote.IsIn(s.opts.State, id) || leavingNote.IsIn(s.opts.State, id)
}

// RecoverAtOpen is Recover for a manager that is opening. It first takes over remains of version 1,
// and waits for the owners that are about to abandon a sandbox.
func (s *Store) RecoverAtOpen(ctx context.Context) []Recovery {
	if err := s.adoptRemainsOfVersion1(); err != nil {
		s.opts.Logger.WarnContext(ctx, "cannot take over unsaved files", "error", err)
	}
	waiting, cancel := context.WithTimeout(ctx, engine.CleanupTimeout)
	defer cancel()
	for id := range leavingNote.Each(s.opts.State) {
		if lease, err := s.opts.State.Await(waiting, id); err == nil {
			lease.Abandon()
		}
	}
	return s.Recover(ctx)
}

// Recover salvages and clears up each lease that no live process holds. It logs the failures.
func (s *Store) Recover(ctx context.Context) (all []Recovery) {
	warn := func(err error) {
		if err != nil && ctx.Err() == nil {
			s.opts.Logger.WarnContext(ctx, "cannot reclaim an abandoned sandbox", "error", err)
		}
	}
	var mu sync.Mutex // guards all
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for lease, err := range s.opts.State.Abandoned() {
		if err != nil {
			warn(err)
			continue
		}
		group.Go(func() error {
			recovery, err := s.recoverLease(ctx, lease)
			warn(err)
			if recovery != nil {
				mu.Lock()
				defer mu.Unlock()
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

// recoverWriter waits for the lease of one dead sandbox, and recovers it unless another process has.
func (s *Store) recoverWriter(ctx context.Context, id string) error {
	if id == catalog.UnknownWriter {
		s.Recover(ctx)
		return ctx.Err()
	}
	if s.isWaiting(id) {
		return ErrUnowned
	}
	lease, err := s.opts.State.Await(ctx, id)
	if err != nil {
		return err
	}
	j, _ := readJournal(lease)
	if name := j.providerOr(lease); name != "" && s.opts.Engines.For(lease, name) == nil {
		lease.Abandon()
		needed := fmt.Sprintf("%.64q", name)
		if lease.Record.Via != "" {
			needed += fmt.Sprintf(" via %.200q", lease.Record.Via)
		} else if s.opts.Engines.Named(name) != nil {
			needed += " of this machine"
		}
		return fmt.Errorf("%w: only a manager with the provider %s can save the files", catalog.ErrInUse, needed)
	}
	_, err = s.recoverLease(ctx, lease)
	return err
}

// recoverLease ends an abandoned lease. The Recovery is nil if nothing of it was to last.
func (s *Store) recoverLease(ctx context.Context, lease *state.Lease) (*Recovery, error) {
	j, _ := readJournal(lease)
	listed := j.listingOr(lease)
	providerName := cmp.Or(j.providerOr(lease), listed.Provider)
	if providerName == "" {
		return nil, s.removeEnginelessLease(ctx, lease)
	}
	e := s.opts.Engines.For(lease, providerName)
	if e == nil {
		lease.Abandon() // for a manager that has its provider
		return nil, nil
	}
	unowned := s.unowned(lease)
	if unowned.IsRunning {
		lease.Abandon()
		return nil, nil
	}
	if err := e.ReclaimLease(ctx, lease); err != nil {
		return nil, err
	}
	n, err := s.Namespace(listed.Namespace)
	if err != nil { // the sandbox never started
		return nil, lease.Remove()
	}
	s.opts.OnDeadOwner(ctx, listed, unowned)
	_ = runningNote.Remove(lease)         // which would have the log told again
	_ = recoveringNote.Write(lease, true) // without it, a name that is wanted meanwhile is merely in use
	_ = leavingNote.Remove(lease)         // which would only make an Open wait

	l := n.layerSetFrom(e, lease, j)
	releaseNames := sync.OnceFunc(func() {
		for _, name := range l.names() {
			name.release()
		}
	})
	defer releaseNames()
	if err := l.lockJournaledNames(ctx, l.relockName); err != nil {
		lease.Abandon()
		return nil, err
	}
	switch {
	case len(l.names()) > 0:
		return l.recoverFiles(ctx, j, releaseNames)
	case remainsNote.Exists(lease): // its owner died as it was keeping the remains
		_, err := s.keepRemains(ctx, lease)
		return nil, err
	}
	return nil, lease.Remove()
}

// recoverFiles salvages a dead owner's sandbox, whose names it has, and ends the lease.
func (l *layerSet) recoverFiles(ctx context.Context, j journal, releaseNames func()) (*Recovery, error) {
	// In a lease of version 1, only the names' writer marks keep the trees.
	_ = l.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return t.KeepTreesFor(ctx, l.lease.ID, j.lowerTrees()) })

	listed := j.listingOr(l.lease)
	end := ending{cause: errOwnerDied}
	var shortfall error
	end.secrets, shortfall, end.failure = l.salvageWithFingerprints(ctx, j)
	if isPostponed(ctx, end.failure) {
		l.lease.Abandon()
		return nil, end.failure
	}
	if err := l.engine.ReclaimLease(ctx, l.lease); err != nil {
		return nil, err
	}
	end.releaseNames = func() {
		for _, name := range l.names() {
			name.ReleaseRemoteLease()
		}
		releaseNames()
	}
	outcome, err := l.endLease(ctx, end)

	d := l.description.Get()
	listed.Losses = d.Losses
	if listed.Name == "" && l.name != nil { // the files are under the reserved name
		listed.Name = d.Name
		listed.Persistence = d.Settings.Persistence
		listed.Labels = d.Settings.Labels
	}
	recovery := Recovery{Listing: listed, Latest: end.failure == nil, Err: errors.Join(shortfall, outcome)}
	l.options().OnRecovered(recovery)
	return &recovery, err
}

// salvageWithFingerprints is salvageFiles in a process that never had the sandbox's secrets.
func (l *layerSet) salvageWithFingerprints(ctx context.Context, j journal) (_ secretSource, shortfall, err error) {
	prints, err := l.space.openFingerprints(j)
	secrets := journaledSecrets{prints}
	if err != nil {
		l.useReservedName(ctx) // so that the remains are listed under a name
		return secrets, nil, err
	}
	shortfall, err = l.salvageFiles(ctx, secrets)
	return secrets, shortfall, err
}

func (n *Namespace) openFingerprints(j journal) (catalog.Fingerprints, error) {
	if len(j.Fingerprints) == 0 {
		return catalog.Fingerprints{}, nil
	}
	return n.Catalog.OpenFingerprints(j.Fingerprints)
}

// layerSetFrom returns the layers that a journal describes, with no name locked yet. If j is
// zero, it has only the volumes that the lease's listing names, so that they can be told of their loss.
func (n *Namespace) layerSetFrom(e *engine.Engine, lease *state.Lease, j journal) *layerSet {
	listed := j.listingOr(lease)
	if len(j.Layers) == 0 {
		j.Layers = make([]journaledLayer, 1+len(listed.Volumes))
		for _, volume := range listed.Volumes {
			j.Settings.Mounts = append(j.Settings.Mounts, description.Mount{Volume: volume})
		}
	}
	d := description.Sandbox{ID: lease.ID, Name: listed.Name, Namespace: n.Name, Settings: j.Settings}
	d.Settings.Persistence = listed.Persistence
	d.Settings.Log = listed.Log
	d.Actual = description.Actual{Provider: e.Name(), Guest: provider.Info{ImageID: j.ImageID}}

	l := n.newLayerSet(e, lease, description.NewCurrent(d))
	l.reserved.level = j.Keep
	l.base.Tree = j.Layers[0].Lower
	l.parent = j.Layers[0].Parent
	for i, m := range j.Settings.Mounts {
		layer := j.Layers[i+1]
		l.mounts = append(l.mounts, &mount{Mount: m, lower: catalog.Checkout{Tree: layer.Lower}, parent: layer.Parent})
	}
	return l
}

// A locker returns the lock of one of a dead sandbox's names, or nil if that name is not to be saved.
type locker func(ctx context.Context, kind, name string) (*heldName, error)

// lockJournaledNames completes the result of layerSetFrom: with the names that
// lock gives and, if there are any, with the capabilities that a save goes by.
func (l *layerSet) lockJournaledNames(ctx context.Context, lock locker) (err error) {
	d := l.description.Get()
	if l.name, err = lock(ctx, catalog.Sandbox, d.Name); err != nil {
		return err
	}
	if l.name == nil {
		if l.reserved.lock, err = lock(ctx, catalog.Sandbox, reservedNameOf(d.ID)); err != nil {
			return err
		}
	}
	for _, m := range l.mounts {
		if m.volume, err = lock(ctx, catalog.Volume, m.Volume); err != nil {
			return err
		}
	}
	if len(l.names()) == 0 {
		return nil
	}
	caps, obstacle := l.engine.Capabilities(ctx)
	if obstacle != nil {
		return fmt.Errorf("recover sandbox %s: %w", d.ID, obstacle)
	}
	l.description.Update(func(d *description.Sandbox) { d.Actual.Capabilities = caps })
	_, err = d.Settings.Identity() // a later release's settings are left for that release to save
	return err
}

// relockName is the locker of a recovery. It returns nil if the sandbox is no longer the name's writer.
func (l *layerSet) relockName(ctx context.Context, kind, name string) (*heldName, error) {
	isWriter := func() bool {
		writer := l.space.Catalog.Writer(kind, name)
		return writer == l.lease.ID || writer == catalog.UnknownWriter
	}
	deadline := time.Now().Add(l.options().NameWait)
	for name != "" && isWriter() {
		claim, err := l.space.Catalog.Take(kind, name)
		// Another process may hold the name for a moment, to see who had it.
		if errors.Is(err, catalog.ErrInUse) && ctx.Err() == nil && time.Now().Before(deadline) {
			time.Sleep(pollInterval)
			continue
		}
		if err != nil {
			return nil, err
		}
		if !isWriter() {
			claim.Release()
			break
		}
		if sharing, isShared := l.space.sharing(); isShared {
			l.space.Catalog.ReuseLease(claim, sharing)
		}
		return &heldName{NameLock: claim}, nil
	}
	return nil, nil
}
