package persist

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

// ErrUnowned is the use of a name or a volume that a sandbox has which is waiting for an adopter.
var ErrUnowned = fmt.Errorf("%w by a sandbox that runs on with no owner; resume or stop that", catalog.ErrInUse)

// unowned describes the time that a lease's sandbox has spent with no owner. It needs no lock on the lease, but only
// means something once the owner has gone.
func (s *Store) unowned(lease *state.Lease) provider.Unowned {
	if !runningNote.Exists(lease) {
		return provider.Unowned{}
	}
	j, found := readJournal(lease)
	e := s.opts.Engines.Named(j.Listing.Provider)
	if !found || e == nil {
		return provider.Unowned{}
	}
	adopter, ok := e.Provider.(provider.Adopter)
	n, err := s.Namespace(j.Listing.Namespace)
	if !ok || err != nil {
		return provider.Unowned{}
	}
	unowned := adopter.Unowned(lease.Dirs)
	// An owner that died as it was ending or replacing its sandbox has taken the name away already.
	if unowned.IsRunning && n.Catalog.Writer(catalog.Sandbox, j.Listing.Name) != lease.ID {
		unowned.IsRunning, unowned.Until = false, time.Now()
	}
	return unowned
}

// isWaiting reports whether the sandbox with an id, whose owner has gone, is waiting for an adopter.
func (s *Store) isWaiting(id string) bool {
	return id != "" && id != catalog.UnknownWriter && s.unowned(s.opts.State.Peek(id)).IsRunning
}

// IsWaiting reports whether the sandbox of that name, which has no owner, is waiting for one.
func (n *Namespace) IsWaiting(name string) bool {
	return n.store.isWaiting(n.Catalog.Writer(catalog.Sandbox, name))
}

// An Unowned is a sandbox that runs with no owner, with its lease and its names locked. It must be closed, unless it is
// given to [Sandbox.Adopt].
type Unowned struct {
	Lease  *state.Lease
	Engine *engine.Engine
	// Description is as the last owner had it, without the egress policy.
	Description description.Sandbox
	// Since is when that owner went.
	Since time.Time

	// These are as in the running note.
	Deadline time.Time
	Commands map[provider.ProcessID]time.Time
	Spent    egress.Spent
	Masked   [][]byte
	// Inherited stands for the secrets that commands have been given.
	Inherited catalog.Fingerprints

	space   *Namespace
	journal journal
	note    running
	name    *heldName
}

