package persist

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

// Secrets is the subset of the methods of a sandbox's gate that saves use.
type Secrets interface {
	KnownSecrets(context.Context) (egressOnly, all map[string][]string)
	SecretsInGuest() map[string][]string
	FoundInGuest(name string)
	SuspectedSecrets() [][]byte
	Spent() egress.Spent
	WithGatewayFixed(context.Context, func() error) error
}

// Parts are the other parts of the sandbox that a [Sandbox] belongs to.
type Parts struct {
	Engine      *engine.Engine
	Lease       *state.Lease
	Life        *lifecycle.Machine
	Description *description.Current
	Secrets     Secrets
	// OnPeriodicSave is told the outcome of each save at [Options.SaveInterval].
	OnPeriodicSave func(error)
}

// A Sandbox is the persistence of one running sandbox.
//
// Its methods are called within [lifecycle.Machine.Exclusive], unless they say that any goroutine may call them.
// A start calls Prepare, Configure, Started, RestoreRoot, FinishStart and EnableSalvage.
// The release calls Salvage and Close.
type Sandbox struct {
	*layerSet
	life           *lifecycle.Machine
	secrets        Secrets
	onPeriodicSave func(error)

	// instance is nil until Started. guestFiles is its Saver, and stays nil if the engine keeps nothing.
	instance   provider.Instance
	guestFiles provider.Saver

	origin origin
	// memory is the decrypted image that the guest resumed from, for as long as the engine needs it.
	memory *memoryCopy
	// image takes the place of memory for an engine that reads as the guest needs it.
	image provider.MemoryImage
	// lastMemory is the id of the last snapshot with memory that the caller took.
	lastMemory string
	journal    journalState
	outliving  outliving
	// savesPeriodically says that savePeriodically has been started.
	savesPeriodically bool
	// shortfall says what the last save had to leave out.
	shortfall error
}

// NewSandbox returns the persistence of a sandbox that is about to start in this namespace.
func (n *Namespace) NewSandbox(parts Parts) *Sandbox {
	s := &Sandbox{
		layerSet:       n.newLayerSet(parts.Engine, parts.Lease, parts.Description),
		life:           parts.Life,
		secrets:        parts.Secrets,
		onPeriodicSave: parts.OnPeriodicSave,
	}
	s.isSaved = true // until EnableSalvage, the guest has nothing that a caller put there
	return s
}

// Dirs returns the directories of the sandbox's lease. Any goroutine may call it.
func (s *Sandbox) Dirs() provider.Dirs { return s.lease.Dirs }

// HasNames reports whether anything of the sandbox is to last. Any goroutine may call it.
func (s *Sandbox) HasNames() bool { return len(s.names()) > 0 }

// Holds reports whether a claim is one of the sandbox's names. Any goroutine may call it.
func (s *Sandbox) Holds(claim *catalog.NameLock) bool {
	return slices.ContainsFunc(s.names(), func(name *heldName) bool { return name.NameLock == claim })
}

// Names lets the sandbox's successor share its name and its volumes.
func (s *Sandbox) Names() HeldNames {
	held := HeldNames{name: s.name, volumes: map[string]*heldName{}}
	for _, m := range s.mounts {
		if m.volume != nil {
			held.volumes[m.Volume] = m.volume
		}
	}
	return held
}

// Publish lets other processes list the sandbox as it now is. Any goroutine may call it.
func (s *Sandbox) Publish() {
	err := listingNote.Write(s.lease, s.listing())
	if err != nil && !s.life.HasEnded() {
		s.options().Logger.Warn("cannot list a sandbox", "id", s.lease.ID, "error", err)
	}
}

func (s *Sandbox) listing() description.Listing {
	return s.description.Get().Listing(s.life.LastLiveState())
}

// WhileFrozen runs work while the guest stands still.
func (s *Sandbox) WhileFrozen(ctx context.Context, work func() error) error {
	return s.life.WhileFrozen(ctx, s.guestFiles, work)
}

// newSaver returns a saver that reads from the frozen guest.
func (s *Sandbox) newSaver() *saver {
	return &saver{
		layerSet:   s.layerSet,
		changes:    s.guestFiles.Changes,
		secrets:    liveSecrets{s},
		checkpoint: s.checkpoint,
		isLast:     func() bool { return !s.life.LastLiveState().Allows(lifecycle.Work) },
	}
}

// MoveToCaller moves a pool's member to its caller's namespace. Unless level is
// [provider.Ephemeral], it gives the member a name, by default its id.
func (s *Sandbox) MoveToCaller(ctx context.Context, owner *Namespace, level provider.Persistence, name string) error {
	if level != provider.Ephemeral {
		lock, err := owner.lockNew(ctx, cmp.Or(name, s.lease.ID))
		if err != nil {
			return err
		}
		s.setName(lock, level)
	}
	if owner == s.space {
		return nil
	}
	s.poolTrees = &poolTrees{namespace: s.space, mounts: len(s.mounts)}
	s.space = owner
	s.parent = "" // the owner's store does not have the snapshots that the layers came from
	for _, m := range s.mounts {
		m.parent = ""
	}
	s.description.Update(func(d *description.Sandbox) { d.Namespace = owner.Name })
	return nil
}

// SetPersistence gives an ephemeral sandbox a name, changes the level of a named one, or deletes its name.
func (s *Sandbox) SetPersistence(ctx context.Context, level provider.Persistence, name string) error {
	before := s.persistence()
	switch {
	case s.name == nil && level == provider.Ephemeral:
		return nil
	case level == provider.Ephemeral:
		return s.dropName(ctx)
	case s.name == nil:
		return s.takeName(ctx, level, cmp.Or(name, s.lease.ID))
	case name != "" && name != s.name.Name:
		return errs.Invalidf("persistence", "the sandbox is named %q already", s.name.Name)
	case level == provider.Directory && before > provider.Directory:
		return errs.Invalidf("persistence", "going from %s to %s persistence would lose files", before, level)
	}
	s.setName(s.name, level)
	if err := s.sync(); err != nil {
		s.setName(s.name, before)
		s.Refresh()
		return err
	}
	return nil
}

func (s *Sandbox) takeName(ctx context.Context, level provider.Persistence, name string) error {
	if err := s.life.Check(lifecycle.Work); err != nil {
		return err
	}
	lock, err := s.space.lockNew(ctx, name)
	if err != nil {
		return err
	}
	defer s.Refresh()
	s.setName(lock, level)
	if err := s.syncAndSaveFirst(ctx); err != nil {
		clearErr := lock.ClearWriter(s.lease.ID)
		s.setName(nil, provider.Ephemeral)
		lock.release()
		return errors.Join(err, clearErr)
	}
	return nil
}

func (s *Sandbox) syncAndSaveFirst(ctx context.Context) error {
	if err := s.sync(); err != nil {
		return err
	}
	return s.SaveFirst(ctx)
}

// SaveFirst lets a name that a running sandbox has just taken be resumed, even if it is never saved again.
// It does nothing for an ephemeral sandbox.
func (s *Sandbox) SaveFirst(ctx context.Context) error {
	if s.name == nil {
		return nil
	}
	return s.WhileFrozen(ctx, func() error {
		return s.newSaver().save(ctx, min(s.persistence(), provider.Filesystem), nil)
	})
}

func (s *Sandbox) dropName(ctx context.Context) error {
	lock := s.name
	if err := s.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return t.Forget(ctx, lock.NameLock) }); err != nil {
		return err
	}
	s.setName(nil, provider.Ephemeral)
	lock.release()
	s.savedTrees = nil
	s.Refresh()
	return nil
}