// OpenUnowned locks the sandbox of that name, if it is waiting for an adopter. Otherwise it returns nil.
func (n *Namespace) OpenUnowned(ctx context.Context, name string) (*Unowned, error) {
	if err := catalog.CheckName(name); err != nil {
		return nil, errs.Invalid("name", err)
	}
	id := n.Catalog.Writer(catalog.Sandbox, name)
	if !n.store.isWaiting(id) {
		return nil, nil
	}
	claim, err := n.Catalog.Take(catalog.Sandbox, name)
	if errors.Is(err, catalog.ErrInUse) {
		return nil, nil // its owner is still there, or another adopter was first
	}
	if err != nil {
		return nil, err
	}
	u := &Unowned{space: n, name: &heldName{NameLock: claim}}
	isOpen, err := u.open(ctx, id)
	if !isOpen || err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

// open takes the lease, and reads what the last owner left. It reports false if the sandbox is no longer waiting.
func (u *Unowned) open(ctx context.Context, id string) (isOpen bool, err error) {
	store := u.space.store
	// The last owner may still be going, and any recovery holds the lease for a moment.
	for u.Lease == nil && store.isWaiting(id) {
		if u.Lease, err = store.opts.State.TakeOver(id); err != nil {
			return false, err
		}
		if u.Lease == nil && !wake.Sleep(ctx, time.Millisecond) {
			return false, context.Cause(ctx)
		}
	}
	if u.Lease == nil {
		return false, nil
	}
	unowned := store.unowned(u.Lease)
	if !unowned.IsRunning {
		return false, nil
	}
	u.Since = unowned.Since
	u.journal, _ = readJournal(u.Lease) // unowned has read it
	u.Engine = store.opts.Engines.Named(u.journal.Listing.Provider)
	if !u.readNote() {
		return false, u.Stop(ctx)
	}
	if u.Masked, err = u.space.Catalog.OpenMasks(u.note.Masked); err != nil {
		return false, err
	}
	u.Inherited, err = u.space.openFingerprints(u.journal)
	return true, err
}

// readNote reports false unless the running note describes the same layers as the journal.
func (u *Unowned) readNote() (isWhole bool) {
	note, found := runningNote.Read(u.Lease)
	u.note = note
	u.Deadline, u.Commands, u.Spent = note.Deadline, note.Commands, note.Spent
	u.Description = description.Sandbox{
		ID: u.Lease.ID, Name: u.name.Name, Namespace: u.space.Name, Created: note.Created,
		Settings: note.Settings, ClaimEnv: note.ClaimEnv, Actual: note.Actual,
		HasGateway: note.HasGateway, Marked: note.Marked, Losses: note.Losses,
	}
	layers := len(u.journal.Layers)
	hasSameLayers := len(note.IsPrivate) == layers && len(note.Settings.Mounts) == layers-1
	return found && hasSameLayers && u.journal.Boot == hostfs.BootID()
}

// Stop ends the sandbox, whose files the next use of its name then saves.
func (u *Unowned) Stop(ctx context.Context) error { return u.Engine.ReclaimLease(ctx, u.Lease) }

// Close leaves the sandbox as it is.
func (u *Unowned) Close() {
	if u.Lease != nil {
		u.Lease.Abandon()
	}
	u.name.release()
}

// Adopt takes the place of Prepare, and takes over u even if it fails. [Sandbox.Leave] then undoes it.
func (s *Sandbox) Adopt(ctx context.Context, u *Unowned) error {
	s.name = u.name
	s.origin.Inherited = u.Inherited
	if u.note.IsPrivate[0] {
		s.origin.Source = OwnSave
	}
	if err := s.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return s.holdLayers(ctx, t, u) }); err != nil {
		return err
	}
	for _, name := range s.names() {
		name.AdoptWriter()
		if sharing, isShared := s.space.sharing(); isShared {
			if err := s.space.Catalog.Share(ctx, name.NameLock, sharing, false); err != nil {
				return err
			}
		}
	}
	s.journal = journalState{written: &u.journal, names: s.names(), fingerprints: u.journal.Fingerprints}
	s.outliving.isInherited = true
	s.outliving.masks, s.outliving.sealedMasks = u.Masked, u.note.Masked
	return nil
}

// holdLayers holds the lower trees that the journal names, and locks the volumes.
func (s *Sandbox) holdLayers(ctx context.Context, t *catalog.Tx, u *Unowned) (err error) {
	root := u.journal.Layers[0]
	s.parent = root.Parent
	if !root.Lower.IsZero() {
		if s.base, err = t.Hold(ctx, root.Lower); err != nil {
			return err
		}
	}
	for i, layer := range u.journal.Layers[1:] {
		m := &mount{Mount: u.note.Settings.Mounts[i], parent: layer.Parent, isPrivate: u.note.IsPrivate[i+1]}
		s.mounts = append(s.mounts, m)
		if m.lower, err = t.Hold(ctx, layer.Lower); err != nil {
			return err
		}
		if m.volume, err = s.relockName(ctx, catalog.Volume, m.Volume); err != nil {
			return err
		}
		if m.Volume != "" && m.volume == nil {
			return fmt.Errorf("%w: the sandbox no longer has the volume %q", provider.ErrDead, m.Volume)
		}
	}
	return nil
}

// Adopted takes the place of Started and EnableSalvage.
func (s *Sandbox) Adopted(instance provider.Instance) {
	s.instance = instance
	s.guestFiles, _ = instance.(provider.Saver)
	s.isSaved = false
	if len(s.names()) > 1 || s.hasVolatileRoot() {
		s.startPeriodicSaves()
	}
	// These cannot fail, since both have been decoded from JSON or will be stored as that.
	journaled, _ := json.Marshal(s.journal.written.Settings)
	present, _ := json.Marshal(s.description.Get().Settings)
	if bytes.Equal(journaled, present) {
		s.Publish() // which, unlike the journal, needs no sync
	} else {
		s.Refresh()
	}
}

// KeepMark returns the engine's [provider.Config.KeepMark].
func (s *Sandbox) KeepMark() string { return journalNote.Path(s.lease) }
